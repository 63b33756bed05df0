"""Attention over packed sequences in Triton: FlashAttention-2 with a bias, dropout and a prefix.

A program handles one tile of one head of one sequence. Sequence r owns the queries from QS[r] to
QS[r + 1], and likewise the keys in KS. If CAUSAL, sequence 0 is a prefix that all others read. A
tile has M queries `i` and N keys `j`, of size D. The backward pass uses no atomics, so it gives
the same bits every time.
"""
# mypy: disable-error-code="no-untyped-def"

from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .packing import Packed


@triton.jit
def kept(row_keys, columns, threshold):
    """The dropout mask of a tile, from one random key per query and head."""
    x = row_keys + columns.to(tl.uint32) * 0x61C88647
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    return ((x ^ (x >> 16)) >> 8).to(tl.int32) >= threshold


@triton.jit
def is_seen(i, q1, j, k1, POSITIONS, window, CAUSAL: tl.constexpr, SLIDING: tl.constexpr):
    """Whether the queries i, which end at q1, attend to the keys j, which end at k1."""
    seen = j < k1
    if CAUSAL:
        seen = seen & (j <= i)
    if SLIDING:
        query = tl.load(POSITIONS + i, mask=i < q1, other=0)
        seen = seen & (query - tl.load(POSITIONS + j, mask=j < k1, other=0) < window)
    return seen


@triton.jit
def key_range(KS, r, tile_end, OF_PREFIX: tl.constexpr, CAUSAL: tl.constexpr):
    """The keys that a tile of sequence r's queries reads, in the prefix or in r itself."""
    if OF_PREFIX:
        k0, k1 = tl.load(KS), tl.load(KS + tl.minimum(r, 1))
    else:
        k0, k1 = tl.load(KS + r), tl.load(KS + r + 1)
    if CAUSAL:
        k1 = tl.minimum(k1, tile_end)
    return k0, k1


@triton.jit
def rows_of(X, tokens, end, stride, head, D: tl.constexpr):
    at = X + tokens[:, None].to(tl.int64) * stride + head * D + tl.arange(0, D)[None, :]
    return tl.load(at, mask=tokens[:, None] < end, other=0.0)


@triton.jit
def store_rows(X, x, tokens, end, heads, head, D: tl.constexpr):
    at = X + (tokens[:, None].to(tl.int64) * heads + head) * D + tl.arange(0, D)[None, :]
    tl.store(at, x.to(X.dtype.element_ty), mask=tokens[:, None] < end)


