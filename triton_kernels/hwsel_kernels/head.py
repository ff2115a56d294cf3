"""A linear layer's logits, used up by cross entropy in the program that computes them.

The forward keeps three numbers for each row and each span of classes. The backward computes the logits again, for a
part of the classes at a time, and stores only their gradient.
"""

import torch
import triton
import triton.language as tl

from .blocks import formulas, indexing, matrices
from .runtime import layout
from .runtime.builder import Builder, as_float
from .tuning import target

_SPAN = tl.constexpr(4)  # tiles of classes that one program of the forward takes


@triton.jit
def _logits(
    rows: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    cap: tl.tensor,
    c: tl.tensor,
    classes: tl.tensor,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BK: tl.constexpr,
) -> tl.tensor:
    logits = matrices.product(rows, (weight + c.to(tl.int64) * WIDTH, c < classes, 1), WIDTH, PRECISION, BK)
    if bias is not None:
        logits += tl.load(bias + c, c < classes, 0.0).to(tl.float32)[None, :]
    if cap is not None:
        logits = formulas.tanh(logits * (1 / cap)) * cap
    return logits


@triton.jit
def _shares(shares: tl.tensor, c: tl.tensor, classes: tl.tensor) -> tl.tensor:
    return tl.load(shares + c, c < classes, 0.0)[None, :]


@triton.jit
def hwsel_head(
    partials: tl.tensor,
    picked: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    order: tl.tensor,
    count: tl.tensor,
    shares: tl.tensor,
    cap: tl.tensor,
    sizes: tl.tuple,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """It takes the first `count` rows in `order`, and leaves the others' results unwritten."""
    rows, classes, spans = indexing.narrowed(sizes)
    count = tl.load(count).to(tl.int32)
    down = tl.cdiv(count, BM)
    if tl.program_id(0) < down * spans:
        _, block, span = indexing.tile_position(tl.program_id(0), down, spans)
        live = block * BM + tl.arange(0, BM) < count
        row = tl.load(order + block * BM + tl.arange(0, BM), live, 0)
        label = tl.load(labels + row, live, -1).to(tl.int32)
        largest, sums = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
        own, weighted, first = tl.zeros((BM,), tl.float32), tl.zeros((BM,), tl.float32), span * _SPAN * BN
        for tile in range(tl.minimum(_SPAN, tl.cdiv(classes - first, BN))):
            c = first + tile * BN + tl.arange(0, BN)
            logits = _logits((x + row * WIDTH, live, 1), weight, bias, cap, c, classes, WIDTH, PRECISION, BK)
            own += tl.sum(tl.where(c[None, :] == label[:, None], logits, 0.0), 1)
            if shares is not None:
                weighted += tl.sum(logits * _shares(shares, c, classes), 1)
            logits = tl.where((c < classes)[None, :], logits, -float("inf"))
            before, largest = largest, tl.maximum(largest, tl.max(logits, 1))
            shift = tl.where(largest == -float("inf"), 0.0, largest)
            sums = sums * formulas.exp(before - shift) + tl.sum(formulas.exp(logits - shift[:, None]), 1)
        tl.store(picked + row, own, live & (label >= first) & (label < first + _SPAN * BN))
        at, each = partials + span.to(tl.int64) * rows + row, spans.to(tl.int64) * rows
        tl.store(at, largest, live)
        tl.store(at + each, sums, live)
        if shares is not None:
            tl.store(at + 2 * each, weighted, live)


@triton.jit
def hwsel_head_backward(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    numbers: tl.tensor,
    shares: tl.tensor,
    cap: tl.tensor,
    first: tl.tensor,
    sizes: tl.tuple,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    rows, classes, columns = indexing.narrowed(sizes)
    _, block, tile = indexing.tile_position(tl.program_id(0), tl.cdiv(rows, BM), tl.cdiv(columns, BN))
    row, column = block.to(tl.int64) * BM + tl.arange(0, BM), tile * BN + tl.arange(0, BN)
    live, c = row < rows, first.to(tl.int32) + column
    logits = _logits((x + row * WIDTH, live, 1), weight, bias, cap, c, classes, WIDTH, PRECISION, BK)
    own = ()
    for which in tl.static_range(5):
        own += (tl.load(numbers + which * rows + row, live, 0.0)[:, None],)  # type: ignore[assignment]
    largest, logarithm, for_all, for_label, for_each = own  # type: ignore[misc]
    is_label = c[None, :] == tl.load(labels + row, live, -1).to(tl.int32)[:, None]
    slopes = for_all * formulas.exp(logits - largest - logarithm) - tl.where(is_label, for_label, 0.0)
    if shares is not None:
        slopes -= for_each * _shares(shares, c, classes)
    if cap is not None:
        slopes = formulas.tanh_backward(slopes, logits * (1 / cap))
    columns = indexing.multiple(columns, 16)
    at = out + row[:, None] * columns + column[None, :]
    tl.store(at, slopes.to(out.dtype.element_ty), live[:, None] & (column < columns)[None, :])


def _launch(builder: Builder, kernel: triton.JITFunction, x: torch.Tensor, tiles: int, *args: object) -> None:
    chip = target.of(builder.device)
    tile = matrices.tile_for(x.itemsize, chip.shared_memory)
    constants = x.shape[1], chip.full_precision(x.dtype), tile.m, tile.n, tile.k
    programs = layout.cdiv(len(x), tile.m) * tiles
    builder.launch(kernel, programs, *args, constants=constants, warps=tile.warps, stages=tile.stages)


def _tiles(builder: Builder, x: torch.Tensor, classes: int) -> int:
    return layout.cdiv(classes, matrices.tile_for(x.itemsize, target.of(builder.device).shared_memory).n)


def plan(
    builder: Builder,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    shares: torch.Tensor | None,
    cap: float | None,
    order: torch.Tensor,
    count: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's partial results, and the logit of its label. All tensors must be contiguous.

    Those of a span are its largest logit, its sum of exponentials, and with `shares` its logits' weighted sum.
    """
    spans = layout.cdiv(_tiles(builder, x, len(weight)), _SPAN.value)
    partials = builder.empty((2 if shares is None else 3, spans, len(x)), torch.float32)
    picked = builder.empty((len(x),), torch.float32)
    args = partials, picked, x, weight, bias, labels, order, count, shares, None if cap is None else as_float(cap)
    _launch(builder, hwsel_head, x, spans, *args, (len(x), len(weight), spans))
    return partials, picked


def plan_backward(
    builder: Builder,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    labels: torch.Tensor,
    shares: torch.Tensor | None,
    cap: float | None,
    numbers: torch.Tensor,
    first: int,
    columns: int,
) -> torch.Tensor:
    """The gradient of the logits of `columns` classes from the `first`. Its rows are padded to a multiple of 16."""
    columns = layout.cdiv(columns, 16) * 16
    out = builder.empty((len(x), columns), x.dtype)
    args = out, x, weight, bias, labels, numbers, shares, None if cap is None else as_float(cap), first
    _launch(builder, hwsel_head_backward, x, _tiles(builder, x, columns), *args, (len(x), len(weight), columns))
    return out
