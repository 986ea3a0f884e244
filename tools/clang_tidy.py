"""clang-tidy over many files at once, skipping each that has passed before with the same inputs.

A pass is kept under a hash of the tool's version, the settings that apply to the file, its flags, and the path and
contents of every file that it reads. The clone's own path is left out, so clones share their passes.
"""

import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

# GCC's warnings and code generation are not clang-tidy's business, and Clang rejects some of their names.
GCC_ONLY_FLAG = re.compile(r"-W.*|--param=.*|-f(?!openmp|(no-)?(exceptions|rtti)).*")


@dataclass
class Outcome:
    cached: list[Path] = field(default_factory=list)
    passed: list[Path] = field(default_factory=list)
    failed: list[Path] = field(default_factory=list)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def flags_for_clang(command: str, file: str) -> list[str]:
    """The compiler and its flags, without the input, the output and GCC's precompiled header."""
    command = re.sub(r"""-include ("[^"]*cmake_pch[^"]*"|\S*cmake_pch\S*)""", "", command)
    words = shlex.split(command)
    output = words.index("-o")
    del words[output : output + 2]
    return [word for word in words if word not in ("-c", file) and not GCC_ONLY_FLAG.fullmatch(word)]


@functools.cache
def toolchain_flags(compiler: str) -> list[str]:
    """Points Clang at that GCC's C++ and C libraries instead of the system's, and at its own built-in headers."""
    install_folder = Path(output_of(compiler, "-print-libgcc-file-name").strip()).resolve().parent
    sysroot = output_of(compiler, "-print-sysroot").strip()
    return [
        f"--gcc-install-dir={install_folder}",
        f"--sysroot={Path(sysroot or '/').resolve()}",
        f"-resource-dir={output_of('clang-22', '-print-resource-dir').strip()}",
    ]


class ClangTidy:
    def __init__(self, root: Path, build: Path, cache: Path, jobs: int, unbuilt_flags: Sequence[str] = ()) -> None:
        self.root = root
        self.build = build
        self.cache = cache
        self.jobs = jobs
        self.unbuilt_flags = unbuilt_flags
        # The rest of --version describes the host.
        self.version = re.findall(r".*version.*", output_of("clang-tidy", "--version"))
        self.flags = {
            Path(entry["file"]): flags_for_clang(entry["command"], entry["file"])
            for entry in json.loads((build / "compile_commands.json").read_text())
        }
        self.digests: dict[Path, str] = {}

    def check(self, files: list[Path]) -> Outcome:
        """Checks each source, and each header that none of them includes. Prints what it finds."""
        outcome = Outcome()
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(self.jobs) as pool:
            database = Path(scratch) / "compile_commands.json"
            units = [file for file in files if file.suffix != ".h"]
            inputs = self.scan(units, database)
            if headers := sorted(set(files).difference(units, *inputs.values())):
                units += headers
                inputs |= self.scan(headers, database)
            self.write_database(units, database)

            markers = {unit: self.cache / self.key(unit, inputs[unit]) for unit in inputs}
            outcome.cached = [unit for unit, marker in markers.items() if marker.exists()]
            # The slowest first, so that no core waits for it at the end.
            pending = sorted(set(units) - set(outcome.cached), key=lambda unit: (-len(inputs.get(unit, [])), unit))
            print(f"clang-tidy: {len(pending)} files to check, {len(outcome.cached)} unchanged", flush=True)
            self.cache.mkdir(parents=True, exist_ok=True)
            runs = {pool.submit(self.run_on, unit, database): unit for unit in pending}
            try:
                for run in as_completed(runs):
                    unit = runs[run]
                    (outcome.passed if run.result() else outcome.failed).append(unit)
                    # A file edited meanwhile has not passed as it was hashed.
                    if run.result() and unit in markers and self.is_unchanged(inputs[unit]):
                        markers[unit].touch()
            finally:
                pool.shutdown(cancel_futures=True)
        return outcome

    def command(self, unit: Path) -> list[str]:
        """A file that this configuration does not compile takes its nearest neighbour's flags, and `unbuilt_flags`."""
        nearest = max(self.flags, key=lambda other: len(os.path.commonpath([other, unit])))
        compiler, *flags = self.flags[nearest]
        if unit not in self.flags:
            flags += self.unbuilt_flags
        return [compiler, *toolchain_flags(compiler), *flags, "-w", "-x", "c++", "-c", str(unit)]

    def write_database(self, units: list[Path], database: Path) -> None:
        entries = [{"directory": str(self.build), "file": str(unit), "arguments": self.command(unit)} for unit in units]
        database.write_text(json.dumps(entries))

    def scan(self, units: list[Path], database: Path) -> dict[Path, list[Path]]:
        """The files that each unit reads. One that does not preprocess is left out, for clang-tidy to report."""
        if not units:
            return {}
        self.write_database(units, database)
        options = [f"-compilation-database={database}", "-format=experimental-full", "-j", str(self.jobs)]
        scan = subprocess.run(["clang-scan-deps", *options], capture_output=True, text=True)
        if not scan.stdout:
            raise SystemExit(f"clang-scan-deps failed: {scan.stderr}")
        real_path = functools.cache(lambda path: Path(path).resolve())
        return {
            Path(command["input-file"]): sorted({real_path(path) for path in command["file-deps"]}, key=self.portable)
            for unit in json.loads(scan.stdout)["translation-units"]
            for command in unit["commands"]
        }

    def portable(self, text: str | Path) -> str:
        return str(text).replace(str(self.build), "<build>").replace(str(self.root), "<root>")

    def key(self, unit: Path, inputs: list[Path]) -> str:
        for file in inputs:
            if file not in self.digests:
                self.digests[file] = digest_of(file)
        folders = {folder for file in inputs if file.is_relative_to(self.root) for folder in file.parents}
        settings = sorted(folder / ".clang-tidy" for folder in folders if folder.is_relative_to(self.root))
        parts = [
            self.version,
            [(self.portable(file), digest_of(file)) for file in settings if file.exists()],
            [self.portable(word) for word in self.command(unit)],
            [(self.portable(file), self.digests[file]) for file in inputs],
        ]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    def is_unchanged(self, inputs: list[Path]) -> bool:
        ours = (file for file in inputs if file.is_relative_to(self.root))
        return all(file.exists() and digest_of(file) == self.digests[file] for file in ours)

    def run_on(self, unit: Path, database: Path) -> bool:
        command: list[str | Path] = ["clang-tidy", "--quiet", "--warnings-as-errors=*", "-p", database.parent, unit]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if result.returncode != 0:
            print(f"clang-tidy: {unit.relative_to(self.root)} fails\n{result.stdout}", flush=True)
        return result.returncode == 0


def digest_of(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()
