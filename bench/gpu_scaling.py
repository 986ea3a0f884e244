"""Counts launches, memory and traffic on GPUs without one, and models the time of a step on 8, 64 and 512.

It prints the tables of docs/gpu-scaling.md. The counts are exact. The times follow from the rates below, which are
assumed.
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import null_gpu
from measure import print_header, print_row
from null_gpu import LAUNCHES, METHODS, Call, Trace
from random_weights import MODELS

GPUS_OF_HOST = 8
# For the products alone, and so low as to leave time for attention and the other kernels. An H100's peak is 989e12.
OPERATIONS_PER_SECOND = 500e12
LAUNCH_SECONDS = 6e-6
# Bytes a second, in one direction.
NVLINK = 350e9
NETWORKS = {"At 200 GB/s": 200e9, "At 25 GB/s": 25e9}  # Of a host. The planner assumes the first.
# For each step around a ring.
NVLINK_HOP_SECONDS = 3.4e-6
NETWORK_HOP_SECONDS = 10e-6

OTHER_LAYERS = {
    "Gemma-2-9B (capped)": null_gpu.CAPPED,
    "gpt-oss-20b (sinks, 32 experts)": null_gpu.WITH_SINKS,
    "Qwen3-30B-A3B (128 experts)": MODELS["Qwen3-30B-A3B"],
    "Qwen3.5-0.8B (Gated DeltaNet)": MODELS["Qwen3.5-small"] | {"full_attention_interval": 100},
}


@dataclass(frozen=True)
class Collective:
    """As a ring carries it out."""

    members: int
    members_on_host: int
    laps: int
    whole_bytes: int

    @staticmethod
    def of(call: Call, ranks: int, replicas: int) -> "Collective":
        operation, size = call.name.split()
        members = int(size)
        # A copy's shards are on neighbouring ranks, and so the ranks with the same shard are a copy apart.
        stride = ranks // replicas if operation == "all_reduce" and members == replicas else 1
        on_host = min(members, max(GPUS_OF_HOST // stride, 1))
        return Collective(members, on_host, 2 if operation == "all_reduce" else 1, call.amount)

    @property
    def leaves_host(self) -> bool:
        return self.members > self.members_on_host

    @property
    def sent_bytes(self) -> float:
        """By each GPU."""
        return self.laps * self.whole_bytes * (self.members - 1) / self.members

    @property
    def network_bytes(self) -> float:
        """By each host. A ring leaves it once, but each of its GPUs is in one."""
        return self.sent_bytes * GPUS_OF_HOST / self.members_on_host if self.leaves_host else 0

    def seconds(self, network: float) -> float:
        crossings = self.members // self.members_on_host if self.leaves_host else 0
        latency = self.laps * (crossings * NETWORK_HOP_SECONDS + (self.members - crossings) * NVLINK_HOP_SECONDS)
        return latency + max(self.sent_bytes / NVLINK, self.network_bytes / network)


def compute_seconds(call: Call) -> float:
    return LAUNCH_SECONDS + (call.amount / OPERATIONS_PER_SECOND if call.kind == "matmul" else 0)


def step_seconds(step: Sequence[Call], ranks: int, replicas: int, network: float) -> float:
    """Plays the step's streams and events. Collectives take turns on NVLink or the network, as they were started."""
    ends: dict[object, float] = defaultdict(float)  # Of the work so far on a stream or a link, or before an event.
    host = 0.0
    for call in step:
        stream, event = ("stream", call.stream), ("event", call.amount)
        start = max(ends[stream], host)
        if call.kind == "collective":
            collective = Collective.of(call, ranks, replicas)
            link = "network" if collective.leaves_host else "NVLink"
            ends[stream] = ends[link] = max(start, ends[link]) + collective.seconds(network)
        elif call.kind in LAUNCHES:
            ends[stream] = start + compute_seconds(call)
        elif call.kind == "record":
            ends[event] = start
        elif call.kind == "follow":
            ends[stream] = max(start, ends[event])
        elif call.kind == "wait":
            host = max(start, ends[event])
    return max(ends.values())


