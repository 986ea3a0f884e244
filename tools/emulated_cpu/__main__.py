"""Runs a program on an emulated CPU with AVX-512, VNNI and AMX. Started by `./run test-emulated`."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from emulated_cpu import bochs
from emulated_cpu.debian import unpacked_packages
from emulated_cpu.image import Job, write_disc


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="emulated_cpu", description=__doc__)
    parser.add_argument("--cache", type=Path, required=True, help="where the emulator is kept")
    parser.add_argument("--compiler", type=Path, required=True, help="GCC, for the guest's own few programs")
    parser.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="a variable for the program")
    parser.add_argument("--file", action="append", default=[], type=Path, help="a file or folder that it may read")
    parser.add_argument("--seconds", type=float, default=3600, help="when to give up")
    parser.add_argument("program", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    environment = {name: value for name, _, value in (setting.partition("=") for setting in options.env)}
    job = Job(options.program.resolve(), options.arguments, environment, [file.absolute() for file in options.file])
    packages = unpacked_packages(options.cache.absolute())
    folder = Path(tempfile.mkdtemp(prefix="shardtune-emulated-"))
    disc = folder / "disc.iso"
    output = ""
    try:
        write_disc(job, packages, options.compiler, disc)
        for text in bochs.boot(packages, disc, options.seconds):
            print(text, end="", flush=True)
            output += text
    finally:
        disc.unlink(missing_ok=True)
    if failure := bochs.failure(output):
        print(f"failed: {failure}; Bochs's log is in {folder}", file=sys.stderr)
        return 1
    shutil.rmtree(folder)
    print(f"passed, on an emulated CPU with {', '.join(bochs.FEATURES)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
