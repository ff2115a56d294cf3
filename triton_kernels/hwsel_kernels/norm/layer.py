"""Layer norm. A program holds whole rows, so each tensor is read or written once."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ..runtime import layout, target
from ..runtime.launch import Launch, allocator

WIDEST = 16384
_Optional = torch.Tensor | None
# From x, the weight, the bias and eps, the result, the means and the inverse deviations.
Forward = Callable[[torch.Tensor, _Optional, _Optional, float], tuple[torch.Tensor, torch.Tensor, torch.Tensor]]
# From the result's gradient, x, the weight, the means and the inverse deviations, the gradients of x, weight and bias.
Backward = Callable[[torch.Tensor, torch.Tensor, _Optional, torch.Tensor, torch.Tensor], tuple[torch.Tensor, ...]]


@triton.jit
def _load(x: tl.tensor, strides: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    at = x + row[:, None] * strides[0] + column.to(tl.int64)[None, :] * strides[1]
    return tl.load(at, inside, 0.0).to(tl.float32)


@triton.jit
def hwsel_layer_norm(
    out: tl.tensor, means: tl.tensor, inverses: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    eps: tl.tensor, rows: tl.tensor, width: tl.tensor, strides: tl.tuple, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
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
    out: tl.tensor, parts: tl.tensor, grad: tl.tensor, x: tl.tensor, weight: tl.tensor, means: tl.tensor,
    inverses: tl.tensor, rows: tl.tensor, width: tl.tensor, grad_strides: tl.tuple, strides: tl.tuple,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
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
    return (*x.shape[: x.dim() - dims], *[1] * dims)


def plan(x: torch.Tensor, dims: int) -> Forward:
    """Over the last `dims` dimensions."""
    width = math.prod(x.shape[-dims:])
    rows, (strides, as_rows) = x.numel() // width, layout.grouped(x, (x.dim() - dims, dims))
    height, padded, warps = _tile(width, 2048)
    launch = Launch(hwsel_layer_norm, x.device, width, strides, height, padded, warps=warps)
    programs = layout.cdiv(rows, height)
    new, new_stats = allocator(x.device, x.shape, x.dtype), allocator(x.device, stats_shape(x, dims), torch.float32)

    def run(
        x: torch.Tensor, weight: _Optional, bias: _Optional, eps: float
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        results = new(), new_stats(), new_stats()
        launch(programs, *results, as_rows(x), layout.packed(weight), layout.packed(bias), float(eps), rows)
        return results

    return run


def plan_backward(grad: torch.Tensor, x: torch.Tensor, dims: int) -> Backward:
    width, groups = math.prod(x.shape[-dims:]), (x.dim() - dims, dims)
    (grad_strides, grad_as_rows), (strides, as_rows) = layout.grouped(grad, groups), layout.grouped(x, groups)
    rows, (height, padded, warps) = x.numel() // width, _tile(width, 2048)
    programs = min(layout.cdiv(rows, height), target.of(x.device).multiprocessors * 16 // warps)
    launch = Launch(hwsel_layer_norm_backward, x.device, width, grad_strides, strides, height, padded, warps=warps)
    join = Launch(hwsel_layer_norm_join, x.device, width, warps=8)
    new, new_sums = allocator(x.device, x.shape, x.dtype), allocator(x.device, x.shape[-dims:], x.dtype)
    new_parts = allocator(x.device, (programs, 2, width), torch.float32)

    def run(
        grad: torch.Tensor, x: torch.Tensor, weight: _Optional, means: torch.Tensor, inverses: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        out, parts, grad_weight, grad_bias = new(), new_parts(), new_sums(), new_sums()
        stats = means.contiguous(), inverses.contiguous()
        launch(programs, out, parts, grad_as_rows(grad), as_rows(x), layout.packed(weight), *stats, rows)
        join(2 * layout.cdiv(width, 16), grad_weight, grad_bias, parts, programs)
        return out, grad_weight, grad_bias

    return run
