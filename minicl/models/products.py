"""Matrix products. On x86, torch sends fp32 ones to MKL, which on AMD processors is half as fast as oneDNN."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and hasattr(torch.ops.mkldnn, "_linear_pointwise")
SMALLEST_WEIGHT = 1 << 14  # oneDNN compiles a kernel for each new shape, which a small product never earns back


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    is_large = weight.numel() >= SMALLEST_WEIGHT and len(x) > 0
    return HAS_ONEDNN and x.is_cpu and x.dtype == torch.float32 and is_large and bool(torch.backends.mkldnn.enabled)


def is_cpu_half(x: Tensor) -> bool:
    """Most CPUs emulate fp16 products, up to 100 times slower. Adding up in fp32 and rounding is what a GPU does."""
    return x.is_cpu and x.dtype == torch.float16


def product(x: Tensor, weight: Tensor, plus: Tensor | None = None) -> Tensor:
    """`x @ weight.T + plus`, outside autograd. x: [tokens, in]; weight: [out, in], or a transposed view."""
    if is_cpu_half(x):
        return product(x.float(), weight.float(), None if plus is None else plus.float()).half()
    if not suits_onednn(x, weight):
        return F.linear(x, weight) if plus is None else torch.addmm(plus, x, weight.T)
    if plus is None:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, plus, weight, None, "add")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if not (suits_onednn(x, weight) or is_cpu_half(x)):
        return F.linear(x, weight)
    return _Linear.apply(x, weight) if torch.is_grad_enabled() else product(x, weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return product(grad, weight.T) if ctx.needs_input_grad[0] else None, None if x is None else product(grad.T, x.T)
