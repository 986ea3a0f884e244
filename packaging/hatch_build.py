"""The hooks through which pip builds the wheel: which PyTorch it is for, and what it holds beside the package."""

import json
import re
import site
import subprocess
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.wheel import WheelBuilderConfig
from hatchling.metadata.plugin.interface import MetadataHookInterface

ROOT = Path(__file__).resolve().parents[1]


def stated(file: str, pattern: str) -> str:
    (value,) = re.findall(pattern, (ROOT / file).read_text())
    return str(value)


def numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in version.split(".")[:2])


USUAL_TORCH = stated("envs/wheel.yml", r"torch==([\d.]+)\.\*")
OLDEST_TORCH = stated("packaging/wheel.sh", r"OLDEST_TORCH=(\S+)")
ARROW = stated("environment.yml", r"libarrow=([\d.]+)\.\*")
GLIBC = stated("run", r"OLDEST_GLIBC=(\S+)")


def torch_version() -> str:
    """That of the Python that pip runs in, so that installing does not replace it. pip hides it from `import`."""
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    for torch in distributions(name="torch", path=user + site.getsitepackages()):
        if numbers(torch.version) >= numbers(OLDEST_TORCH):
            return ".".join(map(str, numbers(torch.version)))
    return USUAL_TORCH


class Pins(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        torch = torch_version()
        version = stated("CMakeLists.txt", r"project\(shardtune VERSION (\S+)")
        metadata["version"] = version if torch == USUAL_TORCH else f"{version}+torch{torch}"
        # The C++ interface of each changes from one such version to the next.
        metadata["dependencies"] = [f"torch=={torch}.*", f"pyarrow=={ARROW}.*"]


class Program(BuildHookInterface[WheelBuilderConfig]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise SystemExit("shardtune has no editable install, as the package holds a compiled program; leave out -e")
        command = [str(ROOT / "run"), "wheel-contents", torch_version()]
        built = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        if built.returncode != 0:
            raise SystemExit("cannot build shardtune; see the messages above")
        contents = Path(built.stdout.strip())
        arrow = json.loads((contents / "lib/built-for.json").read_text())["pyarrow"]["version"]
        if arrow != ARROW:
            raise SystemExit(f"the build took Arrow {arrow}, but the wheel would ask for pyarrow {ARROW}")
        build_data["force_include"][str(contents)] = "shardtune"
        # The package calls the program, and has no extension module.
        build_data["tag"] = f"py3-none-manylinux_{GLIBC.replace('.', '_')}_x86_64"
        build_data["pure_python"] = False
