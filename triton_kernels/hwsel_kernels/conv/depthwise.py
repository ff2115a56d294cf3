"""Depthwise convolution in any memory format, and its two gradients where it has no stride or dilation.

There is no matmul for tensor cores here, and the cost is in loads. So a lane works out a *strip* of 8
rows in one column, which share theirs.
"""

import dataclasses
import math

import torch
import triton
import triton.language as tl

from .. import reduce
from ..blocks import epilogue
from ..blocks.epilogue import Epilogue, Results
from ..runtime import layout
from ..runtime.builder import Builder
from ..tuning import target
from .problem import Problem, Tensors

_STRIP = tl.constexpr(8)
_MOST_ROWS = 15  # of taps, each of which takes registers
_MOST_REACH = 96  # rows that a strip spans, over which the kernel is unrolled


@triton.jit
def _strips(block: tl.tensor, sizes: tl.tuple, BP: tl.constexpr) -> tl.tuple:
    """The pictures, top rows and columns of a block of strips, and which of them exist."""
    pictures, down, width = sizes[0].to(tl.int32), tl.cdiv(sizes[1], _STRIP).to(tl.int32), sizes[2].to(tl.int32)
    strip = block * BP + tl.arange(0, BP)[:, None]
    picture = strip // width // down
    return picture, strip // width % down * _STRIP, strip % width, picture < pictures


@triton.jit
def _offsets(
    strides: tl.tuple, step: tl.tensor, picture: tl.tensor, c: tl.tensor, y: tl.tensor, x: tl.tensor
) -> tl.tensor:
    """`step` is the channels' stride."""
    return picture.to(tl.int64) * strides[0] + y.to(tl.int64) * strides[1] + x.to(tl.int64) * strides[2] + c * step


@triton.jit
def _zeros(COUNT: tl.constexpr, BP: tl.constexpr, BC: tl.constexpr) -> tl.tuple:
    tiles = ()
    for _ in tl.static_range(COUNT):
        tiles += (tl.zeros((BP, BC), tl.float32),)  # type: ignore[assignment]
    return tiles


