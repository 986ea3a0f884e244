"""shardtune's random numbers for dropout and NEFTune, in Python: base/random.h and ops/noise.h."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

GOLDEN_RATIO = 0x9E3779B97F4A7C15


def split_mix(x):
    x = (x + GOLDEN_RATIO) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


class Stream:
    def __init__(self, seed):
        self.key = split_mix(seed)

    def bits(self, counter):
        return split_mix(self.key + counter * GOLDEN_RATIO)

    def at(self, *coordinates):
        stream = self
        for coordinate in coordinates:
            for part in [len(coordinate), *coordinate.encode()] if isinstance(coordinate, str) else [coordinate]:
                stream = Stream(stream.bits(part))
        return stream


def mix(x):
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
    x = (x ^ x >> 15) * np.uint32(0x735A2D97)
    return x ^ x >> 15


def token_keys(seed, step, sample, tokens):
    sequence = Stream(Stream(seed).at("noise", step, sample).bits(0))
    return np.array([sequence.bits(position) % 2**32 for position in range(tokens)], np.uint32)


def uniform(keys, site, columns):
    rows = mix(keys ^ mix(np.array([site], np.uint32)))
    bits = mix(rows[:, None] ^ np.arange(columns, dtype=np.uint32) * np.uint32(0x9E3779B9))
    return torch.from_numpy((bits >> 8).astype(np.float32)) * 2.0**-24


ORDER = ["qkv_proj", "q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "gate_proj", "up_proj", "down_proj"]


def draw_as_shardtune(model, batch, neftune=0.0, seed=0):
    """Gives PEFT's dropout modules shardtune's masks, and adds NEFTune's noise. Returns `before` for OneByOne."""
    keys = None

    def before(step, row, tokens):
        nonlocal keys
        keys = token_keys(seed, step + 1, step * batch + row, tokens)

    def add_noise(_module, _inputs, rows):
        _, tokens, width = rows.shape
        return rows + neftune / (tokens * width) ** 0.5 * (2 * uniform(keys, 0, width) - 1)

    def mask_at(site):
        return lambda module, inputs, _: (
            inputs[0] * (uniform(keys, site, inputs[0].shape[-1]) >= module.p) / (1 - module.p)
        )

    linears = [(name.split("."), module) for name, module in model.named_modules() if name.endswith("_proj")]
    linears.sort(key=lambda entry: (int(entry[0][-3]), ORDER.index(entry[0][-1])))
    for site, (_, module) in enumerate(linears, 1):
        for dropout in getattr(module, "lora_dropout", {}).values():
            if isinstance(dropout, torch.nn.Dropout):
                dropout.register_forward_hook(mask_at(site))
    model.get_input_embeddings().register_forward_hook(add_noise)
    model.train()
    return before


@contextmanager
def attention_dropout_as_shardtune(batch, seed=0):
    """Gives eager attention shardtune's masks, in layers of seven linear modules. Yields `before` for OneByOne."""
    keys, layer = None, 0

    def before(step, row, tokens):
        nonlocal keys, layer
        keys, layer = token_keys(seed, step + 1, step * batch + row, tokens), 0

    def dropout(probabilities, p, training):
        nonlocal layer
        _, heads, tokens, _ = probabilities.shape
        site_of_o_proj = 7 * layer + 4
        layer += 1
        draws = uniform(keys, site_of_o_proj | 1 << 31, tokens * heads).view(tokens, tokens, heads).permute(2, 0, 1)
        return probabilities * (draws >= p) / (1 - p) if training else probabilities

    with mock.patch("torch.nn.functional.dropout", dropout):
        yield before
