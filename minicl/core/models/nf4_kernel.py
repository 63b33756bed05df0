"""A Triton kernel that expands NF4 weights in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

WEIGHTS_PER_PROGRAM = 2048


@triton.jit
def expand_kernel(packed, absmax, levels, out, count, BLOCK: tl.constexpr, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    places = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, SIZE)
    is_real = places < count
    pair = tl.load(packed + places // 2, mask=is_real, other=0).to(tl.int32)
    code = tl.where(places % 2 == 0, pair >> 4, pair & 15)
    scale = tl.load(absmax + places // BLOCK, mask=is_real, other=0)
    tl.store(out + places, tl.load(levels + code) * scale, mask=is_real)


def expand(
    packed: Tensor, absmax: Tensor, levels: Tensor, shape: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    out = torch.empty(shape, dtype=dtype, device=packed.device)
    grid = (triton.cdiv(out.numel(), WEIGHTS_PER_PROGRAM),)
    with torch.cuda.device_of(packed):  # Triton launches on the current GPU
        arguments = packed, absmax, levels, out, out.numel()
        expand_kernel[grid](*arguments, BLOCK=2 * packed.shape[1], SIZE=WEIGHTS_PER_PROGRAM)
    return out
