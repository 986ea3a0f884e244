"""The disc that the guest boots from: a kernel, and the program with its libraries at the paths that they have here."""

import lzma
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from emulated_cpu.debian import Packages

GUEST = Path(__file__).parent / "guest"
DISC_MODULES = ("scsi_common", "scsi_mod", "libata", "ata_piix", "cdrom", "sr_mod", "isofs")  # In order of loading.

# The kernel stumbles over Bochs's AMX, so it is hidden from it, though not from programs. So are two features that
# make it slow here: `rep movsb` for short copies, and timed pauses.
HIDDEN_FROM_KERNEL = "clearcpuid=amx_tile,fsrm,waitpkg no5lvl nopku ibt=off"
QUICK_BOOT = "nosmp nokaslr mitigations=off lsm=capability cryptomgr.notests audit=0 init_on_alloc=0"
KERNEL_OPTIONS = f"console=ttyS0,115200 loglevel=1 panic=-1 reboot=triple {HIDDEN_FROM_KERNEL} {QUICK_BOOT}"

ENVIRONMENT = {
    "OMP_WAIT_POLICY": "passive",  # There is one core, which a spinning thread would never give up.
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",  # It serves only the portable kernels, and this spares most of its libraries.
    "GTEST_FAIL_IF_NO_TEST_SELECTED": "1",
    "GTEST_COLOR": "no",
    "GTEST_PRINT_TIME": "0",
    "TMPDIR": "/guest/tmp",
    "LD_PRELOAD": "/guest/amx_permission.so",
}
# What is opened while the program runs, beside a library that it needs.
OPENED_LATER = {
    "libshardtune_engine.so": ("libshardtune_torch.so",),
    "libmkl_core.so*": ("libmkl_avx2.so.*", "libmkl_def.so.*", "libmkl_vml_avx2.so.*", "libmkl_vml_def.so.*"),
}


@dataclass(frozen=True)
class Job:
    program: Path
    arguments: Sequence[str]
    environment: dict[str, str]
    files: Sequence[Path]


def linked_by(file: Path) -> set[Path]:
    listed = subprocess.check_output(["ldd", file], text=True)
    return {file, *(Path(os.path.normpath(path)) for path in re.findall(r"(?:=> |\t)(/.*) \(0x", listed))}


def loaded_by(program: Path) -> set[Path]:
    files = linked_by(program)
    for name, patterns in OPENED_LATER.items():
        for folder in [file.parent for file in files if file.match(name)]:
            files.update(*(linked_by(file) for pattern in patterns for file in folder.glob(pattern)))
    return files


def compile_module(packages: Packages, compiler: Path, module: Path) -> None:
    """The module imports nothing, so it can do without the kernel's build system."""
    headers = [packages.find(f"usr/src/linux-headers-*-{part}") for part in ("common", "cloud-amd64")]
    folders = ("arch/x86/include", "arch/x86/include/generated", "include")
    includes = [f"-I{top / folder / uapi}" for uapi in ("", "uapi") for top in headers for folder in folders]
    includes += [f"-I{headers[1]}/include/generated/uapi", "-include", "linux/kconfig.h"]
    includes += ["-include", "linux/compiler_types.h"]
    flags = "-c -O2 -nostdinc -std=gnu11 -fno-pic -fno-stack-protector -fcf-protection -mcmodel=kernel -mno-red-zone"
    names = ["-D__KERNEL__", "-DMODULE", "-DCC_USING_FENTRY", f'-DKBUILD_MODNAME="{module.stem}"']
    subprocess.check_call([compiler, *flags.split(), *names, *includes, GUEST / "enable_amx.c", "-o", module])


def write_ramdisk(packages: Packages, compiler: Path, folder: Path, ramdisk: Path) -> None:
    (folder / "modules").mkdir(parents=True)
    shutil.copy(packages.root / "usr/bin/busybox", folder)
    shutil.copy(GUEST / "init", folder)
    kernel = packages.find("usr/lib/modules/*/kernel")
    for index, name in enumerate(DISC_MODULES):
        for packed in kernel.rglob(f"{name}.ko.xz"):  # There is none of one that is built in.
            (folder / f"modules/{index}-{name}.ko").write_bytes(lzma.decompress(packed.read_bytes()))
    compile_module(packages, compiler, folder / "modules/enable_amx.ko")
    names = "".join(f"{path.relative_to(folder)}\n" for path in sorted(folder.rglob("*")))
    with ramdisk.open("wb") as archive:
        command: list[str | Path] = [folder / "busybox", "cpio", "-o", "-H", "newc"]
        subprocess.run(command, input=names.encode(), stdout=archive, stderr=subprocess.DEVNULL, cwd=folder, check=True)


def write_boot_files(packages: Packages, folder: Path) -> None:
    shutil.copy(packages.find("boot/vmlinuz-*"), folder / "vmlinuz")
    shutil.copy(packages.root / "usr/lib/ISOLINUX/isolinux.bin", folder)
    shutil.copy(packages.root / "usr/lib/syslinux/modules/bios/ldlinux.c32", folder)
    (folder / "isolinux.cfg").write_text(f"default vmlinuz initrd=initrd {KERNEL_OPTIONS}\n")


def write_job(job: Job, compiler: Path, folder: Path) -> None:
    (folder / "tmp").mkdir(parents=True)
    subprocess.check_call([compiler, "-O2", GUEST / "start.c", "-o", folder / "start"])
    library = folder / "amx_permission.so"
    subprocess.check_call([compiler, "-O2", "-shared", "-fPIC", GUEST / "amx_permission.c", "-ldl", "-o", library])
    (folder / "linked").write_text("".join(f"{file}\n" for file in sorted(linked_by(job.program))))
    variables = [f"{name}={value}" for name, value in (ENVIRONMENT | job.environment).items()]
    command = [str(job.program), *job.arguments]
    (folder / "job").write_text(f"export {shlex.join(variables)}\nexec {shlex.join(command)}\n")


def graft_points(files: Iterable[Path]) -> str:
    escaped = (re.sub(r"[\\=]", r"\\\g<0>", str(file)) for file in sorted(files))
    return "".join(f"{file}={file}\n" for file in escaped)


def write_disc(job: Job, packages: Packages, compiler: Path, disc: Path) -> None:
    """Works in the disc's folder."""
    tree = disc.parent / "tree"
    for name in ("isolinux", "dev", "proc", "sys"):
        (tree / name).mkdir(parents=True)
    write_boot_files(packages, tree / "isolinux")
    write_ramdisk(packages, compiler, disc.parent / "ramdisk", tree / "isolinux/initrd")
    write_job(job, compiler, tree / "guest")
    shutil.copy(packages.root / "usr/bin/busybox", tree / "guest")
    files = loaded_by(job.program) | linked_by(tree / "guest/amx_permission.so") | set(job.files)
    flags = "-quiet -r -D -follow-links -graft-points -path-list - -input-charset iso8859-1"
    boot = "-b isolinux/isolinux.bin -c isolinux/boot.cat -no-emul-boot -boot-load-size 4 -boot-info-table"
    command = [*packages.command("genisoimage"), *flags.split(), *boot.split(), "-o", disc, tree]
    subprocess.run(command, input=graft_points(files), text=True, check=True)
