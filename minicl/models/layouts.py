"""Which tokens attend to which in a decoder. Each `attend` takes [tokens, heads, size] and gives [tokens, all]."""

from collections.abc import Hashable
from typing import Protocol

import torch
from torch import Tensor

from .cache import Cache
from .kernels import aligned, attend
from .packing import Packed


class Layout(Protocol):
    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None
    ) -> Tensor: ...


def bias_of(distances: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """From how far each key lies before each query. A key that is hidden anyway lies after it."""
    is_hidden = (distances < 0) if window is None else (distances < 0) | (distances >= window)
    return aligned(torch.zeros_like(distances, dtype=dtype).masked_fill_(is_hidden, -torch.inf))


class Rows:
    """Whole sequences. The first `shared` tokens are a prefix of them all, and the rest are `own`."""

    def __init__(
        self,
        own: Packed,
        shared: int,
        dropout: float,
        store: tuple[Cache, slice] | None,
        flash: bool,
    ) -> None:
        self.own, self.shared, self.dropout, self.store, self.flash = (
            own,
            shared,
            dropout,
            store,
            flash,
        )
        self.biases: dict[tuple[int, int, int | None], Tensor] = {}

    def causal(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
        """The queries are the last of the keys. Padding follows the real tokens, so being causal hides it."""
        queries, keys, scale = q.shape[2], k.shape[2], q.shape[3] ** -0.5
        sees_all = window is None or window >= keys
        if sees_all and queries == keys:  # no mask, which lets flash attention run
            return attend(q, k, v, None, scale, dropout, causal=True)
        if sees_all and self.flash:
            from torch.nn.attention.bias import (
                causal_lower_right,  # it imports the compiler, which costs seconds
            )

            return attend(q, k, v, causal_lower_right(queries, keys), scale, dropout)
        if (queries, keys, window) not in self.biases:
            places = torch.arange(keys, device=q.device)
            self.biases[queries, keys, window] = bias_of(
                places[-queries:, None] - places, window, q.dtype
            )
        return attend(q, k, v, self.biases[queries, keys, window], scale, dropout)

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None
    ) -> Tensor:
        own, shared, size = self.own, self.shared, q.shape[2]
        if shared:
            (first_q, q), (first_k, k), (first_v, v) = (
                x.split([shared, len(x) - shared]) for x in (q, k, v)
            )
            first_q, first_k, first_v = (
                x.transpose(0, 1)[None] for x in (first_q, first_k, first_v)
            )
            first = (
                self.causal(first_q, first_k, first_v, window, 0.0)[0].transpose(0, 1).flatten(1)
            )
            k = torch.cat([first_k.expand(own.rows, -1, -1, -1), own.pad(k, size)], 2)
            v = torch.cat([first_v.expand(own.rows, -1, -1, -1), own.pad(v, size)], 2)
        else:
            k, v = own.pad(k, size), own.pad(v, size)
        if self.store:
            self.store[0].fill(layer, self.store[1], k, v, will_grow=True)
        mixed = own.unpad(self.causal(own.pad(q, size), k, v, window, self.dropout))
        return torch.cat([first, mixed]) if shared else mixed


def prompt_distances(cache: Cache, positions: Tensor) -> Tensor:
    """From queries at [rows, queries] to the cache's prompts: [rows, queries, columns]."""
    distances = positions[:, :, None] - torch.arange(cache.width, device=positions.device)
    return distances.masked_fill_(~cache.real_columns()[:, None], -1)


class Step:
    """One new token in each row, after all that the cache holds."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.biases = cache, dict[int | None, Tensor]()
        to_prompt = prompt_distances(cache, cache.lengths[:, None] + cache.steps)
        to_answer = cache.answer_distances().expand(len(to_prompt), 1, -1)
        self.distances = torch.cat([to_prompt, to_answer], 2)[:, None]

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None
    ) -> Tensor:
        if window not in self.biases:
            self.biases[window] = bias_of(self.distances, window, q.dtype)
        # Heads that share a key head act as its several queries, so the cache is read once.
        q = q.unflatten(1, (k.shape[1], -1))
        k, v = self.cache.append(layer, k[:, :, None], v[:, :, None])
        return attend(q, k, v, self.biases[window], q.shape[3] ** -0.5).flatten(1)


class TreeRows:
    """In each row, a tree of answers after the prompt that the cache holds."""

    def __init__(self, tokens: Packed, cache: Cache, positions: Tensor, sees: Tensor) -> None:
        self.tokens, self.cache = tokens, cache
        to_nodes = (positions[:, :, None] - positions[:, None]).masked_fill_(~sees, -1)
        self.distances = torch.cat([prompt_distances(cache, positions), to_nodes], 2)[:, None]

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None
    ) -> Tensor:
        q, k, v = (self.tokens.pad(x, x.shape[2]) for x in (q, k, v))
        k, v = (torch.cat(pair, 2) for pair in zip(self.cache.read(layer), (k, v)))
        bias = bias_of(self.distances, window, q.dtype)
        return self.tokens.unpad(attend(q, k, v, bias, q.shape[3] ** -0.5))
