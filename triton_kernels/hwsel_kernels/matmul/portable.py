"""The matrix product for any chip and any strides, with split-K for shapes of few tiles."""

import triton
import triton.language as tl

from ..blocks import epilogue, formulas, indexing
from ..blocks.epilogue import Epilogue, Results
from ..runtime import layout
from ..runtime.builder import Builder
from ..tuning.tiles import Tile
from . import join
from .problem import Problem, Tensors


@triton.jit
def hwsel_matmul(
    out: tl.tensor,
    pre: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    steps: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    matrices: tl.tensor,
    bias_stride: tl.tensor,
    a_row: tl.tensor,
    a_k: tl.tensor,
    a_batch: tl.tuple,
    b_row: tl.tensor,
    b_k: tl.tensor,
    b_batch: tl.tuple,
    batch_sizes: tl.tuple,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One tile over `steps` blocks of K. Under split-K, `out` is a stack of partial results."""
    layer, row, column = indexing.tile_position(indexing.program(WIDE), tl.cdiv(M, BM), tl.cdiv(N, BN))
    steps = steps.to(tl.int32)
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


def plan(builder: Builder, p: Problem, tensors: Tensors, finish: Epilogue, tile: Tile, precision: str) -> Results:
    (matrices, m, n, k), (splits, steps) = p.sizes, join.parts_of(p, tile)
    results = finish.allocate(builder, p.shape, p.dtype)
    out, pre, bias = join.targets(builder, p, results, tensors.bias, splits)
    layouts = m, n, k, matrices, finish.bias_stride, *p.a.strides, *p.b.strides, p.batch_sizes
    activation = finish.formula(p.dtype) if splits == 1 else formulas.identity
    constants = *layouts, activation, precision, tile.m, tile.n, tile.k, p.wide
    tiles = splits * matrices * layout.cdiv(m, tile.m) * layout.cdiv(n, tile.n)
    args = out, pre, tensors.a, tensors.b, bias, steps
    builder.launch(hwsel_matmul, tiles, *args, constants=constants, warps=tile.warps, stages=tile.stages)
    if splits > 1:
        join.plan(builder, p, results, out, tensors.bias, finish)
    return results
