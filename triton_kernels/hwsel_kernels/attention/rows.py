"""Rows of float32 values as pairs of float16, and the two products that attention makes of them.

A row is divided by its scale, the power of two at or below its largest value, and multiplied by 2^14.
Each x then becomes hi = half(x) and lo = half(x - hi). Split rows are a tuple of hi, lo and the scales.

Triton's blocks have sides that are powers of two, so a block of rows is a tuple of one or two *pieces* that lie side
by side: a width of 80 is 64 + 16. A *head* is where a head's rows start, its two strides, and its length.

Rows that the split would not keep get a flag. Programs that would read them run `EXACT`: the same steps on the
original values, with plain float32 products.
"""

import triton
import triton.language as tl

from ..blocks.indexing import multiple

PADDING = tl.constexpr(64)  # a vector with a number for each row of a head has a multiple of this many
BLOCK = tl.constexpr(32)  # rows that are flagged together
SMALL = tl.constexpr(16)  # side of the exact path's tiles, which must cost the fast path no registers
_UNDO = tl.constexpr(2.0**-28)  # both factors of a product carry 2^14
_EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def padded(length: tl.tensor) -> tl.tensor:
    return tl.cdiv(length, PADDING) * PADDING


@triton.jit
def head(
    x: tl.tensor, strides: tl.tuple, number: tl.tensor, heads: tl.tensor, length: tl.tensor, DENSE: tl.constexpr
) -> tl.tuple:
    """`number` counts through the heads of each sample. With `DENSE`, rows are contiguous and start on 16 bytes."""
    offset = (number // heads).to(tl.int64) * strides[0] + (number % heads).to(tl.int64) * strides[1]
    return x + multiple(offset, 4 if DENSE else 1), strides[2], strides[3], length


@triton.jit
def _columns(WIDTH: tl.constexpr) -> tl.tuple:
    """Those of each piece."""
    FIRST: tl.constexpr = 16 if WIDTH <= 16 else 32 if WIDTH <= 48 else 64 if WIDTH <= 96 else 128
    columns = (tl.arange(0, FIRST),)
    if WIDTH > FIRST:
        columns += (tl.arange(0, 16 if WIDTH - FIRST <= 16 else 32) + FIRST,)  # type: ignore[assignment]
    return columns


@triton.jit
def zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return [tl.zeros((ROWS, column.shape[0]), tl.float32) for column in _columns(WIDTH)]


@triton.jit
def scaled(pieces: tl.tuple, factors: tl.tensor) -> tl.tuple:
    return [piece * factors[:, None] for piece in pieces]


@triton.jit
def _inside(count: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """`count` is how many of the rows exist, or None if all do."""
    inside = tl.full((ROWS, 1), True, tl.int1) if count is None else (tl.arange(0, ROWS) < count)[:, None]
    if WIDTH // column.shape[0] * column.shape[0] != WIDTH:
        inside &= (column < WIDTH)[None, :]
    return inside


@triton.jit
def _pointers(x: tl.tuple, top: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, DENSE: tl.constexpr) -> tl.tensor:
    start, pitch, step, _ = x
    row = tl.arange(0, ROWS)
    if DENSE:  # Offsets within a block fit in 32 bits, which saves registers.
        pitch = multiple(pitch.to(tl.int32), 4)
        at = start + top.to(tl.int64) * pitch + (row[:, None] * pitch + column[None, :])
    else:
        at = start + (top + row).to(tl.int64)[:, None] * pitch + column.to(tl.int64)[None, :] * step
    return at


@triton.jit
def load(x: tl.tuple, top: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr, DENSE: tl.constexpr) -> tl.tuple:
    """Some rows of a head, with zeros past its end."""
    return [
        tl.load(_pointers(x, top, column, ROWS, DENSE), _inside(x[3] - top, column, ROWS, WIDTH), 0.0)
        for column in _columns(WIDTH)
    ]


@triton.jit
def store(x: tl.tuple, top: tl.tensor, pieces: tl.tuple, WIDTH: tl.constexpr, DENSE: tl.constexpr) -> None:
    ROWS: tl.constexpr = pieces[0].shape[0]
    columns = _columns(WIDTH)
    for n in tl.static_range(len(columns)):
        tl.store(_pointers(x, top, columns[n], ROWS, DENSE), pieces[n], _inside(x[3] - top, columns[n], ROWS, WIDTH))


@triton.jit
def _largest(pieces: tl.tuple) -> tl.tensor:
    largest = tl.max(tl.abs(pieces[0]), 1)
    if len(pieces) > 1:
        largest = tl.maximum(largest, tl.max(tl.abs(pieces[1]), 1))
    return largest


@triton.jit
def _scale_of(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(largest.to(tl.int32, bitcast=True) & _EXPONENT, 15 << 23).to(tl.float32, bitcast=True)


@triton.jit
def scales_of(pieces: tl.tuple) -> tl.tensor:
    return _scale_of(_largest(pieces))


@triton.jit
def _inverse(scale: tl.tensor) -> tl.tensor:
    """2^14 over the scale."""
    return ((254 << 23) - scale.to(tl.int32, bitcast=True) + (14 << 23)).to(tl.float32, bitcast=True)


@triton.jit
def _low(x: tl.tensor) -> tl.tensor:
    return (x - x.to(tl.float16).to(tl.float32)).to(tl.float16)


@triton.jit
def _split_by(pieces: tl.tuple, scales: tl.tensor) -> tl.tuple:
    pieces = scaled(pieces, _inverse(scales))
    return [piece.to(tl.float16) for piece in pieces], [_low(piece) for piece in pieces], scales


@triton.jit
def split(pieces: tl.tuple) -> tl.tuple:
    """The split rows, and a flag for each `BLOCK` of them."""
    largest = _largest(pieces)
    scales, doubts = _scale_of(largest), tl.zeros(largest.shape, tl.int32)
    for n in tl.static_range(len(pieces)):
        # Any data has a few values far below their row's largest, so it takes 16 at 2^-20 or one at 2^-36.
        # Outside the last range, products of scales could overflow or underflow where the result does not.
        sizes = tl.abs(pieces[n])
        relative = sizes * _inverse(scales)[:, None]
        usable = (relative >= 2.0**-22) & (sizes < 2.0**24) & (largest >= 2.0**-90)[:, None]
        doubts += tl.sum(tl.where(sizes == 0, 0, tl.where(usable, (relative < 2.0**-6).to(tl.int32), 16)), 1)
    flags = tl.sum(doubts.reshape(doubts.shape[0] // BLOCK, BLOCK), 1) >= 16
    return _split_by(pieces, scales), flags.to(tl.int32)


@triton.jit
def flagged(flags: tl.tensor, length: tl.tensor) -> tl.tensor:
    """How many blocks have a flag, among the first `length` rows."""
    found, blocks = tl.zeros((128,), tl.int32), tl.cdiv(length, BLOCK)
    for start in range(0, blocks, 128):
        block = start + tl.arange(0, 128)
        found += tl.load(flags + block, block < blocks, 0)
    return tl.sum(found)


@triton.jit
def hi_lo_in(
    buffer: tl.tensor, strides: tl.tuple, number: tl.tensor, heads: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """Where a head's high and low parts start, and how many rows apart they lie. The `strides` count rows.

    A row's hi and then its lo take the room of its values, so any dense float32 tensor of that shape can hold them.
    """
    first = (number // heads).to(tl.int64) * strides[0] + (number % heads).to(tl.int64) * strides[1]
    return buffer.to(tl.pointer_type(tl.float16)) + first * (2 * WIDTH), strides[2].to(tl.int32)


@triton.jit
def packed_hi_lo(buffer: tl.tensor, number: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`hi_lo_in` a contiguous tensor."""
    return buffer.to(tl.pointer_type(tl.float16)) + number.to(tl.int64) * length * (2 * WIDTH), tl.full((), 1, tl.int32)


@triton.jit
def _stored_at(
    hi_lo: tl.tuple, top: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    pitch = hi_lo[1] * (2 * WIDTH)
    return hi_lo[0] + top.to(tl.int64) * pitch + (tl.arange(0, ROWS)[:, None] * pitch + column[None, :])


@triton.jit
def store_hi_lo(hi_lo: tl.tuple, top: tl.tensor, length: tl.tensor, rows: tl.tuple, WIDTH: tl.constexpr) -> None:
    ROWS: tl.constexpr = rows[2].shape[0]
    columns = _columns(WIDTH)
    for n in tl.static_range(len(columns)):
        at, inside = _stored_at(hi_lo, top, columns[n], ROWS, WIDTH), _inside(length - top, columns[n], ROWS, WIDTH)
        tl.store(at, rows[0][n], inside)
        tl.store(at + WIDTH, rows[1][n], inside)


@triton.jit
def _load_part(hi_lo: tl.tuple, top: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    return [
        tl.load(_stored_at(hi_lo, top, column, ROWS, WIDTH), _inside(count, column, ROWS, WIDTH), 0.0)
        for column in _columns(WIDTH)
    ]


@triton.jit
def load_hi_lo(hi_lo: tl.tuple, top: tl.tensor, length: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`length` is None for rows that are padded with zeros."""
    ROWS: tl.constexpr = scales.shape[0]
    lows = hi_lo[0] + WIDTH, hi_lo[1]
    count = None if length is None else length - top
    return _load_part(hi_lo, top, count, ROWS, WIDTH), _load_part(lows, top, count, ROWS, WIDTH), scales


@triton.jit
def unsplit(x: tl.tuple, top: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`SMALL` rows for the exact path, in the form of split ones."""
    pieces = load(x, top, SMALL, WIDTH, False)
    return pieces, pieces, tl.full((SMALL,), 1, tl.float32)


@triton.jit
def fetch(
    x: tl.tuple,
    hi_lo: tl.tuple,
    scales: tl.tensor,
    top: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DENSE: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tuple:
    """Split rows whose scales an earlier kernel has stored. If it stored no `hi_lo`, they are split again here."""
    if EXACT:
        rows = unsplit(x, top, WIDTH)
    elif hi_lo is None:
        rows = _split_by(load(x, top, ROWS, WIDTH, DENSE), tl.load(scales + top + tl.arange(0, ROWS)))
    else:
        rows = load_hi_lo(hi_lo, top, x[3], tl.load(scales + top + tl.arange(0, ROWS)), WIDTH)
    return rows


@triton.jit
def unit(factor: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """What to multiply a product by, to get `factor` times its true value."""
    return factor if EXACT else factor * _UNDO


@triton.jit
def _dots(total: tl.tensor, a: tl.tuple, b: tl.tuple) -> tl.tensor:
    for n in tl.static_range(len(a)):
        total = tl.dot(a[n], b[n].T, total, input_precision="ieee")
    return total


@triton.jit
def inner(a: tl.tuple, b: tl.tuple, factor: tl.tensor, TRANSPOSED: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """factor * a @ b.T, or its transpose, which rounds alike."""
    a_hi, a_lo, a_scales = a
    b_hi, b_lo, b_scales = b
    a_scales *= unit(factor, EXACT)
    # Tensor cores truncate as they accumulate, so the small terms go first.
    if TRANSPOSED:
        total = tl.zeros((b_scales.shape[0], a_scales.shape[0]), tl.float32)
        if not EXACT:
            total = _dots(_dots(total, b_hi, a_lo), b_lo, a_hi)
        total = _dots(total, b_hi, a_hi) * a_scales[None, :] * b_scales[:, None]
    else:
        total = tl.zeros((a_scales.shape[0], b_scales.shape[0]), tl.float32)
        if not EXACT:
            total = _dots(_dots(total, a_lo, b_hi), a_hi, b_lo)
        total = _dots(total, a_hi, b_hi) * a_scales[:, None] * b_scales[None, :]
    return total


@triton.jit
def add_weighted(total: tl.tuple, weights: tl.tensor, rows: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    """total + weights @ rows, short of `unit`. Each row of the weights gets a scale of its own.

    The product starts from zero and is added outside the tensor cores, where sums are rounded properly.
    """
    hi, lo, scales = rows
    weights *= scales[None, :]
    if not EXACT:
        weights_hi, weights_lo, scale = _split_by((weights,), scales_of((weights,)))
    sums = ()
    for n in tl.static_range(len(hi)):
        if EXACT:
            piece = tl.fma(tl.dot(weights, hi[n], input_precision="ieee"), 1.0, total[n])
        else:
            block = tl.dot(weights_hi[0], hi[n], tl.dot(weights_hi[0], lo[n], tl.dot(weights_lo[0], hi[n])))
            piece = tl.fma(block, scale[:, None], total[n])
        sums += (piece,)  # type: ignore[assignment]
    return sums