def print_launches() -> None:
    print_header("Shape", "Training", "Launches of a layer", "Of those, cuBLAS's", "Host waits in a step")
    cases = [("Llama-3.1-8B", MODELS["Llama-3.1-8B"], method) for method in METHODS]
    cases += [(name, config, "all weights") for name, config in OTHER_LAYERS.items()]
    for name, config, method in cases:
        # Two, since some have a window in every other one.
        layers = null_gpu.launches_of_layers(config, *METHODS[method], layers=2)
        products = sum(number for kernel, number in layers.items() if kernel.startswith("cuBLAS"))
        waits = null_gpu.steps(config, *METHODS[method], *null_gpu.ONE_PASS, gpu=null_gpu.LARGE_GPU).waits
        print_row(name, method, f"{layers.total() // 2:,}", products // 2, waits)


def print_memory() -> None:
    print_header("Model", "Training", "GPUs", "Allocator's peak", "CUDA and NCCL", "Plan", "Plan over their sum")
    for model, method, ranks in null_gpu.MEMORY_CASES:
        trace = null_gpu.steps(MODELS[model], *METHODS[method], ranks=ranks)
        sizes = trace.peak_bytes, trace.plan["device_bytes"]["program"], trace.plan["peak_device_bytes"]
        excess = sizes[2] / (sizes[0] + sizes[1]) - 1
        print_row(model, method, ranks, *(f"{size / 2**30:.1f}" for size in sizes), f"{excess:+.1%}")


def print_scaling(settings: Sequence[str]) -> None:
    counted = ["Launches", "NCCL calls", "GB from a GPU"]
    print_header("Model", "Training", "GPUs", "Layout", *counted, "GB from a host", "Compute", *NETWORKS)
    for model in ("Llama-3.1-8B", "Llama-3.1-70B"):
        for method in ("all weights", "LoRA"):
            for ranks in (8, 64, 512):
                trace = null_gpu.steps(MODELS[model], *METHODS[method], "parallel.offload=none", *settings, ranks=ranks)
                print_row(model, method, ranks, *scaling_cells(trace, ranks))


def scaling_cells(trace: Trace, ranks: int) -> list[object]:
    if trace.plan["peak_device_bytes"] > trace.plan["memory_limit_bytes"]:
        return ["needs offload", *[""] * (5 + len(NETWORKS))]
    layout, step = trace.plan["layout"], trace.step
    replicas = int(layout["parallel.replicas"])
    words = [layout["parallel.sharding"]] + [f"{replicas} replicas"] * (replicas > 1)
    layers = layout["train.recomputed_layers"]
    words += ["recomputed" if layers == "auto" else f"{layers} layers recomputed"] * (
        layout["train.recompute"] == "true"
    )
    collectives = [Collective.of(call, ranks, replicas) for call in step if call.kind == "collective"]
    compute = sum(compute_seconds(call) for call in step if call.kind in LAUNCHES)
    times = [step_seconds(step, ranks, replicas, network) for network in NETWORKS.values()]
    return [
        ", ".join(words),
        f"{null_gpu.launches(step).total():,}",
        len(collectives),
        f"{sum(one.sent_bytes for one in collectives) / 1e9:.1f}",
        f"{sum(one.network_bytes for one in collectives) / 1e9:.1f}",
        f"{compute:.2f} s",
        *(f"{seconds:.2f} s ({min(compute / seconds, 1):.0%})" for seconds in times),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for the runs of the last table")
    options = parser.parse_args()
    print("Counted: a layer, forward and backward\n")
    print_launches()
    print("\nCounted: device memory in GiB\n")
    print_memory()
    print("\nTraffic is counted, and times are modelled: one step\n")
    print_scaling(options.settings)


if __name__ == "__main__":
    main()
