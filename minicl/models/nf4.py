"""NF4 (Dettmers et al., 2023): blocks of 64 weights, as their largest magnitude and a 4-bit level each."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .matmul import product

BLOCK = 64
OUTERMOST = 0.9677083  # the probability below the highest level


def normal_levels() -> Tensor:
    """Quantiles of a normal distribution: 7 below an exact 0 and 8 above, scaled to -1 and 1."""
    below, above = (
        torch.special.ndtri(torch.linspace(OUTERMOST, 0.5, count + 1).double()) for count in (7, 8)
    )
    return (torch.cat([-below[:-1], above.flip(0)]) / above[0]).float()


LEVELS = normal_levels()
PAIRS = torch.cartesian_prod(LEVELS, LEVELS)  # [256, 2]: what each byte stands for


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The levels' indices, two to a byte with the first in the high bits, and each block's largest magnitude."""
    blocks = F.pad(weight.flatten().float(), (0, -weight.numel() % BLOCK)).view(-1, BLOCK)
    absmax = blocks.abs().amax(1, keepdim=True)
    borders = ((LEVELS[1:] + LEVELS[:-1]) / 2).to(weight.device)
    codes = torch.bucketize(blocks * (1 / absmax.clamp(min=1e-38)), borders, out_int32=True).to(
        torch.uint8
    )
    return codes[:, ::2] << 4 | codes[:, 1::2], absmax


def dequantize(
    packed: Tensor, absmax: Tensor, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    blocks = F.embedding(packed.int(), PAIRS.to(packed.device)).view(-1, BLOCK).mul_(absmax)
    return blocks.flatten()[: shape[0] * shape[1]].view(shape).to(dtype)


class NF4Product(torch.autograd.Function):
    """`x @ weight.T`. Backward dequantises again, so that no whole weight is kept."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: Tensor, absmax: Tensor, shape: tuple[int, int]
    ) -> Tensor:
        ctx.weight = packed, absmax, shape, x.dtype
        return product(x, dequantize(*ctx.weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return product(grad, dequantize(*ctx.weight).T), None, None, None
