"""`merge` on experts, wrappers and quantised releases, against PEFT's own as transformers loads the result."""

import functools
import json
import shutil
import warnings

import pytest
import torch
from adapters import assert_matches, config_of, contents_of, edit_tensors, logits_of, stored_tensors
from families import load_eager, make_family
from footprint import measured, write_header
from harness import session_folder, shardtune
from mock_hub import TOKEN
from peft import LoraConfig, PeftModel, get_peft_model
from reference import TINY, edit_json, save_model, train
from releases import RELEASES, make_release
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from writable_hub import WritableHub

UP, DOWN = "experts.gate_up_proj", "experts.down_proj"
STACKS = {"target_modules": [], "target_parameters": [UP, DOWN]}
ATTENTION = {"target_modules": r".*\.layers\.\d+\.self_attn\.(q|v)_proj"}
ADAPTER_FILE = "adapter_model.safetensors"


def rename(folder, *changes, file="model.safetensors"):
    def change(tensors):
        for old, new in changes:
            names = [name for name in tensors if old in name]
            assert names, old
            tensors.update({name.replace(old, new): tensors.pop(name) for name in names})

    edit_tensors(folder / file, change)


def fused(folder):
    """As transformers holds it in memory."""
    save_file({n: t.clone() for n, t in load_eager(folder).state_dict().items()}, folder / "model.safetensors")


def turned(folder):
    """As Qwen3-VL was published."""
    fused(folder)
    edit_tensors(
        folder / "model.safetensors",
        lambda all: all.update({n: t.mT.contiguous() for n, t in all.items() if n.endswith((UP, DOWN))}),
    )


def as_transformers_4_saved_it(folder):
    names = stored_tensors(folder)
    if not any("vision_model" in name for name in names):
        rename(folder, ("vision_tower.", "vision_tower.vision_model."))
    assert "language_model.model.embed_tokens.weight" in names


# A family, its sizes, and what is done to its files. Shardtune cannot train the last three.
BASES = {
    "apart": ("qwen3_moe", {}, None),
    "fused": ("qwen3_moe", {}, fused),
    "turned": ("qwen3_vl_moe", {}, turned),
    "square": ("granitemoe", {"intermediate_size": 18}, None),
    "square and transposed": ("gpt_oss", {"intermediate_size": 36}, None),
    "fused mixtral": ("mixtral", {}, fused),
    "old gemma3": ("gemma3", {"tie_word_embeddings": True}, as_transformers_4_saved_it),
    "olmoe": (None, {"num_experts": 3, "num_experts_per_tok": 2, "eos_token_id": 2}, None),
    "minimax_m2": (None, {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8}, None),
    "llama4_text": (None, {"num_local_experts": 3, "head_dim": 8, "intermediate_size": 36}, None),
}


@functools.cache
def base_of(name):
    family, sizes, change = BASES.get(name, (name, {}, None))
    folder = session_folder(f"merge base {name}")
    if family is None:
        torch.manual_seed(0)
        config = AutoConfig.for_model(name, **TINY | sizes)
        return save_model(AutoModelForCausalLM.from_config(config), folder, torch.float32, None)
    make_family(folder, family, **sizes)
    if change:
        change(folder)
    return folder


def adapt(folder, model, grown=False, **settings):
    """Saves an adapter in which every trainable value has moved, and returns its model."""
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
        with torch.no_grad():
            for weight in model.parameters():
                if weight.requires_grad:
                    weight.add_(0.05 * torch.randn_like(weight))
        # PEFT does not notice that a wrapper has been resized.
        model.save_pretrained(folder, save_embedding_layers=grown or "auto")
    return model.eval()


def merge(base, folder, *options):
    """Merges folder/adapter, and checks that the result has the base's names and shapes."""
    assert "warning" not in shardtune("merge", base, folder / "adapter", folder / "out", *options).stderr
    shapes = [{name: tensor.shape for name, tensor in stored_tensors(own).items()} for own in (base, folder / "out")]
    assert shapes[0] == shapes[1]
    return folder / "out"


def assert_loads_as(folder, model, kind=None):
    assert_matches(load_eager(folder, kind).state_dict(), model.state_dict())


