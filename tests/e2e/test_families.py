"""Each family of models equals transformers': in training, in what it saves, and in what it generates."""

import json
import shutil
import warnings
from functools import cache

import pytest
import torch
from families import (
    FAMILIES,
    WRAPPERS,
    OneByOne,
    as_loaded,
    load_eager,
    loaded_weights,
    make_family,
    make_family_adapter,
)
from harness import shardtune, shared, unavailable
from huggingface_hub import snapshot_download
from noise import attention_dropout_as_shardtune
from peft import AutoPeftModelForCausalLM, PeftModel
from reference import (
    assert_equal_runs,
    distance,
    edit_json,
    evaluate,
    loss_on,
    make_adapter,
    random_rows,
    read_lines,
    read_tensors,
    train,
    train_reference,
    write_lines,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from vocabularies import VOCABULARY, byte_level_tokenizer, prose

# With the usual 1e-8, Adam makes a full step of a gradient that is only rounding error, and Phi-3 has one of 4e-8.
EPS = 1e-6
STEPS = ["train.steps=5", "train.batch=4", f"optimizer.eps={EPS}"]
# With the padding ids, and with the lengths on each side of Phi-3's change of frequencies.
ROWS = random_rows(18) + [{"input_ids": ids, "labels": ids} for ids in ([0, 3, 7, 9] * 10, [5, *[7, 3, 0, 11] * 10])]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    """Copy a model before changing it."""
    return cache(lambda family: make_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="module")
def reference_of(base_of):
    return cache(lambda family: train_reference(OneByOne(load_eager(base_of(family))), ROWS, 5, 4, eps=EPS))


@torch.no_grad()
def loss_of(model):
    return loss_on(OneByOne(model), ROWS).item()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_five_steps_equal_transformers_and_the_result_loads_there(base_of, reference_of, data, tmp_path, family, ranks):
    base = base_of(family)
    run = train(base, data, tmp_path, *STEPS, ranks=ranks)
    assert_equal_runs(as_loaded(run), reference_of(family), loaded_weights(base))
    assert "warning" not in run.stderr
    start = read_tensors(base)
    assert {name: tensor.shape for name, tensor in run.weights.items()} == {name: t.shape for name, t in start.items()}
    other_parts = [name for name in start if "vis" in name or "multi_modal" in name]
    assert bool(other_parts) == (family in WRAPPERS)
    assert all(torch.equal(run.weights[name], start[name]) for name in other_parts)
    if ranks == 1:
        assert evaluate(run.folder, data)["loss"] == pytest.approx(loss_of(load_eager(run.folder)), rel=1e-5)


# Those that are left out use no block or kernel that another does not.
PLAIN = {"llama", "mistral", "qwen2", "qwen3", "smollm3", "qwen3_moe", "mixtral", "glm4_moe", "deepseek_v2", "lfm2"}
PLAIN |= {"gemma3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5_moe", "gemma4_unified"}
# Rounding changes a router's choice, or Gemma 4's unscaled scores. In bf16 these are held to PyTorch's own error.
SENSITIVE = {"deepseek_v3", "gemma4", "gemma4_text", "gpt_oss", "lfm2_moe", "nemotron_h", "qwen3_next"}
NEWER = list(FAMILIES)[list(FAMILIES).index("qwen3_moe") :]


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - PLAIN))
def test_other_ways_to_compute_a_family(base_of, reference_of, data, tmp_path, family):
    base, reference = base_of(family), reference_of(family)
    settings = ["train.kernels=portable", "train.recompute=true", "train.micro_batch_tokens=60"]
    assert_equal_runs(
        as_loaded(train(base, data, tmp_path / "portable", *STEPS, *settings)), reference, loaded_weights(base)
    )
    run = train(base, data, tmp_path / "bf16", *STEPS, "train.precision=bf16")
    if family not in SENSITIVE:
        assert_equal_runs(as_loaded(run), reference, loaded_weights(base), metric_bound=2e-2, weight_bound=0.15)
        return
    model = load_eager(base)
    model.forward = torch.autocast("cpu", torch.bfloat16, cache_enabled=False)(model.forward)
    autocast = train_reference(OneByOne(model), ROWS, 5, 4, eps=EPS)
    for key in ("loss", "grad_norm"):
        assert run.metrics[0][key] == pytest.approx(reference.metrics[0][key], rel=2e-2)
    assert distance(as_loaded(run).weights, reference.weights) < 2 * distance(autocast.weights, reference.weights)


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_equals_peft_and_merges(base_of, data, tmp_path, family):
    base = base_of(family)
    adapter = make_family_adapter(tmp_path / "start", base)
    peer = PeftModel.from_pretrained(load_eager(base), adapter, is_trainable=True)
    reference = train_reference(OneByOne(peer), ROWS, 5, 4, eps=EPS)
    for ranks in (1, 2):
        run = train(base, data, tmp_path / f"run-{ranks}", *STEPS, f"lora.init={adapter}", ranks=ranks)
        assert_equal_runs(run, reference, read_tensors(adapter))
    wanted = pytest.approx(loss_of(peer), rel=1e-5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys.*")
        assert loss_of(PeftModel.from_pretrained(load_eager(base), run.folder)) == wanted
    shardtune("merge", base, run.folder, tmp_path / "merged")
    assert loss_of(load_eager(tmp_path / "merged")) == wanted


@pytest.mark.parametrize("family", NEWER)
def test_a_new_adapter_loads_in_peft(base_of, data, tmp_path, family):
    base = base_of(family)
    run = train(base, data, tmp_path, "lora.rank=4", "train.steps=2", "train.batch=4", "optimizer.lr=1e-2")
    wanted = pytest.approx(evaluate(run.folder, data)["loss"], rel=1e-5)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys.*")
        settings = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
        assert loss_of(AutoPeftModelForCausalLM.from_pretrained(run.folder, **settings)) == wanted
        assert loss_of(PeftModel.from_pretrained(load_eager(base), run.folder)) == wanted
    if family in ("qwen3_5", "qwen3_5_moe"):
        # That class has other names, so the adapter would do nothing there.
        with pytest.raises(ValueError, match=r"excluded|No target|not found"):
            PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run.folder)


