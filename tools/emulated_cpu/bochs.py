"""Runs a disc on Bochs's Sapphire Rapids, and judges what the guest writes to its serial port."""

import os
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from emulated_cpu.debian import Packages

FEATURES = ("avx512f", "avx512vnni", "avxvnni", "avx512bf16", "avx512fp16", "amx-tile", "amx-int8", "amx-bf16")
HALTED = "HLT instruction with IF=0"  # In the log, if the kernel gives up early. Bochs would then spin for ever.


def settings(packages: Packages, disc: Path) -> str:
    """A triple fault, which is how the guest's kernel ends after a panic, ends Bochs too."""
    return f"""
megs: 2048
cpu: model=sapphire_rapids, ips=50000000, reset_on_triple_fault=0
clock: sync=none
romimage: file="{packages.root}/usr/share/bochs/BIOS-bochs-latest", options=fastboot
vgaromimage: file="{packages.root}/usr/share/vgabios/vgabios.bin"
ata0-master: type=cdrom, path={disc.name}, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=serial
display_library: term
speaker: enabled=0
sound: driver=dummy
log: log
panic: action=fatal
"""


def boot(packages: Packages, disc: Path, seconds: float) -> Iterator[str]:
    """Yields the guest's output as it comes. Works in the disc's folder."""
    folder = disc.parent
    (folder / "bochsrc").write_text(settings(packages, disc))
    for name in ("serial", "log"):
        (folder / name).touch()
    environment = {"LTDL_LIBRARY_PATH": str(packages.libraries / "bochs/plugins"), "TERM": "vt100"}
    command = [*packages.command("bochs-bin"), "-q", "-f", "bochsrc"]
    deadline = time.monotonic() + seconds
    with (
        (folder / "serial").open(errors="replace") as serial,
        (folder / "log").open(errors="replace") as log,
        (folder / "screen").open("w") as screen,
        subprocess.Popen(
            command, cwd=folder, env=os.environ | environment, stdin=subprocess.DEVNULL, stdout=screen, stderr=screen
        ) as bochs,
    ):
        try:
            while bochs.poll() is None and time.monotonic() < deadline and HALTED not in log.read():
                time.sleep(0.2)
                yield serial.read()
            yield serial.read()
            if bochs.poll() is None:
                yield "\nthe guest has halted, or its time is up\n"
        finally:
            bochs.kill()


def failure(output: str) -> str | None:
    """Why the guest's output does not show a program that passed on a CPU with all the features."""
    features = re.search(r"^guest: features(.*)$", output, re.MULTILINE)
    if not features:
        return "the guest did not start"
    if missing := [name for name in FEATURES if name not in features[1].split()]:
        return f"the guest's CPU lacks {', '.join(missing)}"
    status = re.search(r"^guest: exit status (\d+)$", output, re.MULTILINE)
    if not status:
        return "the program did not end"
    return None if status[1] == "0" else f"the program ended with status {status[1]}"
