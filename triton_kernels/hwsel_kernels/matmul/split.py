"""float32 matrix products on float16 tensor cores, at float32's accuracy.

With each operand split by `halving`, A @ B is hi @ hi + (hi @ lo + lo @ hi) / 2048, rescaled. An
entry that the split may have got wrong is written as NaN, and a last kernel recomputes every NaN
in plain float32. That also puts true NaNs and infinities where torch does. Nothing waits on the host.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
import triton
import triton.language as tl

from ..blocks import epilogue, halving, indexing
from ..blocks.epilogue import Epilogue
from ..blocks.halving import DEPTH, LOSSY, NONZERO
from ..runtime import layout, target
from ..runtime.launch import Launch, allocator, describer
from ..runtime.target import Target
from .problem import Problem

# Three accumulators of this size fill the registers, and three stages fill the shared memory.
_SIDE, _WARPS, _STAGES = 128, 8, 3
_PATCH = tl.constexpr(32)  # side of the squares that are recomputed


class Plan(Protocol):
    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None,
        alpha: float = 1.0, beta: float = 1.0, out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, ...]:  # fmt: skip
        """activation(alpha * a @ b + beta * bias), and the activation's input if it is kept. `out` aliases no input."""


@triton.jit
def _power_of_two(biased: tl.tensor) -> tl.tensor:
    return (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def _rescale(total: tl.tensor, row_notes: tl.tensor, column_notes: tl.tensor, K: tl.tensor) -> tl.tensor:
    """Undo the operands' scales, and turn each entry that cannot be trusted into NaN."""
    a, b = row_notes[:, None], column_notes[None, :]
    exponents = (a & 255) + (b & 255)
    # A value that the split cut short moves an entry by at most 2^-20, which an entry above this
    # floor cannot tell from rounding.
    lossy = (((a | b) & LOSSY) != 0) & ((a & b & NONZERO) != 0)
    doubtful = lossy & (tl.abs(total) < 32 * tl.sqrt(K * 1.0))
    # Partial sums that overflow in float32 must overflow here too. Scaled products are below 2^30.
    doubtful |= exponents >= (254 + 127 - 30) - tl.log2(K * 1.0).to(tl.int32)
    # In two equal steps, since neither scale alone nor their product need be in range.
    total = total * _power_of_two(exponents >> 1) * _power_of_two((exponents + 1) >> 1)
    return tl.where(doubtful, float("nan"), total)


@triton.jit
def _offsets(matrix: tl.tensor, m: tl.tensor, n: tl.tensor, strides: tl.tuple) -> tl.tensor:
    """Into the result. `strides` has its steps over matrices, rows and columns, and then the bias's."""
    return (matrix * strides[0] + m.to(tl.int64) * strides[1])[:, None] + n.to(tl.int64)[None, :] * strides[2]


@triton.jit
def _write(
    total: tl.tensor, matrix: tl.tensor, m: tl.tensor, n: tl.tensor, result: tl.tuple, M: tl.tensor,
    N: tl.tensor, strides: tl.tuple, ACTIVATION: tl.constexpr, ROW_BIAS: tl.constexpr,
) -> None:  # fmt: skip
    out, pre, bias, alpha, beta = result
    bias_strides = strides[3:]
    inside = (m < M)[:, None] & (n < N)[None, :]
    matrix = matrix.to(tl.int64)
    total *= alpha
    if bias is not None:
        columns = bias + matrix * bias_strides[0] + n.to(tl.int64) * bias_strides[2]
        if ROW_BIAS:
            total += beta * tl.load(columns, n < N, 0.0)[None, :]
        else:
            total += beta * tl.load(columns[None, :] + m.to(tl.int64)[:, None] * bias_strides[1], inside, 0.0)
    epilogue.store(out, pre, _offsets(matrix, m, n, strides), inside, total, ACTIVATION)


@triton.jit
def _finish(
    total: tl.tensor, matrix: tl.tensor, m: tl.tensor, n: tl.tensor, result: tl.tuple, a_notes: tl.tensor,
    b_notes: tl.tensor, sizes: tl.tuple, strides: tl.tuple, ACTIVATION: tl.constexpr,
    ROW_BIAS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rescale and write a block. Returns whether any of it needs recomputing."""
    M, N, K, a_step, b_step = sizes
    row_notes = tl.load(a_notes + matrix * a_step + m, m < M, 1)
    column_notes = tl.load(b_notes + matrix * b_step + n, n < N, 1)
    total = _rescale(total, row_notes, column_notes, K)
    _write(total, matrix, m, n, result, M, N, strides, ACTIVATION, ROW_BIAS)
    return tl.max((total != total).to(tl.int32))


@triton.jit
def hwsel_split_matmul(
    out: tl.tensor, pre: tl.tensor, bias: tl.tensor, alpha: tl.tensor, beta: tl.tensor, flags: tl.tensor,
    a_notes: tl.tensor, b_notes: tl.tensor, parts: tl.tensor, a: tl.tensor_descriptor, b: tl.tensor_descriptor,
    sizes: tl.tuple, strides: tl.tuple, matrices: tl.tensor, steps: tl.tensor,
    ACTIVATION: tl.constexpr, ROW_BIAS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, PIECES: tl.constexpr,
) -> None:  # fmt: skip
    M, N, _, a_step, b_step = sizes
    tile = tl.program_id(0)
    layer, row, column = indexing.tile_position(tile, tl.cdiv(M, BM), tl.cdiv(N, BN))
    matrix, first = layer % matrices, layer // matrices * steps
    top, left = matrix * a_step + row * BM, matrix * b_step + column * BN
    total = tl.zeros((BM, BN), tl.float32)
    correction = tl.zeros((BM, BN), tl.float32)
    tl.assume(steps > 0)  # a path around the loop makes ptxas serialise its tensor-core instructions
    for step in range(steps):
        k = (first + step) * 2 * DEPTH
        a_hi, b_hi = a.load([top, k]), b.load([left, k]).T
        a_lo, b_lo = a.load([top, k + DEPTH]), b.load([left, k + DEPTH]).T
        # Tensor cores truncate as they accumulate. The main term therefore starts from zero in each
        # block and is summed outside them, while they work on the correction, where it is harmless.
        block = tl.dot(a_hi, b_hi)
        correction = tl.dot(a_hi, b_lo, correction)
        correction = tl.dot(a_lo, b_hi, correction)
        total = tl.fma(block, 1.0, total)  # Triton would fold a plain + back into the dot
    total += correction * (1 / 2048)

    if parts is not None:
        tl.store(parts + tile * (BM * BN) + tl.arange(0, BM)[:, None] * BN + tl.arange(0, BN)[None, :], total)
    else:
        pieces = epilogue.slices(total, PIECES)
        for piece in tl.static_range(PIECES):
            m, n = (
                row * BM + tl.arange(0, BM),
                column * BN + piece * (BN // PIECES) + tl.arange(0, BN // PIECES),
            )
            result = (out, pre, bias, alpha, beta)
            flag = _finish(
                pieces[piece],
                matrix,
                m,
                n,
                result,
                a_notes,
                b_notes,
                sizes,
                strides,
                ACTIVATION,
                ROW_BIAS,
            )
            tl.store(flags + tile * PIECES + piece, flag)


@triton.jit
def hwsel_split_join(
    out: tl.tensor, pre: tl.tensor, bias: tl.tensor, alpha: tl.tensor, beta: tl.tensor, flags: tl.tensor,
    a_notes: tl.tensor, b_notes: tl.tensor, parts: tl.tensor,
    sizes: tl.tuple, strides: tl.tuple, tiles: tl.tensor, splits: tl.tensor,
    ACTIVATION: tl.constexpr, ROW_BIAS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """Add split-K's partial tiles in a fixed order, one slice of columns a program."""
    tile, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
    matrix, row, column = indexing.tile_position(tile, tl.cdiv(sizes[0], BM), tl.cdiv(sizes[1], BN))
    i, j = tl.arange(0, BM), piece * (BN // PIECES) + tl.arange(0, BN // PIECES)
    total = tl.zeros((BM, BN // PIECES), tl.float32)
    for part in range(splits):
        total += tl.load(parts + (part * tiles + tile) * (BM * BN) + i[:, None] * BN + j[None, :])
    m, n, result = row * BM + i, column * BN + j, (out, pre, bias, alpha, beta)
    flag = _finish(total, matrix, m, n, result, a_notes, b_notes, sizes, strides, ACTIVATION, ROW_BIAS)
    tl.store(flags + tl.program_id(0), flag)


@triton.jit
def hwsel_split_repair(
    out: tl.tensor, pre: tl.tensor, bias: tl.tensor, alpha: tl.tensor, beta: tl.tensor, flags: tl.tensor,
    a: tl.tensor, b: tl.tensor, sizes: tl.tuple, strides: tl.tuple,
    a_row: tl.tensor, a_k: tl.tensor, a_batch: tl.tuple, b_row: tl.tensor, b_k: tl.tensor, b_batch: tl.tuple,
    batch_sizes: tl.tuple,
    ACTIVATION: tl.constexpr, ROW_BIAS: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """Recompute, in float32 from the original operands, the NaNs in one flagged slice of a tile."""
    if tl.load(flags + tl.program_id(0)) != 0:
        M, N, K, _, _ = sizes
        tile, piece = tl.program_id(0).to(tl.int64) // PIECES, tl.program_id(0) % PIECES
        matrix, row, column = indexing.tile_position(tile, tl.cdiv(M, BM), tl.cdiv(N, BN))
        for patch in range(BM * BN // PIECES // _PATCH // _PATCH):
            start = tile * 0 + patch * _PATCH  # patches run down the slice, then across it
            m = row * BM + start % BM + tl.arange(0, _PATCH)
            n = column * BN + piece * (BN // PIECES) + start // BM * _PATCH + tl.arange(0, _PATCH)
            inside = (m < M)[:, None] & (n < N)[None, :]
            written = tl.load(out + _offsets(matrix, m, n, strides), inside, 0.0)
            if tl.max((written != written).to(tl.int32)) != 0:
                rows = a + indexing.offset(matrix, batch_sizes, a_batch) + m[:, None] * a_row
                columns = b + indexing.offset(matrix, batch_sizes, b_batch) + n[None, :] * b_row
                total = tl.zeros((_PATCH, _PATCH), tl.float32)
                for step in range(tl.cdiv(K, DEPTH)):
                    k = step * DEPTH + indexing.lanes(DEPTH, True)
                    left = tl.load(rows + k[None, :] * a_k, (m < M)[:, None] & (k < K)[None, :], 0.0)
                    right = tl.load(columns + k[:, None] * b_k, (k < K)[:, None] & (n < N)[None, :], 0.0)
                    total = tl.fma(tl.dot(left, right, input_precision="ieee"), 1.0, total)
                result = (out, pre, bias, alpha, beta)
                _write(total, matrix, m, n, result, M, N, strides, ACTIVATION, ROW_BIAS)


def wins(chip: Target, matrices: int, m: int, n: int, k: int, rival: str = "cublas") -> bool:
    """Whether the split, with its passes over the operands and its launches, beats plain float32."""
    work = {"cublas": 2**32, "portable": 2**30}[rival]  # what takes the rival as long as the launches take
    return chip.splits_float32 and min(m, n, k) >= 256 and matrices * m * n * k >= work and k < 2**29


def _splits(tiles: int, blocks: int, multiprocessors: int) -> int:
    """The number of parts of K that finishes soonest, counting time in blocks of K."""

    def duration(splits: int) -> float:
        waves = layout.cdiv(tiles * splits, multiprocessors)
        joining = 0 if splits == 1 else 4 + 3 * tiles * splits / multiprocessors
        return waves * (layout.cdiv(blocks, splits) + 4) + joining

    return min(range(1, min(blocks, 32) + 1), key=duration) if tiles < 4 * multiprocessors else 1


def plan(
    p: Problem, finish: Epilogue, bias_strides: Sequence[int] | None = None, out_strides: Sequence[int] | None = None
) -> Plan:
    """Strides step over matrices, rows and columns. The result is contiguous by default."""
    matrices, m, n, k = p.sizes
    bias_strides = bias_strides or (0, 0, finish.bias_stride or 0)
    strides = (*(out_strides or (m * n, n, 1)), *bias_strides)
    tiles = matrices * layout.cdiv(m, _SIDE) * layout.cdiv(n, _SIDE)
    blocks = layout.cdiv(k, DEPTH.value)
    splits = _splits(tiles, blocks, target.of(p.device).multiprocessors)
    sizes = (m, n, k, m * any(p.a.batch_strides), n * any(p.b.batch_strides))
    pieces = 2 if splits == 1 else _SIDE // _PATCH.value
    shared = (finish.formula(p.dtype), bias_strides[1] == 0, _SIDE, _SIDE, pieces)
    product = Launch(
        hwsel_split_matmul, p.device, sizes, strides, matrices, layout.cdiv(blocks, splits),
        *shared, warps=_WARPS, stages=_STAGES,
    )  # fmt: skip
    join = Launch(hwsel_split_join, p.device, sizes, strides, tiles, splits, *shared)
    repair = Launch(
        hwsel_split_repair, p.device, sizes, strides, *p.a.strides, *p.b.strides, p.batch_sizes,
        *shared, stages=2,
    )  # fmt: skip
    halve_a, halve_b = (halving.plan(x, k, p.batch_sizes, p.device, p.wide) for x in (p.a, p.b))
    left, right = (
        describer(shape, (shape[1], 1), (_SIDE, DEPTH.value), torch.float16)
        for shape in (halving.shape(x, k, p.batch_sizes) for x in (p.a, p.b))
    )
    new = allocator(p.device, p.shape, p.dtype)
    new_flags = allocator(p.device, (tiles * pieces,), torch.int32)
    new_parts = allocator(p.device, (math.prod((splits, tiles, _SIDE, _SIDE)),), torch.float32)

    def run(
        a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None,
        alpha: float = 1.0, beta: float = 1.0, out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, ...]:  # fmt: skip
        (a_halves, a_notes), (b_halves, b_notes) = halve_a(a), halve_b(b)
        out, pre = finish.outputs(new) if out is None else (out, None)
        result = (out, pre, bias, alpha, beta, new_flags())
        parts = new_parts() if splits > 1 else None
        product(tiles * splits, *result, a_notes, b_notes, parts, left(a_halves), right(b_halves))
        if parts is not None:
            join(tiles * pieces, *result, a_notes, b_notes, parts)
        repair(tiles * pieces, *result, a, b)
        return (out,) if pre is None else (out, pre)

    return run
