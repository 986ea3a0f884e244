import re
import subprocess
import sys

from harness import ROOT, shared


def test_the_benchmark_prints_both_sides():
    """On a model too small for the figures to mean anything."""
    shared("peer/train.py")
    small = ["num_hidden_layers=1", "hidden_size=72", "intermediate_size=64", "vocab_size=512"]
    arguments = ["--rounds", "1", "--work", "lora", "--precision", "fp32", "--config", *small]
    table = subprocess.run([sys.executable, ROOT / "bench/compare.py", *arguments], capture_output=True, text=True)
    assert table.returncode == 0, table.stderr
    assert re.search(r"\| LoRA .* \| fp32 (\| [\d,]+ tokens/s, [\d,]+ MiB ){2}\| [\d.]+x", table.stdout)
