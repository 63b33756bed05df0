"""Matrix products that choose the fastest CPU backend.

On x86, torch sends fp32 products to MKL, which does not use AVX-512 on AMD processors. There,
oneDNN is twice as fast. Without AVX-512, MKL is the faster one.
"""

import platform
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IS_X86 = platform.machine() in ("x86_64", "AMD64")
HAS_ONEDNN = IS_X86 and hasattr(torch.ops.mkldnn, "_linear_pointwise")
CPU_CAPABILITIES = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
IS_INTEL = "Intel" in CPU_CAPABILITIES.get("cpu_name", "")
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN's own check would count emulated bf16 as supported.
LACKS_BF16 = HAS_ONEDNN and not torch.cpu._is_avx512_bf16_supported()
# oneDNN compiles a kernel for each new shape, which does not pay off for smaller weights.
MIN_ONEDNN_WEIGHT = 1 << 14
FEW_ROWS = 64
LARGE_VOCABULARY = 32_000  # transposing that many logits would cost more than it saves


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `x.to(dtype)`, but skips no-op calls, of which a step would have thousands."""
    return x if x.dtype is dtype else x.to(dtype)


def is_large_on_cpu(x: Tensor, weight: Tensor) -> bool:
    return x.is_cpu and weight.numel() >= MIN_ONEDNN_WEIGHT and not torch.compiler.is_compiling()


def plain_linear(x: Tensor, weight: Tensor) -> Tensor:
    # For the few rows of a decoding step, MKL is faster with the weight as its first operand.
    is_step = not torch.is_grad_enabled() and is_large_on_cpu(x, weight) and 1 < len(x) <= FEW_ROWS
    is_layer = is_step and weight.is_contiguous() and len(weight) < LARGE_VOCABULARY
    if is_layer and IS_X86 and x.dtype is torch.float32:
        fillers = -len(x) % 8 if len(x) > 4 else 0  # other sizes take up to twice as long
        padded = F.pad(x, (0, 0, 0, fillers)) if fillers else x
        return weight.mm(padded.T).T[: len(x)].contiguous()
    return F.linear(x, weight)


def use_onednn(x: Tensor, weight: Tensor) -> bool:
    if not (HAS_AVX512 and is_large_on_cpu(x, weight)):
        return False
    # On Intel processors MKL is faster, except for the few rows of a decoding step.
    if IS_INTEL and (torch.is_grad_enabled() or len(x) > 128):
        return False
    return (
        HAS_ONEDNN
        and x.dtype is torch.float32
        and len(x) > 0
        and bool(torch.backends.mkldnn.enabled)
    )


def needs_upcast(x: Tensor) -> bool:
    """Returns whether the CPU would emulate the dtype of `x`, which is up to 100 times slower.

    Such products run in fp32 and are then rounded. GPUs also accumulate in fp32.
    """
    return x.is_cpu and (x.dtype is torch.float16 or (LACKS_BF16 and x.dtype is torch.bfloat16))


def product(x: Tensor, weight: Tensor, plus: Tensor | None = None) -> Tensor:
    """Returns `x @ weight.T + plus`, without support for autograd.

    x: [tokens, in]; weight: [out, in], which may be a transposed view
    """
    if needs_upcast(x):
        result = product(x.float(), weight.float(), None if plus is None else plus.float())
        return result.to(x.dtype)
    if not use_onednn(x, weight):
        return plain_linear(x, weight) if plus is None else torch.addmm(plus, x, weight.t())
    if plus is None:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, None, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, plus, weight, None, "add")


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T`, with support for autograd."""
    if not (use_onednn(x, weight) or needs_upcast(x)):
        return plain_linear(x, weight)
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight)
    return product(x, weight)


def multiply(x: Tensor, matrix: Tensor, plus: Tensor | None = None) -> Tensor:
    """Returns `x @ matrix + plus`, in a single operation where possible."""
    if use_onednn(x, matrix) or needs_upcast(x):
        y = linear(x, matrix.t())
        return y if plus is None else plus + y
    return x.mm(matrix) if plus is None else torch.addmm(plus, x, matrix)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = linear(grad, weight.T)
        if x is not None:
            grad_weight = linear(grad.T, x.T)
        return grad_x, grad_weight
