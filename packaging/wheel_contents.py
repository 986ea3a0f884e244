"""Collects the program, and the libraries that it needs with their licences, into a folder that runs from anywhere.

auditwheel's repair would leave the C++ runtime to the system, whose own may be years older than our compiler.
"""

import argparse
import json
import re
import shutil
import subprocess
from pathlib import Path

import lief

ELF = lief.ELF
GLIBC = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|util))\.so.*")
# The program loads these from pip's packages, before the libraries of ours that call them. See base/libraries.h.
FROM_PACKAGES = re.compile(r"lib(torch.*|c10.*|cudart|nccl|arrow|parquet)\.so.*")
# They serve libcurl's cookies, and libarchive's xar and lzop files, which the program never turns on. ICU alone would
# be a third of the wheel, and LZO is under the GPL.
UNUSED = re.compile(r"lib(icu.*|xml2|lzo2)\.so.*")
# The newest that manylinux_2_28 lets a wheel ask of the system. We bring these libraries, but auditwheel reads each
# later version that a file names as a demand on the system.
NEWEST_VERSIONS = {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0), "ZLIB": (1, 2, 9)}


def read(file: Path) -> ELF.Binary:
    binary = ELF.parse(file)
    if binary is None:
        raise SystemExit(f"{file} is missing, or is no program or library")
    return binary


def is_too_new(version: str) -> bool:
    parts = re.fullmatch(r"([A-Z]+)_([\d.]+)", version)
    if parts is None or parts[1] not in NEWEST_VERSIONS:
        return False
    return tuple(map(int, parts[2].split("."))) > NEWEST_VERSIONS[parts[1]]


def forget_new_versions(binary: ELF.Binary) -> bool:
    """A symbol that names no version gets the default one, which these are. Returns whether there were any."""
    too_new = [
        (library, str(version.name))
        for library in binary.symbols_version_requirement
        for version in library.get_auxiliary_symbols()
        if is_too_new(str(version.name))
    ]
    names = {name for _, name in too_new}
    for symbol in binary.dynamic_symbols if names else []:
        version = symbol.symbol_version
        if version and (named := version.symbol_version_auxiliary) and str(named.name) in names:
            version.as_global()
    for library, name in too_new:
        library.remove_aux_requirement(name)
    return bool(too_new)


def unlink(binary: ELF.Binary, library: str) -> None:
    binary.remove_version_requirement(library)
    binary.remove_library(library)


def do_without(binary: ELF.Binary, library: Path) -> None:
    unlink(binary, library.name)
    unused = read(library)  # Its symbols last only as long as it does.
    defined = {symbol.name for symbol in unused.exported_symbols}
    for symbol in binary.imported_symbols:
        if symbol.name in defined:
            symbol.binding = ELF.Symbol.BINDING.WEAK


def search_only(binary: ELF.Binary, folder: str) -> None:
    """RPATH and not RUNPATH, so that no other version on LD_LIBRARY_PATH is taken."""
    binary.remove(ELF.DynamicEntry.TAG.RPATH)
    binary.remove(ELF.DynamicEntry.TAG.RUNPATH)
    binary.add(ELF.DynamicEntryRpath(folder))


class Contents:
    def __init__(self, folder: Path, environment: Path) -> None:
        self.folder = folder
        self.environment = environment
        self.bundled: set[str] = set()

    def add(self, source: Path, place: str, is_own: bool) -> None:
        """Also adds what it needs."""
        file = self.folder / place / source.name
        file.parent.mkdir(parents=True, exist_ok=True)
        strip = self.environment / "bin/x86_64-conda-linux-gnu-strip"
        subprocess.run([strip, "--strip-unneeded", "-o", file, source], check=True)
        binary = read(file)
        has_changed = forget_new_versions(binary)
        for name in [str(name) for name in binary.libraries]:
            library = self.environment / "lib" / name
            if FROM_PACKAGES.fullmatch(name):
                unlink(binary, name)
            elif UNUSED.fullmatch(name):
                do_without(binary, library)
                has_changed = True
            elif not (GLIBC.fullmatch(name) or name.startswith("libshardtune_") or name in self.bundled):
                self.bundled.add(name)
                self.add(library, "lib", is_own=False)
        if is_own:
            search_only(binary, "$ORIGIN/../lib")
        if is_own or has_changed:
            binary.write(file)
        file.chmod(0o755)

    def add_licences(self, also: list[str]) -> None:
        """Of the conda packages that have the bundled libraries, and of those that are named."""
        files = {f"lib/{(self.environment / 'lib' / name).resolve().name}" for name in self.bundled}
        lines = ["The wheel holds code from these packages of conda-forge, where their sources and recipes are.", ""]
        for record in sorted((self.environment / "conda-meta").glob("*.json")):
            package = json.loads(record.read_text())
            if package["name"] not in also and files.isdisjoint(package["files"]):
                continue
            lines.append(f"{package['name']} {package['version']}: {package['license']}")
            unpacked = Path(package["extracted_package_dir"])
            if not unpacked.is_dir():
                raise SystemExit(f"the licence in {unpacked} has been cleaned away; delete {self.environment}")
            for licences in unpacked.glob("info/licenses"):
                shutil.copytree(licences, self.folder / "licenses" / package["name"])
        (self.folder / "licenses/README.txt").write_text("\n".join(lines) + "\n")


def arrow_version(reader: Path) -> str:
    """libarrow.so.2500 is 25.0."""
    binary = read(reader)
    (number,) = (int(name.split(".")[-1]) for name in map(str, binary.libraries) if name.startswith("libarrow."))
    return f"{number // 100}.{number % 100}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="is replaced")
    parser.add_argument("--build", type=Path, required=True, help="a finished build against pip's PyTorch")
    parser.add_argument("--libraries", type=Path, required=True, help="the conda environment of that build")
    parser.add_argument("--torch", required=True, help="that PyTorch's version, as in 2.11")
    options = parser.parse_args()

    shutil.rmtree(options.folder, ignore_errors=True)
    contents = Contents(options.folder, options.libraries)
    contents.add(options.build / "bin/shardtune", "bin", is_own=True)
    for library in sorted(options.build.glob("lib/libshardtune_*.so")):
        contents.add(library, "lib", is_own=True)
    shutil.copyfile(options.libraries / "ssl/cacert.pem", options.folder / "lib/cacert.pem")
    contents.add_licences(also=["ca-certificates", "cli11", "cpp-httplib", "nlohmann_json"])
    manifest = {
        "torch": {
            "version": options.torch,
            "file": "version.py",
            "otherwise": ", or install shardtune from its source, which builds it for the PyTorch that is there",
        },
        "pyarrow": {
            "version": arrow_version(options.build / "lib/libshardtune_arrow.so"),
            "file": "_generated_version.py",
            "otherwise": ", or save the data as JSON Lines",
        },
    }
    (options.folder / "lib/built-for.json").write_text(json.dumps(manifest, indent=2) + "\n")


if __name__ == "__main__":
    main()
