"""Cross entropy against class indices. The forward reads the logits once, and stores two numbers a row.

Logits are [samples, classes, positions], and a row is one position of one sample. Where a program has
one long, dense row, it reads the aligned middle in vectors and the two ragged ends apart: vocabularies
are often odd.
"""

import math

import torch
import triton
import triton.language as tl

from .runtime import layout
from .runtime.builder import Builder, as_float


@triton.jit
def _rows(rows: tl.tensor, ROWS: tl.constexpr) -> tl.tuple:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row < rows


@triton.jit
def _starts(row: tl.tensor, positions: tl.tensor, strides: tl.tuple) -> tl.tensor:
    return row // positions * strides[0] + row % positions * strides[1]


@triton.jit
def _middle(start: tl.tensor, classes: tl.tensor, ALIGN: tl.constexpr) -> tl.tuple:
    """The first class whose offset is a multiple of 8, that offset, and how many whole runs of 8 follow."""
    if ALIGN:
        offset = (tl.max(start) + 7) // 8 * 8
        first = offset - tl.max(start)
        result = first, offset, (classes - first) // 8 * 8
    else:
        result = 0, start, classes
    return result


@triton.jit
def _ends(first: tl.tensor, count: tl.tensor, classes: tl.tensor) -> tl.tuple:
    lane = tl.arange(0, 16)[None, :]
    c = tl.where(lane < first, lane, lane + count)
    return c, c < classes


