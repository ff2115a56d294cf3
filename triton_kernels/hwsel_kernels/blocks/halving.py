"""Split a float32 operand into two float16 parts, for `matmul.split`.

Each row is scaled by a power of two that puts its largest value in [2^14, 2^15). A scaled value x
becomes hi = half(x) and lo = half((x - hi) * 2048). A row of the result alternates blocks of hi and
lo along K, padded with zeros, whatever the operand's strides were.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ..runtime import layout, target
from ..runtime.launch import Launch, allocator
from ..runtime.layout import Operand
from . import indexing

DEPTH = tl.constexpr(64)  # values of K in one block
# Each row has a note: its scale's exponent, biased as in a float32, and these bits.
LOSSY = tl.constexpr(256)  # holds a value too small for hi + lo to keep to full precision
NONZERO = tl.constexpr(512)
_NONE = tl.constexpr(0x7FFFFFFF)
_MOST_CHUNKS = tl.constexpr(32)


@triton.jit
def _load(starts: tl.tensor, live: tl.tensor, k: tl.tensor, K: tl.tensor, k_stride: tl.tensor) -> tl.tensor:
    return tl.load(starts[:, None] + k[None, :] * k_stride, live[:, None] & (k < K)[None, :], 0.0)


@triton.jit
def _range(
    starts: tl.tensor, live: tl.tensor, first: tl.tensor, steps: tl.tensor, K: tl.tensor, k_stride: tl.tensor,
    BK: tl.constexpr, WIDE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The bits of each row's largest and smallest nonzero magnitude. Such bits sort as floats do."""
    top = tl.zeros((starts.shape[0], BK), tl.int32)
    bottom = top + _NONE
    for step in range(steps):
        x = _load(starts, live, first + step * BK + indexing.lanes(BK, WIDE), K, k_stride)
        bits = x.to(tl.int32, bitcast=True) & _NONE
        top, bottom = tl.maximum(top, bits), tl.minimum(bottom, tl.where(bits == 0, _NONE, bits))
    return tl.max(top, 1), tl.min(bottom, 1)


@triton.jit
def hwsel_halve(
    halves: tl.tensor, notes: tl.tensor, x: tl.tensor,
    rows: tl.tensor, all_rows: tl.tensor, K: tl.tensor, pitch: tl.tensor, steps: tl.tensor, chunks: tl.tensor,
    row_stride: tl.tensor, k_stride: tl.tensor, batch_strides: tl.tuple, batch_sizes: tl.tuple,
    BR: tl.constexpr, BK: tl.constexpr, WIDE: tl.constexpr, MEASURE: tl.constexpr, WRITE: tl.constexpr,
) -> None:  # fmt: skip
    """Measure and write a chunk of some rows. Rows in several chunks take a launch for each job.

    Between those launches, the chunks' ranges wait after the notes.
    """
    number = indexing.program(WIDE)
    if WRITE and not MEASURE:
        number = tl.num_programs(0) - 1 - number  # start on what measuring left in the L2 cache
    blocks = tl.cdiv(rows, BR)
    matrix, chunk = number // blocks // chunks, number // blocks % chunks
    row = number % blocks * BR + tl.arange(0, BR)
    live, place = row < rows, matrix * rows + row
    starts = x + indexing.offset(matrix, batch_sizes, batch_strides) + row * row_stride
    first = chunk * steps * BK

    if MEASURE:
        top, bottom = _range(starts, live, first, steps, K, k_stride, BK, WIDE)
    else:
        each = indexing.lanes(_MOST_CHUNKS, WIDE)[:, None]
        ranges, known = notes + (1 + 2 * each) * all_rows + place[None, :], (each < chunks) & live[None, :]
        top, bottom = (
            tl.max(tl.load(ranges, known, 0), 0),
            tl.min(tl.load(ranges + all_rows, known, _NONE), 0),
        )

    if WRITE:
        exponent = tl.maximum((top >> 23) - 14, 1)
        lossy = (bottom >> 23) < exponent - 13
        note = exponent | tl.where(lossy, LOSSY, 0) | tl.where(top != 0, NONZERO, 0)
        if chunk == 0:  # not part of the mask: the interpreter broadcasts a scalar comparison as integers
            tl.store(notes + place, note, live)
        shrink = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        for step in range(steps):
            k = first + step * BK + indexing.lanes(BK, WIDE)
            scaled = _load(starts, live, k, K, k_stride) * shrink[:, None]
            hi = scaled.to(tl.float16)
            lo = ((scaled - hi.to(tl.float32)) * 2048).to(tl.float16)
            along = tl.max_contiguous(tl.multiple_of(k + k // DEPTH * DEPTH, DEPTH), DEPTH)
            pointers = halves + place[:, None] * pitch + along[None, :]
            inside = live[:, None] & (along < pitch)[None, :]
            tl.store(pointers, hi, inside)
            tl.store(pointers + DEPTH, lo, inside)
    else:
        tl.store(notes + (1 + 2 * chunk) * all_rows + place, top, live)
        tl.store(notes + (2 + 2 * chunk) * all_rows + place, bottom, live)


def shape(x: Operand, k: int, batch_sizes: tuple[int, ...]) -> tuple[int, int]:
    """The shape of the operand's halves. An operand that the whole batch shares is split once."""
    matrices = math.prod(batch_sizes) if any(x.batch_strides) else 1
    return matrices * x.rows, 2 * DEPTH.value * layout.cdiv(k, DEPTH.value)


def plan(
    x: Operand, k: int, batch_sizes: tuple[int, ...], device: torch.device, wide: bool
) -> Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    """Returns `run(tensor)`, which gives the halves and the rows' notes."""
    all_rows, pitch = shape(x, k, batch_sizes)
    if x.k_stride == 1:
        block_k = 1024 if k > 2048 else 256
        block_rows, warps = 2048 // block_k, 4
    else:
        block_rows, block_k, warps = 32, 128, 8
    row_blocks = all_rows // x.rows * layout.cdiv(x.rows, block_rows)
    k_blocks = layout.cdiv(k, block_k)
    chunks = min(layout.cdiv(8 * target.of(device).multiprocessors, row_blocks), _MOST_CHUNKS.value)
    steps = layout.cdiv(k_blocks, chunks)
    chunks = layout.cdiv(k_blocks, steps)
    wide = wide or layout.needs_int64(counts=[all_rows * pitch])
    launches = [
        Launch(
            hwsel_halve, device, x.rows, all_rows, k, pitch, steps, chunks, *x.strides,
            batch_sizes, block_rows, block_k, wide, measure, write, warps=warps,
        )
        for measure, write in ([(True, True)] if chunks == 1 else [(True, False), (False, True)])
    ]  # fmt: skip
    new_halves = allocator(device, (all_rows, pitch), torch.float16)
    new_notes = allocator(device, (1 + 2 * chunks, all_rows), torch.int32)

    def run(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        halves, notes = new_halves(), new_notes()
        for launch in launches:
            launch(row_blocks * chunks, halves, notes, tensor)
        return halves, notes

    return run