KINDS = {
    "a tensor for each expert": ("apart", STACKS),
    "fused": ("fused", STACKS | {"use_rslora": True}),
    "turned": ("turned", STACKS),
    "only the first stack": ("apart", STACKS | {"target_parameters": [UP]}),
    "only the last stack": ("turned", STACKS | {"target_parameters": [DOWN]}),
    "patterns": ("apart", STACKS | {"rank_pattern": {f"2.mlp.{DOWN}": 3}, "alpha_pattern": {"gate_up_proj": 11}}),
    "all-linear, with routers": ("apart", {"target_modules": "all-linear"}),
    "other names": ("mixtral", {"target_modules": "all-linear"}),
    "square": ("square", STACKS | {"target_parameters": [UP, "router.weight"]}),
    "square and transposed": ("square and transposed", STACKS | {"target_parameters": [DOWN]}),
    "biases": ("gpt_oss", {"target_parameters": [UP, DOWN, f"{UP}_bias", "router.weight"], "bias": "all"} | ATTENTION),
    "ungated": ("nemotron_h", STACKS | {"target_parameters": ["experts.up_proj", DOWN]} | ATTENTION),
    "saved experts": ("mixtral", ATTENTION | {"modules_to_save": ["experts", "gate"]}),
    "saved experts, turned": ("turned", ATTENTION | {"modules_to_save": ["experts"]}),
    "no family": ("olmoe", {"target_modules": "all-linear"}),
    "no family, other names": ("minimax_m2", STACKS),
    "no family, fused": ("llama4_text", STACKS),
    "a tower": ("old gemma3", ATTENTION),
    "mica": ("qwen3", ATTENTION | {"init_lora_weights": "mica"}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_pefts_weights(tmp_path, kind):
    name, settings = KINDS[kind]
    base = base_of(name)
    trained = adapt(tmp_path / "adapter", load_eager(base), **settings)
    assert_loads_as(merge(base, tmp_path), trained.merge_and_unload())


def test_a_narrow_adapter_on_narrow_stacks_is_rounded_without_bias(tmp_path):
    base = make_family(tmp_path / "base", "gpt_oss", torch.bfloat16, intermediate_size=300)
    adapt(tmp_path / "adapter", load_eager(base), **STACKS)
    edit_tensors(tmp_path / "adapter" / ADAPTER_FILE, lambda all: all.update({n: t.half() for n, t in all.items()}))
    wanted = PeftModel.from_pretrained(load_eager(base), tmp_path / "adapter").merge_and_unload()
    merged = stored_tensors(merge(base, tmp_path))
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
    assert_matches(merged, wanted.state_dict())


@pytest.mark.parametrize("name", ["apart", "square"])
def test_factors_from_a_peft_that_took_every_stack_as_transposed(tmp_path, name):
    base = base_of(name)
    trained = adapt(tmp_path / "adapter", load_eager(base), **STACKS)

    def exchange(tensors):
        for a in [name for name in tensors if "lora_A" in name]:
            b = a.replace("lora_A", "lora_B")
            by_expert = tensors[a].unflatten(0, (-1, 4)), tensors[b].unflatten(1, (4, -1))
            tensors[a] = by_expert[1].permute(2, 1, 0).flatten(0, 1).contiguous()
            tensors[b] = by_expert[0].permute(2, 1, 0).flatten(1).contiguous()

    edit_tensors(tmp_path / "adapter" / ADAPTER_FILE, exchange)
    assert_loads_as(merge(base, tmp_path), trained.merge_and_unload())


def adapt_each_expert(folder, model, block, modules):
    """Writes an adapter as transformers 4 had them, and adds it to `model`. A None leaves that module out."""
    torch.manual_seed(1)
    factors = {}
    for path, experts in model.named_modules():
        if not path.endswith(".experts"):
            continue
        up, down = experts.gate_up_proj.data, experts.down_proj.data
        weights = (up.mT[:, ::2], up.mT[:, 1::2], down.mT) if experts.is_transposed else (*up.chunk(2, 1), down)
        for module, stack in zip(modules, weights, strict=True):
            for expert, weight in enumerate(stack if module else []):
                name = f"base_model.model.{path.replace('mlp', block)}.{expert}.{module}"
                a = factors[f"{name}.lora_A.weight"] = 0.1 * torch.randn(4, weight.shape[1])
                b = factors[f"{name}.lora_B.weight"] = 0.1 * torch.randn(weight.shape[0], 4)
                weight += 1.5 * b @ a
    LoraConfig(r=4, lora_alpha=6, target_modules=[module for module in modules if module]).save_pretrained(folder)
    save_file(factors, folder / ADAPTER_FILE)


QWEN_MODULES = ("gate_proj", "up_proj", "down_proj")


@pytest.mark.parametrize(
    ("name", "block", "modules"),
    [
        ("apart", "mlp", QWEN_MODULES),
        ("fused", "mlp", (None, "up_proj", None)),
        ("fused mixtral", "block_sparse_moe", ("w1", "w3", "w2")),
        ("turned", "mlp", QWEN_MODULES),
        ("turned", "mlp", (None, "up_proj", None)),
        ("square and transposed", "mlp", QWEN_MODULES),
    ],
)
def test_an_adapter_with_modules_for_each_expert(tmp_path, name, block, modules):
    base = base_of(name)
    model = load_eager(base)
    adapt_each_expert(tmp_path / "adapter", model, block, modules)
    assert_loads_as(merge(base, tmp_path), model)
    if "mixtral" in name:
        assert_loads_as(
            tmp_path / "out", PeftModel.from_pretrained(load_eager(base), tmp_path / "adapter").merge_and_unload()
        )


def without(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]


def cut(part, rows, cols):
    return lambda all: all.update({n: t[:rows, :cols].contiguous() for n, t in all.items() if part in n})


@pytest.mark.parametrize(
    ("settings", "change", "named"),
    [
        ({"target_parameters": [DOWN]}, None, "`target_parameters` names no experts for it"),
        ({"r": 2}, None, "has the shape [4, 21] for each expert, but `r` and `rank_pattern` give it the rank 2"),
        ({}, without("base_layer"), f"no lora_A for model.layers.0.mlp.{UP}"),
        ({}, without("layers.2"), f"no lora_A for model.layers.2.mlp.{DOWN}"),
        ({}, without("base_layer.lora_B"), f"no lora_B for model.layers.0.mlp.{UP}"),
        ({}, cut("lora_A", 23, None), "does not fit the 6 experts of [36, 21]"),
        ({}, cut("lora_B", 30, None), "does not fit the 6 experts of [36, 21]"),
        ({}, cut("lora_B", None, 18), "lora_B.weight has the shape [36, 18], which does not fit"),
    ],
)
def test_factors_that_do_not_fit_the_experts_are_named(tmp_path, settings, change, named):
    adapt(tmp_path, load_eager(base_of("apart")), **STACKS)
    edit_json(tmp_path / "adapter_config.json", **settings)
    edit_tensors(tmp_path / ADAPTER_FILE, change or len)
    assert named in shardtune("merge", base_of("apart"), tmp_path, tmp_path / "out", status=2).stderr


def test_tensors_that_transformers_does_not_load_need_no_factors(tmp_path):
    """GLM's last layer predicts a second token."""
    base = make_family(tmp_path / "base", "glm4_moe", num_hidden_layers=3)
    edit_json(base / "config.json", num_hidden_layers=2)
    adapt(tmp_path / "adapter", AutoModelForCausalLM.from_pretrained(base), target_modules="all-linear")
    before, after = stored_tensors(base), stored_tensors(merge(base, tmp_path))
    assert all(after[name].equal(before[name]) for name in before if "layers.2." in name)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_of_many_tiles_whose_b_is_not_held_whole(tmp_path, transposed):
    torch.manual_seed(0)
    a, b = torch.randn(10, 64, 20), torch.randn(8192, 64, 10)
    change = torch.einsum("ore,eri->eio" if transposed else "ore,eri->eoi", b, a) / 8
    stack = torch.randn(change.shape)
    shutil.copyfile(base_of("apart") / "config.json", tmp_path / "config.json")
    save_file({DOWN: stack}, tmp_path / "model.safetensors")
    LoraConfig(r=64, lora_alpha=8, target_parameters=[DOWN]).save_pretrained(tmp_path)
    save_file(
        {"experts.lora_A.weight": a.flatten(0, 1), "experts.lora_B.weight": b.flatten(1)}, tmp_path / ADAPTER_FILE
    )
    shardtune("merge", tmp_path, tmp_path, tmp_path / "out")
    assert_matches(stored_tensors(tmp_path / "out"), {DOWN: stack + change})


def test_memory_does_not_grow_with_the_experts(tmp_path):
    def write(file, shapes):
        header, end = {}, 0
        for name, shape in shapes.items():
            start, end = end, end + 2 * torch.Size(shape).numel()
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        write_header(file, json.dumps(header).encode(), end)

    peaks = []
    for experts in (64, 192):
        folder = tmp_path / str(experts)
        shutil.copytree(base_of("apart"), folder)
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 64} | STACKS))
        write(folder / "model.safetensors", {DOWN: [experts, 8192, 16]})
        factors = {"experts.lora_A.weight": [64 * experts, 16], "experts.lora_B.weight": [8192, 64 * experts]}
        write(folder / ADAPTER_FILE, factors)
        peaks.append(measured("merge", folder, folder, folder / "out")[1])
        shutil.rmtree(folder)
    assert peaks[1] < peaks[0] + 48  # B has grown by 128 MiB, and the stack by 32.


