"""Attention layouts: where the keys and values are that a pass's tokens attend to."""

from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from .attention import Padding, SequenceAttention
from .cache import Cache
from .packing import Packed
from .padded_attention import aligned, attend, distance_bias, padding_bias


class Layout(Protocol):
    def attend(
        self,
        layer: Hashable,
        q: Tensor,
        k: Any,
        v: Any,
        window: int | None = None,
        fused: Tensor | None = None,
    ) -> Tensor:
        """Takes q, k, v: [tokens, heads, head size], and returns [tokens, heads * head size].

        The other arguments are as in `SequenceAttention`.
        """


class SequenceLayout:
    """Complete sequences. With `store`, their keys and values go to those rows of that cache."""

    def __init__(self, attention: SequenceAttention, store: tuple[Cache, slice] | None = None):
        self.attention = attention
        self.store = store

    def attend(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        fused: Tensor | None = None,
    ) -> Tensor:
        if self.store:
            cache, rows = self.store
            cache.fill(layer, rows, self.attention.keys, k, v)
        return self.attention(q, k, v, window, fused)


class StepLayout:
    """A decoding step: one new token per row, which follows the tokens in the cache.

    `bias`, [rows, heads, 1, columns], replaces the causal mask.
    """

    def __init__(
        self, cache: Cache, positions: Tensor, scale: float, bias: Tensor | None = None
    ) -> None:
        self.cache, self.positions, self.scale = cache, positions, scale
        self.biases: dict[int | None, Tensor] = {} if bias is None else {None: aligned(bias)}

    def attend(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        fused: Tensor | None = None,
    ) -> Tensor:
        if window not in self.biases:
            distances = self.cache.distances(self.positions)[:, None, None]
            self.biases[window] = distance_bias(distances, window, q.dtype)
        # The heads that share a key head become its queries, so the cache is read only once.
        q = q.unflatten(1, (k.shape[1], -1))
        k, v = self.cache.append(layer, self.positions, k, v)
        return attend(q, k, v, self.biases[window], self.scale).flatten(1)


class SourceLayout:
    """Cross-attention in a decoding step, to the encoder's keys and values in the cache."""

    def __init__(self, cache: Cache, lengths: Tensor, scale: float, dtype: torch.dtype) -> None:
        self.cache, self.scale = cache, scale
        real = torch.arange(cache.source_columns, device=lengths.device) < lengths[:, None]
        self.bias = aligned(padding_bias(real, dtype))

    def attend(
        self,
        layer: Hashable,
        q: Tensor,
        k: None,
        v: None,
        window: int | None = None,
        fused: Tensor | None = None,
    ) -> Tensor:
        keys, values = self.cache.read(layer, is_source=True)
        return attend(q[:, :, None], keys, values, self.bias, self.scale).flatten(1)


class TreeLayout:
    """A tree of answers in each row, which follows that row's prompt in the cache."""

    def __init__(
        self, tokens: Packed, cache: Cache, positions: Tensor, mask: Tensor, scale: float
    ) -> None:
        """positions: [rows, nodes]; mask: [nodes, nodes]"""
        self.rows, self.cache, self.scale = Padding(tokens), cache, scale
        columns = torch.arange(cache.columns, device=positions.device)
        is_padding = columns >= positions[:, :1, None]  # the root follows the cached tokens
        to_prompt = (positions[:, :, None] - columns).masked_fill_(is_padding, -1)
        to_nodes = (positions[:, :, None] - positions[:, None]).masked_fill_(~mask, -1)
        self.distances = torch.cat([to_prompt, to_nodes], 2)[:, None]

    def attend(
        self,
        layer: Hashable,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        window: int | None = None,
        fused: Tensor | None = None,
    ) -> Tensor:
        q, k, v = map(self.rows.pad, (q, k, v))
        prompt_k, prompt_v = self.cache.read(layer)
        k = torch.cat([prompt_k, k], 2)
        v = torch.cat([prompt_v, v], 2)
        bias = distance_bias(self.distances, window, q.dtype)
        return self.rows.unpad(attend(q, k, v, bias, self.scale))
