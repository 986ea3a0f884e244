"""The settings of the PyTorch baseline, and trials that find its fastest."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

# Without these instructions, bf16 is several times slower than fp32 on both sides.
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@dataclass(frozen=True)
class Baseline:
    precision: str
    compiled: bool
    attention: str = "sdpa"
    experts: str | None = None
    rows: Literal["padded", "packed", "row-by-row"] = "padded"
    recompute: bool = False
    keep_heap: bool = False

    def __str__(self) -> str:
        words = [self.precision, "compiled" if self.compiled else "eager"]
        words += [f"{self.attention} attention"] * (self.attention != "sdpa")
        words += [f"{self.experts} experts"] * bool(self.experts)
        words += ["keeping its heap"] * self.keep_heap
        words += [self.rows.replace("-", " ")] * (self.rows != "padded")
        return ", ".join(words + ["recomputing"] * self.recompute)

    @property
    def flags(self) -> list[str]:
        flags = [f"--precision={self.precision}", f"--attention={self.attention}", f"--rows={self.rows}"]
        flags += [f"--experts={self.experts}"] * bool(self.experts) + ["--compile"] * self.compiled
        return flags + ["--keep-heap"] * self.keep_heap + ["--recompute"] * self.recompute


# What may be changed in the baseline, which starts with SDPA, grouped_mm, padded batches and all activations kept.
CHANGES: dict[str, dict[str, Any]] = {
    "eager-experts": {"experts": "eager"},
    "batched-experts": {"experts": "batched_mm"},
    "eager-attention": {"attention": "eager"},
    "packed": {"rows": "packed", "attention": "sdpa"},
    "row-by-row": {"rows": "row-by-row"},
    "recompute": {"recompute": True},
    "keep-heap": {"keep_heap": True},
    "bf16": {"precision": "bf16"},
}


def fastest(baselines: list[Baseline], changes: list[str], measure_speed: Callable[[Baseline], float]) -> Baseline:
    """Tries each change in turn on the first baseline, and gives those that helped to the others too."""
    speed_of = functools.cache(measure_speed)
    for change in changes:
        changed = list(dict.fromkeys(replace(baseline, **CHANGES[change]) for baseline in baselines))
        if speed_of(baselines[0]) < speed_of(changed[0]):
            baselines = changed
    if len(baselines) == 1:
        return baselines[0]
    # A tie within the noise goes to the compiled one, which is seldom the slower.
    return max(baselines, key=lambda baseline: speed_of(baseline) * (1.1 if baseline.compiled else 1))
