"""Operations whose stock CPU version is slow or wasteful. Each computes the same function as the stock one."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def dropout(x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return x
    return _Dropout.apply(x, rate) if x.is_cpu else F.dropout(x, rate)


class _Dropout(torch.autograd.Function):
    """Spends 16 random bits on an element, so the rate is rounded to a multiple of 1/65536."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        # Seeding from torch lets activation checkpointing replay the mask.
        words = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw((x.numel() + 3) // 4)
        dropped = min(round(rate * 65536), 65535)
        keep = torch.from_numpy((words.view(np.uint16)[: x.numel()] >= dropped).view(np.uint8)).view(x.shape)
        ctx.scale = 65536 / (65536 - dropped)
        ctx.save_for_backward(keep)
        return keep.to(x.dtype).mul_(ctx.scale).mul_(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0].to(grad.dtype).mul_(ctx.scale).mul_(grad), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cpu and not weight.requires_grad:
        return _FrozenRMSNorm.apply(x, weight, eps)
    return F.rms_norm(x, weight.shape, weight, eps)


class _FrozenRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        x, weight, scale = ctx.saved_tensors
        grad = (grad * weight).mul_(scale)
        along_x = torch.linalg.vecdot(grad, x).unsqueeze_(-1).mul_(scale.square())
        return grad.addcmul_(x, along_x, value=-1 / x.shape[-1]), None, None


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float, rate: float = 0.0, causal: bool = False
) -> Tensor:
    """q: [rows, heads, queries, size]; k, v: [rows, key heads, keys, size]; `bias` is added to the scores."""
    own_dropout = rate > 0 and q.is_cpu
    repeats = q.shape[1] // k.shape[1]
    if repeats > 1 and (own_dropout or not q.is_cpu):  # CUDA's fused kernels take a mask or shared heads, not both
        k, v = k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)
    if not own_dropout:
        shared_heads = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, bias, rate, causal, scale=scale, enable_gqa=shared_heads)
    scores = (q if scale == 1 else q * scale).float() @ k.float().mT
    if causal:
        bias = causal_bias(q.shape[2], k.shape[2], q.device)
    return dropout((scores if bias is None else scores + bias).softmax(-1), rate).to(v.dtype) @ v


def causal_bias(queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys], where the queries are the last of the keys."""
    return torch.full((queries, keys), -torch.inf, device=device).triu_(keys - queries + 1)


def padding_bias(real: Tensor, dtype: torch.dtype) -> Tensor:
    """[rows, keys] -> [rows, 1, 1, keys]"""
    return torch.zeros_like(real, dtype=dtype).masked_fill_(~real, -torch.inf)[:, None, None]


def token_losses(hidden: Tensor, head: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy of `hidden @ head.T`, per token."""
    if head.requires_grad:
        return F.cross_entropy(F.linear(hidden, head).float(), labels, reduction="none")
    return _FrozenHeadLoss.apply(hidden, head, labels, torch.is_grad_enabled() and hidden.requires_grad)


class _FrozenHeadLoss(torch.autograd.Function):
    """Walks the vocabulary in slices with a running softmax, so the logits are never held whole.

    The gradient of a token's loss is `softmax(logits) @ head - head[label]`, which the same walk adds up.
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
            logits = F.linear(hidden, rows).float()  # [tokens, size]
            column = labels[:, None] - start
            label_logit = torch.where(column >= 0, logits.gather(1, column.clamp(0, len(rows) - 1)), label_logit)
            previous, largest = largest, torch.maximum(largest, logits.amax(1, keepdim=True))
            shrink = (previous - largest).exp_()
            weights = logits.sub_(largest).clamp_(min=-60).exp_()  # the floor keeps slow subnormals out
            total = total * shrink + weights.sum(1, keepdim=True)
            if needs_grad:
                expected_row.mul_(shrink).add_(weights.to(rows.dtype) @ rows)
        if needs_grad:
            ctx.save_for_backward(expected_row.div_(total).sub_(head[labels]))
        return (largest - label_logit + total.log()).squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return grad[:, None] * ctx.saved_tensors[0], None, None, None
