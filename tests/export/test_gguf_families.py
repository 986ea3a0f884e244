"""Each family as GGUF: a tiny random model with an adapter, in llama.cpp beside transformers."""

import json
import shutil
from functools import cache

import pytest
import torch
from adapters import edit_tensors, logits_of
from families import FAMILIES, load_eager, make_family, make_family_adapter
from harness import shardtune
from llama_cpp import assert_quantised_alike, serving, tensor_hashes
from peft import PeftModel
from releases import RELEASES, make_release
from tokenizers import Tokenizer
from vocabularies import VOCABULARY, byte_level_tokenizer

ROWS = VOCABULARY + 100
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": ROWS}
# The prompt reaches past every window and every original length here.
PROMPT = torch.arange(300, 360).unsqueeze(0)
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 300.0} | ORIGINAL
PLAIN = {"rope_type": "default", "rope_theta": 300.0}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.375}
LONGROPE |= {"short_factor": [1.0, 1.1, 1.5], "long_factor": [1.5, 4.0, 9.0]}
MROPE = PLAIN | {"mrope_section": [3, 3, 2]}
UNBIASED = {"attention_bias": False}
QWEN = UNBIASED | {"use_sliding_window": False}
GEMMA = UNBIASED | {"head_dim": 32, "query_pre_attn_scalar": 32}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
EXPERTS = {"moe_intermediate_size": 32}
DELTA_NET = UNBIASED | {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 6}
LATENT = UNBIASED | EXPERTS | {"num_key_value_heads": 4, "kv_lora_rank": 32}
LATENT |= {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
MAMBA = EXPERTS | {"use_bias": False, "time_step_limit": [0.0, float("inf")], "mamba_head_dim": 16}
MAMBA |= {"ssm_state_size": 12}
GEMMA4 = UNBIASED | {"head_dim": 16, "global_head_dim": 32}

# What each changes in FAMILIES, which has features that llama.cpp lacks. A remark may follow the family's name.
MODELS = {
    "llama": {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
    "llama 3": {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | ORIGINAL},
    "mistral": {"sliding_window": 200},
    "qwen2": QWEN,
    "qwen3": QWEN,
    "gpt2": {"scale_attn_by_inverse_layer_idx": False},
    "smollm3": QWEN | {"mlp_bias": False, "num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "olmo3": UNBIASED | {"rope_parameters": {FULL: YARN, SLIDING: PLAIN}, "tie_word_embeddings": True},
    "granite": {},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "gemma3": GEMMA | {"tie_word_embeddings": True},
    # llama.cpp takes the long factors if its context, here 256 tokens, is longer than the original.
    "phi3": {"sliding_window": None, "rope_parameters": LONGROPE},
    "phi3 in a short context": {"sliding_window": None, "rope_parameters": LONGROPE}
    | {"original_max_position_embeddings": 256, "max_position_embeddings": 1024},
    "qwen3_moe": QWEN | EXPERTS | {"mlp_only_layers": [], "norm_topk_prob": True},
    "granitemoe": {"intermediate_size": 32},
    "mixtral": {"num_local_experts": 8, "intermediate_size": 32, "sliding_window": None},
    "glm4_moe": EXPERTS,
    "qwen2_5_vl": QWEN | {"rope_parameters": MROPE},
    "qwen3_vl": UNBIASED,
    "qwen3_vl_moe": EXPERTS | {"decoder_sparse_step": 1},
    "mistral3": {"sliding_window": None, "max_position_embeddings": 256}
    | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.4, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET | EXPERTS,
    "qwen3_next": DELTA_NET | EXPERTS | {"mlp_only_layers": []},
    "lfm2": {"conv_bias": False},
    "lfm2_moe": EXPERTS | {"conv_bias": False, "routed_scaling_factor": 1.0},
    "gemma4_text": GEMMA4 | {"vocab_size_per_layer_input": ROWS, "hidden_size_per_layer_input": 32},
    "gemma4": GEMMA4 | EXPERTS,
    "gemma4_unified": GEMMA4 | {"num_kv_shared_layers": 0},
    "gpt_oss": {"intermediate_size": 32, "swiglu_limit": 7.0, "rope_parameters": YARN},
    "deepseek_v2": LATENT | {"topk_method": "greedy", "mlp_bias": False},
    "deepseek_v3": LATENT,
    "nemotron_h": MAMBA | {"layers_block_type": [LINEAR, "moe", FULL, LINEAR, "moe"], "mlp_bias": False},
    "nemotron_h with MLPs": MAMBA | {"layers_block_type": [LINEAR, "mlp", FULL, LINEAR, "mlp"]},
}


def make(folder, name, **config):
    family, settings = name.split()[0], SIZES | MODELS[name] | config
    return make_family(folder, family, dtype=torch.bfloat16, tokenizer=byte_level_tokenizer(), **settings)


@cache
def unwritable():
    """The server fails on half a character, and stops at a special token."""
    tokenizer = Tokenizer.from_file(str(byte_level_tokenizer() / "tokenizer.json"))
    texts = tokenizer.decode_batch([[token] for token in range(ROWS)])
    return [token for token, text in enumerate(texts) if not text or not text.isascii()]


def look_gelu_up(model):
    """As ggml does on a CPU, in a table of fp16 values."""
    for module in model.modules():
        if "GELU" in type(module).__name__:
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].half().float())
            module.register_forward_hook(lambda _, inputs, output: output.half().float())


def assert_computes_alike(file, model):
    look_gelu_up(model)
    greedy = {"temperature": 0, "n_predict": 12, "logit_bias": [[token, False] for token in unwritable()]}
    with serving(file) as llama:
        steps = llama("/completion", prompt=PROMPT[0].tolist(), n_probs=20, **greedy)["completion_probabilities"]
    written = [step["id"] for step in steps]
    assert len(written) == 12
    whole = torch.cat([PROMPT, torch.tensor([written[:-1]])], dim=1)
    wanted = logits_of(model, whole)[0, PROMPT.numel() - 1 :].log_softmax(-1)
    for step, row in zip(steps, wanted, strict=True):
        likeliest = {token["id"]: token["logprob"] for token in step["top_logprobs"]}  # Before any bias.
        assert likeliest == pytest.approx({token: row[token].item() for token in likeliest}, abs=2e-3)
    assert wanted.index_fill(1, torch.tensor(unwritable()), -torch.inf).argmax(-1).tolist() == written
    return wanted[0]


def test_every_family_that_llama_cpp_has_is_here():
    assert set(FAMILIES) - set(MODELS) == {"muse_glimmer"}


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_adapted_models_probabilities_and_text(tmp_path, name):
    base = make(tmp_path / "base", name)
    # PEFT cannot load its own adapter of both Qwen3-Next's experts and the shared one.
    targets = {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj"]} if name == "qwen3_next" else {}
    adapter = make_family_adapter(tmp_path / "adapter", base, **targets)
    shardtune("export", adapter, tmp_path / "model.gguf", "--dtype", "f32")
    model = load_eager(base)
    untrained = logits_of(model, PROMPT)[0, -1].log_softmax(-1)
    wanted = assert_computes_alike(tmp_path / "model.gguf", PeftModel.from_pretrained(model, adapter))
    assert (untrained - wanted).abs().max() > 0.2

    shardtune("export", adapter, tmp_path / "small.gguf", "--dtype", "q4_k_m")
    assert_quantised_alike(tmp_path / "small.gguf", tmp_path / "model.gguf", "q4_k_m")


# Sizes that llama.cpp treats apart, heads that are tied or not, and experts that are larger than a tile.
SPECIAL = [
    ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 16, "initializer_range": 0.02}),
    ("gemma3_text", {"num_hidden_layers": 62, "query_pre_attn_scalar": 16, "layer_types": None}),
    ("gpt_oss", {"tie_word_embeddings": True, "num_local_experts": 3, "intermediate_size": 8500}),
]