@triton.jit
def _column(
    at: tl.tensor, stride: tl.tensor, top: tl.tensor, height: tl.tensor, live: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """`COUNT` rows downwards from `top`, with zeros outside the picture."""
    values = ()
    for row in tl.static_range(COUNT):
        inside = live & ((top + row).to(tl.uint32) < height.to(tl.uint32))
        values += (tl.load(at + row * stride, inside, 0.0).to(tl.float32),)  # type: ignore[assignment]
    return values


@triton.jit
def hwsel_depthwise(
    out: tl.tensor,
    pre: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    sizes: tl.tuple,
    image: tl.tuple,
    padding: tl.tuple,
    x_strides: tl.tuple,
    out_strides: tl.tuple,
    channels: tl.tensor,
    S: tl.tensor,
    x_step: tl.tensor,
    out_step: tl.tensor,
    bias_stride: tl.tensor,
    R: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    STRIDE_X: tl.constexpr,
    GAP_Y: tl.constexpr,
    GAP_X: tl.constexpr,
) -> None:
    """`sizes` is the result's pictures, rows and columns. `w` is contiguous [R, S, channels]."""
    across = tl.cdiv(channels, BC).to(tl.int32)
    picture, top, column, live = _strips(tl.program_id(0) // across, sizes, BP)
    c = (tl.program_id(0) % across * BC + tl.arange(0, BC)[None, :]).to(tl.int64)
    live, first_row = live & (c < channels), top * STRIDE_Y - padding[0].to(tl.int32)
    totals = _zeros(_STRIP, BP, BC)
    for s in range(S):
        left = column * STRIDE_X + s * GAP_X - padding[1].to(tl.int32)
        at, seen = x + _offsets(x_strides, x_step, picture, c, first_row, left), live & (left >= 0) & (left < image[1])
        values = _column(at, x_strides[1], first_row, image[0], seen, (_STRIP - 1) * STRIDE_Y + (R - 1) * GAP_Y + 1)
        for r in tl.static_range(R):
            tap = tl.load(w + (r * S + s) * channels + tl.broadcast_to(c, (BP, BC)), c < channels, 0.0).to(tl.float32)
            updated = ()
            for row in tl.static_range(_STRIP):
                updated += (totals[row] + tap * values[row * STRIDE_Y + r * GAP_Y],)  # type: ignore[assignment]
            totals = updated
    offsets = _offsets(out_strides, out_step, picture, c, top, column)
    shift = 0.0
    if bias is not None:
        shift = tl.load(bias + c * bias_stride, c < channels, 0.0).to(tl.float32)
    for row in tl.static_range(_STRIP):
        inside = live & (top + row < sizes[1])
        epilogue.store(out, pre, offsets + row * out_strides[1], inside, totals[row] + shift, ACTIVATION)


@triton.jit
def hwsel_depthwise_weight_gradient(
    parts: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    sizes: tl.tuple,
    image: tl.tuple,
    padding: tl.tuple,
    x_strides: tl.tuple,
    grad_strides: tl.tuple,
    channels: tl.tensor,
    S: tl.tensor,
    blocks: tl.tensor,
    count: tl.tensor,
    x_step: tl.tensor,
    grad_step: tl.tensor,
    R: tl.constexpr,
    BP: tl.constexpr,
    BC: tl.constexpr,
) -> None:
    """One column of taps, over every `count`th block of strips. `parts` is [count, channels, R, S]."""
    across, number = tl.cdiv(channels, BC).to(tl.int32), tl.program_id(0) // S.to(tl.int32)
    s, part = tl.program_id(0) % S.to(tl.int32), number // across
    c = (number % across * BC + tl.arange(0, BC)[None, :]).to(tl.int64)
    totals = _zeros(R, BP, BC)
    for block in range(part, blocks.to(tl.int32), count.to(tl.int32)):
        picture, top, column, live = _strips(part * 0 + block, sizes, BP)
        live, first_row, left = (
            live & (c < channels),
            top - padding[0].to(tl.int32),
            column + s - padding[1].to(tl.int32),
        )
        flows = grad + _offsets(grad_strides, grad_step, picture, c, top, column)
        flow = _column(flows, grad_strides[1], top, sizes[1], live, _STRIP)
        at, seen = x + _offsets(x_strides, x_step, picture, c, first_row, left), live & (left >= 0) & (left < image[1])
        values = _column(at, x_strides[1], first_row, image[0], seen, _STRIP + R - 1)
        updated = ()
        for r in tl.static_range(R):
            total = flow[0] * values[r]
            for row in tl.static_range(1, _STRIP):  # A row past the result must not turn an infinity into NaN.
                total += flow[row] * tl.where(top + row < sizes[1], values[row + r], 0.0)
            updated += (totals[r] + total,)  # type: ignore[assignment]
        totals = updated
    for r in tl.static_range(R):
        tl.store(parts + ((part * channels + c) * R + r) * S + s, tl.sum(totals[r], 0, keep_dims=True), c < channels)


@triton.jit
def hwsel_depthwise_taps(
    taps: tl.tensor, weight: tl.tensor, channels: tl.tensor, S: tl.tensor, first: tl.tensor, strides: tl.tuple
) -> None:
    """One tap of every channel. `strides` steps over channels, rows and columns from element `first`."""
    tap = tl.program_id(0).to(tl.int64)
    for start in range(0, channels, 512):
        c = tl.arange(0, 512) + start
        at = weight + first + c * strides[0] + tap // S * strides[1] + tap % S * strides[2]
        tl.store(taps + tap * channels + c, tl.load(at, c < channels), c < channels)


def suits(p: Problem) -> bool:
    reach = (_STRIP.value - 1) * p.stride[0] + (p.w_shape[2] - 1) * p.dilation[0]
    plain = p.w_shape[2] <= _MOST_ROWS and reach <= _MOST_REACH and min(p.out_shape) > 0
    fits = max(p.x_shape[0] * (shape[2] + _STRIP.value) * shape[3] for shape in (p.x_shape, p.out_shape)) < 2**30
    return plain and fits and 1 < p.groups == p.x_shape[1] == p.w_shape[0]


def has_gradients(p: Problem) -> bool:
    return p.stride == p.dilation == (1, 1) and suits(p)


def _tile(step: int) -> tuple[int, int]:
    """Strips and channels of a program, one for each thread."""
    return (4, 32) if step == 1 else (128, 1)


def _blocks(shape: tuple[int, ...], tile: tuple[int, int]) -> tuple[int, int]:
    strips = shape[0] * layout.cdiv(shape[2], _STRIP.value) * shape[3]
    return layout.cdiv(strips, tile[0]), layout.cdiv(shape[1], tile[1])


def _spatial(values: tuple[int, ...]) -> tuple[int, int, int]:
    return values[0], values[2], values[3]


def plan(builder: Builder, p: Problem, tensors: Tensors, finish: Epilogue, flips: bool = False) -> Results:
    """With `flips`, the taps are read backwards."""
    (x, weight, bias), (rows, columns) = tensors, p.w_shape[2:]
    results = finish.allocate(builder, p.result[0], p.dtype, p.result[1])
    taps, (channel, _, row, column) = builder.empty((rows, columns, p.groups), p.dtype), weight.stride()
    first, sign = ((rows - 1) * row + (columns - 1) * column, -1) if flips else (0, 1)
    steps = channel, sign * row, sign * column
    builder.launch(hwsel_depthwise_taps, rows * columns, taps, weight, p.groups, columns, first, steps)

    tile, channel_steps = _tile(p.x_strides[1]), (p.x_strides[1], p.out_strides[1], finish.bias_stride)
    constants = *channel_steps, rows, finish.formula(p.dtype), *tile, *p.stride, *p.dilation
    sizes = _spatial(p.out_shape), p.x_shape[2:], p.padding, _spatial(p.x_strides), _spatial(p.out_strides)
    args = *results, x, taps, bias, *sizes, p.groups, columns
    builder.launch(hwsel_depthwise, math.prod(_blocks(p.out_shape, tile)), *args, constants=constants)
    return results


def plan_input_gradient(builder: Builder, p: Problem, grad: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """It is the same convolution, with the taps flipped."""
    padding = tuple(taps - 1 - pad for taps, pad in zip(p.w_shape[2:], p.padding, strict=True))
    flipped = dataclasses.replace(
        p,
        x_shape=p.out_shape,
        x_strides=grad.stride(),
        out_shape=p.x_shape,
        out_strides=p.gradient_strides,
        padding=padding,
    )
    return plan(builder, flipped, Tensors(grad, weight), Epilogue(), flips=True)[0]


def plan_weight_gradient(builder: Builder, p: Problem, grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The result is contiguous."""
    tile, (rows, columns) = _tile(p.x_strides[1]), p.w_shape[2:]
    down, across = _blocks(p.out_shape, tile)
    count = min(down, layout.cdiv(32 * target.of(builder.device).multiprocessors, across * columns))
    sizes = _spatial(p.out_shape), p.x_shape[2:], p.padding, _spatial(p.x_strides), _spatial(grad.stride())
    parts = builder.empty((count, *p.w_shape), torch.float32)
    args = parts, grad, x, *sizes, p.groups, columns, down, count
    constants = p.x_strides[1], grad.stride(1), rows, *tile
    builder.launch(hwsel_depthwise_weight_gradient, count * across * columns, *args, constants=constants)
    return reduce.plan(builder, parts, p.w_shape, p.dtype)