def test_an_adapter_for_the_text_model_alone_gives_the_whole_model_again(tmp_path):
    base = make_family(tmp_path / "base", "qwen3_5_moe", torch.bfloat16)
    processors = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"]
    for name in processors:
        (base / name).write_text(json.dumps({"name": name}))
    text_model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, experts_implementation="eager")
    trained = adapt(
        tmp_path / "adapter", text_model, **STACKS | {"target_modules": ["q_proj", "in_proj_qkv", "lm_head"]}
    )
    assert not any("language_model" in name for name in stored_tensors(tmp_path / "adapter"))
    out = merge(base, tmp_path)
    merged = AutoModelForCausalLM.from_pretrained(out, dtype=torch.bfloat16)
    assert_matches(merged.state_dict(), trained.merge_and_unload().state_dict())
    before, after = stored_tensors(base), stored_tensors(out)
    tower = [name for name in before if "visual" in name]
    assert tower and all(after[name].view(torch.int16).equal(before[name].view(torch.int16)) for name in tower)
    assert all((out / name).read_bytes() == (base / name).read_bytes() for name in processors)
    with WritableHub(tmp_path / "home") as hub:
        push = ["push", tmp_path / "adapter", "me/model", "--merge", "--base", base]
        shardtune(*push, env=hub.environment(HF_TOKEN=TOKEN))
        assert hub.files("me/model") == contents_of(out)