@pytest.mark.parametrize(("name", "config"), SPECIAL)
def test_special_shapes_compute_alike(tmp_path, name, config):
    base = make(tmp_path / "base", name, **config)
    for dtype in ("f32", "bf16"):
        shardtune("export", base, tmp_path / f"{dtype}.gguf", "--dtype", dtype)
    assert_computes_alike(tmp_path / "f32.gguf", load_eager(base))
    assert_quantised_alike(tmp_path / "bf16.gguf", tmp_path / "f32.gguf", "bf16")


def test_a_wrapper_gives_its_text_model_however_its_experts_are_turned(tmp_path):
    def turn(tensors):
        tensors.update({name: own.mT.contiguous() for name, own in tensors.items() if ".experts." in name})

    base = make(tmp_path / "base", "qwen3_vl_moe", moe_intermediate_size=24)
    assert "the text model alone" in shardtune("export", base, tmp_path / "first.gguf").stderr
    edit_tensors(base / "model.safetensors", turn)
    shardtune("export", base, tmp_path / "second.gguf")
    assert tensor_hashes(tmp_path / "first.gguf") == tensor_hashes(tmp_path / "second.gguf")

    change_config(base, {"num_hidden_layers": 1})
    assert "layers.1." in shardtune("export", base, tmp_path / "third.gguf", status=2).stderr


