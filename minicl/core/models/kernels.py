"""Faster or more memory-efficient equivalents of standard PyTorch operations."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .matmul import linear, product


def dropout(x: Tensor, rate: float, plus: Tensor | None = None) -> Tensor:
    """Returns `plus + dropout(x)`."""
    if rate and x.is_cpu and not torch.compiler.is_compiling():
        return _Dropout.apply(x, rate, plus)
    if rate:
        x = F.dropout(x, rate)
    return x if plus is None else plus + x


def draw_mask(like: Tensor, rate: float) -> tuple[Tensor, float]:
    """Returns a dropout mask, which is 1 for kept elements, and the factor that rescales them.

    Each element uses 16 random bits, so the rate is rounded to a multiple of 1/65536.
    """
    # Seeding from torch lets activation checkpointing replay the mask.
    seed = int(torch.randint(1 << 62, ()))
    words = np.random.SFC64(seed).random_raw((like.numel() + 3) // 4)
    dropped = min(round(rate * 65536), 65535)
    keep = (words.view(np.uint16)[: like.numel()] >= dropped).view(np.uint8)
    return torch.from_numpy(keep).view(like.shape), 65536 / (65536 - dropped)


def apply_mask(x: Tensor, keep: Tensor, factor: float, plus: Tensor | None = None) -> Tensor:
    """Returns `plus + x * keep * factor`."""
    if plus is None:
        result = keep.to(x.dtype)
        plus = x.new_zeros(())
    else:
        result = keep.to(plus.dtype)
    return torch.addcmul(plus, x, result, value=factor, out=result)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, plus: Tensor | None) -> Tensor:
        keep, ctx.factor = draw_mask(x, rate)
        ctx.save_for_backward(keep)
        return apply_mask(x, keep, ctx.factor, plus)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        (keep,) = ctx.saved_tensors
        grad_plus = grad if ctx.needs_input_grad[2] else None
        return apply_mask(grad, keep, ctx.factor), None, grad_plus


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not x.is_cpu or weight.requires_grad or torch.compiler.is_compiling():
        return F.rms_norm(x, weight.shape, weight, eps)
    if x.requires_grad:
        return _FrozenRMSNorm.apply(x, weight, eps)
    return (x * inverse_rms(x, eps)).mul_(weight)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(norm, eps).addcmul_(norm, norm, value=1 / x.shape[-1]).rsqrt_()


class _FrozenRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = inverse_rms(x, eps)
        normed = x * scale
        ctx.save_for_backward(normed, weight, scale)
        return normed * weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        normed, weight, scale = ctx.saved_tensors
        grad = grad * weight
        dot = (grad * normed).sum(-1, keepdim=True)
        return grad.addcmul_(normed, dot, value=-1 / normed.shape[-1]).mul_(scale), None, None


def token_losses(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """Returns each token's cross-entropy under the logits `hidden @ head.T`."""
    if head.requires_grad:
        return F.cross_entropy(linear(hidden, head).float(), labels, reduction="none")
    needs_grad = torch.is_grad_enabled() and hidden.requires_grad
    return _FrozenHeadLoss.apply(hidden, head, labels, needs_grad)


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
        logits_per_slice = 1 << 19 if hidden.is_cpu else 1 << 26
        size = max(1024, logits_per_slice // len(hidden))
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

            previous = largest
            largest = torch.maximum(largest, logits.amax(1, keepdim=True))
            shrink = (previous - largest).exp_()
            weights = logits.sub_(largest).clamp_(min=-60).exp_()  # clamping avoids slow subnormals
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
