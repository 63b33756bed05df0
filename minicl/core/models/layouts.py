"""Attention to the keys and values in a cache. Each function prepares it for all layers."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from .attention import Padding
from .cache import Cache
from .packing import Packed
from .padded_attention import aligned, attend, distance_bias, padding_bias

# Where the keys and values are that a pass's tokens attend to. `SequenceAttention` is one too, and
# describes the arguments: the layer, q, k, v and the window.
Layout = Callable[[Hashable, Tensor, Any, Any, int | None], Tensor]


def step_layout(
    cache: Cache, positions: Tensor, scale: float, bias: Tensor | None = None
) -> Layout:
    """A decoding step: one new token per row, which follows the tokens in the cache.

    `bias`, [rows, heads, 1, columns], replaces the causal mask.
    """
    biases: dict[int | None, Tensor] = {} if bias is None else {None: aligned(bias)}

    def layout(layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        if window not in biases:
            distances = cache.distances(positions)[:, None, None]
            biases[window] = distance_bias(distances, window, q.dtype)
        # The heads that share a key head become its queries, so the cache is read only once.
        q = q.unflatten(1, (k.shape[1], -1))
        k, v = cache.append(layer, positions, k, v)
        return attend(q, k, v, biases[window], scale).flatten(1)

    return layout


def source_layout(cache: Cache, lengths: Tensor, scale: float, dtype: torch.dtype) -> Layout:
    """Cross-attention in a decoding step, to the encoder's keys and values in the cache."""
    real = torch.arange(cache.source_columns, device=lengths.device) < lengths[:, None]
    bias = aligned(padding_bias(real, dtype))

    def layout(layer: Hashable, q: Tensor, k: None, v: None, window: int | None) -> Tensor:
        keys, values = cache.read(layer, is_source=True)
        return attend(q[:, :, None], keys, values, bias, scale).flatten(1)

    return layout


def tree_layout(
    tokens: Packed, cache: Cache, positions: Tensor, mask: Tensor, scale: float
) -> Layout:
    """A tree of answers in each row, which follows that row's prompt in the cache.

    positions: [rows, nodes]; mask: [nodes, nodes]
    """
    rows, columns = Padding(tokens), torch.arange(cache.columns, device=positions.device)
    is_padding = columns >= positions[:, :1, None]  # the root follows the cached tokens
    to_prompt = (positions[:, :, None] - columns).masked_fill_(is_padding, -1)
    to_nodes = (positions[:, :, None] - positions[:, None]).masked_fill_(~mask, -1)
    distances = torch.cat([to_prompt, to_nodes], 2)[:, None]

    def layout(layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
        q, k, v = map(rows.pad, (q, k, v))
        prompt_k, prompt_v = cache.read(layer)
        k = torch.cat([prompt_k, k], 2)
        v = torch.cat([prompt_v, v], 2)
        return rows.unpad(attend(q, k, v, distance_bias(distances, window, q.dtype), scale))

    return layout
