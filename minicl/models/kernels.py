"""Operations whose stock version is slow or wasteful. Each computes the same function as the stock one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .matmul import linear, product

NEGLIGIBLE = (
    1e-20  # smaller attention weights become 0: their products are subnormal, and slow on many CPUs
)


def dropout(x: Tensor, rate: float, plus: Tensor | None = None) -> Tensor:
    """`plus + dropout(x)`"""
    if rate and x.is_cpu and not torch.compiler.is_compiling():
        return _Dropout.apply(x, rate, plus)
    x = F.dropout(x, rate) if rate else x
    return x if plus is None else plus + x


def draw_mask(like: Tensor, rate: float) -> tuple[Tensor, float]:
    """1 where an element stays, and the factor for those. With 16 bits each, the rate is rounded to 1/65536."""
    # Seeding from torch lets activation checkpointing replay the mask.
    words = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw((like.numel() + 3) // 4)
    dropped = min(round(rate * 65536), 65535)
    keep = (words.view(np.uint16)[: like.numel()] >= dropped).view(np.uint8)
    return torch.from_numpy(keep).view(like.shape), 65536 / (65536 - dropped)


def masked(x: Tensor, keep: Tensor, factor: float, plus: Tensor | None = None) -> Tensor:
    result = keep.to(x.dtype if plus is None else plus.dtype)
    return torch.addcmul(
        x.new_zeros(()) if plus is None else plus, x, result, value=factor, out=result
    )


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, plus: Tensor | None) -> Tensor:
        keep, ctx.factor = draw_mask(x, rate)
        ctx.save_for_backward(keep)
        return masked(x, keep, ctx.factor, plus)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        return (
            masked(grad, ctx.saved_tensors[0], ctx.factor),
            None,
            grad if ctx.needs_input_grad[2] else None,
        )


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cpu and not weight.requires_grad and not torch.compiler.is_compiling():
        return _FrozenRMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


class _FrozenRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = (
            torch.full_like(length, eps).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()
        )
        unit = x * scale
        ctx.save_for_backward(unit, weight, scale)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        unit, weight, scale = ctx.saved_tensors
        grad = grad * weight
        along = (grad * unit).sum(-1, keepdim=True)
        return grad.addcmul_(unit, along, value=-1 / unit.shape[-1]).mul_(scale), None, None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    scale: float,
    rate: float = 0.0,
    causal: bool = False,
) -> Tensor:
    """q: [rows, heads, queries, size]; k, v: [rows, key heads, keys, size]; `bias` is added to the scores."""
    own_dropout = rate > 0 and q.is_cpu
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1 and (
        own_dropout or not q.is_cpu
    ):  # CUDA's fused kernels take a mask or shared heads, not both
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    if not own_dropout:
        shared_heads = q.shape[1] != k.shape[1]
        with nullcontext() if q.is_cpu else without_cudnn_attention():
            return F.scaled_dot_product_attention(
                q, k, v, bias, rate, causal, scale=scale, enable_gqa=shared_heads
            )
    if causal:
        bias = causal_bias(q.shape[2], k.shape[2], q.device)
    return _DroppedAttention.apply(
        (q if scale == 1 else q * scale).float(), k.float(), v.float(), bias, rate
    ).to(v.dtype)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Torch prefers it on recent GPUs. It compiles a kernel for each new shape, and nearly every batch has one."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


class _DroppedAttention(torch.autograd.Function):
    """The CPU has no fused kernel with dropout. This keeps one matrix of weights, where autograd keeps two."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, rate: float
    ) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        scores = q @ k.mT
        weights = torch.softmax(scores if bias is None else scores.add_(bias), -1, out=scores)
        torch.threshold_(weights, NEGLIGIBLE, 0)
        keep, ctx.factor = draw_mask(weights, rate)
        ctx.save_for_backward(q, k, v, weights, keep)
        return masked(weights, keep, ctx.factor) @ v

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, weights, keep = ctx.saved_tensors
        grad, dropped = grad.contiguous(), masked(weights, keep, ctx.factor)
        of_scores = (grad @ v.mT).mul_(dropped)
        of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1)
        of_k = of_scores.mT @ q if ctx.needs_input_grad[1] else None
        return (
            of_scores @ k,
            of_k,
            dropped.mT @ grad,
            of_scores if ctx.needs_input_grad[3] else None,
            None,
        )


def causal_bias(queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys], where the queries are the last of the keys."""
    return torch.full((queries, keys), -torch.inf, device=device).triu_(keys - queries + 1)


def aligned(bias: Tensor) -> Tensor:
    """The same values, in rows that start at multiples of 16. Otherwise CUDA's attention copies it in every layer."""
    keys = bias.shape[-1]
    return bias if bias.is_cpu else F.pad(bias, (0, -keys % 16))[..., :keys]


def padding_bias(real: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, keys] -> [rows, 1, 1, keys]"""
    return torch.zeros_like(real, dtype=dtype).masked_fill_(~real, -torch.inf)[:, None, None]


def token_losses(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy of `hidden @ head.T`, per token."""
    if head.requires_grad:
        return F.cross_entropy(linear(hidden, head).float(), labels, reduction="none")
    return _FrozenHeadLoss.apply(
        hidden, head, labels, torch.is_grad_enabled() and hidden.requires_grad
    )


class _FrozenHeadLoss(torch.autograd.Function):
    """Cross-entropy over slices of the vocabulary, so that the full logits are never stored.

    The running softmax covers every token except the label. With `q` as that softmax and `p` as
    the label's probability, the gradient is `(1 - p) * (q @ head - head[label])`. The usual form,
    `softmax @ head - head[label]`, cancels to rounding noise in 16 bits when `p` is near 1.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, labels: Tensor, needs_grad: bool) -> Tensor:
        largest = hidden.new_full((len(hidden), 1), -torch.inf, dtype=torch.float32)
        total = torch.zeros_like(largest)
        expected_row = torch.zeros_like(hidden, dtype=torch.float32)
        label_logit = torch.zeros_like(largest)
        size = max(1024, (1 << 19 if hidden.is_cpu else 1 << 26) // len(hidden))
        for start in range(0, len(head), size):
            rows = head[start : start + size]
            logits = product(hidden, rows).float()  # [tokens, size]

            # Take the label's logit out of the slice that holds it.
            offset = labels[:, None] - start
            column = offset.clamp(0, len(rows) - 1)
            is_label = offset == column
            picked = logits.gather(1, column)
            label_logit = torch.where(is_label, picked, label_logit)
            logits.scatter_(1, column, picked.masked_fill_(is_label, -torch.inf))

            previous, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
            shrink = (previous - largest).exp_()
            weights = (
                logits.sub_(largest).clamp_(min=-60).exp_()
            )  # the floor avoids slow subnormals
            total = total * shrink + weights.sum(1, keepdim=True)
            if needs_grad:
                expected_row.mul_(shrink).add_(product(weights.to(rows.dtype), rows.T))

        others = largest + total.log()  # the logsumexp of all other logits
        if needs_grad:
            wrong = torch.sigmoid(others - label_logit)  # 1 - p
            ctx.save_for_backward(expected_row.div_(total).sub_(head[labels]).mul_(wrong))
        return (torch.logaddexp(others, label_logit) - label_logit).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad[:, None] * ctx.saved_tensors[0], None, None, None
