"""The emulator and its guest's kernel, from Debian's packages. They are unpacked into a folder, not installed."""

import fcntl
import hashlib
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

SUITE = "trixie"  # The first whose Bochs has AMX. Debian's first build of Bochs 3.1 does not boot Linux.
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
WITH_DEPENDENCIES = ("bochs", "bochs-term", "bochsbios", "vgabios", "genisoimage")
ALONE = ("busybox-static", "isolinux", "syslinux-common")


@dataclass(frozen=True)
class Packages:
    root: Path

    @property
    def libraries(self) -> Path:
        return self.root / "usr/lib/x86_64-linux-gnu"

    def find(self, pattern: str) -> Path:
        [path] = self.root.glob(pattern)
        return path

    def command(self, program: str) -> list[str | Path]:
        """They may need a newer C library than this system's."""
        loader = self.libraries / "ld-linux-x86-64.so.2"
        return [loader, "--library-path", self.libraries, self.root / "usr/bin" / program]


def system_mirror() -> str:
    if shutil.which("apt-get") and KEYRING.exists():
        listed = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
        if found := re.search(r"^\S+/debian/$", subprocess.check_output(listed, text=True), re.MULTILINE):
            return found[0]
    raise SystemExit("the emulator comes from Debian's archive, which this system's apt does not list; use Debian")


def download(state: Path) -> list[Path]:
    """With an apt state of its own, in which nothing is installed."""
    archives = state / "archives"
    for folder in (state / "lists/partial", state / "empty", archives / "partial"):
        folder.mkdir(parents=True)
    (state / "status").touch()
    (state / "sources.list").write_text(f"deb [arch=amd64 signed-by={KEYRING}] {system_mirror()} {SUITE} main\n")
    settings = {
        "Dir::State": state,
        "Dir::State::status": state / "status",
        "Dir::Cache": state,
        "Dir::Cache::pkgcache": "lists.bin",
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": state / "empty",
        "APT::Sandbox::User": "root",  # Or root would act as a user who cannot enter the folder.
    }
    options = ["-qq", *(f"-o{name}={value}" for name, value in settings.items())]

    def apt(program: str, *arguments: str) -> str:
        return subprocess.check_output([program, *options, *arguments], cwd=archives, text=True)

    apt("apt-get", "update", "--error-on=any")
    apt("apt-get", "install", "--download-only", "--no-install-recommends", *WITH_DEPENDENCIES)
    [release] = re.findall(
        r"Depends: linux-image-(\S+)-cloud-amd64", apt("apt-cache", "depends", "linux-image-cloud-amd64")
    )
    kernel = [
        f"linux-image-{release}-cloud-amd64",
        *(f"linux-headers-{release}-{part}" for part in ("cloud-amd64", "common")),
    ]
    apt("apt-get", "download", *ALONE, *kernel)
    return sorted(archives.glob("*.deb"))


def unpacked_packages(cache: Path) -> Packages:
    """Fetches them the first time. As for an environment, a changed list gets a new folder."""
    name = hashlib.sha256(repr((SUITE, WITH_DEPENDENCIES, ALONE)).encode()).hexdigest()[:12]
    root = cache / name
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / ".complete").exists():
            print(f"unpacking Bochs and Linux from Debian {SUITE} into {root}; later runs reuse them", file=sys.stderr)
            shutil.rmtree(root, ignore_errors=True)
            for archive in download(root / "apt"):
                subprocess.check_call(["dpkg-deb", "--extract", archive, root])
            shutil.rmtree(root / "apt")
            (root / ".complete").touch()
    return Packages(root)
