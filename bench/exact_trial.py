"""One recipe on a tiny model, trained on any layout or under faults, to compare the bits. The tests use it too."""

import functools
import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cluster import Cluster, RunFiles, wait_until
from measure import PROGRAM, write_lines
from random_data import token_rows
from random_weights import MODELS, write_base

STRATEGIES = ["no_shard", "optim", "optim_grads", "optim_grads_params"]
SMALL = {"num_hidden_layers": 2, "hidden_size": 48, "intermediate_size": 56, "vocab_size": 200}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
FEW_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
# What a layout may have beside its ranks and strategy.
CONTROLS = [
    [],
    ["parallel.offload=disk", "train.recompute=true"],
    ["parallel.overlap=false", "parallel.bucket_size=1024", "train.recomputed_layers=1"],
    ["parallel.offload=cpu", "parallel.fuse_grad_accumulation=false"],
    ["parallel.offload_activations=disk", "parallel.reshard_after_forward=false"],
]


@dataclass(frozen=True)
class Method:
    lora: bool
    precision: str
    experts: bool

    def __str__(self) -> str:
        return f"{'LoRA' if self.lora else 'full'}-{self.precision}-{'experts' if self.experts else 'dense'}"


METHODS = [Method(*choice) for choice in itertools.product([False, True], ["fp32", "bf16"], [False, True])]


@dataclass(frozen=True)
class Layout:
    ranks: int = 1
    strategy: str = "no_shard"
    copies: int = 1
    threads: int = 1
    controls: Sequence[str] = ()

    @property
    def words(self) -> list[str]:
        sharding = [f"parallel.sharding={self.strategy}", f"parallel.replicas={self.copies}"]
        return [f"--nproc={self.ranks}", *sharding, *self.controls]


def layouts(turn: int) -> list[Layout]:
    """1 to 4 ranks in every strategy, and hybrid sharding. Each turn gives them other controls and threads."""
    shapes = [(1, "no_shard", 1), *itertools.product([2, 3, 4], STRATEGIES, [1])]
    shapes += [(4, strategy, 2) for strategy in STRATEGIES[1:]]
    threads = [3, *(2 if (index + turn) % 3 == 0 else 1 for index in range(1, len(shapes)))]
    controls = itertools.islice(itertools.cycle(CONTROLS), turn + 1, None)
    return [Layout(*shape, count, words) for shape, count, words in zip(shapes, threads, controls, strict=False)]


@dataclass(frozen=True)
class Outcome:
    """All that must agree."""

    steps: list[tuple[float, float, str | None]]  # The loss, the gradient's norm and the weights' hash.
    result: str  # The hash of its file.

    @classmethod
    def of(cls, run: RunFiles) -> "Outcome":
        steps = [(line["loss"], line["grad_norm"], line.get("weights_hash")) for line in run.metrics()]
        return cls(steps, run.result_hash())


class Trial(Cluster):
    """A step has about six micro-batches. Clipping, dropout and the balancing loss are on wherever they can be."""

    def __init__(self, folder: Path, method: Method, steps: int) -> None:
        folder.mkdir(exist_ok=True)
        config = MODELS["Qwen3-30B-A3B"] | FEW_EXPERTS if method.experts else MODELS["SmolLM2-135M"]
        model = write_base(folder / "base", config | SMALL)
        data = write_lines(folder / "rows.jsonl", token_rows(SMALL["vocab_size"], 24, 2, 40))
        recipe = [f"model={model}", f"data.train={data}", f"train.steps={steps}", "train.batch=8", "train.exact=true"]
        recipe += ["train.micro_batch_tokens=40", f"train.precision={method.precision}", "train.clip=0.05"]
        recipe += ["optimizer.lr=1e-3", "train.save_dtype=fp32", "checkpoint.every=0"]
        recipe += ["lora.rank=4", "lora.dropout=0.1"] if method.lora else []
        recipe += ["objective.router_weight=0.01"] if method.experts else []
        super().__init__(folder, recipe)
        self.steps = steps

    def new_run(self) -> RunFiles:
        return RunFiles(self.folder / f"run-{len(self.processes)}")

    def finish(self, run: RunFiles, threads: int, *words: str) -> Outcome:
        command = [PROGRAM, "train", *self.recipe, f"output={run.output}", *words]
        # There are more threads than cores, and one that spins would keep the others waiting.
        variables = {"SHARDTUNE_DRILL": run.drill, "OMP_NUM_THREADS": threads, "OMP_WAIT_POLICY": "passive"}
        self.run("train", command, variables).ends()
        return Outcome.of(run)

    def on(self, layout: Layout, *words: str) -> Outcome:
        return self.finish(self.new_run(), layout.threads, *layout.words, *words)

    def fault_steps(self, count: int, generator: random.Random) -> list[int]:
        """One in each of so many stretches, with room after it to recover."""
        stretch = self.steps // count
        return [index * stretch + generator.randint(2, stretch - 3) for index in range(count)]

    def with_restarts(self, generator: random.Random) -> Outcome:
        """Four ranks lose one three times, and each time go on from a checkpoint with one fewer."""
        run = self.new_run()
        for lost, step in enumerate(self.fault_steps(3, generator)):
            run.arm(f"kill:{generator.choice(['forward', 'update', 'save'])}:{step}:{3 - lost}")
        words = ["--nproc=1:4", "--max-restarts=3", f"parallel.sharding={generator.choice(STRATEGIES)}"]
        outcome = self.finish(run, 1, *words, f"checkpoint.every={max(self.steps // 30, 2)}")
        assert [line["ranks"] for line in run.events("restart")] == [3, 2, 1]
        return outcome

    def with_replicas(self, faults: int, generator: random.Random) -> Outcome:
        """One of two replicas is killed again and again, and comes back each time with other ranks or sharding."""
        self.url = ""
        lighthouse = self.start_lighthouse("--start_replicas", 2)
        name = f"replica-{len(self.processes)}"
        survivor = self.replica(f"{name}-a", "--nproc=2", f"parallel.sharding={generator.choice(STRATEGIES)}")
        steps = self.fault_steps(faults, generator)
        for death in steps:
            survivor.arm(f"hold:update:{death + 2}")
        survivor.start()
        for step in [*steps, None]:
            layout = Layout(generator.randint(1, 3), generator.choice(STRATEGIES))
            victim = self.replica(f"{name}-b", *layout.words)
            if step:
                phase = generator.choice(["forward", "reduce", "vote", "verdict"])
                victim.arm(f"kill:{phase}:{step}:{generator.randrange(layout.ranks)}")
            victim.start()
            if step != steps[0]:
                wait_until(functools.partial(self.is_asking, victim))
                survivor.release()
            if step:
                wait_until(survivor.is_held)
                victim.process.kill()
        for replica in (survivor, victim):
            replica.process.ends()
        lighthouse.kill()
        assert {line["replicas"] for line in survivor.metrics()} == {1, 2}
        assert victim.result_hash() == survivor.result_hash()
        return Outcome.of(survivor)