def test_a_wrapper_warns_of_layers_that_its_config_leaves_out(base_of, data, tmp_path):
    base = shutil.copytree(base_of("qwen3_vl"), tmp_path / "base")
    text = json.loads((base / "config.json").read_text())["text_config"]
    edit_json(base / "config.json", text_config=text | {"num_hidden_layers": 1})
    assert "does not call for" in shardtune("eval", base, f"data.validation={data}").stderr


def test_a_target_that_peft_would_not_load_is_refused(base_of):
    arguments = [f"model={base_of('nemotron_h')}", "lora.rank=2", "lora.targets=[in_proj,out_proj]"]
    assert "PEFT loads no adapter" in shardtune("plan", *arguments, status=2).stderr


SU = {"type": "su", "short_factor": [1.0, 1.1, 1.5], "long_factor": [1.5, 4.0, 9.0]}
# As transformers 4 writes them, and with keys left to each family's defaults.
OLD_CONFIGS = [
    ("mistral", {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 3.0}}, ["sliding_window"]),
    ("qwen2", {"rope_theta": 300.0, "rope_scaling": {"type": "yarn", "factor": 4.0}}, ["layer_types"]),
    ("qwen3", {"rope_theta": 1e6, "use_sliding_window": False}, ["layer_types"]),
    ("gemma2", {"hidden_act": "gelu"}, ["layer_types", "attn_logit_softcapping", "final_logit_softcapping"]),
    ("gemma2", {}, ["tie_word_embeddings", "hidden_activation", "query_pre_attn_scalar", "pad_token_id"]),
    (
        "gemma3_text",
        {
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 50,
            "sliding_window_pattern": 3,
        },
        ["layer_types"],
    ),
    ("gemma3_text", {}, ["layer_types", "final_logit_softcapping"]),
    ("phi3", {"rope_theta": 100.0, "partial_rotary_factor": 0.75, "rope_scaling": SU | {"type": "longrope"}}, []),
    ("phi3", {}, ["sliding_window", "rms_norm_eps"]),
    ("gpt2", {"activation_function": "relu"}, ["tie_word_embeddings", "layer_norm_epsilon"]),
    ("gpt2", {"activation_function": "gelu", "scale_attn_weights": False}, []),
    ("gpt2", {"num_attention_heads": 3, "hidden_size": 36}, ["n_embd"]),
    ("smollm3", {}, ["layer_types", "no_rope_layers"]),
    ("olmo3", {"rope_theta": 300.0, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, ["layer_types"]),
    ("granite", {"rope_theta": 300.0}, ["attention_multiplier", "logits_scaling"]),
]


