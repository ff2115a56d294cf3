"""The matmul of the high and low parts, the join of split-K's parts, and the repair of entries that those leave as NaN.

All take `sizes`: M, N, K, the matrices, the parts of K, and the blocks in a part. `rows` says where the workspace
has them: A's and B's step from one matrix to the next, A's first, and the last that is stored split. `places` is
where it has, in words, the notes, a flag for each `PATCH` rows of a tile, and split-K's partial tiles. `strides` steps
over the result's matrices, rows and columns, and then the bias's; its last number is the bias's columns, or 0.
"""

import triton
import triton.language as tl

from ...blocks import epilogue, indexing
from ...blocks.indexing import multiple
from . import operands
from .operands import DEPTH, LOSSY, NONZERO, ROUGH, SINGLE, power_of_two

BN = tl.constexpr(128)
PATCH = tl.constexpr(32)  # side of the squares that are repaired
_FEW = tl.constexpr(32)  # entries that take as long, one by one, as a whole patch


@triton.jit
def _read(notes: tl.tensor, K: tl.tensor) -> tl.tuple:
    """Each scale's exponent, two near-equal factors of the scale, and this side's share of an entry's floor.

    A value that the split cut short moves an entry by at most 2^-20, which an entry above the floor cannot
    tell from rounding. A row with a single value selects, which must keep all 24 bits, so no entry is above its floor.
    """
    exponent = notes & 255
    floor = tl.where((notes & LOSSY) != 0, 32 * tl.sqrt(K * 1.0), tl.where((notes & NONZERO) != 0, 0.0, -float("inf")))
    floor = tl.where((notes & SINGLE) != 0, float("inf"), floor)
    return exponent, power_of_two((exponent + 127) >> 1), power_of_two((exponent + 128) >> 1), floor


@triton.jit
def _made_up(total: tl.tensor, row_notes: tl.tensor, column_notes: tl.tensor, truncation: tl.tensor) -> tl.tensor:
    """Tensor cores lose a share of each sum, always towards zero, which would add up over a model's layers.

    Where neither side uses its last bit, the sum may well be exact, and gets nothing.
    """
    for_row = tl.where((row_notes & ROUGH) != 0, truncation, 0.0)
    for_column = tl.where((column_notes & ROUGH) != 0, truncation, 0.0)
    return tl.fma(total, tl.maximum(for_row[:, None], for_column[None, :]), total)


@triton.jit
def _are_ordinary(notes: tl.tensor) -> tl.tensor:
    """Whether no entry between such rows can be doubtful, or leave float32's range while it is rescaled."""
    exponent = notes & 255
    in_range = ((exponent >= 64) & (exponent <= 160)) | ((notes & NONZERO) == 0)
    return tl.min((in_range & ((notes & (LOSSY | SINGLE)) == 0)).to(tl.int32)) != 0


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
    total: tl.tensor,
    matrix: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    inside: tl.tensor,
    result: tl.tuple,
    strides: tl.tuple,
    ACTIVATION: tl.constexpr,
    ROW_BIAS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """`RUN` is the result's, as in `operands.Form`."""
    out, pre, bias, alpha, beta = result
    columns = bias + matrix * strides[3] + n * strides[5]
    if ROW_BIAS:
        added = tl.load(columns, n < strides[6], 0.0)[None, :]
    else:
        added = tl.load(columns[None, :] + m[:, None] * strides[4], inside & (n < strides[6])[None, :], 0.0)
    epilogue.store(out, pre, _offsets(matrix, m, n, strides, RUN), inside, total * alpha + beta * added, ACTIVATION)


