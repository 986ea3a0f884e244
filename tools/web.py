"""The commands that check and format the studio's page. Biome's settings are in biome.json."""

import shutil
from pathlib import Path

from sources import ROOT

BIOME_OPTIONS = [f"--config-path={ROOT / 'biome.json'}", "--error-on-warnings", "--max-diagnostics=none"]
CHECK = ["biome", "check", *BIOME_OPTIONS]
FORMAT = ["biome", "check", "--write", "--linter-enabled=false", *BIOME_OPTIONS]


def type_check() -> list[str]:
    """conda-forge's tsc finds its own files only through CONDA_PREFIX, which nothing here sets."""
    prefix = Path(shutil.which("tsc") or "/bin/tsc").parents[1]
    language = ["--target", "es2024", "--module", "es2022", "--lib", "es2024,dom,dom.iterable"]
    return ["env", f"CONDA_PREFIX={prefix}", "tsc", "--noEmit", "--allowJs", "--checkJs", "--strict", *language]
