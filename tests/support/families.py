"""A tiny model of each family with all its features on, and references that run one sample at a time."""

import dataclasses
import json
from types import SimpleNamespace

import torch
from peft import LoraConfig, get_peft_model
from reference import TINY, save_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.pytorch_utils import Conv1D

# Samples have up to 90 tokens, so they reach past every window and every original length here.
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 64}
QWEN = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1, "max_position_embeddings": 256}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 5, "sliding_window": 11, "attention_bias": True}
FAMILIES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "head_dim": 16,
        "pad_token_id": 7,
        "max_position_embeddings": 256,
        "rope_parameters": YARN | {"beta_fast": 4.0, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5},
    },
    "mistral": {
        "head_dim": 10,
        "sliding_window": 70,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 3.0},
    },
    "qwen2": QWEN | {"tie_word_embeddings": True, "rope_parameters": YARN | {"attention_factor": 1.3}},
    "qwen3": QWEN | {"head_dim": 20, "attention_bias": True, "rope_parameters": YARN},
    "gemma2": GEMMA | {"tie_word_embeddings": True, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA
    | {
        "num_hidden_layers": 3,
        "head_dim": 40,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "final_logit_softcapping": 3.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        },
    },
    "phi3": {
        "hidden_size": 48,
        "sliding_window": 30,
        "pad_token_id": 3,
        "eos_token_id": 2,
        "max_position_embeddings": 160,
        "original_max_position_embeddings": 40,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 40,
            "short_factor": [1.0, 1.1, 1.5],
            "long_factor": [1.5, 4.0, 9.0],
        },
    },
    "gpt2": {
        "n_inner": 77,
        "n_positions": 128,
        "scale_attn_by_inverse_layer_idx": True,
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    | dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    "smollm3": {
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 9,
        "attention_bias": True,
        "mlp_bias": True,
        "pad_token_id": 7,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
    "olmo3": {
        "num_hidden_layers": 4,
        "sliding_window": 11,
        "attention_bias": True,
        "eos_token_id": 2,
        "max_position_embeddings": 256,
        "rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}},
    },
    "granite": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
    },
}

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 21}
GROUPED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 21, "routed_scaling_factor": 1.7}
GROUPED |= {"n_group": 3, "topk_group": 2, "n_shared_experts": 2}
LATENT = {"num_key_value_heads": 6, "kv_lora_rank": 14, "qk_nope_head_dim": 10, "qk_rope_head_dim": 8, "v_head_dim": 12}
LATENT |= GROUPED | {"first_k_dense_replace": 1, "attention_bias": True, "max_position_embeddings": 256}
LATENT |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "attention_bias": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 18,
    # A first token's output can be nearly 0 before its norm. With 1e-6, transformers then differs from itself by 1e-3
    # after a change of the weights' last bits.
    "rms_norm_eps": 1e-3,
}
MROPE = {"rope_type": "default", "rope_theta": 300.0, "mrope_section": [1, 1, 1]}
QWEN3_5 = DELTA_NET | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.25}}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 19}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_global_key_value_heads": 1,
    "sliding_window": 11,
    "final_logit_softcapping": 3.0,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
