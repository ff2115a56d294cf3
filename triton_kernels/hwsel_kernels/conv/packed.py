"""Convolution as a matrix product over packed copies of the operands, for layouts that tensor cores cannot read.

The copy of x has a row for each pixel and a column for each channel, with the padding written out. Each tap is then
that matrix, some rows further down. One row's right padding is the next row's left, and likewise between pictures.
With a stride, each phase has a matrix of its own. With few channels, the copy *folds* a row of taps into its columns.
Copying also rounds to TF32, where tensor cores would truncate. Sizes are given at the launch, so they compile nothing.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..blocks import epilogue, formulas, indexing
from ..blocks.epilogue import Epilogue, Results
from ..blocks.indexing import grid, multiple
from ..runtime import layout
from ..runtime.builder import Builder
from ..tuning import target
from ..tuning.tiles import Tile, Work
from .problem import Problem, Tensors

_PIXELS, _CHANNELS = tl.constexpr(128), tl.constexpr(32)  # that a program copies


@triton.jit
def _pack(
    number: tl.tensor,
    copy: tl.tensor,
    x: tl.tensor,
    numbers: tl.tuple,
    common: tl.tuple,
    CHANNELS_LAST: tl.constexpr,
    RUN: tl.constexpr,
    FOLDS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`RUN` pixels in a row of the copy are neighbours in x, and aligned. It is 0 if none need be."""
    C, used, pitch, _ = indexing.narrowed(common)
    first, length, pictures, picture_step, channel_step = indexing.narrowed(numbers[0])
    H, rows, phases_y, stride_y, gap_y, pad_y, y_step = indexing.narrowed(numbers[1])
    W, columns, phases_x, stride_x, gap_x, pad_x, x_step = indexing.narrowed(numbers[2])
    pitch, across, phases = multiple(pitch, 16), tl.cdiv(pitch, _CHANNELS), phases_y * phases_x
    phase, c = number // across % phases, number % across * _CHANNELS + tl.arange(0, _CHANNELS)
    m = number // across // phases * _PIXELS + tl.arange(0, _PIXELS)
    if RUN:
        plane = multiple(rows * columns, RUN)
        at, seen = m // plane * multiple(picture_step, RUN) + m % plane, (m < pictures * plane)[:, None]
    else:
        picture = m // columns // rows
        down = m // columns % rows * stride_y + (phase // phases_x * gap_y % stride_y - pad_y)
        along = m % columns * stride_x + (phase % phases_x * gap_x % stride_x - pad_x)
        at = picture * picture_step + down * y_step + along * x_step
        along = along[:, None] + (c // C * gap_x)[None, :] if FOLDS else along[:, None]
        seen = ((picture < pictures) & (down >= 0) & (down < H))[:, None] & (along >= 0) & (along < W)
    if FOLDS:
        channels = c % C * channel_step + c // C * gap_x * x_step
    else:
        channels = c if CHANNELS_LAST else c * multiple(channel_step, RUN)
    values = tl.load(x + grid(at, channels, FOLDS or (RUN < 2 and not CHANNELS_LAST)), seen & (c < used)[None, :], 0.0)
    to = copy + (first + phase * length + m)[:, None] * pitch + c[None, :]
    tl.store(to, formulas.rounded(values, PRECISION), (m < length)[:, None] & (c < pitch)[None, :])


@triton.jit
def hwsel_conv2d_pack(
    copy: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    common: tl.tuple,
    x_numbers: tl.tuple,
    w_numbers: tl.tuple,
    X_CHANNELS_LAST: tl.constexpr,
    X_RUN: tl.constexpr,
    W_CHANNELS_LAST: tl.constexpr,
    FOLDS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """The weights are packed as pictures are, one for each output channel.

    `common` is the channels, the copy's columns that are in use and all of them, and the weights' programs.
    """
    number, for_w = tl.program_id(0), common[3].to(tl.int32)
    if number < for_w:
        _pack(number, copy, w, w_numbers, common, W_CHANNELS_LAST, 0, FOLDS, PRECISION)
    else:
        _pack(number - for_w, copy, x, x_numbers, common, X_CHANNELS_LAST, X_RUN, FOLDS, PRECISION)


@triton.jit
def _block(
    source: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    column: tl.tensor,
    pitch: tl.tensor,
    ROWS: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    if TMA:
        block = source.load([first, column])
    else:
        starts = tl.minimum(first + tl.arange(0, ROWS), last) * pitch
        block = tl.load(source + starts[:, None] + (column + tl.arange(0, BK))[None, :])
    return block


@triton.jit
def hwsel_conv2d_packed(
    out: tl.tensor,
    pre: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    sizes: tl.tuple,
    vertical: tl.tuple,
    horizontal: tl.tuple,
    steps: tl.tuple,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    TMA: tl.constexpr,
    IN_PLACE: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    RUN: tl.constexpr,
    PERSISTENT: tl.constexpr,
    PIECES: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    STRIDE_X: tl.constexpr,
) -> None:
    """BM rows of the copy by BN output channels. With `IN_PLACE`, x is no copy, but NCHW, and there is one tap.

    `RUN` is as in `_pack`, for the result and for such an x. If those are `CHANNELS_LAST`, it is of channels.
    """
    pictures, N, C, pitch, first, length, tiles = indexing.narrowed(sizes)
    height, rows, R, gap_y = indexing.narrowed(vertical)
    width, columns, S, gap_x = indexing.narrowed(horizontal)
    picture_step, channel_step, bias_step = indexing.narrowed(steps)
    pitch, plane = multiple(pitch, BK), multiple(height * width, 1 if CHANNELS_LAST else RUN)
    M, phases_x = pictures * rows * columns, tl.minimum(S, STRIDE_X)
    last = first + tl.minimum(R, STRIDE_Y) * phases_x * length - 1
    # Pixels go second if they are the longer side, which one tensor-core instruction then takes whole, or if the
    # result runs along them. In TF32, a transposed x can only go first.
    SWAPS: tl.constexpr = PRECISION != "tf32" if IN_PLACE else BM > BN or (BM == BN and not CHANNELS_LAST)
    for wave in tl.range(indexing.waves(tiles) if PERSISTENT else 1, flatten=PERSISTENT):
        tile = tl.program_id(0) + wave * tl.num_programs(0)
        top, left = tile // tl.cdiv(N, BN) * BM, tile % tl.cdiv(N, BN) * BN
        m = top + tl.arange(0, BM)
        if IN_PLACE:
            starts = m // plane * multiple(picture_step, RUN) + m % plane
        total = tl.zeros((BN, BM) if SWAPS else (BM, BN), tl.float32)
        r, s, c = top * 0, top * 0, top * 0
        tl.assume(R * S * (pitch // BK) > 0)  # A path around the loop makes ptxas serialise tensor-core instructions.
        for _ in range(R * S * (pitch // BK)):
            if IN_PLACE:
                k = c * BK + tl.arange(0, BK)
                at = x + grid(starts, k * multiple(channel_step, RUN), RUN < 2)
                pixels = tl.load(at, (m < pictures * plane)[:, None] & (k < C)[None, :], 0.0)
                pixels = formulas.rounded(pixels, PRECISION)
            else:
                phase = r % STRIDE_Y * phases_x + s % STRIDE_X
                shift = first + phase * length + r * gap_y // STRIDE_Y * columns + s * gap_x // STRIDE_X
                pixels = _block(x, top + shift, last, c * BK, pitch, BM, BK, TMA)
            weights = _block(w, left, N - 1, (r * S + s) * pitch + c * BK, R * S * pitch, BN, BK, TMA)
            if SWAPS:
                total = formulas.multiply(weights, pixels.T, total, PRECISION)
            else:
                total = formulas.multiply(pixels, weights.T, total, PRECISION)
            s = tl.where(s == S - 1, 0, s + 1)
            r += (s == 0).to(tl.int32)
            c += (r == R).to(tl.int32)
            r = tl.where(r == R, 0, r)
        parts = epilogue.slices(total, PIECES)
        for piece in tl.static_range(PIECES):
            if SWAPS:
                i, n = top + piece * (BM // PIECES) + tl.arange(0, BM // PIECES), left + tl.arange(0, BN)
            else:
                i, n = m, left + piece * (BN // PIECES) + tl.arange(0, BN // PIECES)
            part = epilogue.add_bias(parts[piece].T if SWAPS else parts[piece], bias, bias_step, n, N)
            if RUN and not CHANNELS_LAST:
                picture, place, live = i // plane, i % plane, i < pictures * plane
            else:
                picture, y, along = i // columns // rows, i // columns % rows, i % columns
                place, live = y * width + along, (i < M) & (y < height) & (along < width)
            if CHANNELS_LAST:
                offsets = grid((picture * plane + place) * multiple(N, RUN), n, False)
            else:
                offsets = grid(picture * N * plane + place, n * plane, RUN < 2)
            inside = live[:, None] & (n < multiple(N, RUN if CHANNELS_LAST else 1))[None, :]
            epilogue.store(out, pre, offsets, inside, part, ACTIVATION)


class _Side(NamedTuple):
    """The rows or the columns of a picture, in the order that `_pack` takes."""

    size: int
    packed: int
    phases: int
    stride: int
    gap: int
    pad: int
    step: int


def _folded(p: Problem) -> tuple[int, tuple[int, int]]:
    """The columns that the copy uses, and the taps that are left."""
    _, channels, down, across = p.w_shape
    return (channels, (down, across)) if channels >= 16 else (channels * across, (down, 1))


def _sides(p: Problem) -> list[_Side]:
    def side(dim: int) -> _Side:
        size, taps, results = p.x_shape[2 + dim], _folded(p)[1][dim], p.out_shape[2 + dim]
        stride, gap, pad = p.stride[dim], p.dilation[dim], p.padding[dim]
        packed = min(results + (taps - 1) * gap // stride, max(results, layout.cdiv(size + pad, stride)))
        return _Side(size, packed, min(taps, stride), stride, gap, pad, p.x_strides[2 + dim])

    return [side(0), side(1)]


def _length(p: Problem) -> int:
    """Of one phase's matrix, with the zeros that the last picture's taps reach."""
    down, across = sides = _sides(p)
    reach = [(taps - 1) * side.gap // side.stride for taps, side in zip(_folded(p)[1], sides, strict=True)]
    return (p.x_shape[0] * down.packed + reach[0]) * across.packed + reach[1]


def _rows(p: Problem) -> int:
    """Of the copy, with the weights'."""
    return p.w_shape[0] * math.prod(_folded(p)[1]) + math.prod(side.phases for side in _sides(p)) * _length(p)


def work(p: Problem) -> Work:
    """It counts the rows that fall on padding."""
    (down, across), (used, taps) = _sides(p), _folded(p)
    pixels = p.x_shape[0] * down.packed * across.packed
    return Work(1, pixels, p.w_shape[0], used, _rows(p) * used * p.dtype.itemsize, math.prod(taps))


def suits(p: Problem) -> bool:
    if p.groups != 1 or _folded(p)[0] < 8 or min(p.sizes) == 0 or p.wide:
        return False
    return not layout.needs_int64(counts=[(_rows(p) + 256) * (_folded(p)[0] + 64)])


def _run(p: Problem) -> int:
    """x's, as in `_pack`."""
    one_tap = (*p.w_shape[2:], *p.stride, *p.padding) == (1, 1, 1, 1, 0, 0)
    if p.channels_last or not one_tap or p.x_strides[2:] != (p.x_shape[3], 1):
        return 0
    return math.gcd(16 // p.dtype.itemsize, math.prod(p.x_shape[2:]), *p.x_strides[:2])


def reads_in_place(p: Problem) -> bool:
    """Whether x already is a transposed matrix for each picture, which loads as vectors."""
    return _run(p) >= 4


def _copy(builder: Builder, p: Problem, tensors: Tensors, pitch: int, precision: str, of_x: bool) -> torch.Tensor:
    """The packed weights, followed with `of_x` by the packed x."""
    n, (used, taps), sides, length = p.w_shape[0], _folded(p), _sides(p), _length(p)
    first, phases = n * math.prod(taps), sides[0].phases * sides[1].phases if of_x else 0
    for_w, for_x = (layout.cdiv(rows, _PIXELS.value) * layout.cdiv(pitch, _CHANNELS.value) for rows in (first, length))
    w_sides = [_Side(p.w_shape[2 + dim], taps[dim], 1, 1, 1, 0, p.w_strides[2 + dim]) for dim in (0, 1)]
    numbers = (
        (p.w_shape[1], used, pitch, for_w),
        ((first, length, p.x_shape[0], *p.x_strides[:2]), *map(tuple, sides)),
        ((0, first, n, *p.w_strides[:2]), *map(tuple, w_sides)),
    )
    x_run = _run(p) if of_x and reads_in_place(p) else 0
    constants = p.x_strides[1] == 1, x_run, p.w_strides[1] == 1, used != p.w_shape[1], precision
    copy, programs = builder.empty((first + phases * length, pitch), p.dtype), for_w + phases * for_x
    builder.launch(hwsel_conv2d_pack, programs, copy, tensors.x, tensors.weight, *numbers, constants=constants)
    return copy


def plan(
    builder: Builder, p: Problem, tensors: Tensors, finish: Epilogue, tile: Tile, precision: str, in_place: bool
) -> Results:
    n, (used, taps), sides, length = p.w_shape[0], _folded(p), _sides(p), _length(p)
    pitch, first = layout.cdiv(used, tile.k) * tile.k, n * math.prod(taps)
    tiles = layout.cdiv(work(p).m, tile.m) * layout.cdiv(n, tile.n)
    programs = min(tiles, tile.resident * target.of(builder.device).multiprocessors or tiles)
    numbers = (
        (p.x_shape[0], n, used, pitch, first, length, tiles),
        *((p.out_shape[2 + dim], side.packed, taps[dim], side.gap) for dim, side in enumerate(sides)),
        (*p.x_strides[:2], finish.bias_stride or 0),
    )
    neighbours = n if p.channels_last else math.prod(p.out_shape[2:])
    has_gaps = not p.channels_last and tuple(side.packed for side in sides) != p.out_shape[2:]
    out_run = _run(p) if in_place else 0 if has_gaps else math.gcd(16 // p.dtype.itemsize, neighbours)
    tiling = tile.m, tile.n, tile.k, tile.tma, in_place, p.channels_last, out_run, tile.resident > 0, tile.pieces
    constants = finish.formula(p.dtype), precision, *tiling, *p.stride

    results = finish.allocate(builder, p.result[0], p.dtype, p.result[1])
    copy = _copy(builder, p, tensors, pitch, precision, not in_place)
    operands: tuple[object, object] = tensors.x if in_place else copy, copy
    if tile.tma:
        terms = math.prod(taps) * pitch
        pixels = builder.descriptor(copy, (_rows(p), pitch), (pitch, 1), (tile.m, tile.k))
        operands = pixels, builder.descriptor(copy, (n, terms), (terms, 1), (tile.n, tile.k))
    args = *results, *operands, tensors.bias, *numbers
    builder.launch(hwsel_conv2d_packed, programs, *args, constants=constants, warps=tile.warps, stages=tile.stages)
    return results
