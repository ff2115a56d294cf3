"""Index arithmetic inside kernels."""

import triton
import triton.language as tl


@triton.jit
def program(WIDE: tl.constexpr) -> tl.tensor:
    """This program's number. Everything derived from it is 64-bit when `WIDE`."""
    number = tl.program_id(0)
    if WIDE:
        number = number.to(tl.int64)
    return number


@triton.jit
def lanes(COUNT: tl.constexpr, WIDE: tl.constexpr) -> tl.tensor:
    index = tl.arange(0, COUNT)
    if WIDE:
        index = index.to(tl.int64)
    return index


@triton.jit
def narrowed(numbers: tl.tuple) -> tl.tuple:
    """As int32, since those given at the launch arrive as int64."""
    narrow = ()
    for at in tl.static_range(len(numbers)):
        narrow += (numbers[at].to(tl.int32),)  # type: ignore[assignment]
    return narrow


@triton.jit
def multiple(n: tl.tensor, OF: tl.constexpr) -> tl.tensor:
    """`n` itself, in a form that lets the compiler use vectors."""
    return n // OF * OF if OF > 1 else n


@triton.jit
def offset(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Where element `index` lies, counting through `sizes` with the first changing fastest."""
    total = index * 0
    for dim in tl.static_range(len(sizes) - 1):
        total += index % sizes[dim] * strides[dim]
        index = index // sizes[dim]
    return total + index * strides[len(sizes) - 1]


@triton.jit
def grid(rows: tl.tensor, columns: tl.tensor, DOWN: tl.constexpr) -> tl.tensor:
    """Each row's offset plus each column's. With `DOWN`, neighbouring lanes take neighbouring rows.

    Of two axes that it knows nothing about, Triton 3.6 gives the lanes the first, and later versions the last. The
    hint decides that, and since it promises no alignment, every access stays a single one.
    """
    offsets = rows[:, None] + columns[None, :]
    if DOWN:
        offsets = tl.multiple_of(tl.max_contiguous(offsets, [2, 1]), [1, 1])
    return offsets


@triton.jit
def waves(tiles: tl.tensor) -> tl.tensor:
    """How many tiles a persistent program gets, when they are dealt round in order."""
    return tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))


@triton.jit
def tile_position(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tuple:
    """The matrix, row and column of output tile number `tile`.

    Tiles run down bands of 8 rows, so that those in flight share operands in the L2 cache.
    """
    matrix, tile = tile // (down * across), tile % (down * across)
    top = tile // (8 * across) * 8
    height = tl.minimum(down - top, 8)
    within = tile - top * across
    return matrix, top + within % height, within // height