@pytest.mark.parametrize(("family", "changes", "removed"), OLD_CONFIGS)
def test_configs_of_transformers_4(base_of, data, tmp_path, family, changes, removed):
    base = shutil.copytree(base_of(family), tmp_path / "base")
    edit_json(base / "config.json", **changes, **dict.fromkeys(["rope_parameters", *removed]))
    assert evaluate(base, data)["loss"] == pytest.approx(loss_of(load_eager(base)), rel=1e-5)


def test_the_first_name_of_longrope(base_of, data, tmp_path):
    base = shutil.copytree(base_of("phi3"), tmp_path / "base")
    edit_json(base / "config.json", rope_parameters=None, rope_theta=100.0, partial_rotary_factor=0.75, rope_scaling=SU)
    assert evaluate(base, data) == evaluate(base_of("phi3"), data)


# Recurrent layers start from typical rates, where transformers draws theirs.
@pytest.mark.parametrize("family", [*list(FAMILIES)[:11], "glm4_moe", "gemma4_text"])
def test_random_weights_are_drawn_as_in_transformers(base_of, data, tmp_path, family):
    (tmp_path / "base").mkdir()
    shutil.copy(base_of(family) / "config.json", tmp_path / "base")
    run = train(tmp_path / "base", data, tmp_path / "run", "train.from_scratch=true", "optimizer.lr=0", "train.steps=1")
    model = load_eager(run.folder)
    fresh = type(model)(model.config).state_dict()
    for name, weight in model.state_dict().items():
        assert torch.equal(weight == 0, fresh[name] == 0), name
        if weight.ndim == 1:
            assert torch.equal(weight, fresh[name]), name
        else:
            # GPT-2 starts what adds to the residual stream smaller.
            assert weight.std().item() == pytest.approx(0.1 if "c_proj" in name else 0.2, rel=0.15), name
            assert fresh[name].std().item() == pytest.approx(weight.std().item(), rel=0.2), name


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_equals_that_of_transformers(tmp_path, family):
    window = {"sliding_window": 13} if family == "mistral" else {}
    words = {"tokenizer": byte_level_tokenizer(), "vocab_size": VOCABULARY, "tie_word_embeddings": False}
    # Gemma's own stop token is an ordinary one here.
    words["eos_token_id"] = PreTrainedTokenizerFast.from_pretrained(byte_level_tokenizer()).eos_token_id
    base = make_family(tmp_path, family, **words, **window)
    # The text must grow past each window, and past the length at which the frequencies change.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(base)
    prompt = tokenizer.decode(tokenizer.encode(prose(60))[:32])
    ids = tokenizer.encode(prompt)
    assert len(ids) < 40 < len(ids) + 16
    # Without a cache, so that each token comes from the whole text.
    model, start = load_eager(base), len(ids)
    for _ in range(16):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    got = shardtune("generate", base, "train.micro_batch_tokens=16", "--raw", "--prompt", prompt, "--max-tokens", 16)
    assert got.stdout == tokenizer.decode(ids[start:], skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(
    ("family", "change", "words"),
    [
        ("qwen3", {"model_type": "qwen3_vl_text"}, "only inside a larger model"),
        ("gemma2", {"model_type": "gemma"}, '`model_type` is "gemma"'),
        ("mixtral", {"router_jitter_noise": 0.1}, "`router_jitter_noise`"),
        ("mixtral", {"num_experts_per_tok": 6}, "only 5 experts"),
        ("mixtral", {"num_local_experts": 6}, "check that the files belong together"),
        ("glm4_moe", {"n_group": 5}, "`n_group` is 5"),
        ("nemotron_h", {"moe_latent_size": 8}, "`moe_latent_size`"),
        ("gemma4_text", {"num_kv_shared_layers": 4}, "`num_kv_shared_layers`"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "`use_bidirectional_attention`"),
        ("gemma3_text", {"rope_parameters": {"rope_type": "linear", "factor": 2}}, "keyed by layer type"),
        ("gemma2", {"hidden_activation": "gelu"}, '`hidden_activation` is "gelu"'),
        ("gemma2", {"layer_types": ["full_attention", "chunked_attention"]}, '"chunked_attention"'),
        ("qwen2", {"layer_types": ["full_attention"]}, "each of the 2 layers"),
        ("qwen2", {"architectures": ["Qwen2ForTokenClassification"]}, "Qwen2ForTokenClassification"),
        ("llama", {"architectures": ["FooForCausalLM"], "auto_map": {"AutoModel": "foo.Foo"}}, "code of its own"),
        ("qwen2", {"quantization_config": {"quant_method": "awq"}}, 'quantised model ("awq")'),
        ("qwen3", {"quantization": {"bits": 4}}, "`quantization` marks"),
        ("mistral", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, '"dynamic"'),
        ("mistral", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ("phi3", {"rope_scaling": SU}, "`rope_scaling.long_factor` must be a list of 4"),
        ("phi3", {"resid_pdrop": 0.1}, "`resid_pdrop`"),
        ("gpt2", {"add_cross_attention": True}, "`add_cross_attention`"),
        ("gpt2", {"activation_function": "mish"}, '`activation_function` is "mish"'),
        ("smollm3", {"no_rope_layers": [1]}, "each of the 3 layers"),
        ("llama", {"attention_dropout": 1.0}, "`attention_dropout` must be below 1"),
        ("llama", {"model_type": "qwen3"}, "no tensor model.layers.0.self_attn.q_norm.weight"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(base_of, data, tmp_path, family, change, words):
    base = shutil.copytree(base_of(family), tmp_path / "base")
    edit_json(base / "config.json", **change)
    arguments = [f"model={base}", f"data.train={data}", f"output={tmp_path / 'run'}"]
    assert words in shardtune("train", *arguments, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_attention_dropout_equals_transformers_with_the_same_masks(base_of, data, tmp_path):
    base = shutil.copytree(base_of("qwen2"), tmp_path / "base")
    edit_json(base / "config.json", attention_dropout=0.3)
    model = load_eager(base).train()
    with attention_dropout_as_shardtune(batch=4) as before:
        reference = train_reference(OneByOne(model, before), ROWS, 5, 4, eps=EPS)
    run = train(base, data, tmp_path / "run", *STEPS, "train.recompute=true", ranks=2)
    assert_equal_runs(run, reference, read_tensors(base))
    assert evaluate(base, data) == evaluate(base_of("qwen2"), data)


def test_phi3_ignores_layer_types_as_transformers_does(base_of, data, tmp_path):
    base = shutil.copytree(base_of("phi3"), tmp_path / "base")
    edit_json(base / "config.json", layer_types=["full_attention"] * 2)
    assert evaluate(base, data)["loss"] == evaluate(base_of("phi3"), data)["loss"]


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2", "smollm3", "olmo3", "granite"])
def test_gguf_is_refused_for_what_llama_cpp_would_compute_otherwise(base_of, tmp_path, family):
    words = {"llama": "truncate", "mistral": "tokenizer.json is missing", "qwen2": "sliding", "qwen3": "sliding"}
    words |= {"gpt2": "inverse_layer_idx", "smollm3": "sliding", "olmo3": "attention_bias", "granite": "tokenizer.json"}
    message = shardtune("export", base_of(family), tmp_path / "model.gguf", status=2).stderr
    assert words[family] in message
    assert not list(tmp_path.iterdir())


def test_a_tokenizer_of_vocab_json_and_merges_txt(tmp_path):
    base = make_family(
        tmp_path / "base",
        "qwen2",
        tokenizer=shared("data/tokenizers/qwen2.5"),
        vocab_size=151936,
        max_position_embeddings=1024,
    )
    records = read_lines(shared("data/datasets/gsm8k-train.jsonl"))[:20]
    records.append({"question": "Cafe\u0301 日本語 <tool_call>\r\n", "answer": "I'LL  pay 12345 🦙"})
    data = write_lines(tmp_path / "rows.jsonl", records)
    adapter = train(base, data, tmp_path / "run", "lora.rank=2", "train.steps=1", "train.batch=1").folder
    shown = shardtune("data", f"model={base}", f"data.train={data}", "--json").stdout
    assert shardtune("data", f"model={base}", f"lora.init={adapter}", f"data.train={data}", "--json").stdout == shown
    for tokenizer in map(AutoTokenizer.from_pretrained, (base, adapter)):
        for record, line in zip(records, shown.splitlines(), strict=True):
            chat = [{"role": "user", "content": record["question"]}, {"role": "assistant", "content": record["answer"]}]
            assert json.loads(line)["input_ids"] == tokenizer.apply_chat_template(chat)["input_ids"]


@pytest.mark.parametrize("settings", [{"use_dora": True}, {"modules_to_save": ["wpe", "ln_1"]}], ids=str)
def test_gpt2s_transposed_weights_and_other_modules_equal_pefts(base_of, data, tmp_path, settings):
    base = base_of("gpt2")
    adapter = make_adapter(tmp_path / "start", base, **settings)
    peer = PeftModel.from_pretrained(load_eager(base), adapter, is_trainable=True)
    reference = train_reference(OneByOne(peer), ROWS, 5, 4, eps=EPS)
    layout = ["parallel.offload=disk", "train.recompute=true"]
    run = train(base, data, tmp_path / "run", *STEPS, f"lora.init={adapter}", *layout, ranks=2)
    assert_equal_runs(run, reference, read_tensors(adapter))


@pytest.mark.parametrize(("method", "bound"), [("lora.dora=true", 1e-5), ("train.precision=int8", 2e-2)])
def test_a_new_adapter_on_gpt2_starts_at_the_bases_loss_and_loads_in_peft(base_of, data, tmp_path, method, bound):
    base = base_of("gpt2")
    run = train(base, data, tmp_path, "lora.rank=4", "lora.dropout=0.1", "train.steps=3", "train.batch=20", method)
    assert run.metrics[0]["loss"] == pytest.approx(loss_of(load_eager(base)), rel=bound)
    tuned = loss_of(PeftModel.from_pretrained(load_eager(base), run.folder))
    assert evaluate(run.folder, data)["loss"] == pytest.approx(tuned, rel=1e-5)
    assert tuned < run.metrics[0]["loss"]


def test_gpt2s_trained_embedding_stays_its_head_in_peft(base_of, data, tmp_path):
    run = train(base_of("gpt2"), data, tmp_path, *STEPS, "lora.rank=4", "lora.modules_to_save=[wte,lm_head]")
    peer = PeftModel.from_pretrained(load_eager(base_of("gpt2")), run.folder)
    assert peer.lm_head.weight.data_ptr() == peer.transformer.wte.weight.data_ptr()
    assert evaluate(run.folder, data)["loss"] == pytest.approx(loss_of(peer), rel=1e-5)
    with peer.disable_adapter():
        assert loss_of(peer) == pytest.approx(loss_of(load_eager(base_of("gpt2"))), rel=1e-5)


def test_a_sample_beyond_gpt2s_positions_is_refused(base_of, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"input_ids": [5] * 130}])
    arguments = [f"model={base_of('gpt2')}", f"data.train={data}", f"output={tmp_path / 'run'}", "data.max_length=200"]
    assert "positions for only 128; use data.max_length=128" in shardtune("train", *arguments, status=2).stderr


def test_the_real_gpt2_starts_at_transformers_loss(tmp_path):
    """Its files lack the prefix `transformer.` and hold the causal masks, and its config asks for dropout."""
    name = "openai-community/gpt2"
    try:
        snapshot_download(name, allow_patterns=["model.safetensors", "config.json", "tokenizer.json"])
    except Exception as error:
        unavailable(f"needs {name} from the Hub: {error}")
    texts = [
        "The lighthouse keeper climbed the stairs at dusk.",
        "Two and two make four, and four and four make eight.",
    ]
    data = write_lines(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    shown = shardtune("data", f"model={name}", f"data.train={data}", "--json").stdout
    rows = [json.loads(line) for line in shown.splitlines()]
    run = train(name, data, tmp_path / "run", "lora.rank=4", "train.steps=1")
    with torch.no_grad():
        wanted = loss_on(AutoModelForCausalLM.from_pretrained(name).eval(), rows).item()
    assert run.metrics[0]["loss"] == pytest.approx(wanted, rel=1e-4)
    assert "attn_pdrop, embd_pdrop, resid_pdrop" in run.stderr
    assert "left out" not in run.stderr