FAMILIES |= {
    "qwen3_moe": QWEN | EXPERTS | {"num_hidden_layers": 3, "mlp_only_layers": [1], "attention_bias": True},
    "mixtral": {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 21, "sliding_window": 30},
    "granitemoe": FAMILIES["granite"] | {"num_local_experts": 7, "num_experts_per_tok": 3, "intermediate_size": 21},
    "glm4_moe": GROUPED | {"head_dim": 12, "attention_bias": True, "use_qk_norm": True},
    "deepseek_v2": LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "mlp_bias": True},
    "deepseek_v3": LATENT | {"q_lora_rank": 15},
    "qwen3_next": DELTA_NET | SHARED_EXPERT | {"mlp_only_layers": [1]},
    "lfm2": LFM2 | {"block_multiple_of": 7, "block_ffn_dim_multiplier": 1.3, "tie_word_embeddings": True},
    "lfm2_moe": LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 1.4, "conv_L_cache": 4},
    "gpt_oss": {
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "intermediate_size": 21,
        "head_dim": 8,
        "sliding_window": 11,
        "swiglu_limit": 1.5,
        "max_position_embeddings": 256,
        "rope_parameters": YARN | {"truncate": False},
    },
    "nemotron_h": GROUPED
    | {
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention", "moe"],
        "head_dim": 8,
        "mamba_num_heads": 6,
        "mamba_head_dim": 10,
        "n_groups": 2,
        "ssm_state_size": 18,
        "chunk_size": 16,
        "time_step_limit": [0.002, 0.3],
        "moe_shared_expert_intermediate_size": 19,
        "use_bias": True,
        "mlp_bias": True,
    },
    # The small Gemma 4, and below the one with experts.
    "gemma4_text": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": [
            "sliding_attention",
            "full_attention",
            "sliding_attention",
            "sliding_attention",
            "full_attention",
        ],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 2048,
    },
}

# The settings of each wrapper's text model, and of the wrapper itself.
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 36,
    "patch_size": 2,
}
QWEN3_TOWER = {"vision_config": QWEN_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}}
WRAPPERS = {
    "gemma3": (
        FAMILIES["gemma3_text"],
        {"vision_config": TOWER | {"image_size": 4, "patch_size": 2}, "mm_tokens_per_image": 4},
    ),
    "qwen2_5_vl": (
        QWEN | {"rope_parameters": MROPE, "bos_token_id": 1, "eos_token_id": 2},
        {"vision_config": QWEN_TOWER},
    ),
    "qwen3_vl": ({"head_dim": 6, "attention_bias": True, "rope_parameters": MROPE}, QWEN3_TOWER),
    "qwen3_vl_moe": (EXPERTS | {"head_dim": 6, "rope_parameters": MROPE, "decoder_sparse_step": 2}, QWEN3_TOWER),
    "mistral3": (
        {
            "model_type": "ministral3",
            "head_dim": 10,
            "sliding_window": 40,
            "max_position_embeddings": 128,
            "rope_parameters": YARN | {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.4},
        },
        {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 4, "patch_size": 2}},
    ),
    "qwen3_5": (QWEN3_5 | {"tie_word_embeddings": True}, QWEN3_TOWER),
    "qwen3_5_moe": (QWEN3_5 | SHARED_EXPERT, QWEN3_TOWER),
    "gemma4": (
        GEMMA4
        | EXPERTS
        | {"enable_moe_block": True, "top_k_experts": 2, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
        {
            "vision_config": TOWER
            | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4}
        },
    ),
    "gemma4_unified": (
        GEMMA4 | {"attention_k_eq_v": True, "num_kv_shared_layers": 1},
        {"vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}},
    ),
    "muse_glimmer": (
        {
            "num_hidden_layers": 3,
            "head_dim": 8,
            "sliding_window": 11,
            "attention_bias": True,
            "final_logit_softcapping": 2.0,
        }
        | {"qk_scale_factor": 1.5, "output_multiplier": 0.7, "pad_token_id": 7, "bos_token_id": 1, "eos_token_id": 2},
        {
            "vision_config": TOWER | {"pos_emb_height": 2, "pos_emb_width": 2, "patch_size": 2},
            "out_hidden_size": 64,
            "projector_hidden_size": 16,
        },
    ),
}
FAMILIES |= {name: text for name, (text, _) in WRAPPERS.items()}


