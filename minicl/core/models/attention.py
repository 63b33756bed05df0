"""Attention over packed sequences, by the Triton kernel or in plain PyTorch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .cache import Cache
from .fast_paths import ATTENTION, FastPaths, are_finite, distance
from .packing import Packed, upload
from .padded_attention import aligned, attend, distance_bias, padding_bias

MOST_SEQUENCES = 65_535  # CUDA's limit on the third dimension of a grid


class Padding:
    """Converts the tokens after a prefix to and from padded rows."""

    def __init__(self, tokens: Packed) -> None:
        device = tokens.ids.device
        self.rows, self.width = len(tokens.lengths), int(tokens.lengths.max())
        fillers = len(tokens.ids) - tokens.count
        real = np.arange(self.width) < tokens.lengths[:, None]  # [rows, width]
        self.is_ragged = not real.all()
        self.is_full = not self.is_ragged and not fillers
        self.real = upload(real, device)
        self.cell_of_token = upload(np.pad(real.ravel().nonzero()[0], (0, fillers)), device)
        # A padding cell repeats the last token of its row.
        self.token_of_cell = upload(real.cumsum() - 1, device)

    def pad(self, x: Tensor) -> Tensor:
        """[tokens, heads, size] -> [rows, heads, width, size]. The caller must mask padding."""
        cells = x if self.is_full else x.flatten(1).index_select(0, self.token_of_cell)
        return cells.view(self.rows, self.width, *x.shape[1:]).transpose(1, 2)

    def unpad(self, x: Tensor) -> Tensor:
        """[rows, heads, width, size] -> [tokens, heads * size]"""
        x = x.transpose(1, 2).reshape(self.rows * self.width, -1)
        return x if self.is_full else x.index_select(0, self.cell_of_token)


@dataclass
class SequenceAttention:
    """Each row of `queries` attends to the same row of `keys`. All layers of a pass share one."""

    queries: Packed
    keys: Packed
    fast: FastPaths
    scale: float
    dropout: float
    bias: Tensor | None = None  # [heads, width, width], by positions
    is_causal: bool = False  # only then may the sequences have a shared prefix
    store: tuple[Cache, slice] | None = None  # the rows of a cache that get the keys and values
    masks: dict[Any, Tensor] = field(default_factory=dict)

    def __call__(
        self, layer: Hashable, q: Tensor, k: Tensor, v: Tensor, window: int | None = None
    ) -> Tensor:
        """Takes q, k, v: [tokens, heads, head size], and returns [tokens, heads * head size].

        With a `window`, a token attends to that many tokens at most, including itself.
        """
        if self.store:
            cache, rows = self.store
            cache.fill(layer, rows, self.keys, k, v)
        if window is not None and window >= self.keys.bound:
            window = None
        if not self.uses_kernel(q, k, v, window):
            return self.plainly(q, k, v, window, self.dropout)
        seed = torch.randint(2**31 - 1, (1,), device=q.device) if self.dropout else None
        return self.by_kernel(q, k, v, window, self.dropout, seed)

    # The plain path

    @cached_property
    def query_rows(self) -> Padding:
        return Padding(self.queries)

    @cached_property
    def key_rows(self) -> Padding:
        return self.query_rows if self.keys is self.queries else Padding(self.keys)

    def plainly(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, rate: float) -> Tensor:
        rows, prefix_length = self.query_rows, self.queries.prefix_length
        if not self.is_causal:
            q, k, v = rows.pad(q), self.key_rows.pad(k), self.key_rows.pad(v)
            return rows.unpad(attend(q, k, v, self.mask(q.dtype), self.scale, rate))
        if not prefix_length:
            return rows.unpad(self.causal(rows.pad(q), rows.pad(k), rows.pad(v), window, rate))

        prefixes, tails = zip(
            *(x.split([prefix_length, len(x) - prefix_length]) for x in (q, k, v))
        )
        prefix_q, prefix_k, prefix_v = (x.transpose(0, 1)[None] for x in prefixes)
        prefix_output = self.causal(prefix_q, prefix_k, prefix_v, window, 0.0)
        q, k, v = map(rows.pad, tails)
        k = torch.cat([prefix_k.expand(len(k), -1, -1, -1), k], 2)
        v = torch.cat([prefix_v.expand(len(v), -1, -1, -1), v], 2)
        output = rows.unpad(self.causal(q, k, v, window, rate))
        return torch.cat([prefix_output[0].transpose(0, 1).flatten(1), output])

    def mask(self, dtype: torch.dtype) -> Tensor:
        """Returns the bias, which also hides the keys that are padding."""
        if dtype not in self.masks:
            mask = padding_bias(self.key_rows.real, dtype)
            if self.bias is not None:
                width = self.key_rows.width
                bias = self.bias[None, :, :width, :width].to(dtype)
                mask = bias + mask if self.key_rows.is_ragged else bias
            self.masks[dtype] = aligned(mask)
        return self.masks[dtype]

    def causal(self, q: Tensor, k: Tensor, v: Tensor, window: int | None, rate: float) -> Tensor:
        """Computes causal attention for queries at the last positions of the keys.

        Padding follows the real tokens, so the causal mask hides it too.
        """
        queries, keys = q.shape[2], k.shape[2]
        if queries == keys <= (window or keys):  # without a mask, flash attention can run
            return attend(q, k, v, None, self.scale, rate, causal=True)
        kind = queries, keys, window, q.dtype
        if kind not in self.masks:
            positions = torch.arange(keys, device=q.device)
            distances = positions[-queries:, None] - positions
            self.masks[kind] = distance_bias(distances, window, q.dtype)
        return attend(q, k, v, self.masks[kind], self.scale, rate)

    # The kernel

    @cached_property
    def whole_tiles(self) -> Tensor | None:
        """The bias, padded so that the kernel can read it without a mask."""
        if self.bias is None:
            return None
        missing = self.keys.bound - self.keys.width
        return (F.pad(self.bias, (0, missing, 0, missing)) if missing else self.bias).contiguous()

    def by_kernel(
        self, q: Tensor, k: Tensor, v: Tensor, window: int | None, rate: float, seed: Tensor | None
    ) -> Tensor:
        from .attention_kernel import Pattern, packed_attention  # Triton may not be installed

        bias = self.whole_tiles
        pattern = Pattern(self.queries, self.keys, bias, self.scale, self.is_causal, window)
        return packed_attention(q, k, v, pattern, rate, seed)

    def uses_kernel(self, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> bool:
        if ATTENTION not in self.fast.allowed or len(self.keys.starts) > MOST_SEQUENCES:
            return False
        if self.bias is not None:
            is_too_large = len(self.bias) * self.keys.bound**2 >= 2**31  # for its int32 offsets
            if self.bias.requires_grad or is_too_large:
                return False
        has_grad = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
        flags = self.is_causal, self.bias is None, window is None, self.dropout > 0, has_grad
        check = partial(self.kernel_agrees, (q, k, v), window, has_grad)
        return self.fast.uses_kernel(ATTENTION, (q.dtype, q.shape[1:], k.shape[1], flags), check)

    def kernel_agrees(
        self, inputs: Sequence[Tensor], window: int | None, has_grad: bool
    ) -> bool | None:
        """Compares the output and the gradients with the plain ones. It draws no random number."""
        q, dtype = inputs[0], inputs[0].dtype
        grad = torch.arange(q.numel(), device=q.device).sin().view(len(q), -1).to(dtype)
        grad[self.queries.count :] = 0

        def results(attention: Callable[..., Tensor], dtype: torch.dtype, **how: Any) -> list:
            leaves = [x.detach().to(dtype).requires_grad_(has_grad) for x in inputs]
            # These hooks keep activation checkpointing from counting the tensors that are saved.
            with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
                output = attention(*leaves, window, **how)
            gradients = torch.autograd.grad(output, leaves, grad.to(dtype)) if has_grad else ()
            return [output.detach()[: self.queries.count], *gradients]

        exact = results(self.plainly, torch.float32, rate=0.0)
        plain = exact if dtype is torch.float32 else results(self.plainly, dtype, rate=0.0)
        if not are_finite([*exact, *plain]):
            return None
        # With a seed and a rate of 0, the program that does dropout keeps every weight.
        seed = q.new_ones(1, dtype=torch.int64) if self.dropout else None
        found = results(self.by_kernel, dtype, rate=0.0, seed=seed)
        tolerance = 1e-3 if dtype is torch.float32 else 3e-2
        # A gradient can cancel to rounding noise, so the plain path's own error is allowed too.
        noise = 0.01 * max(float(x.norm()) for x in exact)
        for ours, theirs, right in zip(found, plain, exact):
            limit = 4 * distance(theirs, right) + tolerance * (float(right.norm()) + noise)
            if not distance(ours, right) <= limit:
                return False
        if not (self.dropout and has_grad):
            return True

        # The output is linear in v, so these sums are equal if both passes use the same mask.
        output, _, _, grad_v = results(self.by_kernel, dtype, rate=self.dropout, seed=seed)
        forward = output.float() * grad[: len(output)]
        backward = grad_v.float() * inputs[2].detach()
        size = max(float(forward.norm()), float(backward.norm()))
        return distance(forward.sum(), backward.sum()) <= tolerance * size
