"""The matrix product for any chip and any strides, with split-K for shapes of few tiles."""

import math

import torch
import triton
import triton.language as tl

from ..blocks import epilogue, formulas, indexing
from ..blocks.epilogue import Epilogue, Plan
from ..runtime import layout
from ..runtime.launch import Launch, allocator
from ..runtime.tiles import Tile
from .problem import Problem


@triton.jit
def hwsel_matmul(
    out: tl.tensor, pre: tl.tensor, a: tl.tensor, b: tl.tensor, bias: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, matrices: tl.tensor, steps: tl.tensor, bias_stride: tl.tensor,
    a_row: tl.tensor, a_k: tl.tensor, a_batch: tl.tuple, b_row: tl.tensor, b_k: tl.tensor, b_batch: tl.tuple,
    batch_sizes: tl.tuple, ACTIVATION: tl.constexpr, PRECISION: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """One tile over `steps` blocks of K. Under split-K, `out` is a stack of partial results."""
    layer, row, column = indexing.tile_position(indexing.program(WIDE), tl.cdiv(M, BM), tl.cdiv(N, BN))
    matrix, start = layer % matrices, layer // matrices * steps * BK
    m, n, k = row * BM + tl.arange(0, BM), column * BN + tl.arange(0, BN), start + tl.arange(0, BK)
    a += indexing.offset(matrix, batch_sizes, a_batch) + m[:, None] * a_row
    b += indexing.offset(matrix, batch_sizes, b_batch) + n[None, :] * b_row
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        at = k + step * BK
        left = tl.load(a + at[None, :] * a_k, (m < M)[:, None] & (at < K)[None, :], 0.0)
        right = tl.load(b + at[:, None] * b_k, (at < K)[:, None] & (n < N)[None, :], 0.0)
        total = formulas.multiply(left, right, total, PRECISION)
    total = epilogue.add_bias(total, bias, bias_stride, n, N)
    offsets = (layer * M + m[:, None]) * N + n[None, :]
    epilogue.store(out, pre, offsets, (m < M)[:, None] & (n < N)[None, :], total, ACTIVATION)


@triton.jit
def hwsel_matmul_join(
    out: tl.tensor, pre: tl.tensor, parts: tl.tensor, bias: tl.tensor,
    count: tl.tensor, N: tl.tensor, splits: tl.tensor, bias_stride: tl.tensor,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add split-K's partial results in a fixed order, so that results repeat bit for bit."""
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.range(splits, loop_unroll_factor=4):
        total += tl.load(parts + part * count + i, i < count, 0.0)
    if bias is not None:
        total += tl.load(bias + (i % N).to(tl.int64) * bias_stride).to(tl.float32)
    epilogue.store(out, pre, i, i < count, total, ACTIVATION)


def plan(p: Problem, finish: Epilogue, tile: Tile, precision: str) -> Plan:
    matrices, m, n, k = p.sizes
    count, blocks = math.prod(p.shape), layout.cdiv(k, tile.k)
    splits = 1 if layout.needs_int64(counts=[count * tile.splits]) else max(1, min(tile.splits, blocks))
    activation = finish.formula(p.dtype)
    tiles, joins = splits * matrices * layout.cdiv(m, tile.m) * layout.cdiv(n, tile.n), layout.cdiv(count, 512)
    product = Launch(
        hwsel_matmul, p.device, m, n, k, matrices, layout.cdiv(blocks, splits), finish.bias_stride,
        *p.a.strides, *p.b.strides, p.batch_sizes,
        activation if splits == 1 else formulas.identity, precision, tile.m, tile.n, tile.k, p.wide,
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip
    join = Launch(hwsel_matmul_join, p.device, count, n, splits, finish.bias_stride, activation, 512)
    new = allocator(p.device, p.shape, p.dtype)
    new_parts = allocator(p.device, (splits, count), torch.float32)

    def run(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        out, pre = finish.outputs(new)
        if splits == 1:
            product(tiles, out, pre, a, b, bias)
        else:
            parts = new_parts()
            product(tiles, parts, None, a, b, None)
            join(joins, out, pre, parts, bias)
        return (out,) if pre is None else (out, pre)

    return run
