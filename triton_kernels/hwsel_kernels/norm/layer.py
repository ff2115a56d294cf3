"""Layer norm. A program holds whole rows, so each tensor is read or written once."""

import math

import torch
import triton
import triton.language as tl

from ..runtime import layout
from ..runtime.builder import Builder, as_float
from ..tuning import target

WIDEST = 16384
_Optional = torch.Tensor | None
_Three = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@triton.jit
def _load(x: tl.tensor, strides: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    at = x + row[:, None] * strides[0] + column.to(tl.int64)[None, :] * strides[1]
    return tl.load(at, inside, 0.0).to(tl.float32)


@triton.jit
def hwsel_layer_norm(
    out: tl.tensor,
    means: tl.tensor,
    inverses: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    strides: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    inside = (row < rows)[:, None] & (column < width)[None, :]
    values = _load(x, strides, row, column, inside)
    # A constant row must normalise to zero, and its sum may round or overflow, so its mean is its first value.
    first = tl.load(x + row * strides[0], row < rows, 0.0).to(tl.float32)
    varies = tl.max((inside & (values != first[:, None])).to(tl.int32), 1)
    mean = tl.where(varies != 0, tl.div_rn(tl.sum(values, 1), width * 1.0), first)
    values = tl.where(inside, values - mean[:, None], 0.0)
    inverse = tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(tl.sum(values * values, 1), width * 1.0) + eps))
    tl.store(means + row, mean, row < rows)
    tl.store(inverses + row, inverse, row < rows)
    values *= inverse[:, None]
    if weight is not None:
        values *= tl.load(weight + column[None, :], (column < width)[None, :]).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + column[None, :], (column < width)[None, :]).to(tl.float32)
    tl.store(out + row[:, None] * width + column[None, :], values.to(out.dtype.element_ty), inside)


@triton.jit
def hwsel_layer_norm_backward(
    out: tl.tensor,
    parts: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    inverses: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    grad_strides: tl.tuple,
    strides: tl.tuple,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Programs take turns at the rows, and each leaves its sums for the weight and the bias in `parts`."""
    column = tl.arange(0, WIDTH)
    if weight is not None:
        gain = tl.load(weight + column[None, :], (column < width)[None, :], 0.0).to(tl.float32)
    for_weight, for_bias = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = (rows * 0 + block).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        inside = (row < rows)[:, None] & (column < width)[None, :]
        flow, values = _load(grad, grad_strides, row, column, inside), _load(x, strides, row, column, inside)
        mean, inverse = tl.load(means + row, row < rows, 0.0), tl.load(inverses + row, row < rows, 0.0)
        normed = tl.where(inside, (values - mean[:, None]) * inverse[:, None], 0.0)
        for_weight += flow * normed
        for_bias += flow
        if weight is not None:
            flow *= gain
        along, across = tl.sum(flow * normed, 1) / width, tl.sum(flow, 1) / width
        result = (flow - across[:, None] - normed * along[:, None]) * inverse[:, None]
        tl.store(out + row[:, None] * width + column[None, :], result.to(out.dtype.element_ty), inside)
    at = parts + tl.program_id(0).to(tl.int64) * 2 * width + column
    tl.store(at, tl.sum(for_weight, 0), column < width)
    tl.store(at + width, tl.sum(for_bias, 0), column < width)


@triton.jit
def hwsel_layer_norm_join(
    grad_weight: tl.tensor, grad_bias: tl.tensor, parts: tl.tensor, count: tl.tensor, width: tl.tensor
) -> None:
    """Add the parts in a fixed order, so that results repeat bit for bit."""
    column = tl.program_id(0) // 2 * 16 + tl.arange(0, 16)
    total, second = tl.zeros((256, 16), tl.float32), tl.program_id(0) % 2
    for start in range(0, count, 256):
        part = start + tl.arange(0, 256)
        inside = (part < count)[:, None] & (column < width)[None, :]
        total += tl.load(parts + (2 * part[:, None] + second) * width + column[None, :], inside, 0.0)
    sums = tl.sum(total, 0).to(grad_weight.dtype.element_ty)
    if second == 0:
        tl.store(grad_weight + column, sums, column < width)
    else:
        tl.store(grad_bias + column, sums, column < width)


def _tile(width: int, elements: int) -> tuple[int, int, int]:
    """The rows, padded width and warps of a tile of at least `elements`."""
    padded = layout.power_of_two(width, 16)
    return max(1, elements // padded), padded, min(16, max(4, padded // 512))


def stats_shape(x: torch.Tensor, dims: int) -> tuple[int, ...]:
    return (*x.shape[: x.dim() - dims], *(1 for _ in range(dims)))


def plan(builder: Builder, x: torch.Tensor, dims: int, weight: _Optional, bias: _Optional, eps: float) -> _Three:
    """The result over the last `dims` dimensions, the means and the inverse deviations."""
    width = math.prod(x.shape[-dims:])
    rows, (height, padded, warps) = x.numel() // width, _tile(width, 2048)
    out = builder.empty(x.shape, x.dtype)
    means, inverses = (builder.empty(stats_shape(x, dims), torch.float32) for _ in range(2))
    x, strides = builder.grouped(x, (x.dim() - dims, dims))
    args = out, means, inverses, x, builder.contiguous(weight), builder.contiguous(bias), as_float(eps), rows
    constants = width, strides, height, padded
    builder.launch(hwsel_layer_norm, layout.cdiv(rows, height), *args, constants=constants, warps=warps)
    return out, means, inverses


def plan_backward(
    builder: Builder,
    grad: torch.Tensor,
    x: torch.Tensor,
    dims: int,
    weight: _Optional,
    means: torch.Tensor,
    inverses: torch.Tensor,
) -> _Three:
    """The gradients of x, the weight and the bias."""
    width, groups = math.prod(x.shape[-dims:]), (x.dim() - dims, dims)
    rows, (height, padded, warps) = x.numel() // width, _tile(width, 2048)
    programs = min(layout.cdiv(rows, height), target.of(builder.device).multiprocessors * 16 // warps)
    out, parts = builder.empty(x.shape, x.dtype), builder.empty((programs, 2, width), torch.float32)
    grad_weight, grad_bias = (builder.empty(x.shape[-dims:], x.dtype) for _ in range(2))
    (grad, grad_strides), (x, strides) = builder.grouped(grad, groups), builder.grouped(x, groups)
    args = out, parts, grad, x, *map(builder.contiguous, (weight, means, inverses)), rows
    constants = width, grad_strides, strides, height, padded
    builder.launch(hwsel_layer_norm_backward, programs, *args, constants=constants, warps=warps)
    args = grad_weight, grad_bias, parts, programs
    builder.launch(hwsel_layer_norm_join, 2 * layout.cdiv(width, 16), *args, constants=(width,), warps=8)
    return out, grad_weight, grad_bias
