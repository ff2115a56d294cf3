"""Split float32 operands into two float16 parts.

Each row is scaled by a power of two that puts its largest value in [2^14, 2^15). A scaled value x
becomes hi = half(x) and lo = half((x - hi) * 2048). A row of the workspace alternates blocks of hi and
lo along K, padded with zeros, whatever the operand's strides were.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...blocks import indexing
from ...blocks.indexing import multiple
from ...runtime import layout
from ...runtime.layout import Operand

DEPTH = tl.constexpr(64)  # values of K in one block
# Each row has a note: its scale's exponent, biased as in a float32, and these bits.
LOSSY = tl.constexpr(256)  # holds a value too small for hi + lo to keep to full precision
NONZERO = tl.constexpr(512)
ROUGH = tl.constexpr(1024)  # holds a value that uses its last bit, as measured data does and integers do not
SINGLE = tl.constexpr(2048)  # has one value that is not zero, as in a one-hot row. A second word has its position.
LONGEST = 2**23  # values of K, since positions are kept in a float32's fraction
_NONE = tl.constexpr(0x7FFFFFFF)
_ONE = tl.constexpr(0x3F800000)
_MOST_CHUNKS = tl.constexpr(32)


@triton.jit
def power_of_two(biased: tl.tensor) -> tl.tensor:
    return (biased << 23).to(tl.float32, bitcast=True)


@triton.jit
def high_and_low(x: tl.tensor, notes: tl.tensor) -> tl.tuple:
    scaled = x * power_of_two(254 - (notes & 255))[:, None]
    hi = scaled.to(tl.float16)
    return hi, ((scaled - hi.to(tl.float32)) * 2048).to(tl.float16)


@triton.jit
def is_finite(notes: tl.tensor) -> tl.tensor:
    return (notes & 255) < 255 - 14


@triton.jit
def load(
    x: tl.tensor, view: tl.tuple, row: tl.tensor, k: tl.tensor, ALONG_K: tl.constexpr, RUN: tl.constexpr
) -> tl.tensor:
    """[rows, K]. `view` has the two sizes and the two strides. `RUN` is as in `Form`."""
    rows, K, row_stride, k_stride = view
    if ALONG_K:
        outer, inner, height, width, pitch, step = row, k, rows, K, row_stride, k_stride
    else:
        outer, inner, height, width, pitch, step = k, row, K, rows, k_stride, row_stride
    at = x + outer[:, None] * multiple(pitch, RUN) + (inner if RUN else inner * step)[None, :]
    values = tl.load(at, (outer < height)[:, None] & (inner < multiple(width, RUN))[None, :], 0.0)
    return values if ALONG_K else values.T


@triton.jit
def measure(
    x: tl.tensor,
    view: tl.tuple,
    row: tl.tensor,
    first: tl.tensor,
    steps: tl.tensor,
    ALONG_K: tl.constexpr,
    RUN: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tuple:
    """Four facts about some rows, over `steps` of `BK` values from `first`.

    The first two are the bits of the largest magnitude, and of the smallest that is not zero, which sort as floats do.
    The third is 1 if any last bit is set. The fourth is a sum with a term between 1 and 2 for each value that is not
    zero, whose fraction is that value's position.
    """
    BR: tl.constexpr = row.shape[0]
    # A large block is folded as soon as it is loaded, so that the four fit in registers beside all of its loads.
    PART: tl.constexpr = min(BK, 512 // BR) if not ALONG_K else BK
    tops, bottoms = tl.zeros((BR, PART), tl.int32), tl.full((BR, PART), _NONE, tl.int32)
    roughs, positions = tl.zeros((BR, PART), tl.int32), tl.zeros((BR, PART), tl.float32)
    for step in range(steps):
        k = first + step * BK + tl.arange(0, BK)
        bits = load(x, view, row, k, ALONG_K, RUN).to(tl.int32, bitcast=True) & _NONE
        terms = tl.where(bits != 0, (k | _ONE).to(tl.float32, bitcast=True)[None, :], 0.0)
        if PART < BK:
            bits, terms = bits.reshape(BR, BK // PART, PART), terms.reshape(BR, BK // PART, PART)
            top, bottom, rough = tl.max(bits, 1), tl.min((bits - 1) & _NONE, 1), tl.max(bits & 1, 1)
            terms = tl.sum(terms, 1)
        else:
            top, bottom, rough = bits, (bits - 1) & _NONE, bits
        tops, bottoms, roughs, positions = (
            tl.maximum(tops, top),
            tl.minimum(bottoms, bottom),
            roughs | rough,
            positions + terms,
        )
    return tl.max(tops, 1), tl.min(bottoms, 1), tl.max(roughs & 1, 1), tl.sum(positions, 1)


@triton.jit
def note_of(facts: tl.tuple) -> tl.tensor:
    top, bottom, rough, position = facts
    exponent = tl.maximum((top >> 23) - 14, 1)
    lossy, single = (bottom >> 23) < exponent - 13, (position >= 1) & (position < 2)
    return (
        exponent
        | tl.where(lossy, LOSSY, 0)
        | tl.where(top != 0, NONZERO, 0)
        | rough * ROUGH
        | tl.where(single, SINGLE, 0)
    )


@triton.jit
def store_notes(notes: tl.tensor, index: tl.tensor, live: tl.tensor, facts: tl.tuple) -> None:
    tl.store(notes + 2 * index, note_of(facts), live)
    tl.store(notes + 2 * index + 1, facts[3].to(tl.int32, bitcast=True) - _ONE, live)


@triton.jit
def _split(
    number: tl.tensor,
    work: tl.tensor,
    x: tl.tensor,
    common: tl.tuple,
    own: tl.tuple,
    batch_sizes: tl.tuple,
    batch_strides: tl.tuple,
    last: tl.tensor,
    ALONG_K: tl.constexpr,
    RUN: tl.constexpr,
    BR: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    K, notes, _, writes = common
    rows, row_stride, k_stride, first_row, all_rows, ranges, steps, chunks = own
    view, blocks = (rows.to(tl.int32), K.to(tl.int32), row_stride, k_stride), tl.cdiv(rows.to(tl.int32), BR)
    matrix, chunk = number // blocks // chunks.to(tl.int32), number // blocks % chunks.to(tl.int32)
    row, first = number % blocks * BR + tl.arange(0, BR), chunk * steps.to(tl.int32) * BK
    live, place = row < rows, matrix * rows + row
    x += multiple(indexing.offset(matrix.to(tl.int64), batch_sizes, batch_strides), RUN)
    words = work.to(tl.pointer_type(tl.int32))

    if (last != 0) & (chunks > 1):
        each = tl.arange(0, _MOST_CHUNKS)[:, None]
        at, known = words + ranges + 4 * each * all_rows + place[None, :], (each < chunks) & live[None, :]
        top, bottom = tl.max(tl.load(at, known, 0), 0), tl.min(tl.load(at + all_rows, known, _NONE), 0)
        rough = tl.max(tl.load(at + 2 * all_rows, known, 0), 0)
        position = tl.sum(tl.load(at + 3 * all_rows, known, 0).to(tl.float32, bitcast=True), 0)
    else:
        top, bottom, rough, position = measure(x, view, row, first, steps.to(tl.int32), ALONG_K, RUN, BK)
    facts = (top, bottom, rough, position)

    if last != 0:
        if chunk == 0:  # It is not in the mask, since the interpreter broadcasts a scalar comparison as integers.
            store_notes(words + notes, first_row + place, live, facts)
        pitch, own_notes = tl.cdiv(view[1], DEPTH) * (2 * DEPTH), note_of(facts)
        for back in range((steps * writes).to(tl.int32)):
            # From the end, which the caches still hold.
            k = first + (steps.to(tl.int32) - 1 - back) * BK + tl.arange(0, BK)
            hi, lo = high_and_low(load(x, view, row, k, ALONG_K, RUN), own_notes)
            along = tl.max_contiguous(tl.multiple_of(k + k // DEPTH * DEPTH, DEPTH), DEPTH)
            hi_lo, inside = work + (first_row + place)[:, None] * pitch + along[None, :], along < pitch
            tl.store(hi_lo, hi, live[:, None] & inside[None, :])
            tl.store(hi_lo + DEPTH, lo, live[:, None] & inside[None, :])
    else:
        for which in tl.static_range(4):
            tl.store(
                words + ranges + (4 * chunk + which) * all_rows + place, facts[which].to(tl.int32, bitcast=True), live
            )


@triton.jit
def hwsel_split_operands(
    work: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    last: tl.tensor,
    common: tl.tuple,
    a_own: tl.tuple,
    b_own: tl.tuple,
    batch_sizes: tl.tuple,
    a_batch: tl.tuple,
    b_batch: tl.tuple,
    A_ALONG_K: tl.constexpr,
    A_RUN: tl.constexpr,
    A_BR: tl.constexpr,
    A_BK: tl.constexpr,
    B_ALONG_K: tl.constexpr,
    B_RUN: tl.constexpr,
    B_BR: tl.constexpr,
    B_BK: tl.constexpr,
) -> None:
    """A program measures a chunk of some rows, and writes its high and low parts.

    `common` is K, where the notes are, A's programs, and 0 if only the notes are wanted or else 1. Rows in several
    chunks are measured by a launch before the `last`, which leaves each chunk's facts in `work`.
    """
    number = tl.program_id(0)
    if last != 0:  # Start on what was read or written last, which is in the L2 cache.
        number = tl.num_programs(0) - 1 - number
    if number < common[2]:
        _split(number, work, a, common, a_own, batch_sizes, a_batch, last, A_ALONG_K, A_RUN, A_BR, A_BK)
    else:
        number -= common[2].to(tl.int32)
        _split(number, work, b, common, b_own, batch_sizes, b_batch, last, B_ALONG_K, B_RUN, B_BR, B_BK)


class Form(NamedTuple):
    """All that a kernel is compiled for about an operand."""

    along_k: bool  # whether K is the inner axis in memory
    run: int  # 4 if that axis is dense and every row is aligned, 1 if it is only dense, or else 0

    @classmethod
    def of(cls, x: Operand, k: int) -> "Form":
        along_k = x.k_stride == 1 or (x.row_stride != 1 and x.k_stride <= x.row_stride)
        width, pitch, step = (k, x.row_stride, x.k_stride) if along_k else (x.rows, x.k_stride, x.row_stride)
        return cls(along_k, 0 if step != 1 else 1 if any(n % 4 for n in (width, pitch, *x.batch_strides)) else 4)

    def tile(self, k: int) -> tuple[int, int]:
        """Rows, and values of K. Long rows go one at a time, so that a cache still holds them once measured."""
        if not self.along_k:
            return 32, 128
        return (16, 128) if k <= 128 else (4, 256) if k <= 1024 else (1, 1024)


class Job(NamedTuple):
    """How one operand's work is dealt out."""

    all_rows: int  # an operand that the whole batch shares is split once
    programs: int
    steps: int
    chunks: int

    @classmethod
    def of(cls, x: Operand, form: Form, k: int, matrices: int, multiprocessors: int) -> "Job":
        matrices, (height, depth) = matrices if any(x.batch_strides) else 1, form.tile(k)
        row_blocks, k_blocks = matrices * layout.cdiv(x.rows, height), layout.cdiv(k, depth)
        few = k_blocks <= (8 if form.along_k else 2)  # So few steps take less time than another launch.
        chunks = 1 if few else min(layout.cdiv(8 * multiprocessors, row_blocks), _MOST_CHUNKS.value)
        steps = layout.cdiv(k_blocks, chunks)
        chunks = layout.cdiv(k_blocks, steps)
        return cls(matrices * x.rows, row_blocks * chunks, steps, chunks)

    @property
    def ranges(self) -> int:
        """The words of workspace that hold them."""
        return 4 * self.chunks * self.all_rows if self.chunks > 1 else 0

    def own(self, x: Operand, first_row: int, ranges: int) -> tuple[int, ...]:
        return x.rows, x.row_stride, x.k_stride, first_row, self.all_rows, ranges, self.steps, self.chunks
