"""The product of the halves, the join of split-K's parts, and the repair of entries that those leave as NaN.

All take `sizes`: M, N, K, the matrices, the parts of K, and the blocks in a part. `rows` says where the workspace
has them: A's and B's step from one matrix to the next, B's first, and the last. `places` is where it has, in words,
the notes, a flag for each `PATCH` rows of a tile, and split-K's partial tiles. `strides` steps over the result's
matrices, rows and columns, and then the bias's; its last number is the bias's columns, 0 if there is none.
"""

import triton
import triton.language as tl

from ...blocks import epilogue, indexing
from ...blocks.indexing import multiple
from . import halving
from .halving import DEPTH, LOSSY, NONE, NONZERO, power_of_two

BN = tl.constexpr(128)
PATCH = tl.constexpr(32)  # side of the squares that are repaired
_FEW = tl.constexpr(32)  # entries that take as long, one by one, as a whole patch


@triton.jit
def _read(notes: tl.tensor, K: tl.tensor) -> tl.tuple:
    """Each scale's exponent, two near-equal factors of the scale, and this side's share of an entry's floor.

    A value that the split cut short moves an entry by at most 2^-20, which an entry above the floor cannot
    tell from rounding.
    """
    exponent = notes & 255
    floor = tl.where((notes & LOSSY) != 0, 32 * tl.sqrt(K * 1.0), tl.where((notes & NONZERO) != 0, 0.0, -float("inf")))
    return exponent, power_of_two((exponent + 127) >> 1), power_of_two((exponent + 128) >> 1), floor


@triton.jit
def _rescale(total: tl.tensor, row_notes: tl.tensor, column_notes: tl.tensor, K: tl.tensor) -> tl.tensor:
    """Undo the operands' scales, and turn each entry that cannot be trusted into NaN."""
    a_exponent, a_first, a_second, a_floor = _read(row_notes[:, None], K)
    b_exponent, b_first, b_second, b_floor = _read(column_notes[None, :], K)
    doubtful = tl.abs(total) < a_floor + b_floor
    # Partial sums that overflow in float32 must overflow here too. Scaled products are below 2^30.
    doubtful |= b_exponent >= (254 + 127 - 30) - tl.log2(K * 1.0).to(tl.int32) - a_exponent
    # In two steps, since neither scale alone nor their product need be in range.
    return tl.where(doubtful, float("nan"), total * (a_first * b_first) * (a_second * b_second))