def make_family(folder, family, dtype=torch.float32, tokenizer=None, kind=None, **config):
    """`config` is for the text model."""
    torch.manual_seed(0)
    settings = TINY | FAMILIES[family] | config
    if family in WRAPPERS:
        settings = WRAPPERS[family][1] | {
            "text_config": settings,
            "tie_word_embeddings": settings["tie_word_embeddings"],
        }
    # A config changes the objects that it is given.
    model = (kind or auto_class(family)).from_config(AutoConfig.for_model(family, **json.loads(json.dumps(settings))))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            # Fresh states are forgotten within a token or two, which would hide a wrong one.
            if name.endswith("A_log"):
                tensor.uniform_(-4, 0)
            elif name.endswith("mixer.dt_bias"):
                tensor.uniform_(-4, -1)
            elif name.endswith(("correction_bias", "expert_bias", "layer_scalar", "proj_bias")):
                tensor.add_(0.1 * torch.randn_like(tensor))
    return save_model(model, folder, dtype, tokenizer)


def auto_class(family):
    return AutoModelForImageTextToText if family in WRAPPERS else AutoModelForCausalLM


def load_eager(folder, kind=None, **settings):
    """Only eager attention caps its scores. No tensor may be unused or missing. Only the text model is trained."""
    config = json.loads((folder / "config.json").read_text())
    settings = {"attn_implementation": "eager", "experts_implementation": "eager"} | settings
    model, report = (kind or auto_class(config["model_type"])).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **settings
    )
    assert not any(report.values()), report
    for name, parameter in model.named_parameters():
        if hasattr(model.base_model, "language_model") and not name.startswith(
            ("model.language_model.", "lm_head.", "score.")
        ):
            parameter.requires_grad_(False)
    return model


def loaded_weights(folder):
    """The text model's parameters, by the names and in the shapes that transformers gives them."""
    return {name: weight.detach() for name, weight in load_eager(folder).named_parameters() if weight.requires_grad}


def as_loaded(run):
    return dataclasses.replace(run, weights=loaded_weights(run.folder))


def make_family_adapter(folder, base, **config):
    """On every linear module of the text model, its experts and its routers, with a B that is not zero."""
    torch.manual_seed(1)
    model = load_eager(base)
    layers = {
        name: module
        for name, module in model.named_modules()
        if any(p.requires_grad for p in module.parameters(recurse=False))
    }
    linear = [name for name, module in layers.items() if isinstance(module, torch.nn.Linear | Conv1D)]
    stacks = [
        f"{name}.{own}"
        for name, module in layers.items()
        for own, p in module.named_parameters()
        if "experts" in name and p.ndim == 3
    ]
    routers = [
        f"{name}.weight" for name, module in layers.items() if type(module).__name__.lower().endswith("topkrouter")
    ]
    targets = [name for name in linear if not name.endswith(("lm_head", "mixer.out_proj"))]
    if model.config.model_type == "qwen3_next":
        # PEFT would shorten the list to `gate_proj` and so on, and take those for the experts' when it loads them.
        targets = "|".join(targets)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": targets, "target_parameters": stacks + routers or None}
    model = get_peft_model(model, LoraConfig(**settings | {"task_type": "CAUSAL_LM"} | config))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder


class OneByOne:
    """A model for reference.py that runs each row without padding: LongRoPE and NEFTune go by a sample's own length.

    Rows must end in a trained token. `before(batch, row, tokens)` is called for each, with both counted from 0.
    """

    def __init__(self, model, before=None):
        self.model, self.before, self.batches = model, before, 0

    def named_parameters(self):
        """By their names in the saved files."""
        for name, parameter in self.model.named_parameters():
            saved = name.replace(".modules_to_save.default", "").replace("_vector.default.weight", "_vector")
            yield saved, parameter

    def __call__(self, input_ids, labels):
        total = 0
        for row, (ids, targets) in enumerate(zip(input_ids, labels, strict=True)):
            tokens = int((targets >= 0).nonzero().max()) + 1
            if self.before:
                self.before(self.batches, row, tokens)
            logits = self.model(input_ids=ids[None, :tokens]).logits[0]
            total += torch.nn.functional.cross_entropy(logits[:-1], targets[1:tokens], reduction="sum")
        self.batches += 1
        return SimpleNamespace(loss=total / (labels[:, 1:] >= 0).sum())