@triton.jit(do_not_specialize=["threshold", "window"])
def forward_kernel(
    Q, K, V, OUT, LSE, QS, KS, BIAS, SEED, POSITIONS,
    sq, sk, sv, heads, group, width, scale, threshold, factor, window,
    D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    CAUSAL: tl.constexpr, SLIDING: tl.constexpr, HAS_BIAS: tl.constexpr, DROP: tl.constexpr,
):  # fmt: skip
    block, head, r = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    q0, q1 = tl.load(QS + r), tl.load(QS + r + 1)
    if q0 + block * M >= q1:
        return
    local = block * M + tl.arange(0, M)
    i = q0 + local
    q = rows_of(Q, i, q1, sq, head, D)
    if DROP:
        keys = tl.randint(tl.load(SEED), i * heads + head).to(tl.uint32)[:, None]
    top = tl.full([M], -1e30, tl.float32)
    total = tl.zeros([M], tl.float32)
    out = tl.zeros([M, D], tl.float32)
    for part in tl.static_range(1 - CAUSAL, 2):  # the prefix, and then the sequence's own keys
        k0, k1 = key_range(KS, r, q0 + (block + 1) * M, part == 0, CAUSAL)
        for start in range(0, k1 - k0, N):
            columns = start + tl.arange(0, N)
            j = k0 + columns
            s = tl.dot(q, tl.trans(rows_of(K, j, k1, sk, head // group, D)), input_precision="ieee")
            s *= scale
            if HAS_BIAS:
                s += tl.load(BIAS + (head * width + local[:, None]) * width + columns[None, :])
            seen = is_seen(i[:, None], q1, j[None, :], k1, POSITIONS, window, CAUSAL, SLIDING)
            s = tl.where(seen, s, -float("inf"))
            new_top = tl.maximum(top, tl.max(s, 1))
            shrink, p = tl.exp(top - new_top), tl.exp(s - new_top[:, None])
            total, top = total * shrink + tl.sum(p, 1), new_top
            if DROP:
                p = tl.where(kept(keys, j[None, :], threshold), p, 0.0)
            v = rows_of(V, j, k1, sv, head // group, D)
            out = tl.dot(p.to(v.dtype), v, out * shrink[:, None], input_precision="ieee")
    total = tl.where(total > 0, total, 1.0)  # the rows past a sequence's end may have no keys
    store_rows(OUT, out * (factor / total)[:, None], i, q1, heads, head, D)
    tl.store(LSE + i * heads + head, top + tl.log(total), mask=i < q1)


@triton.jit(do_not_specialize=["threshold", "window"])
def query_gradient_kernel(
    Q, K, V, OUT, LSE, DO, DQ, DELTA, QS, KS, BIAS, SEED, POSITIONS,
    sq, sk, sv, heads, group, width, scale, threshold, factor, window,
    D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    CAUSAL: tl.constexpr, SLIDING: tl.constexpr, HAS_BIAS: tl.constexpr, DROP: tl.constexpr,
):  # fmt: skip
    block, head, r = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    q0, q1 = tl.load(QS + r), tl.load(QS + r + 1)
    if q0 + block * M >= q1:
        return
    local = block * M + tl.arange(0, M)
    i = q0 + local
    q, do = rows_of(Q, i, q1, sq, head, D), rows_of(DO, i, q1, heads * D, head, D)
    delta = tl.sum(rows_of(OUT, i, q1, heads * D, head, D).to(tl.float32) * do.to(tl.float32), 1)
    tl.store(DELTA + i * heads + head, delta, mask=i < q1)
    lse = tl.load(LSE + i * heads + head, mask=i < q1, other=float("inf"))
    if DROP:
        keys = tl.randint(tl.load(SEED), i * heads + head).to(tl.uint32)[:, None]
    dq = tl.zeros([M, D], tl.float32)
    for part in tl.static_range(1 - CAUSAL, 2):
        k0, k1 = key_range(KS, r, q0 + (block + 1) * M, part == 0, CAUSAL)
        for start in range(0, k1 - k0, N):
            columns = start + tl.arange(0, N)
            j = k0 + columns
            k, v = rows_of(K, j, k1, sk, head // group, D), rows_of(V, j, k1, sv, head // group, D)
            s = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
            if HAS_BIAS:
                s += tl.load(BIAS + (head * width + local[:, None]) * width + columns[None, :])
            seen = is_seen(i[:, None], q1, j[None, :], k1, POSITIONS, window, CAUSAL, SLIDING)
            p = tl.where(seen, tl.exp(s - lse[:, None]), 0.0)
            dp = tl.dot(do, tl.trans(v), input_precision="ieee")
            if DROP:
                dp = tl.where(kept(keys, j[None, :], threshold), dp * factor, 0.0)
            dq = tl.dot((p * (dp - delta[:, None])).to(k.dtype), k, dq, input_precision="ieee")
    store_rows(DQ, dq * scale, i, q1, heads, head, D)


@triton.jit(do_not_specialize=["threshold", "window"])
def key_gradient_kernel(
    Q, K, V, LSE, DO, DK, DV, DELTA, QS, KS, BIAS, SEED, POSITIONS,
    sq, sk, sv, heads, group, width, scale, threshold, factor, window,
    D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    CAUSAL: tl.constexpr, SLIDING: tl.constexpr, HAS_BIAS: tl.constexpr, DROP: tl.constexpr,
):  # fmt: skip
    block, key_head, r = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    k0, k1 = tl.load(KS + r), tl.load(KS + r + 1)
    if k0 + block * N >= k1:
        return
    q0, q1 = tl.load(QS + r), tl.load(QS + r + 1)
    if CAUSAL:  # every token reads the prefix
        q1 = tl.where(r == 0, tl.load(QS + tl.num_programs(2)), q1)
    columns = block * N + tl.arange(0, N)
    j = k0 + columns
    k, v = rows_of(K, j, k1, sk, key_head, D), rows_of(V, j, k1, sv, key_head, D)
    dk, dv = tl.zeros([N, D], tl.float32), tl.zeros([N, D], tl.float32)
    first = 0
    if CAUSAL:
        first = block * N // M * M
    for head in range(key_head * group, (key_head + 1) * group):
        for start in range(first, q1 - q0, M):  # tiles are [keys, queries] here
            local = start + tl.arange(0, M)
            i = q0 + local
            q, do = rows_of(Q, i, q1, sq, head, D), rows_of(DO, i, q1, heads * D, head, D)
            lse = tl.load(LSE + i * heads + head, mask=i < q1, other=float("inf"))
            delta = tl.load(DELTA + i * heads + head, mask=i < q1, other=0.0)
            s = tl.dot(k, tl.trans(q), input_precision="ieee") * scale
            if HAS_BIAS:
                s += tl.load(BIAS + (head * width + local[None, :]) * width + columns[:, None])
            seen = is_seen(i[None, :], q1, j[:, None], k1, POSITIONS, window, CAUSAL, SLIDING)
            p = tl.where(seen, tl.exp(s - lse[None, :]), 0.0)
            dp = tl.dot(v, tl.trans(do), input_precision="ieee")
            dropped = p
            if DROP:
                keys = tl.randint(tl.load(SEED), i * heads + head).to(tl.uint32)[None, :]
                keep = kept(keys, j[:, None], threshold)
                dropped, dp = tl.where(keep, p * factor, 0.0), tl.where(keep, dp * factor, 0.0)
            dv = tl.dot(dropped.to(do.dtype), do, dv, input_precision="ieee")
            dk = tl.dot((p * (dp - delta[None, :])).to(q.dtype), q, dk, input_precision="ieee")
    store_rows(DK, dk * scale, j, k1, heads // group, key_head, D)
    store_rows(DV, dv, j, k1, heads // group, key_head, D)


class Tile(NamedTuple):
    M: int
    N: int
    num_warps: int
    num_stages: int


# For the forward, query gradient and key gradient kernels. Only the large ones were timed.
LARGE_TILES = Tile(64, 64, 4, 3), Tile(64, 64, 4, 2), Tile(32, 64, 4, 2)
MEDIUM_TILES = Tile(32, 32, 4, 2), Tile(32, 32, 4, 2), Tile(32, 32, 4, 2)
SMALL_TILES = Tile(16, 16, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1)


def tiles_for(size: int, dtype: torch.dtype, shared_bytes: int) -> tuple[Tile, Tile, Tile]:
    """Returns the largest tiles that fit a card's shared memory."""
    rows = shared_bytes // (size * dtype.itemsize)
    if size <= 128 and rows >= (512 if dtype is torch.float32 else 384):
        return LARGE_TILES
    return MEDIUM_TILES if rows >= 256 else SMALL_TILES


@cache
def shared_memory(device: torch.device) -> int:
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin


def launch(kernel: Any, grid: tuple[int, int, int], *arguments: Any, **options: Any) -> None:
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current GPU
        kernel[grid](*arguments, **options)


class Pattern(NamedTuple):
    """Which queries attend to which keys, and how."""

    queries: Packed
    keys: Packed
    bias: Tensor | None  # [heads, bound, bound], by positions. It gets no gradient.
    scale: float
    is_causal: bool
    window: int | None


class PackedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pattern: Pattern,
        rate: float,
        seed: Tensor | None,
    ) -> Tensor:
        queries, keys, bias, scale, is_causal, window = ctx.pattern = pattern
        _, heads, size = q.shape
        positions = queries.positions if window else None
        ctx.arguments = (
            *(queries.starts, keys.starts, bias, seed, positions),
            *(q.stride(0), k.stride(0), v.stride(0), heads, heads // k.shape[1], keys.bound),
            *(scale, round(rate * 2**24), 1 / (1 - rate), window or 0),
        )
        flags = {"D": size, "CAUSAL": int(is_causal), "SLIDING": window is not None}
        flags |= {"HAS_BIAS": bias is not None, "DROP": seed is not None}
        tiles = tiles_for(size, q.dtype, shared_memory(q.device))
        ctx.options = [flags | tile._asdict() for tile in tiles]

        out = new_like(q, queries)
        lse = q.new_empty(len(q), heads, dtype=torch.float32)  # the log of each softmax's sum
        grid = queries.bound // tiles[0].M, heads, len(queries.starts) - 1
        launch(forward_kernel, grid, q, k, v, out, lse, *ctx.arguments, **ctx.options[0])
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        queries, keys = ctx.pattern[:2]
        _, for_queries, for_keys = ctx.options
        sequences = len(queries.starts) - 1
        do, delta = do.contiguous(), torch.empty_like(lse)
        dq, dk, dv = new_like(q, queries), new_like(k, keys), new_like(v, keys)

        grid = queries.bound // for_queries["M"], q.shape[1], sequences
        tensors = q, k, v, out, lse, do, dq, delta
        launch(query_gradient_kernel, grid, *tensors, *ctx.arguments, **for_queries)
        grid = keys.bound // for_keys["N"], k.shape[1], sequences
        tensors = q, k, v, lse, do, dk, dv, delta
        launch(key_gradient_kernel, grid, *tensors, *ctx.arguments, **for_keys)
        return dq, dk, dv, None, None, None


def new_like(x: Tensor, tokens: Packed) -> Tensor:
    """No program writes the rows of fillers, so they must start as zeros."""
    return x.new_zeros(x.shape) if tokens.may_have_fillers else x.new_empty(x.shape)


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, rate: float, seed: Tensor | None
) -> Tensor:
    """q, k, v: [tokens, heads, size]. Returns [tokens, heads * size].

    Dropout needs `seed`, a number on the device, with which a CUDA graph can draw new masks.
    """
    size = q.shape[2]
    padding = max(16, triton.next_power_of_2(size)) - size
    if padding:
        q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    q, k, v = (x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous() for x in (q, k, v))
    out = PackedAttention.apply(q, k, v, pattern, rate, seed)
    return (out[:, :, :size] if padding else out).flatten(1)