@pytest.mark.parametrize(("kind", "name"), [("fp8 experts", "qwen3_moe"), ("mxfp4", "gpt_oss")])
def test_a_quantised_release_is_written_as_what_it_decodes_to(tmp_path, monkeypatch, kind, name):
    family, sizes, quantise = RELEASES[kind]
    monkeypatch.setitem(RELEASES, kind, (family, MODELS[name] | sizes | {"vocab_size": ROWS}, quantise))
    files = []
    for base in make_release(tmp_path, kind):
        shutil.copytree(byte_level_tokenizer(), base, dirs_exist_ok=True)
        files.append(base.with_suffix(".gguf"))
        shardtune("export", base, files[-1], "--dtype", "q8_0")
    assert tensor_hashes(files[0]) == tensor_hashes(files[1])


def test_gpt_oss_as_it_is_published_is_written_with_a_warning(tmp_path):
    base = make(tmp_path / "base", "gpt_oss", rope_parameters=YARN | {"truncate": False})
    assert "warning: llama.cpp ignores YaRN's `truncate" in shardtune("export", base, tmp_path / "model.gguf").stderr


def change_config(folder, changes):
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))


# The first key of each change is the one to be named, or else the text beside it.
REFUSED = {
    "llama": [({"rope_parameters": YARN | {key: 0}}, key) for key in ("beta_fast", "beta_slow")]
    + [({"rope_parameters": YARN | {"truncate": False}}, "truncate"), {"hidden_act": "gelu_new"}],
    "qwen2": [{"use_sliding_window": True}],
    "gpt2": [{"scale_attn_by_inverse_layer_idx": True}],
    "smollm3": [{"no_rope_layers": [1, 0, 1, 0]}],
    "gemma2": [{"query_pre_attn_scalar": 5}, {"attn_logit_softcapping": None}, {"layer_types": [FULL, SLIDING]}],
    "gemma3": [{"hidden_activation": "silu"}, ({"rope_parameters": {FULL: PLAIN, SLIDING: YARN}}, "sliding layers")],
    "qwen3_moe": [{"norm_topk_prob": False}, {"mlp_only_layers": [1]}],
    "qwen3_5": [{"linear_value_head_dim": 8}, {"layer_types": [FULL, LINEAR, LINEAR]}],
    "lfm2_moe": [{"routed_scaling_factor": 1.4}, {"use_expert_bias": False}, {"layer_types": [FULL] * 3}],
    "gemma4_text": [{"num_kv_shared_layers": 2}, {"vocab_size_per_layer_input": ROWS + 1}],
    "gpt_oss": [{"swiglu_limit": 1.5}, {"attention_bias": False}],
    "deepseek_v2": [{"topk_method": "group_limited_greedy"}, {"rms_norm_eps": 1e-5}],
    "deepseek_v3": [{"rope_interleave": False}, ({"num_hidden_layers": 27}, "q_lora_rank")]
    + [({"rope_parameters": YARN}, "mscale_all_dim")],
    "nemotron_h": [{"time_step_limit": [0.1, 0.3]}, {"ssm_state_size": 18}, {"layers_block_type": ["mlp", "moe"]}],
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_llama_cpp_would_compute_otherwise_is_refused_by_name(tmp_path, name):
    base = make(tmp_path / "base", name)
    config = (base / "config.json").read_text()
    for case in REFUSED[name]:
        changes, named = case if isinstance(case, tuple) else (case, next(iter(case)))
        change_config(base, changes)
        message = shardtune("export", base, tmp_path / "model.gguf", status=2).stderr
        assert named in message
        assert "llama.cpp" in message
        (base / "config.json").write_text(config)
    assert list(tmp_path.iterdir()) == [base]


def test_what_llama_cpp_has_no_place_for_is_refused(tmp_path):
    for base, named in [
        (make(tmp_path / "biased", "qwen3", attention_bias=True), "q_proj.bias would be left out"),
        (make(tmp_path / "untied", "gemma2", tie_word_embeddings=False), "lm_head.weight would be left out"),
        (make_family(tmp_path / "unknown", "muse_glimmer"), '"muse_glimmer"'),
    ]:
        assert named in shardtune("export", base, tmp_path / "model.gguf", status=2).stderr
