"""Batch and group norm, in any memory format. Each direction is two kernels: one sums, and one applies.

A tensor is [samples, channels, positions]. A *stack* is the samples that are normalised together: all of
them for batch norm, and one for group norm. A program takes some channels of one stack, and one *part*
of their tiles. Parts' sums are float64, laid out as [stack, channel, part, 2], so those of a group of
channels lie side by side. Each applying program adds them up for itself, in a fixed order.
"""

import math

import torch
import triton
import triton.language as tl

from ..runtime import layout
from ..runtime.builder import Builder, as_float
from ..tuning import target

_Optional = torch.Tensor | None
_Three = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@triton.jit
def _place(number: tl.tensor, parts: tl.tensor, channels: tl.tensor, BC: tl.constexpr) -> tl.tuple:
    """A program's stack, channels and part."""
    blocks, parts = tl.cdiv(channels, BC), parts.to(tl.int32)
    return (number // parts // blocks).to(tl.int64), number // parts % blocks * BC + tl.arange(0, BC), number % parts


@triton.jit
def _tile(
    tile: tl.tensor,
    stack: tl.tensor,
    depth: tl.tensor,
    c: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    BP: tl.constexpr,
) -> tl.tuple:
    """A tile's sample, channels and positions, then which of its elements exist."""
    across = tl.cdiv(positions, BP)
    p = (tile % across).to(tl.int64) * BP + tl.arange(0, BP)
    return stack * depth + tile // across, c.to(tl.int64), p, (c < channels)[:, None] & (p < positions)[None, :]


@triton.jit
def _at(x: tl.tensor, strides: tl.tuple, tile: tl.tuple) -> tl.tensor:
    return x + tile[0] * strides[0] + tile[1][:, None] * strides[1] + tile[2][None, :] * strides[2]


@triton.jit
def _load(x: tl.tensor, strides: tl.tuple, tile: tl.tuple) -> tl.tensor:
    return tl.load(_at(x, strides, tile), tile[3], 0.0).to(tl.float32)


@triton.jit
def _tiles(depth: tl.tensor, positions: tl.tensor, BP: tl.constexpr) -> tl.tensor:
    return (depth * tl.cdiv(positions, BP)).to(tl.int32)


@triton.jit
def hwsel_norm_sums(
    sums: tl.tensor,
    x: tl.tensor,
    grad: tl.tensor,
    means: tl.tensor,
    depth: tl.tensor,
    parts: tl.tensor,
    group: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    strides: tl.tuple,
    grad_strides: tl.tuple,
    BC: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    """The sums of x and x * x or, given `grad`, of grad and grad * (x - mean)."""
    stack, c, part = _place(tl.program_id(0), parts, channels, BC)
    first, second = tl.zeros((BC, BP), tl.float32), tl.zeros((BC, BP), tl.float32)
    if grad is None:
        # Welford's method in each lane: `first` is its mean so far, and `second` its squared deviations from that.
        # Sums around any centre that is chosen beforehand would cancel on data that moves away from it.
        counts = tl.zeros((BP,), tl.float32)
        for number in range(part, _tiles(depth, positions, BP), parts.to(tl.int32)):
            tile = _tile(part * 0 + number, stack, depth, c, channels, positions, BP)
            counts += tl.where(tile[2] < positions, 1.0, 0.0)
            gap = tl.where(tile[3], _load(x, strides, tile) - first, 0.0)
            move = gap * tl.fdiv(1.0, tl.maximum(counts, 1.0))[None, :]
            first += move
            second += gap * (gap - move)
        count = tl.sum(counts.to(tl.float64))
        centre = tl.sum(first * (counts / tl.sum(counts))[None, :], 1)
        gaps = tl.where((counts > 0)[None, :], first - centre[:, None], 0.0)
        plain = tl.sum(gaps * counts[None, :], 1).to(tl.float64)
        products, shift = tl.sum(second + gaps * gaps * counts[None, :], 1).to(tl.float64), centre.to(tl.float64)
        plain, products = plain + count * shift, products + shift * (2 * plain + count * shift)
    else:
        mean = tl.load(means + (stack * channels + c) // group, c < channels, 0.0).to(tl.float32)
        for number in range(part, _tiles(depth, positions, BP), parts.to(tl.int32)):
            tile = _tile(part * 0 + number, stack, depth, c, channels, positions, BP)
            flow = _load(grad, grad_strides, tile)
            first += flow
            second += flow * tl.where(tile[3], _load(x, strides, tile) - mean[:, None], 0.0)
        plain, products = tl.sum(first, 1).to(tl.float64), tl.sum(second, 1).to(tl.float64)
    at = sums + 2 * ((stack * channels + c) * parts + part)
    tl.store(at, plain, c < channels)
    tl.store(at + 1, products, c < channels)


@triton.jit
def _added(
    sums: tl.tensor,
    weight: tl.tensor,
    stack: tl.tensor,
    c: tl.tensor,
    channels: tl.tensor,
    group: tl.tensor,
    parts: tl.tensor,
) -> tl.tuple:
    """Both sums over each channel's group, with each member times its `weight` if that is given."""
    RUN: tl.constexpr = 512 // c.shape[0]
    first, terms = (c // group * group)[:, None], group * parts
    plain, products = tl.zeros((c.shape[0], RUN), tl.float64), tl.zeros((c.shape[0], RUN), tl.float64)
    for start in range(0, terms, RUN):
        term = start + tl.arange(0, RUN)[None, :]
        at, inside = sums + 2 * ((stack * channels + first) * parts + term), (c < channels)[:, None] & (term < terms)
        a, b = tl.load(at, inside, 0.0), tl.load(at + 1, inside, 0.0)
        if weight is not None:
            gain = tl.load(weight + first + term.to(tl.int32) // parts.to(tl.int32), inside, 0.0).to(tl.float32)
            a, b = a * gain.to(tl.float64), b * gain.to(tl.float64)
        plain, products = plain + a, products + b
    return tl.sum(plain, 1), tl.sum(products, 1)


@triton.jit
def _each(vector: tl.tensor, c: tl.tensor, channels: tl.tensor, default: tl.constexpr) -> tl.tensor:
    if vector is None:
        values = tl.full(c.shape, default, tl.float32)
    else:
        values = tl.load(vector + c, c < channels, 0.0).to(tl.float32)
    return values


@triton.jit
def _blend(running: tl.tensor, c: tl.tensor, channels: tl.tensor, new: tl.tensor, momentum: tl.tensor) -> None:
    blended = (1 - momentum) * _each(running, c, channels, 0) + momentum * new.to(tl.float32)
    tl.store(running + c, blended.to(running.dtype.element_ty), c < channels)


@triton.jit
def hwsel_norm(
    out: tl.tensor,
    means: tl.tensor,
    inverses: tl.tensor,
    sums: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    eps: tl.tensor,
    momentum: tl.tensor,
    depth: tl.tensor,
    parts: tl.tensor,
    group: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    strides: tl.tuple,
    out_strides: tl.tuple,
    BC: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    """Without `sums`, it normalises by the running statistics."""
    # Backwards, to start on what the sums left in the L2 cache.
    stack, c, part = _place(tl.num_programs(0) - 1 - tl.program_id(0), parts, channels, BC)
    count = (depth * positions * group).to(tl.float64)
    if sums is None:
        mean, variance = _each(running_mean, c, channels, 0), _each(running_var, c, channels, 0).to(tl.float64)
    else:
        plain, squares = _added(sums, None, stack, c, channels, group, parts)
        variance = squares / count - (plain / count) * (plain / count)
        mean, variance = (plain / count).to(tl.float32), tl.where(variance < 0, 0.0, variance)
    inverse = (1 / tl.sqrt(variance + eps)).to(tl.float32)
    if part == 0:
        at, leads = (stack * channels + c) // group, (c < channels) & (c % group == 0)
        tl.store(means + at, mean.to(means.dtype.element_ty), leads)
        tl.store(inverses + at, inverse.to(inverses.dtype.element_ty), leads)
        if sums is not None and running_mean is not None:
            _blend(running_mean, c, channels, mean, momentum)
            _blend(running_var, c, channels, variance * count / (count - 1), momentum)
    gain, shift = inverse * _each(weight, c, channels, 1), _each(bias, c, channels, 0)
    tiles = _tiles(depth, positions, BP)
    for number in range(part, tiles, parts.to(tl.int32)):
        tile = _tile(tiles - 1 - number, stack, depth, c, channels, positions, BP)
        values = (_load(x, strides, tile) - mean[:, None]) * gain[:, None] + shift[:, None]
        tl.store(_at(out, out_strides, tile), values.to(out.dtype.element_ty), tile[3])


@triton.jit
def hwsel_norm_backward(
    out: tl.tensor,
    grad_weight: tl.tensor,
    grad_bias: tl.tensor,
    sums: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    means: tl.tensor,
    inverses: tl.tensor,
    stacks: tl.tensor,
    depth: tl.tensor,
    parts: tl.tensor,
    group: tl.tensor,
    channels: tl.tensor,
    positions: tl.tensor,
    strides: tl.tuple,
    grad_strides: tl.tuple,
    out_strides: tl.tuple,
    TRAINING: tl.constexpr,
    BC: tl.constexpr,
    BP: tl.constexpr,
) -> None:
    stack, c, part = _place(tl.program_id(0), parts, channels, BC)
    if (stack == 0) & (part == 0):
        RUN: tl.constexpr = 512 // BC
        for_weight, for_bias = tl.zeros((BC, RUN), tl.float64), tl.zeros((BC, RUN), tl.float64)
        for start in range(0, stacks * parts, RUN):
            term = start + tl.arange(0, RUN)[None, :]
            its, inside = term // parts * channels + c[:, None], (c < channels)[:, None] & (term < stacks * parts)
            terms = sums + 2 * (its * parts + term % parts)
            for_bias += tl.load(terms, inside, 0.0)
            for_weight += tl.load(terms + 1, inside, 0.0) * tl.load(inverses + its // group, inside, 0.0).to(tl.float32)
        tl.store(grad_weight + c, tl.sum(for_weight, 1).to(tl.float32).to(grad_weight.dtype.element_ty), c < channels)
        tl.store(grad_bias + c, tl.sum(for_bias, 1).to(tl.float32).to(grad_bias.dtype.element_ty), c < channels)

    at = (stack * channels + c) // group
    mean = tl.load(means + at, c < channels, 0.0).to(tl.float32)
    inverse = tl.load(inverses + at, c < channels, 0.0).to(tl.float32)
    gain = inverse * _each(weight, c, channels, 1)
    if TRAINING:
        plain, products = _added(sums, weight, stack, c, channels, group, parts)
        share = inverse.to(tl.float64) / (depth * positions * group)
        shift, slope = (plain * share).to(tl.float32), (products * share * inverse * inverse).to(tl.float32)
    tiles = _tiles(depth, positions, BP)
    for number in range(part, tiles, parts.to(tl.int32)):
        tile = _tile(tiles - 1 - number, stack, depth, c, channels, positions, BP)
        values = _load(grad, grad_strides, tile) * gain[:, None]
        if TRAINING:
            values -= shift[:, None] + (_load(x, strides, tile) - mean[:, None]) * slope[:, None]
        tl.store(_at(out, out_strides, tile), values.to(out.dtype.element_ty), tile[3])


class _Shared:
    """What the forward and the backward work out alike. `groups` is None for batch norm."""

    def __init__(self, builder: Builder, x: torch.Tensor, groups: int | None) -> None:
        samples, channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
        self.stacks, depth, self.group = (1, samples, 1) if groups is None else (samples, 1, channels // groups)
        self.stats_shape = (channels,) if groups is None else (samples, groups)
        self.out = builder.empty(x.shape, x.dtype, layout.dense_like(x))
        self.x, self.strides = self.view(builder, x)
        _, self.out_strides = self.view(builder, self.out)
        if positions == 1 and groups is None:  # The samples serve as positions.
            depth, positions = 1, samples
        along_channels = self.strides[1] == 1
        block_p = 64 if along_channels or positions <= 64 else 256 if positions < 2048 else 1024
        self.block = (2048 // block_p, block_p)
        blocks = self.stacks * layout.cdiv(channels, self.block[0])
        # Every applying program reads all its channels' parts, so there are fewer where it has many channels.
        wanted = layout.cdiv(8 * target.of(builder.device).multiprocessors, blocks)
        parts = max(1, min(wanted, depth * layout.cdiv(positions, block_p) // 4, 8192 // self.block[0]))
        self.programs, self.counts, self.sizes = blocks * parts, (depth, parts, self.group), (channels, positions)
        self.sums_shape = (self.stacks, channels, parts, 2)

    def view(self, builder: Builder, x: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
        """The tensor, and its strides as [samples, channels, positions]."""
        x, (sample, channel, position) = builder.grouped(x, (1, 1, x.dim() - 2))
        flat = math.prod(x.shape[2:]) == 1 and self.stacks == 1
        return x, (sample, channel, sample if flat else position)


def plan(
    builder: Builder,
    x: torch.Tensor,
    groups: int | None,
    weight: _Optional,
    bias: _Optional,
    running_mean: _Optional,
    running_var: _Optional,
    training: bool,
    momentum: float,
    eps: float,
    stats: torch.dtype,
) -> _Three:
    """The result, and in the dtype `stats` the means and inverse deviations. The running statistics are contiguous."""
    shared, sums = _Shared(builder, x, groups), None
    means, inverses = (builder.empty(shared.stats_shape, stats) for _ in range(2))
    if training:
        sums = builder.empty(shared.sums_shape, torch.float64)
        constants = *shared.sizes, shared.strides, None, *shared.block
        builder.launch(
            hwsel_norm_sums, shared.programs, sums, shared.x, None, None, *shared.counts, constants=constants
        )
    vectors = builder.contiguous(weight), builder.contiguous(bias), running_mean, running_var
    args = shared.out, means, inverses, sums, shared.x, *vectors, as_float(eps), as_float(momentum), *shared.counts
    layouts = *shared.sizes, shared.strides, shared.out_strides
    builder.launch(hwsel_norm, shared.programs, *args, constants=(*layouts, *shared.block))
    return shared.out, means, inverses


def plan_backward(
    builder: Builder,
    grad: torch.Tensor,
    x: torch.Tensor,
    groups: int | None,
    weight: _Optional,
    means: torch.Tensor,
    inverses: torch.Tensor,
    training: bool,
    parameters: torch.dtype,
) -> _Three:
    """The gradient of x, and in the dtype `parameters` those of the weight and the bias."""
    shared = _Shared(builder, x, groups)
    results = shared.out, builder.empty(x.shape[1:2], parameters), builder.empty(x.shape[1:2], parameters)
    (grad, grad_strides), sums = shared.view(builder, grad), builder.empty(shared.sums_shape, torch.float64)
    weight, means, inverses = map(builder.contiguous, (weight, means, inverses))
    layouts = *shared.sizes, shared.strides, grad_strides
    args = sums, shared.x, grad, means, *shared.counts
    builder.launch(hwsel_norm_sums, shared.programs, *args, constants=(*layouts, *shared.block))
    tensors = *results, sums, grad, shared.x, weight, means, inverses
    constants = *layouts, shared.out_strides, training, *shared.block
    builder.launch(hwsel_norm_backward, shared.programs, *tensors, shared.stacks, *shared.counts, constants=constants)
    return results
