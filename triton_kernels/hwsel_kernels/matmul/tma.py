"""The matrix product whose tiles arrive by TMA. Programs may persist across tiles."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .. import pointwise
from ..blocks import epilogue, formulas, indexing
from ..blocks.epilogue import Epilogue, Results
from ..runtime import layout
from ..runtime.builder import Builder
from ..runtime.layout import Operand
from ..runtime.plan import Descriptor
from ..tuning import target
from ..tuning.tiles import Tile
from . import join
from .problem import Problem, Tensors

# Below this many multiply-adds, copying an operand into alignment costs more than TMA gains.
_WORTH_REPACKING = 2**29


@triton.jit
def _load(
    source: tl.tensor_descriptor, matrix: tl.tensor, i: tl.tensor, j: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    if TRANSPOSED:
        block = source.load([matrix, j, i]).reshape(source.block_shape[1], source.block_shape[2]).T
    else:
        block = source.load([matrix, i, j]).reshape(source.block_shape[1], source.block_shape[2])
    return block


@triton.jit
def hwsel_matmul_tma(
    out: tl.tensor,
    pre: tl.tensor,
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    bias: tl.tensor,
    counts: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    bias_stride: tl.tensor,
    A_STACKED: tl.constexpr,
    B_STACKED: tl.constexpr,
    A_ALONG_K: tl.constexpr,
    B_ALONG_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PIECES: tl.constexpr,
    STORE_BLOCKS: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    """A tile takes `steps` blocks of K. Under split-K, `out` is a stack of partial results."""
    tiles, matrices, steps = indexing.narrowed(counts)
    tl.assume(steps > 0)
    # Flattening lets the next tile's loads start under this tile's epilogue.
    for wave in tl.range(indexing.waves(tiles) if PERSISTENT else 1, flatten=PERSISTENT):
        tile = tl.program_id(0) + wave * tl.num_programs(0)
        layer, row, column = indexing.tile_position(tile, tl.cdiv(M, BM), tl.cdiv(N, BN))
        matrix, start = layer % matrices, layer // matrices * steps
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(steps):
            left = _load(a, matrix * A_STACKED, row * BM, (start + step) * BK, not A_ALONG_K)
            right = _load(b, matrix * B_STACKED, (start + step) * BK, column * BN, B_ALONG_K)
            total = formulas.multiply(left, right, total, PRECISION)
        parts = epilogue.slices(total, PIECES)
        for piece in tl.static_range(PIECES):
            first = column * BN + piece * (BN // PIECES)
            n = first + tl.arange(0, BN // PIECES)
            part = epilogue.add_bias(parts[piece], bias, bias_stride, n, N)
            if STORE_BLOCKS:
                epilogue.store_block(out, pre, (layer, row * BM, first), part, ACTIVATION)
            else:
                m = row * BM + tl.arange(0, BM)
                offsets = (layer.to(tl.int64) * M + m[:, None]) * N + n[None, :]
                epilogue.store(out, pre, offsets, (m < M)[:, None] & (n < N)[None, :], part, ACTIVATION)


def suits(p: Problem) -> bool:
    matrices, m, n, k = p.sizes
    if len(p.batch_sizes) > 1 or min(p.sizes) == 0 or layout.needs_int64(counts=p.sizes):
        return False
    aligned = all(is_aligned(x, p.dtype) for x in (p.a, p.b))
    return aligned or (matrices * m * n * k >= _WORTH_REPACKING and min(m, n) >= 256)


def plan(
    builder: Builder, p: Problem, tensors: Tensors, finish: Epilogue, tile: Tile, precision: str, copies: Sequence[bool]
) -> Results:
    """`copies` asks for a copy of A or B that TMA could have read in place."""
    (matrices, m, n, _), (splits, steps) = p.sizes, join.parts_of(p, tile)
    tiles = splits * matrices * layout.cdiv(m, tile.m) * layout.cdiv(n, tile.n)
    programs = min(tiles, tile.resident * target.of(builder.device).multiprocessors or tiles)
    dtype, activation = (p.dtype, finish.formula(p.dtype)) if splits == 1 else (torch.float32, formulas.identity)
    store_blocks = n * dtype.itemsize % 16 == 0
    # Pointer stores need shared memory of their own to change layout, and float32 parts twice as much as a result.
    pieces = tile.pieces if store_blocks and splits == 1 else max(tile.pieces, min(tile.n // 32, 4))

    results = finish.allocate(builder, p.shape, p.dtype)
    out, pre, bias = join.targets(builder, p, results, tensors.bias, splits)
    sinks = [out, pre]
    if store_blocks:
        blocks = (splits * matrices, m, n), (m * n, n, 1), (1, tile.m, tile.n // pieces)
        sinks = [None if t is None else builder.descriptor(t, *blocks) for t in sinks]
    left = _source(builder, tensors.a, p, p.a, (tile.m, tile.k), copies[0])
    right = _source(builder, tensors.b, p, p.b, (tile.n, tile.k), copies[1])
    forms = int(p.a.batch_strides[0] != 0), int(p.b.batch_strides[0] != 0), _along_k(p.a), _along_k(p.b)
    tiling = tile.m, tile.n, tile.k, pieces, store_blocks, tile.resident > 0
    constants = m, n, finish.bias_stride, *forms, activation, precision, *tiling
    args = *sinks, left, right, bias, (tiles, matrices, steps)
    builder.launch(hwsel_matmul_tma, programs, *args, constants=constants, warps=tile.warps, stages=tile.stages)
    if splits > 1:
        join.plan(builder, p, results, out, tensors.bias, finish)
    return results


def _along_k(x: Operand) -> bool:
    return x.k_stride == 1 or x.row_stride != 1


def is_aligned(x: Operand, dtype: torch.dtype, to: int = 16) -> bool:
    inner, outer = (x.k_stride, x.row_stride) if _along_k(x) else (x.row_stride, x.k_stride)
    return inner == 1 and outer > 0 and all(s * dtype.itemsize % to == 0 for s in (outer, *x.batch_strides))


def _source(
    builder: Builder, tensor: torch.Tensor, p: Problem, x: Operand, block: tuple[int, int], copy: bool
) -> Descriptor:
    """An operand's descriptor. It is of a copy if that is asked for, or if the operand is misaligned."""
    matrices = p.matrices if x.batch_strides[0] else 1
    shape, strides = (x.rows, p.k), (x.row_stride, x.k_stride)
    if not _along_k(x):
        shape, strides, block = shape[::-1], strides[::-1], block[::-1]
    sizes, steps = (matrices, *shape), (x.batch_strides[0] or shape[0] * strides[0], *strides)
    if copy or not (is_aligned(x, p.dtype) and builder.is_aligned(tensor)):
        view, pitch = tensor.as_strided(sizes, steps), layout.cdiv(shape[1], 64) * 64
        steps = (shape[0] * pitch, pitch, 1)
        tensor = pointwise.plan(builder, formulas.identity, view, result_strides=steps)
    return builder.descriptor(tensor, sizes, steps, (1, *block))
