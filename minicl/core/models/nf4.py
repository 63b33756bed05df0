"""NF4 quantisation (Dettmers et al., 2023).

A block of 64 weights is stored as its largest magnitude and a 4-bit level for each weight.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .fast_paths import NF4, FastPaths
from .matmul import product

BLOCK = 64
TOP_QUANTILE = 0.9677083  # the probability mass below the highest level


def normal_levels() -> Tensor:
    """Returns normal quantiles, scaled to [-1, 1]: 7 negative ones, 0, and 8 positive ones."""
    below = torch.special.ndtri(torch.linspace(TOP_QUANTILE, 0.5, 8).double())
    above = torch.special.ndtri(torch.linspace(TOP_QUANTILE, 0.5, 9).double())
    return (torch.cat([-below[:-1], above.flip(0)]) / above[0]).float()


LEVELS = normal_levels()
PAIRS = torch.cartesian_prod(LEVELS, LEVELS)  # [256, 2]: the two levels that each byte encodes


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the packed codes, and the largest magnitude of each block.

    A byte holds two codes, with the first in the high bits.
    """
    blocks = F.pad(weight.flatten().float(), (0, -weight.numel() % BLOCK)).view(-1, BLOCK)
    absmax = blocks.abs().amax(1, keepdim=True)
    borders = ((LEVELS[1:] + LEVELS[:-1]) / 2).to(weight.device)
    codes = torch.bucketize(blocks * (1 / absmax.clamp(min=1e-38)), borders, out_int32=True)
    codes = codes.to(torch.uint8)
    return codes[:, ::2] << 4 | codes[:, 1::2], absmax


@cache
def tables_on(device: torch.device) -> tuple[Tensor, Tensor]:
    return LEVELS.to(device), PAIRS.to(device)


def dequantize(
    packed: Tensor, absmax: Tensor, shape: tuple[int, int], dtype: torch.dtype, fast: FastPaths
) -> Tensor:
    def by_kernel() -> Tensor:
        from .nf4_kernel import expand  # Triton may not be installed

        return expand(packed, absmax, tables_on(packed.device)[0], shape, dtype)

    def plainly() -> Tensor:
        return expand_plainly(packed, absmax, shape, dtype)

    # Triton compiles a kernel for each type, and for whether sizes are multiples of 16.
    uses_kernel = fast.uses_kernel(NF4, (dtype, shape), lambda: by_kernel().equal(plainly()))
    return by_kernel() if uses_kernel else plainly()


def expand_plainly(
    packed: Tensor, absmax: Tensor, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    blocks = F.embedding(packed.int(), tables_on(packed.device)[1]).view(-1, BLOCK).mul_(absmax)
    return blocks.flatten()[: shape[0] * shape[1]].view(shape).to(dtype)


class NF4Product(torch.autograd.Function):
    """Computes `x @ weight.T`. Backward dequantises again instead of saving the full weight."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: Tensor, absmax: Tensor, shape: tuple[int, int], fast: FastPaths
    ) -> Tensor:
        ctx.weight = packed, absmax, shape, x.dtype, fast
        return product(x, dequantize(*ctx.weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return product(grad, dequantize(*ctx.weight).T), None, None, None, None
