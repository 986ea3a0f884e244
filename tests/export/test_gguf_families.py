"""Each family as GGUF: a tiny random model with an adapter, in llama.cpp beside transformers."""

import copy
from functools import cache

import pytest
import torch
from adapters import load_in_fp32, logits_of, make_base, train_adapter
from harness import shardtune
from llama_cpp import assert_quantised_alike, serving
from tokenizers import Tokenizer
from vocabularies import VOCABULARY, byte_level_tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": VOCABULARY + 100}
# The prompt reaches past every window and every original length here.
PROMPT = torch.arange(300, 360).unsqueeze(0)
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 300.0} | ORIGINAL
GRANITE = {"attention_multiplier": 0.3, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.7}

# By model_type, with a remark after a space.
MODELS = {
    "llama 2": {"attention_bias": True, "rope_parameters": LINEAR},
    "llama 3": {"tie_word_embeddings": True, "rope_parameters": LLAMA3 | ORIGINAL},
    "mistral": {"head_dim": 32},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "gpt2": {"n_embd": 64, "n_head": 4, "n_positions": 256},
    "smollm3": {"num_hidden_layers": 4},
    "olmo3": {
        "num_hidden_layers": 4,
        "sliding_window": 16,
        "max_position_embeddings": 256,
        "rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_theta": 300.0}},
    },
    "granite": GRANITE,
}


def make(folder, name, **config):
    settings = copy.deepcopy(SIZES | MODELS[name] | config)
    return make_base(folder, name.split()[0], tokenizer=byte_level_tokenizer(), **settings)


@cache
def unwritable():
    """The server fails on half a character, and stops at a special token."""
    tokenizer = Tokenizer.from_file(str(byte_level_tokenizer() / "tokenizer.json"))
    texts = tokenizer.decode_batch([[token] for token in range(SIZES["vocab_size"])])
    return [token for token, text in enumerate(texts) if not text or not text.isascii()]


def assert_computes_alike(file, model):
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


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_gives_the_adapted_models_probabilities_and_text(tmp_path, name):
    base = make(tmp_path / "base", name)
    trained = train_adapter(tmp_path / "adapter", base)
    shardtune("export", tmp_path / "adapter", tmp_path / "model.gguf", "--dtype", "f32")
    wanted = assert_computes_alike(tmp_path / "model.gguf", trained)
    assert (logits_of(load_in_fp32(base), PROMPT)[0, -1].log_softmax(-1) - wanted).abs().max() > 0.5

    shardtune("export", tmp_path / "adapter", tmp_path / "small.gguf", "--dtype", "q4_k_m")
    assert_quantised_alike(tmp_path / "small.gguf", tmp_path / "model.gguf", "q4_k_m")
