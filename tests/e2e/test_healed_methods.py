"""A replica that is healed gets all that each adapter and optimizer keeps, and the run stays the one-rank run."""

import pytest
from methods import moved_adapter
from reference import load_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# PEFT's settings, or None for no adapter, and the recipe's. The embedding and the head are large enough for 8 bits.
METHODS = {
    "qlora-dora-8-bit": (
        {"use_dora": True, "lora_dropout": 0.2, "modules_to_save": ["lm_head"]},
        ["lora.quantize=nf4", "optimizer.name=adamw_8bit", "train.neftune=5"],
    ),
    "sgd-frozen-second-rate": (
        None,
        ["optimizer.name=sgd", "optimizer.lr=0.1", "optimizer.second_lr=0.01", "optimizer.second_lr_for=mlp"]
        + ["train.freeze=[embed_tokens,layers.0.self_attn]"],
    ),
}


@pytest.mark.parametrize("method", METHODS)
def test_a_join_and_a_death(cluster, tmp_path, method):
    peft, settings = METHODS[method]
    adapter = moved_adapter(tmp_path / "start", load_model(cluster.model), **peft) if peft else None
    cluster.set(f"lora.init={adapter or 'none'}", "checkpoint.every=0", *settings)
    layout = ["--nproc", 2, "parallel.sharding=optim_grads_params"]
    (a,) = cluster.start("a", *layout, faults={"a": ["hold:update:2", "kill:reduce:5"]})
    b = cluster.replica("b", *layout, "parallel.offload=disk")
    cluster.let_in(b, a)
    b.process.ends()
    assert [line["step"] for line in b.events("heal")] == [2]
    assert [line["replicas"] for line in b.metrics()] == [2, 2, 1, 1]
    cluster.assert_equals_one_rank(b, a.metrics() + b.metrics(), start=adapter)