def test_an_adapter_with_older_names_than_its_base(tmp_path):
    base = shutil.copytree(base_of("gemma3"), tmp_path / "base")
    fused(base)
    trained = adapt(tmp_path / "adapter", load_eager(base), **ATTENTION)
    older = [("model.language_model.", "language_model.model."), ("model.vision_tower.", "vision_tower.vision_model.")]
    rename(
        tmp_path / "adapter", *((f"base_model.model.{a}", f"base_model.model.{b}") for a, b in older), file=ADAPTER_FILE
    )
    assert_loads_as(merge(base, tmp_path), trained.merge_and_unload())


VOCABULARIES = {
    "token rows": ("old gemma3", None, {"trainable_token_indices": [5, 300]}, True),
    "grown, kept tied": ("qwen3_5", 310, {"trainable_token_indices": [5, 309]}, True),
    "grown and saved": ("qwen3_vl", 310, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "untied": ("old gemma3", None, {"modules_to_save": ["lm_head"]}, False),
    "a second table": ("gemma4_text", 310, {"modules_to_save": ["embed_tokens_per_layer"]}, True),
}


@pytest.mark.parametrize("kind", VOCABULARIES)
def test_the_vocabulary_inside_a_wrapper(tmp_path, kind):
    name, vocabulary, settings, tied = VOCABULARIES[kind]
    base = base_of(name)
    if name == "gemma4_text":
        base = make_family(tmp_path / "base", name, vocab_size_per_layer_input=TINY["vocab_size"])
    model = load_eager(base)
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    trained = adapt(tmp_path / "adapter", model, bool(vocabulary), **ATTENTION | settings)
    shardtune("merge", base, tmp_path / "adapter", tmp_path / "out")
    merged = load_eager(tmp_path / "out").eval()
    assert merged.config.get_text_config().vocab_size == (vocabulary or TINY["vocab_size"])
    assert (merged.lm_head.weight is merged.get_input_embeddings().weight) == tied
    torch.testing.assert_close(logits_of(merged), logits_of(trained), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["old gemma3", "qwen3_5"])
def test_a_score_head_on_a_wrapper(tmp_path, name):
    kind = AutoModelForSequenceClassification
    model = kind.from_pretrained(base_of(name), num_labels=3, attn_implementation="eager")
    trained = adapt(tmp_path / "adapter", model, task_type="SEQ_CLS", **ATTENTION)
    shardtune("merge", base_of(name), tmp_path / "adapter", tmp_path / "out")
    torch.testing.assert_close(
        logits_of(load_eager(tmp_path / "out", kind).eval()), logits_of(trained), atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("kind", [["lora.rank=2"], ["train.save_dtype=bf16"]], ids=["lora", "all weights"])
def test_a_checkpoint_of_a_wrapper_with_experts_exports_as_its_result(token_file, tmp_path, kind):
    base = make_family(tmp_path / "base", "qwen3_5_moe", vocab_size=2048)
    (base / "preprocessor_config.json").write_text("{}")
    run = train(base, token_file, tmp_path / "run", *kind, "train.batch=2", "train.steps=2", "checkpoint.every=2")
    for source, out in (("run", "result"), ("run/checkpoints/step-2", "early")):
        shardtune("export", tmp_path / source, tmp_path / out)
        assert (tmp_path / out / "preprocessor_config.json").read_text() == "{}"
    result = stored_tensors(tmp_path / "result")
    early = stored_tensors(tmp_path / "early")
    assert {name: tensor.dtype for name, tensor in early.items()} == {name: t.dtype for name, t in result.items()}
    tower = {name: tensor for name, tensor in stored_tensors(base).items() if "visual" in name}
    torch.testing.assert_close({name: early[name] for name in tower}, tower, atol=0, rtol=0)
    torch.testing.assert_close(early, result, atol=0, rtol=0)
    if "lora.rank=2" in kind:
        assert_loads_as(tmp_path / "early", PeftModel.from_pretrained(load_eager(base), run.folder).merge_and_unload())
    else:
        torch.testing.assert_close(result, stored_tensors(run.folder), atol=0, rtol=0)
        shardtune("export", tmp_path / "run/checkpoints/step-2", tmp_path / "exact", "--dtype", "fp32")
        assert_matches(result, stored_tensors(tmp_path / "exact"))
        shardtune("export", tmp_path / "run", tmp_path / "masters", "--dtype", "fp32")
        torch.testing.assert_close(
            stored_tensors(tmp_path / "masters"), stored_tensors(tmp_path / "exact"), atol=0, rtol=0
        )


def test_what_the_model_needs_in_fp32_stays_so(tmp_path):
    shardtune("export", base_of("glm4_moe"), tmp_path / "out", "--dtype", "bf16")
    kept = {name for name, tensor in stored_tensors(tmp_path / "out").items() if tensor.dtype == torch.float32}
    assert kept == {"model.layers.1.mlp.gate.weight", "model.layers.1.mlp.gate.e_score_correction_bias"}


@pytest.mark.parametrize("kind", [kind for kind in RELEASES if "small" not in kind])
def test_a_quantised_release_is_decoded(tmp_path, kind):
    coded, plain = make_release(tmp_path, kind)
    stored, decoded = stored_tensors(coded), stored_tensors(plain)
    was_coded = {name for name in decoded if name not in stored or stored[name].dtype != torch.float32}
    shardtune("export", coded, tmp_path / "exported")
    exported = {name: tensor.bfloat16() if name in was_coded else tensor for name, tensor in decoded.items()}
    torch.testing.assert_close(stored_tensors(tmp_path / "exported"), exported, atol=0, rtol=0)

    trained = adapt(tmp_path / "adapter", load_eager(plain), **ATTENTION | ({} if "tensor" in kind else STACKS))
    trained.merge_and_unload().save_pretrained(tmp_path / "wanted")
    wanted = stored_tensors(tmp_path / "wanted")
    adapted = {name for name in was_coded if not wanted[name].equal(decoded[name])}
    for out, options, dtype in (("own", [], torch.bfloat16), ("wide", ["--dtype", "fp32"], torch.float32)):
        shardtune("merge", coded, tmp_path / "adapter", tmp_path / out, *options)
        merged = stored_tensors(tmp_path / out)
        assert {merged[name].dtype for name in was_coded} == {dtype}
        assert all(merged.pop(name).equal(decoded[name].to(dtype)) for name in was_coded - adapted)
        assert_matches(merged, wanted)
        assert "quantization_config" not in config_of(tmp_path / out)
    load_eager(tmp_path / "own")


def test_other_quantisations_are_refused_by_name(tmp_path):
    base = shutil.copytree(base_of("qwen3_vl"), tmp_path / "base")
    text = config_of(base)["text_config"]
    edit_json(base / "config.json", text_config=text | {"quantization_config": {"quant_method": "awq"}})
    message = shardtune("export", base, tmp_path / "out", status=2).stderr
    assert '`text_config.quantization_config` marks a quantised model ("awq")' in message
    edit_json(base / "config.json", text_config=text, quantization_config={"quant_method": "fp8"})
    edit_tensors(base / "model.safetensors", lambda all: all.update(w=torch.ones(2, 2).to(torch.float8_e4m3fn)))
    assert "w is stored as F8_E4M3, without scales" in shardtune("export", base, tmp_path / "out", status=2).stderr
