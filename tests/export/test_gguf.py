"""`export --format gguf`, judged by llama.cpp."""

import shutil

import pytest
import torch
from adapters import edit_tensors, make_base
from harness import shardtune
from llama_cpp import TEXTS, assert_quantised_alike, assert_tokenises_alike, serving
from reference import edit_json, write_lines
from transformers import AutoTokenizer
from vocabularies import VOCABULARY, sentencepiece_tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": VOCABULARY + 100}


def test_llama_cpp_runs_a_fine_tuned_smollm2(smollm2, tmp_path):
    question, answer = "Who keeps the lighthouse?", "Orla the otter keeps it."
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": question, "answer": answer}])
    settings = [
        "lora.rank=8",
        "train.steps=8",
        "optimizer.lr=2e-3",
        "optimizer.schedule=constant",
        "checkpoint.every=0",
    ]
    shardtune("train", f"model={smollm2}", f"data.train={data}", f"output={tmp_path / 'run'}", *settings)
    shardtune("export", tmp_path / "run", tmp_path / "model", "--format", "gguf", "--dtype", "f16")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/adapter")

    with serving(tmp_path / "model") as llama:
        assert_tokenises_alike(
            llama, tmp_path / "run/adapter/tokenizer.json", [*TEXTS, "<|im_start|>user\nHi<|im_end|>"]
        )
        for prompt in ("Write a sentence about the sea.", question):
            chat = [{"role": "user", "content": prompt}]
            rendered = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            assert llama("/apply-template", messages=chat)["prompt"] == rendered
            (choice,) = llama("/v1/chat/completions", messages=chat, temperature=0, max_tokens=20)["choices"]
            ours = shardtune("generate", tmp_path / "run", "--prompt", prompt, "--max-tokens", 20).stdout
            assert choice["message"]["content"] + "\n" == ours
    assert (choice["message"]["content"], choice["finish_reason"]) == (answer, "stop")
    (tmp_path / "model").unlink()


# The first has rows of whole blocks for every type but in `down_proj`, and layers that get more bits and layers that do
# not. llama-quantize takes the last for Llama 70B.
SHAPES = {
    "tied": {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": 4, "tie_word_embeddings": True},
    "narrow": {"intermediate_size": 256, "num_hidden_layers": 9},
    "deep": {"hidden_size": 256, "head_dim": 2, "intermediate_size": 8, "num_hidden_layers": 80},
}


@pytest.mark.parametrize(
    ("shape", "dtypes"),
    [("tied", "f16 bf16 q8_0 q6_k q5_k_m q4_k_m q4_0"), ("narrow", "q5_k_m q4_k_m q4_0"), ("deep", "q4_k_m")],
)
def test_each_type_has_the_bytes_that_llama_quantize_writes(tmp_path, shape, dtypes):
    sizes = SIZES | SHAPES[shape]
    base = make_base(tmp_path / "base", dtype=torch.float32, tokenizer=sentencepiece_tokenizer(), **sizes)
    exact = shardtune("export", base, f"{tmp_path}/", "--format", "gguf").stdout.strip()
    assert exact.endswith("base-f32.gguf")
    for dtype in dtypes.split():
        shardtune("export", base, tmp_path / f"{dtype}.gguf", "--dtype", dtype)
        assert_quantised_alike(tmp_path / f"{dtype}.gguf", exact, dtype)


def test_rows_of_no_whole_blocks_stay_in_f16(chat_model, tmp_path):
    assert "in f16" in shardtune("export", chat_model, tmp_path / "model.gguf", "--dtype", "q4_0").stderr
    with serving(tmp_path / "model.gguf") as llama:
        assert llama("/completion", prompt="Hi", n_predict=2, logit_bias=[[70, 100]])["tokens_predicted"] == 2


def test_what_llama_cpp_would_get_wrong_is_refused(chat_model, tmp_path):
    def add_tensor(name, tensor):
        return lambda base: edit_tensors(base / "model.safetensors", lambda all: all.update({name: tensor}))

    for damage, named in [
        (lambda base: edit_json(base / "config.json", model_type="gemma"), "`model_type`"),
        (lambda base: edit_json(base / "config.json", rope_parameters={"rope_type": "dynamic"}), '"dynamic"'),
        (lambda base: edit_json(base / "config.json", num_hidden_layers=3), "model.layers.2.input_layernorm.weight"),
        (lambda base: (base / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (add_tensor("score.weight", torch.ones(2, 36)), "score.weight would be left out"),
        (
            add_tensor("lm_head.weight", torch.full((VOCABULARY, 36), 1e6)),
            "lm_head.weight has values that are not finite",
        ),
    ]:
        damage(shutil.copytree(chat_model, tmp_path / "base"))
        assert named in shardtune("export", "base", "model.gguf", "--dtype", "f16", cwd=tmp_path, status=2).stderr
        shutil.rmtree(tmp_path / "base")
        assert not list(tmp_path.iterdir())
    (tmp_path / "model.gguf").write_text("mine")
    assert "exists" in shardtune("export", chat_model, tmp_path / "model.gguf", status=2).stderr
    assert (tmp_path / "model.gguf").read_text() == "mine"
