"""Rows of float32 values as pairs of float16, and the two products that attention makes of them.

A row is divided by its scale, the power of two at or below its largest value, and multiplied by 2^14.
Each x then becomes hi = half(x) and lo = half(x - hi). All operands' rows share one workspace, in which
each matrix is padded with zeros to a multiple of `PADDING` rows.

A block of rows that this would not keep gets a flag. Programs that would read it run `EXACT`: the same
steps on the original values, with plain float32 products.
"""

import triton
import triton.language as tl

PADDING = tl.constexpr(128)
BLOCK = tl.constexpr(32)  # rows that are split, and flagged, together
_UNDO = tl.constexpr(2.0**-28)  # both factors of a product carry 2^14
_EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def _scale_and_inverse(largest: tl.tensor) -> tl.tuple:
    """The scale, and 2^14 over it."""
    bits = tl.maximum(largest.to(tl.int32, bitcast=True) & _EXPONENT, 15 << 23)
    return bits.to(tl.float32, bitcast=True), ((254 << 23) - bits + (14 << 23)).to(tl.float32, bitcast=True)


@triton.jit
def _halves(scaled: tl.tensor) -> tl.tuple:
    hi = scaled.to(tl.float16)
    return hi, (scaled - hi.to(tl.float32)).to(tl.float16)


@triton.jit
def matrix(x: tl.tensor, strides: tl.tuple, number: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Where a head starts. `number` counts through the heads of each sample."""
    return x + (number // heads).to(tl.int64) * strides[0] + (number % heads).to(tl.int64) * strides[1]


@triton.jit
def pointers(
    x: tl.tensor, strides: tl.tuple, index: tl.tensor, length: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """To some rows of a head, and which of them exist."""
    column = tl.arange(0, WIDTH)
    at = x + index.to(tl.int64)[:, None] * strides[2] + column.to(tl.int64)[None, :] * strides[3]
    return at, (index < length)[:, None] & (column < width)[None, :]


@triton.jit
def original(
    x: tl.tensor, strides: tl.tuple, index: tl.tensor, length: tl.tensor, width: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    at, inside = pointers(x, strides, index, length, width, WIDTH)
    return tl.load(at, inside, 0.0)


@triton.jit
def split(values: tl.tensor, work: tl.tuple, block: tl.tensor) -> None:
    """Write block number `block` of the workspace."""
    halves, scales, flags = work
    WIDTH: tl.constexpr = values.shape[1]
    row = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    sizes = tl.abs(values)
    largest = tl.max(sizes, 1)
    scale, inverse = _scale_and_inverse(largest)
    hi, lo = _halves(values * inverse[:, None])
    at = halves + row[:, None] * (2 * WIDTH) + tl.arange(0, WIDTH)[None, :]
    tl.store(at, hi)
    tl.store(at + WIDTH, lo)
    tl.store(scales + row, scale)

    # Any data has a few values far below their row's largest, so it takes 16 at 2^-20 or one at 2^-36.
    # Outside the last range, products of scales could overflow or underflow where the result does not.
    scaled = sizes * inverse[:, None]
    usable = (scaled >= 2.0**-22) & (sizes < 2.0**24) & (largest >= 2.0**-90)[:, None]
    doubts = tl.where(usable, (scaled < 2.0**-6).to(tl.int32), 16)
    tl.store(flags + block, (tl.sum(tl.where(values == 0, 0, doubts)) >= 16).to(tl.int32))


@triton.jit
def flagged(work: tl.tuple, first: tl.tensor, count: tl.tensor) -> tl.tensor:
    """How many blocks have a flag, among `count` rows of the workspace."""
    found = tl.zeros((128,), tl.int32)
    for start in range(0, count // BLOCK, 128):
        block = start + tl.arange(0, 128)
        found += tl.load(work[2] + first // BLOCK + block, block < count // BLOCK, 0)
    return tl.sum(found)


@triton.jit
def load(source: tl.tuple, work: tl.tuple, index: tl.tensor, WIDTH: tl.constexpr, EXACT: tl.constexpr) -> tl.tuple:
    """Some rows' hi, lo and scales. `source` has a head's start, strides, first workspace row, length and width."""
    if EXACT:
        values = original(source[0], source[1], index, source[3], source[4], WIDTH)
        result = values, values, tl.full(index.shape, 1, tl.float32)
    else:
        at = work[0] + source[2] * (2 * WIDTH) + (index[:, None] * (2 * WIDTH) + tl.arange(0, WIDTH)[None, :])
        result = tl.load(at), tl.load(at + WIDTH), tl.load(work[1] + source[2] + index)
    return result


@triton.jit
def unit(factor: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """What to multiply a product by, to get `factor` times its true value."""
    return factor if EXACT else factor * _UNDO


@triton.jit
def inner(a: tl.tuple, b: tl.tuple, factor: tl.tensor, TRANSPOSED: tl.constexpr, EXACT: tl.constexpr) -> tl.tensor:
    """factor * a @ b.T, or its transpose, which rounds alike."""
    a_hi, a_lo, a_scales = a
    b_hi, b_lo, b_scales = b
    a_scales *= unit(factor, EXACT)
    # Tensor cores truncate as they accumulate, so the small terms go first.
    if TRANSPOSED:
        if EXACT:
            total = tl.dot(b_hi, a_hi.T, input_precision="ieee")
        else:
            total = tl.dot(b_hi, a_hi.T, tl.dot(b_lo, a_hi.T, tl.dot(b_hi, a_lo.T)))
        total = total * a_scales[None, :] * b_scales[:, None]
    else:
        if EXACT:
            total = tl.dot(a_hi, b_hi.T, input_precision="ieee")
        else:
            total = tl.dot(a_hi, b_hi.T, tl.dot(a_hi, b_lo.T, tl.dot(a_lo, b_hi.T)))
        total = total * a_scales[:, None] * b_scales[None, :]
    return total


@triton.jit
def add_weighted(total: tl.tensor, weights: tl.tensor, rows: tl.tuple, EXACT: tl.constexpr) -> tl.tensor:
    """total + weights @ rows, short of `unit`. Each row of the weights gets a scale of its own.

    The product starts from zero and is added outside the tensor cores, where sums are rounded properly.
    """
    hi, lo, scales = rows
    if EXACT:
        total = tl.fma(tl.dot(weights, hi, input_precision="ieee"), 1.0, total)
    else:
        weights *= scales[None, :]
        scale, inverse = _scale_and_inverse(tl.max(tl.abs(weights), 1))
        weights_hi, weights_lo = _halves(weights * inverse[:, None])
        block = tl.dot(weights_hi, hi, tl.dot(weights_hi, lo, tl.dot(weights_lo, hi)))
        total = tl.fma(block, scale[:, None], total)
    return total