@triton.jit
def _weights(weight: tl.tensor, c: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if weight is None:
        weights = tl.where(inside, 1.0, 0.0)
    else:
        weights = tl.load(weight + tl.broadcast_to(c, inside.shape), inside, 0.0).to(tl.float32)
    return weights


@triton.jit
def _gather(
    sums: tl.tuple, at: tl.tensor, c: tl.tensor, inside: tl.tensor, weight: tl.tensor, SMOOTH: tl.constexpr
) -> tl.tuple:
    """Update each row's largest logit, its sum of exponentials, and its weighted sums of 1 and of largest - logit."""
    before, exponentials, weights, gaps = sums
    values = tl.load(at, inside, -float("inf")).to(tl.float32)
    largest = tl.maximum(before, tl.max(values, 1, keep_dims=True))
    shift = tl.where(largest == -float("inf"), 0.0, largest)
    exponentials = exponentials * tl.exp(before - shift) + tl.sum(tl.exp(values - shift), 1, keep_dims=True)
    if SMOOTH:
        each = _weights(weight, c, inside)
        gaps += tl.where(before == -float("inf"), 0.0, weights * (shift - before))
        gaps += tl.sum(tl.where(inside, each * (shift - values), 0.0), 1, keep_dims=True)
        weights += tl.sum(each, 1, keep_dims=True)
    return largest, exponentials, weights, gaps


@triton.jit
def _labels(target: tl.tensor, row: tl.tensor, live: tl.tensor, ignored: tl.tensor, classes: tl.tensor) -> tl.tuple:
    """The targets, which of them count, and which of those are in range."""
    label = tl.load(target + row, live, 0).to(tl.int64)
    counts = live & (label != ignored)
    return label, counts, counts & (label >= 0) & (label < classes)


@triton.jit
def hwsel_cross_entropy(
    out: tl.tensor,
    x: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    ignored: tl.tensor,
    smoothing: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    positions: tl.tensor,
    strides: tl.tuple,
    step: tl.tensor,
    SMOOTH: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    row, live = _rows(rows, ROWS)
    start = _starts(row, positions, strides)
    first, offset, count = _middle(start, classes, ALIGN)
    zeros = tl.zeros((ROWS, 1), tl.float32)
    sums = (zeros - float("inf"), zeros, zeros, zeros)
    if ALIGN:
        ends, present = _ends(first, count, classes)
        sums = _gather(sums, x + start + ends, ends, present, weight, SMOOTH)
    for run in range(tl.cdiv(count, RUN)):
        c = run * RUN + tl.arange(0, RUN).to(tl.int64)[None, :]
        sums = _gather(sums, x + offset + c * step, first + c, live & (c < count), weight, SMOOTH)
    largest, exponentials, weights, gaps = sums

    label, counts, valid = _labels(target, row, live, ignored, classes)
    own_weight, logarithm = _weights(weight, label, valid), tl.log(exponentials)
    loss = own_weight * (largest - tl.load(x + start + label * step, valid, 0.0).to(tl.float32) + logarithm)
    if SMOOTH:
        loss = (1 - smoothing) * loss + smoothing / classes * (gaps + weights * logarithm)
    results = (tl.where(counts, loss, 0.0), own_weight, tl.where(counts == valid, 0.0, 1.0), largest, logarithm)
    for which in tl.static_range(5):
        tl.store(out + which * rows + row, results[which], live)


@triton.jit
def _slopes(
    out: tl.tensor,
    at: tl.tensor,
    c: tl.tensor,
    inside: tl.tensor,
    numbers: tl.tuple,
    weight: tl.tensor,
    SMOOTH: tl.constexpr,
) -> None:
    label, largest, logarithm, for_all, for_label, for_each = numbers
    values = tl.load(at, inside, 0.0).to(tl.float32)
    slopes = for_all * tl.exp(values - largest - logarithm) - tl.where(c == label, for_label, 0.0)
    if SMOOTH:
        slopes -= for_each * _weights(weight, c, inside)
    tl.store(out, slopes.to(out.dtype.element_ty), inside)


@triton.jit
def hwsel_cross_entropy_backward(
    out: tl.tensor,
    x: tl.tensor,
    target: tl.tensor,
    weight: tl.tensor,
    all_weights: tl.tensor,
    grad: tl.tensor,
    stats: tl.tensor,
    ignored: tl.tensor,
    smoothing: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    positions: tl.tensor,
    strides: tl.tuple,
    out_strides: tl.tuple,
    step: tl.tensor,
    out_step: tl.tensor,
    grad_step: tl.tensor,
    SMOOTH: tl.constexpr,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """With `ALIGN`, `out` is laid out as x is."""
    row, live = _rows(rows, ROWS)
    start = _starts(row, positions, strides)
    first, offset, count = _middle(start, classes, ALIGN)
    out_offset = offset if ALIGN else _starts(row, positions, out_strides)
    label, _, valid = _labels(target, row, live, ignored, classes)
    flow = tl.load(grad + row * grad_step, valid, 0.0)
    for_label, for_each = flow * (1 - smoothing) * _weights(weight, label, valid), flow * smoothing / classes
    for_all = for_label
    if SMOOTH:
        for_all += for_each * (classes if weight is None else tl.load(all_weights))
    largest, logarithm = tl.load(stats + 3 * rows + row, live, 0.0), tl.load(stats + 4 * rows + row, live, 0.0)
    numbers = (label, largest, logarithm, for_all, for_label, for_each)
    if ALIGN:
        ends, present = _ends(first, count, classes)
        _slopes(out + start + ends, x + start + ends, ends, present, numbers, weight, SMOOTH)
    for run in range(tl.cdiv(count, RUN)):
        c = run * RUN + tl.arange(0, RUN).to(tl.int64)[None, :]
        inside = live & (c < count)
        _slopes(out + out_offset + c * out_step, x + offset + c * step, first + c, inside, numbers, weight, SMOOTH)


class _Rows:
    """The logits as the kernels see them."""

    def __init__(self, builder: Builder, logits: torch.Tensor) -> None:
        classes, positions = logits.shape[1], math.prod(logits.shape[2:])
        self.count = logits.shape[0] * positions
        self.sizes = (self.count, classes, positions)
        self.tensor, (sample, self.step, position) = builder.grouped(logits, (1, 1, logits.dim() - 2))
        self.strides = (sample, position)
        if self.step != 1:
            self.tile = (256, 8)
        else:
            self.tile = (1, 4096) if classes > 2048 else (8, 256) if classes > 32 else (64, 32)
        self.programs = layout.cdiv(self.count, self.tile[0])


def plan(
    builder: Builder,
    logits: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    ignored: int,
    smoothing: float,
) -> torch.Tensor:
    """Five numbers for each row: its loss, its weight, 1 if its target is out of range, and two for the backward."""
    rows = _Rows(builder, logits)
    stats = builder.empty((5, rows.count), torch.float32)
    tensors = stats, rows.tensor, builder.contiguous(target), builder.contiguous(weight)
    numbers = ignored, as_float(smoothing), *rows.sizes, rows.strides
    constants = rows.step, smoothing != 0, rows.tile[0] == 1, *rows.tile
    builder.launch(hwsel_cross_entropy, rows.programs, *tensors, *numbers, constants=constants)
    return stats


def plan_backward(
    builder: Builder,
    logits: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    ignored: int,
    smoothing: float,
    weight_sum: torch.Tensor | None,
    grad: torch.Tensor,
    stats: torch.Tensor,
) -> torch.Tensor:
    """The logits' gradient, from those of the rows' losses. Smoothing with a `weight` needs its float32 sum."""
    rows = _Rows(builder, logits)
    result = _Rows(builder, builder.empty(logits.shape, logits.dtype, layout.dense_like(logits)))
    tensors = (
        result.tensor,
        rows.tensor,
        builder.contiguous(target),
        builder.contiguous(weight),
        weight_sum,
        grad,
        stats,
    )
    numbers = ignored, as_float(smoothing), *rows.sizes, rows.strides, result.strides
    aligns = rows.tile[0] == 1 and result.strides == rows.strides
    constants = rows.step, result.step, grad.stride(0), smoothing != 0, aligns, *rows.tile
    builder.launch(hwsel_cross_entropy_backward, rows.programs, *tensors, *numbers, constants=constants)
    return result.tensor
