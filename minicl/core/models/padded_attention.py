"""Attention over padded rows in plain PyTorch, and its masks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels import apply_mask, draw_mask

# Smaller attention weights become 0, since their products are subnormal and slow on many CPUs.
MIN_ATTENTION_WEIGHT = 1e-20


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    scale: float,
    rate: float = 0.0,
    causal: bool = False,
) -> Tensor:
    """Computes attention, with `bias` added to the scores and dropout of `rate` on the weights.

    q: [rows, heads, queries, head size]; k, v: [rows, key heads, keys, head size]
    """
    cpu_dropout = rate > 0 and q.is_cpu
    repeats = q.shape[1] // k.shape[1]
    # CUDA's fused kernels support either a mask or shared key heads, but not both.
    if repeats > 1 and (cpu_dropout or not q.is_cpu):
        k = k.repeat_interleave(repeats, 1)
        v = v.repeat_interleave(repeats, 1)
    if not q.is_cpu:
        modes: list[int] = []
        if q.requires_grad or k.requires_grad or v.requires_grad:
            q, k, v = _Deterministic.apply(modes, False, q, k, v)
        with without_cudnn_attention():
            output = F.scaled_dot_product_attention(q, k, v, bias, rate, causal, scale=scale)
        return _Deterministic.apply(modes, True, output)[0] if q.requires_grad else output
    if not cpu_dropout:
        return F.scaled_dot_product_attention(
            q, k, v, bias, rate, causal, scale=scale, enable_gqa=repeats > 1
        )
    if causal:  # the queries are the keys
        bias = torch.full((q.shape[2], k.shape[2]), -torch.inf).triu_(1)
    if scale != 1:
        q = q * scale
    q = q.float()
    return _DroppedAttention.apply(q, k.float(), v.float(), bias, rate).to(v.dtype)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Disables cuDNN attention, which torch prefers on recent GPUs.

    It compiles a kernel for each new shape, and nearly every batch has a new shape.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class _Deterministic(torch.autograd.Function):
    """An identity, whose backward pass starts or ends torch's deterministic mode.

    Without that mode, the backward pass of CUDA's attention adds in a random order. With it
    everywhere, other operations would be slower or refused.
    """

    @staticmethod
    def forward(ctx: Any, modes: list[int], starts: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.modes, ctx.starts = modes, starts
        return tuple(x.view_as(x) for x in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.starts:
            ctx.modes.append(torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error")
        elif ctx.modes:
            torch.set_deterministic_debug_mode(ctx.modes.pop())
        return None, None, *grads


class _DroppedAttention(torch.autograd.Function):
    """Attention with dropout for the CPU, which has no fused kernel for it.

    It saves one matrix of weights for the backward pass, where autograd would save two.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, rate: float
    ) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        scores = q @ k.mT
        if bias is not None:
            scores.add_(bias)
        weights = torch.softmax(scores, -1, out=scores)
        torch.threshold_(weights, MIN_ATTENTION_WEIGHT, 0)
        keep, ctx.factor = draw_mask(weights, rate)
        ctx.save_for_backward(q, k, v, weights, keep)
        return apply_mask(weights, keep, ctx.factor) @ v

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, weights, keep = ctx.saved_tensors
        grad = grad.contiguous()
        dropped = apply_mask(weights, keep, ctx.factor)
        grad_scores = (grad @ v.mT).mul_(dropped)
        grad_scores.addcmul_(weights, grad_scores.sum(-1, keepdim=True), value=-1)
        grad_k = grad_scores.mT @ q if ctx.needs_input_grad[1] else None
        grad_q = grad_scores @ k
        grad_v = dropped.mT @ grad
        grad_bias = grad_scores if ctx.needs_input_grad[3] else None
        return grad_q, grad_k, grad_v, grad_bias, None


def aligned(bias: Tensor) -> Tensor:
    """Returns `bias` with its rows aligned to multiples of 16 elements.

    CUDA's attention would otherwise make an aligned copy in every layer.
    """
    if bias.is_cpu:
        return bias
    keys = bias.shape[-1]
    return F.pad(bias, (0, -keys % 16))[..., :keys]


def padding_bias(real: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a mask of real tokens, [rows, keys], into a bias, [rows, 1, 1, keys]."""
    return torch.zeros_like(real, dtype=dtype).masked_fill_(~real, -torch.inf)[:, None, None]


def distance_bias(distances: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Returns an attention bias, given how far each key lies before each query.

    Keys outside the window are masked, and so are keys with a negative distance.
    """
    is_masked = distances < 0
    if window is not None:
        is_masked = is_masked | (distances >= window)
    return aligned(torch.zeros_like(distances, dtype=dtype).masked_fill_(is_masked, -torch.inf))