@triton.jit
def _offsets(matrix: tl.tensor, m: tl.tensor, n: tl.tensor, strides: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    starts = multiple(matrix * strides[0], RUN) + m * multiple(strides[1], RUN)
    return starts[:, None] + (n if RUN else n * strides[2])[None, :]


@triton.jit
def _inside(m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    return (m < M)[:, None] & (n < multiple(N, RUN))[None, :]


@triton.jit
def _write(
    total: tl.tensor, matrix: tl.tensor, m: tl.tensor, n: tl.tensor, inside: tl.tensor, result: tl.tuple,
    strides: tl.tuple, ACTIVATION: tl.constexpr, ROW_BIAS: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """`RUN` is the result's, as in `halving.Form`."""
    out, pre, bias, alpha, beta = result
    columns = bias + matrix * strides[3] + n * strides[5]
    if ROW_BIAS:
        added = tl.load(columns, n < strides[6], 0.0)[None, :]
    else:
        added = tl.load(columns[None, :] + m[:, None] * strides[4], inside & (n < strides[6])[None, :], 0.0)
    epilogue.store(out, pre, _offsets(matrix, m, n, strides, RUN), inside, total * alpha + beta * added, ACTIVATION)


@triton.jit
def _halves(source: tl.tuple, first: tl.tensor, step: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """One block's hi and lo. They come by TMA if there is a descriptor."""
    descriptor, work, blocks, last = source
    if descriptor is None:
        starts = work + tl.minimum(first + tl.arange(0, ROWS), last).to(tl.int64) * blocks * (2 * DEPTH)
        at = starts[:, None] + (tl.arange(0, DEPTH) + step * 2 * DEPTH)[None, :]
        hi, lo = tl.load(at), tl.load(at + DEPTH)
    else:
        hi, lo = descriptor.load([first, step * 2 * DEPTH]), descriptor.load([first, step * 2 * DEPTH + DEPTH])
    return hi, lo


@triton.jit
def _from_halves(
    source: tl.tuple, top: tl.tensor, left: tl.tensor, first: tl.tensor, steps: tl.tensor, BM: tl.constexpr
) -> tl.tensor:
    total, correction = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    tl.assume(steps > 0)  # a path around the loop makes ptxas serialise its tensor-core instructions
    for step in range(steps):
        a_hi, a_lo = _halves(source, top, first + step, BM)
        b_hi, b_lo = _halves(source, left, first + step, BN)
        b_hi, b_lo = b_hi.T, b_lo.T
        # Tensor cores truncate as they accumulate. The main term therefore starts from zero in each
        # block and is summed outside them, while they work on the correction, where it is harmless.
        block = tl.dot(a_hi, b_hi)
        correction = tl.dot(a_hi, b_lo, correction)
        correction = tl.dot(a_lo, b_hi, correction)
        total = tl.fma(block, 1.0, total)  # Triton would fold a plain + back into the dot
    return total + correction * (1 / 2048)


@triton.jit
def _halving_a(
    source: tl.tuple, a: tl.tensor, view: tl.tuple, m: tl.tensor, left: tl.tensor, steps: tl.tensor
) -> tl.tuple:
    """The total and the rows' notes. A row's scale follows its largest value so far, and so does its total."""
    total = tl.zeros((m.shape[0], BN), tl.float32)
    top, bottom = tl.zeros(m.shape, tl.int32), tl.full(m.shape, NONE, tl.int32)
    tl.assume(steps > 0)
    for step in range(steps):
        values = halving.load(a, view, m, tl.arange(0, DEPTH) + step * DEPTH, True, 4)
        b_hi, b_lo = _halves(source, left, step, BN)
        b_hi, b_lo = b_hi.T, b_lo.T
        for_top, for_bottom = halving.magnitudes(values)
        before = halving.exponent_of(top)
        top, bottom = tl.maximum(top, tl.max(for_top, 1)), tl.minimum(bottom, tl.min(for_bottom, 1))
        exponent = halving.exponent_of(top)
        a_hi, a_lo = halving.halves_of(values, exponent, None)
        block = tl.dot(a_hi, b_hi, tl.dot(a_hi, b_lo, tl.dot(a_lo, b_hi)) * (1 / 2048))
        total = tl.fma(total, power_of_two(tl.maximum(127 + before - exponent, 0))[:, None], block)
    return total, halving.note_of(top, bottom)


@triton.jit
def hwsel_split_matmul(
    out: tl.tensor, pre: tl.tensor, bias: tl.tensor, alpha: tl.tensor, beta: tl.tensor, work: tl.tensor,
    halves: tl.tensor_descriptor, a: tl.tensor, sizes: tl.tuple, rows: tl.tuple, places: tl.tuple, strides: tl.tuple,
    a_row: tl.tensor, a_batch: tl.tuple, batch_sizes: tl.tuple,
    ACTIVATION: tl.constexpr, ROW_BIAS: tl.constexpr, RUN: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    """One tile, or one part of it. Given `a`, it halves that itself, and K has one part."""
    M, N, K, matrices, splits, steps = indexing.narrowed(sizes)
    a_step, b_step, b_first, last = indexing.narrowed(rows)
    tile, words = tl.program_id(0), work.to(tl.pointer_type(tl.int32))
    layer, row, column = indexing.tile_position(tile, tl.cdiv(M, BM), tl.cdiv(N, BN))
    matrix, m = layer % matrices, row * BM + tl.arange(0, BM)
    notes, left = words + places[0], b_first + matrix * b_step + column * BN
    source = (halves, work, tl.cdiv(K, DEPTH), last)
    if a is None:
        row_notes = tl.load(notes + matrix * a_step + m, m < M, 1)
        first = layer // matrices * steps
        total = _from_halves(source, matrix * a_step + row * BM, left, first, tl.minimum(steps, source[2] - first), BM)
    else:
        start = a + multiple(indexing.offset(matrix.to(tl.int64), batch_sizes, a_batch), 4)
        total, row_notes = _halving_a(source, start, (M, K, a_row, a_row), m, left, steps)

    if splits > 1:
        parts = work.to(tl.pointer_type(tl.float32)) + multiple(places[2], 4) + tile.to(tl.int64) * (BM * BN)
        tl.store(parts + tl.arange(0, BM)[:, None] * BN + tl.arange(0, BN)[None, :], total)
    else:
        pieces, flags, result = epilogue.slices(total, 2), tl.zeros((BM,), tl.int32), (out, pre, bias, alpha, beta)
        for piece in tl.static_range(2):
            j = piece * (BN // 2) + tl.arange(0, BN // 2)
            n = column * BN + j
            values = _rescale(pieces[piece], row_notes, tl.load(notes + left + j, n < N, 1), K)
            _write(values, matrix, m, n, _inside(m, n, M, N, RUN), result, strides, ACTIVATION, ROW_BIAS, RUN)
            flags |= tl.max((values != values).to(tl.int32), 1)
        slabs = tile * (BM // PATCH) + tl.arange(0, BM // PATCH)
        tl.store(words + places[1] + slabs, tl.max(flags.reshape(BM // PATCH, PATCH), 1))


@triton.jit
def hwsel_split_join(
    out: tl.tensor, pre: tl.tensor, bias: tl.tensor, alpha: tl.tensor, beta: tl.tensor, work: tl.tensor,
    sizes: tl.tuple, rows: tl.tuple, places: tl.tuple, strides: tl.tuple,
    ACTIVATION: tl.constexpr, ROW_BIAS: tl.constexpr, RUN: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    """Add the parts of `PATCH` rows of a tile, in a fixed order."""
    M, N, K, _, splits, _ = indexing.narrowed(sizes)
    a_step, b_step, b_first, _ = indexing.narrowed(rows)
    slab, words = tl.program_id(0), work.to(tl.pointer_type(tl.int32))
    matrix, row, column = indexing.tile_position(slab // (BM // PATCH), tl.cdiv(M, BM), tl.cdiv(N, BN))
    m, n = row * BM + slab % (BM // PATCH) * PATCH + tl.arange(0, PATCH), column * BN + tl.arange(0, BN)
    row_notes = tl.load(words + places[0] + matrix * a_step + m, m < M, 1)
    column_notes = tl.load(words + places[0] + b_first + matrix * b_step + n, n < N, 1)
    parts = work.to(tl.pointer_type(tl.float32)) + multiple(places[2], 4)
    parts += tl.arange(0, PATCH)[:, None] * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((PATCH, BN), tl.float32)
    for part in tl.range(splits, loop_unroll_factor=2):
        total += tl.load(parts + (tl.num_programs(0) * part + slab).to(tl.int64) * (PATCH * BN))
    total, result = _rescale(total, row_notes, column_notes, K), (out, pre, bias, alpha, beta)
    _write(total, matrix, m, n, _inside(m, n, M, N, RUN), result, strides, ACTIVATION, ROW_BIAS, RUN)
    tl.store(words + places[1] + slab, tl.max((total != total).to(tl.int32)))


@triton.jit
def _patch(
    a: tl.tensor, b: tl.tensor, a_view: tl.tuple, b_view: tl.tuple, m: tl.tensor, n: tl.tensor,
    A_ALONG_K: tl.constexpr, A_RUN: tl.constexpr, B_ALONG_K: tl.constexpr, B_RUN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros((PATCH, PATCH), tl.float32)
    for step in range(tl.cdiv(a_view[1], DEPTH)):
        k = tl.arange(0, DEPTH) + step * DEPTH
        left, right = halving.load(a, a_view, m, k, A_ALONG_K, A_RUN), halving.load(b, b_view, n, k, B_ALONG_K, B_RUN)
        total = tl.fma(tl.dot(left, right.T, input_precision="ieee"), 1.0, total)
    return total


@triton.jit
def _entry(row: tl.tensor, column: tl.tensor, a_step: tl.tensor, b_step: tl.tensor, K: tl.tensor) -> tl.tensor:
    total = tl.zeros((1024,), tl.float32)
    for first in range(0, K, 1024):
        k = tl.arange(0, 1024) + first
        total += tl.load(row + k * a_step, k < K, 0.0) * tl.load(column + k * b_step, k < K, 0.0)
    return tl.sum(total)


@triton.jit
def hwsel_split_repair(
    out: tl.tensor, pre: tl.tensor, bias: tl.tensor, alpha: tl.tensor, beta: tl.tensor, work: tl.tensor,
    a: tl.tensor, b: tl.tensor, sizes: tl.tuple, rows: tl.tuple, places: tl.tuple, strides: tl.tuple,
    height: tl.tensor, a_strides: tl.tuple, b_strides: tl.tuple, batch_sizes: tl.tuple,
    ACTIVATION: tl.constexpr, ROW_BIAS: tl.constexpr,
    A_ALONG_K: tl.constexpr, A_RUN: tl.constexpr, B_ALONG_K: tl.constexpr, B_RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Recompute each NaN in plain float32. `height` is a tile's, and programs take turns at the patches."""
    M, N, K, matrices, _, _ = indexing.narrowed(sizes)
    BM, flags = height.to(tl.int32), work.to(tl.pointer_type(tl.int32)) + places[1]
    slabs = matrices * tl.cdiv(M, BM) * tl.cdiv(N, BN) * (BM // PATCH)
    turns, found = indexing.turns(slabs * (BN // PATCH)), tl.zeros((128,), tl.int32)
    for first in range(0, turns, 128):  # as a rule nothing has a flag, which a few wide loads find out
        own = (tl.program_id(0) + (tl.arange(0, 128) + first) * tl.num_programs(0)) // (BN // PATCH)
        found |= tl.load(flags + own, own < slabs, 0)
    for turn in range(turns * tl.max(found)):
        patch = tl.program_id(0) + tl.num_programs(0) * turn
        slab = patch // (BN // PATCH)
        if tl.load(flags + slab) != 0:
            matrix, row, column = indexing.tile_position(slab // (BM // PATCH), tl.cdiv(M, BM), tl.cdiv(N, BN))
            top, left = row * BM + slab % (BM // PATCH) * PATCH, column * BN + patch % (BN // PATCH) * PATCH
            m, n = top + tl.arange(0, PATCH), left + tl.arange(0, PATCH)
            total = tl.load(out + _offsets(matrix, m, n, strides, 0), _inside(m, n, M, N, 0), 0.0)
            doubted = total != total
            a_start = a + multiple(indexing.offset(matrix.to(tl.int64), batch_sizes, a_strides[2]), A_RUN)
            b_start = b + multiple(indexing.offset(matrix.to(tl.int64), batch_sizes, b_strides[2]), B_RUN)
            count = tl.sum(doubted.to(tl.int32))
            if count > _FEW:
                a_view, b_view = (M, K) + a_strides[:2], (N, K) + b_strides[:2]
                total = _patch(a_start, b_start, a_view, b_view, m, n, A_ALONG_K, A_RUN, B_ALONG_K, B_RUN)
            else:
                pending = tl.where(doubted, tl.arange(0, PATCH)[:, None] * PATCH + tl.arange(0, PATCH)[None, :], -1)
                for _done in range(count):
                    at = tl.max(pending)
                    its_row, its_column = (top + at // PATCH) * a_strides[0], (left + at % PATCH) * b_strides[0]
                    value = _entry(a_start + its_row, b_start + its_column, a_strides[1], b_strides[1], K)
                    total, pending = tl.where(pending == at, value, total), tl.where(pending == at, -1, pending)
            _write(total, matrix, m, n, doubted, (out, pre, bias, alpha, beta), strides, ACTIVATION, ROW_BIAS, 0)
