"""Attention layouts of a decoder-only model: which of the packed tokens attend to which."""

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
    ) -> Tensor:
        """Takes q, k, v: [tokens, heads, head size], and returns [tokens, heads * head size]."""


def distance_bias(distances: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Returns an attention bias, given how far each key lies before each query.

    Keys outside the window are masked, and so are keys with a negative distance.
    """
    is_masked = distances < 0
    if window is not None:
        is_masked = is_masked | (distances >= window)
    return aligned(torch.zeros_like(distances, dtype=dtype).masked_fill_(is_masked, -torch.inf))


def prompt_distances(cache: Cache, positions: Tensor) -> Tensor:
    """Returns the distances from `positions` to the cached prompts, with -1 for padding.

    [rows, queries] -> [rows, queries, prompt columns]
    """
    distances = positions[:, :, None] - torch.arange(cache.width, device=positions.device)
    return distances.masked_fill_(~cache.prompt_mask()[:, None], -1)


class SequenceLayout:
    """Complete sequences: `prefix_length` tokens that they all share, followed by `suffixes`.

    With `store`, the keys and values are also written to those rows of that cache.
    """

    def __init__(
        self,
        suffixes: Packed,
        prefix_length: int,
        dropout: float,
        store: tuple[Cache, slice] | None,
        flash: bool,
    ) -> None:
        self.suffixes = suffixes
        self.prefix_length = prefix_length
        self.dropout = dropout
        self.store = store
        self.flash = flash
        self.biases: dict[tuple[int, int, int | None], Tensor] = {}

    def causal(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, dropout: float) -> Tensor:
        """Computes causal attention for queries at the last positions of the keys.

        Padding follows the real tokens, so the causal mask hides it too.
        """
        queries, keys = q.shape[2], k.shape[2]
        scale = q.shape[3] ** -0.5
        fits_window = window is None or window >= keys
        if fits_window and queries == keys:  # without a mask, flash attention can run
            return attend(q, k, v, None, scale, dropout, causal=True)
        if fits_window and self.flash:
            # This module imports the compiler, which takes seconds.
            from torch.nn.attention.bias import causal_lower_right

            return attend(q, k, v, causal_lower_right(queries, keys), scale, dropout)
        if (queries, keys, window) not in self.biases:
            positions = torch.arange(keys, device=q.device)
            distances = positions[-queries:, None] - positions
            self.biases[queries, keys, window] = distance_bias(distances, window, q.dtype)
        return attend(q, k, v, self.biases[queries, keys, window], scale, dropout)

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None
    ) -> Tensor:
        suffixes = self.suffixes
        size = q.shape[2]
        if self.prefix_length:
            lengths = [self.prefix_length, len(q) - self.prefix_length]
            prefix_q, q = q.split(lengths)
            prefix_k, k = k.split(lengths)
            prefix_v, v = v.split(lengths)
            prefix_q = prefix_q.transpose(0, 1)[None]  # [1, heads, prefix length, size]
            prefix_k = prefix_k.transpose(0, 1)[None]
            prefix_v = prefix_v.transpose(0, 1)[None]
            prefix_output = self.causal(prefix_q, prefix_k, prefix_v, window, 0.0)
            prefix_output = prefix_output[0].transpose(0, 1).flatten(1)
            k = torch.cat([prefix_k.expand(suffixes.rows, -1, -1, -1), suffixes.pad(k, size)], 2)
            v = torch.cat([prefix_v.expand(suffixes.rows, -1, -1, -1), suffixes.pad(v, size)], 2)
        else:
            k = suffixes.pad(k, size)
            v = suffixes.pad(v, size)
        if self.store:
            cache, rows = self.store
            cache.fill(layer, rows, k, v, will_grow=True)
        output = suffixes.unpad(self.causal(suffixes.pad(q, size), k, v, window, self.dropout))
        if self.prefix_length:
            output = torch.cat([prefix_output, output])
        return output


class StepLayout:
    """A decoding step: one new token per row, which follows the tokens in the cache."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.biases: dict[int | None, Tensor] = {}
        to_prompt = prompt_distances(cache, cache.positions()[:, None])
        to_answer = cache.answer_distances()[:, None].expand(len(to_prompt), 1, -1)
        self.distances = torch.cat([to_prompt, to_answer], 2)[:, None]

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None
    ) -> Tensor:
        if window not in self.biases:
            self.biases[window] = distance_bias(self.distances, window, q.dtype)
        # The heads that share a key head become its queries, so the cache is read only once.
        q = q.unflatten(1, (k.shape[1], -1))
        k, v = self.cache.append(layer, k[:, :, None], v[:, :, None])
        return attend(q, k, v, self.biases[window], q.shape[3] ** -0.5).flatten(1)


class TreeLayout:
    """A tree of answers in each row, which follows that row's prompt in the cache."""

    def __init__(self, tokens: Packed, cache: Cache, positions: Tensor, mask: Tensor) -> None:
        self.tokens = tokens
        self.cache = cache
        to_nodes = (positions[:, :, None] - positions[:, None]).masked_fill_(~mask, -1)
        self.distances = torch.cat([prompt_distances(cache, positions), to_nodes], 2)[:, None]

    def attend(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None
    ) -> Tensor:
        q, k, v = (self.tokens.pad(x, x.shape[2]) for x in (q, k, v))
        prompt_k, prompt_v = self.cache.read(layer)
        k = torch.cat([prompt_k, k], 2)
        v = torch.cat([prompt_v, v], 2)
        bias = distance_bias(self.distances, window, q.dtype)
        return self.tokens.unpad(attend(q, k, v, bias, q.shape[3] ** -0.5))
