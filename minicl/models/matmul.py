"""Matrix products. On x86, torch sends fp32 ones to MKL, which on AMD processors is half as fast as oneDNN."""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_ONEDNN = platform.machine() in ("x86_64", "AMD64") and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
IS_INTEL = hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get(
    "cpu_name", ""
)
LACKS_BF16 = (
    HAS_ONEDNN and not torch.cpu._is_avx512_bf16_supported()
)  # oneDNN's own answer counts its emulation
SMALLEST_WEIGHT = (
    1 << 14
)  # oneDNN compiles a kernel for each new shape, which a small product never earns back


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Even a `to` that does nothing costs the host time, and a step has thousands."""
    return x if x.dtype is dtype else x.to(dtype)


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not x.is_cpu or weight.numel() < SMALLEST_WEIGHT or torch.compiler.is_compiling():
        return False
    if IS_INTEL and (
        torch.is_grad_enabled() or len(x) > 128
    ):  # there MKL is faster, but for decoding's few rows
        return False
    return (
        HAS_ONEDNN
        and x.dtype is torch.float32
        and len(x) > 0
        and bool(torch.backends.mkldnn.enabled)
    )


def is_cpu_half(x: Tensor) -> bool:
    """A CPU emulates a type that it lacks, up to 100 times slower. A GPU too adds up in fp32 and then rounds."""
    return x.is_cpu and (x.dtype is torch.float16 or (LACKS_BF16 and x.dtype is torch.bfloat16))


def product(x: Tensor, weight: Tensor, plus: Tensor | None = None) -> Tensor:
    """`x @ weight.T + plus`, outside autograd. x: [tokens, in]; weight: [out, in], or a transposed view."""
    if is_cpu_half(x):
        return product(x.float(), weight.float(), None if plus is None else plus.float()).to(
            x.dtype
        )
    if not suits_onednn(x, weight):
        return F.linear(x, weight) if plus is None else torch.addmm(plus, x, weight.t())
    if plus is None:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, plus, weight, None, "add")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    if not (suits_onednn(x, weight) or is_cpu_half(x)):
        return F.linear(x, weight)
    return _Linear.apply(x, weight) if torch.is_grad_enabled() else product(x, weight)


def multiply(x: Tensor, matrix: Tensor, plus: Tensor | None = None) -> Tensor:
    """`x @ matrix + plus`, in one operation where it can be."""
    if not (suits_onednn(x, matrix) or is_cpu_half(x)):
        return x.mm(matrix) if plus is None else torch.addmm(plus, x, matrix)
    return linear(x, matrix.t()) if plus is None else plus + linear(x, matrix.t())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        return linear(grad, weight.T) if ctx.needs_input_grad[
            0
        ] else None, None if x is None else linear(grad.T, x.T)
