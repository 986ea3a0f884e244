"""Lets transformers take rows end to end on a CPU, where it has no attention for them but one with a dense mask."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

NAME = "packed_rows"


def layout_of(lengths: Sequence[int]) -> dict[str, Tensor]:
    """The model's arguments for rows of these lengths."""
    counts = torch.tensor(lengths)
    positions = torch.arange(max(lengths)).expand(len(lengths), -1)
    is_real = positions < counts[:, None]
    starts = counts.cumsum(0) - counts
    return {
        "position_ids": positions[is_real][None],
        "padded_tokens": (starts[:, None] + positions) * is_real,  # [rows, longest]
        "real_places": is_real.flatten().nonzero()[:, 0],  # [tokens]
    }


def attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: Tensor | None,
    *,
    scaling: float,
    padded_tokens: Tensor,
    real_places: Tensor,
    **_: object,
) -> tuple[Tensor, None]:
    """Pads for SDPA alone, which then runs its fastest kernel. The heads come as [1, heads, tokens, width]."""
    query, key, value = (heads[0].transpose(0, 1)[padded_tokens].transpose(1, 2) for heads in (query, key, value))
    out = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)[real_places][None], None


AttentionInterface.register(NAME, attend)