@triton.jit
def _stored(source: tl.tuple, first: tl.tensor, step: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    """One block's hi and lo, from the workspace. They come by TMA if there is a descriptor."""
    descriptor, work, blocks, last = source
    if descriptor is None:
        starts = work + tl.minimum(first + tl.arange(0, ROWS), last).to(tl.int64) * blocks * (2 * DEPTH)
        at = starts[:, None] + (tl.arange(0, DEPTH) + step * 2 * DEPTH)[None, :]
        hi, lo = tl.load(at), tl.load(at + DEPTH)
    else:
        hi, lo = descriptor.load([first, step * 2 * DEPTH]), descriptor.load([first, step * 2 * DEPTH + DEPTH])
    return hi, lo


@triton.jit
def _start(x: tl.tensor, strides: tl.tuple, matrix: tl.tensor, batch_sizes: tl.tuple, RUN: tl.constexpr) -> tl.tensor:
    return x + multiple(indexing.offset(matrix.to(tl.int64), batch_sizes, strides[2]), RUN)


@triton.jit
def hwsel_split_matmul(
    out: tl.tensor,
    pre: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    work: tl.tensor,
    hi_lo: tl.tensor_descriptor,
    a: tl.tensor,
    b: tl.tensor,
    sizes: tl.tuple,
    rows: tl.tuple,
    places: tl.tuple,
    strides: tl.tuple,
    truncation: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    batch_sizes: tl.tuple,
    first_tile: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROW_BIAS: tl.constexpr,
    RUN: tl.constexpr,
    BM: tl.constexpr,
    NARROW: tl.constexpr,
    SQUARE: tl.constexpr,
    A_ALONG_K: tl.constexpr,
    A_RUN: tl.constexpr,
    B_ALONG_K: tl.constexpr,
    B_RUN: tl.constexpr,
) -> None:
    """One tile, or one part of it. It splits `a` and `b` itself if they are given, which changes no bit of the result.

    If `NARROW`, it also measures A, and K has one part. A launch has every part of some tiles, from `first_tile` on.
    """
    M, N, K, _, splits, steps = indexing.narrowed(sizes)
    a_step, b_step, a_first, last = indexing.narrowed(rows)
    count, words = tl.num_programs(0) // splits, work.to(tl.pointer_type(tl.int32))
    tile, part = first_tile.to(tl.int32) + tl.program_id(0) % count, tl.program_id(0) // count
    matrix, row, column = indexing.tile_position(tile, tl.cdiv(M, BM), tl.cdiv(N, BN))
    m, columns = row * BM + tl.arange(0, BM), column * BN + tl.arange(0, BN)
    notes, top, left = words + places[0], a_first + matrix * a_step + row * BM, matrix * b_step + column * BN
    source, first = (hi_lo, work, tl.cdiv(K, DEPTH), last), part * steps
    if a is not None:
        a, a_view = _start(a, a_strides, matrix, batch_sizes, A_RUN), (M, K) + a_strides[:2]
    if b is not None:
        b, b_view = _start(b, b_strides, matrix, batch_sizes, B_RUN), (N, K) + b_strides[:2]
    b_notes = tl.load(notes + 2 * (left + tl.arange(0, BN)), columns < N, 1)
    if NARROW:
        facts = operands.measure(a, a_view, m, 0, steps, A_ALONG_K, A_RUN, DEPTH)
        operands.store_notes(notes, top + tl.arange(0, BM), m < M, facts)
        row_notes = operands.note_of(facts)
    else:
        row_notes = tl.load(notes + 2 * (top + tl.arange(0, BM)), m < M, 1)
    is_ordinary = _are_ordinary(row_notes) & _are_ordinary(b_notes)

    total, correction = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
    steps = tl.minimum(steps, source[2] - first)
    tl.assume(steps > 0)  # A path around the loop makes ptxas serialise its tensor-core instructions.
    for step in range(steps):
        k = (first + step) * DEPTH + tl.arange(0, DEPTH)
        if a is None:
            a_hi, a_lo = _stored(source, top, first + step, BM)
        else:
            a_hi, a_lo = operands.high_and_low(operands.load(a, a_view, m, k, A_ALONG_K, A_RUN), row_notes)
        if b is None:
            b_hi, b_lo = _stored(source, left, first + step, BN)
        else:
            b_hi, b_lo = operands.high_and_low(operands.load(b, b_view, columns, k, B_ALONG_K, B_RUN), b_notes)
        b_hi, b_lo = b_hi.T, b_lo.T
        # Tensor cores truncate as they accumulate, so the main term starts afresh in each block.
        # The cross terms are summed apart, so that a Gram matrix rounds alike on both sides of its diagonal.
        if SQUARE:
            block = tl.dot(a_hi, b_hi, tl.fma(tl.dot(a_hi, b_lo), 1 / 2048, tl.dot(a_lo, b_hi) * (1 / 2048)))
        elif NARROW:
            block = tl.dot(a_hi, b_hi, tl.dot(a_hi, b_lo, tl.dot(a_lo, b_hi)) * (1 / 2048))
        else:  # It is added while they work on the correction, where truncation is harmless.
            block = tl.dot(a_hi, b_hi)
            correction = tl.dot(a_lo, b_hi, tl.dot(a_hi, b_lo, correction))
        total = tl.fma(block, 1.0, total)  # Triton would fold a plain + back into the dot.
    if not (SQUARE or NARROW):
        total += correction * (1 / 2048)

    if splits > 1:
        parts = (
            work.to(tl.pointer_type(tl.float32)) + multiple(places[2], 4) + tl.program_id(0).to(tl.int64) * (BM * BN)
        )
        tl.store(parts + tl.arange(0, BM)[:, None] * BN + tl.arange(0, BN)[None, :], total)
    else:
        pieces, flags, result = epilogue.slices(total, 2), tl.zeros((BM,), tl.int32), (out, pre, bias, alpha, beta)
        for piece in tl.static_range(2):
            j = piece * (BN // 2) + tl.arange(0, BN // 2)
            n = column * BN + j
            column_notes = tl.load(notes + 2 * (left + j), n < N, 1)
            values = _made_up(pieces[piece], row_notes, column_notes, truncation)
            if is_ordinary:  # as most tiles are. It gives the same bits with far fewer instructions.
                values = values * power_of_two(row_notes & 255)[:, None] * power_of_two(column_notes & 255)[None, :]
            else:
                values = _rescale(values, row_notes, column_notes, K)
                flags |= tl.max((values != values).to(tl.int32), 1)
            _write(values, matrix, m, n, _inside(m, n, M, N, RUN), result, strides, ACTIVATION, ROW_BIAS, RUN)
        slabs = tile * (BM // PATCH) + tl.arange(0, BM // PATCH)
        tl.store(words + places[1] + slabs, tl.max(flags.reshape(BM // PATCH, PATCH), 1))


@triton.jit
def hwsel_split_join(
    out: tl.tensor,
    pre: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    work: tl.tensor,
    sizes: tl.tuple,
    rows: tl.tuple,
    places: tl.tuple,
    strides: tl.tuple,
    truncation: tl.tensor,
    first_tile: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROW_BIAS: tl.constexpr,
    RUN: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """Add the parts of `PATCH` rows of a tile, in a fixed order."""
    M, N, K, _, splits, _ = indexing.narrowed(sizes)
    a_step, b_step, a_first, _ = indexing.narrowed(rows)
    slab, words = first_tile.to(tl.int32) * (BM // PATCH) + tl.program_id(0), work.to(tl.pointer_type(tl.int32))
    matrix, row, column = indexing.tile_position(slab // (BM // PATCH), tl.cdiv(M, BM), tl.cdiv(N, BN))
    m, n = row * BM + slab % (BM // PATCH) * PATCH + tl.arange(0, PATCH), column * BN + tl.arange(0, BN)
    row_notes = tl.load(words + places[0] + 2 * (a_first + matrix * a_step + m), m < M, 1)
    column_notes = tl.load(words + places[0] + 2 * (matrix * b_step + n), n < N, 1)
    parts = work.to(tl.pointer_type(tl.float32)) + multiple(places[2], 4)
    parts += tl.arange(0, PATCH)[:, None] * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((PATCH, BN), tl.float32)
    for part in tl.range(splits, loop_unroll_factor=2):
        total += tl.load(parts + (tl.num_programs(0) * part + tl.program_id(0)).to(tl.int64) * (PATCH * BN))
    total = _rescale(_made_up(total, row_notes, column_notes, truncation), row_notes, column_notes, K)
    result = (out, pre, bias, alpha, beta)
    _write(total, matrix, m, n, _inside(m, n, M, N, RUN), result, strides, ACTIVATION, ROW_BIAS, RUN)
    tl.store(words + places[1] + slab, tl.max((total != total).to(tl.int32)))


@triton.jit
def _patch(
    a: tl.tensor,
    b: tl.tensor,
    a_view: tl.tuple,
    b_view: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    A_ALONG_K: tl.constexpr,
    A_RUN: tl.constexpr,
    B_ALONG_K: tl.constexpr,
    B_RUN: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((PATCH, PATCH), tl.float32)
    for step in range(tl.cdiv(a_view[1], DEPTH)):
        k = tl.arange(0, DEPTH) + step * DEPTH
        left, right = operands.load(a, a_view, m, k, A_ALONG_K, A_RUN), operands.load(b, b_view, n, k, B_ALONG_K, B_RUN)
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
def _selected(
    a: tl.tensor,
    b: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    row_notes: tl.tensor,
    column_notes: tl.tensor,
    wanted: tl.tensor,
) -> tl.tuple:
    """Which of the `wanted` entries have one term, and those terms. The notes are given as pointers."""
    of_row, of_column = tl.load(row_notes)[:, None], tl.load(column_notes)[None, :]
    by_row = (of_row & SINGLE) != 0
    # Zero times infinity is NaN, so such an entry needs the whole sum.
    known = wanted & (by_row | ((of_column & SINGLE) != 0)) & operands.is_finite(of_row) & operands.is_finite(of_column)
    k = tl.where(by_row, tl.load(row_notes + 1)[:, None], tl.load(column_notes + 1)[None, :])
    left = tl.load(a + m[:, None] * a_strides[0] + k * a_strides[1], known, 0.0)
    return known, left * tl.load(b + n[None, :] * b_strides[0] + k * b_strides[1], known, 0.0) + 0.0


@triton.jit
def hwsel_split_repair(
    out: tl.tensor,
    pre: tl.tensor,
    bias: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    work: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    sizes: tl.tuple,
    rows: tl.tuple,
    places: tl.tuple,
    strides: tl.tuple,
    height: tl.tensor,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    batch_sizes: tl.tuple,
    ACTIVATION: tl.constexpr,
    ROW_BIAS: tl.constexpr,
    A_ALONG_K: tl.constexpr,
    A_RUN: tl.constexpr,
    B_ALONG_K: tl.constexpr,
    B_RUN: tl.constexpr,
) -> None:
    """Recompute each NaN in plain float32. `height` is a tile's, and programs take turns at the patches."""
    M, N, K, matrices, _, _ = indexing.narrowed(sizes)
    a_step, b_step, a_first, _ = indexing.narrowed(rows)
    BM, words = height.to(tl.int32), work.to(tl.pointer_type(tl.int32))
    notes, flags = words + places[0], words + places[1]
    slabs = matrices * tl.cdiv(M, BM) * tl.cdiv(N, BN) * (BM // PATCH)
    waves, found = indexing.waves(slabs * (BN // PATCH)), tl.zeros((128,), tl.int32)
    for first in range(0, waves, 128):  # As a rule nothing has a flag, which a few wide loads find out.
        own = (tl.program_id(0) + (tl.arange(0, 128) + first) * tl.num_programs(0)) // (BN // PATCH)
        found |= tl.load(flags + own, own < slabs, 0)
    for wave in range(waves * tl.max(found)):
        patch = tl.program_id(0) + tl.num_programs(0) * wave
        slab = patch // (BN // PATCH)
        if tl.load(flags + slab) != 0:
            matrix, row, column = indexing.tile_position(slab // (BM // PATCH), tl.cdiv(M, BM), tl.cdiv(N, BN))
            top, left = row * BM + slab % (BM // PATCH) * PATCH, column * BN + patch % (BN // PATCH) * PATCH
            m, n = top + tl.arange(0, PATCH), left + tl.arange(0, PATCH)
            total = tl.load(out + _offsets(matrix, m, n, strides, 0), _inside(m, n, M, N, 0), 0.0)
            doubted = total != total
            a_start = _start(a, a_strides, matrix, batch_sizes, A_RUN)
            b_start = _start(b, b_strides, matrix, batch_sizes, B_RUN)
            row_notes = notes + 2 * (a_first + matrix * a_step + tl.minimum(m, M - 1))
            column_notes = notes + 2 * (matrix * b_step + tl.minimum(n, N - 1))
            known, terms = _selected(a_start, b_start, a_strides, b_strides, m, n, row_notes, column_notes, doubted)
            count = tl.sum((doubted & ~known).to(tl.int32))
            if count > _FEW:
                a_view, b_view = (M, K) + a_strides[:2], (N, K) + b_strides[:2]
                total = _patch(a_start, b_start, a_view, b_view, m, n, A_ALONG_K, A_RUN, B_ALONG_K, B_RUN)
            else:
                numbers = tl.arange(0, PATCH)[:, None] * PATCH + tl.arange(0, PATCH)[None, :]
                pending = tl.where(doubted & ~known, numbers, -1)
                for _done in range(count):
                    at = tl.max(pending)
                    its_row, its_column = (top + at // PATCH) * a_strides[0], (left + at % PATCH) * b_strides[0]
                    value = _entry(a_start + its_row, b_start + its_column, a_strides[1], b_strides[1], K)
                    total, pending = tl.where(pending == at, value, total), tl.where(pending == at, -1, pending)
            total = tl.where(known, terms, total)
            _write(total, matrix, m, n, doubted, (out, pre, bias, alpha, beta), strides, ACTIVATION, ROW_BIAS, 0)
