"""The pointwise engine: any formula over one or two tensors, at any strides."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .blocks import indexing
from .runtime import layout
from .runtime.builder import Builder, as_float


@triton.jit
def _tile(
    base: tl.tensor, outer: tl.tensor, y: tl.tensor, x: tl.tensor, sizes: tl.tuple, strides: tl.tuple, RUN: tl.constexpr
) -> tl.tensor:
    base += indexing.multiple(indexing.offset(outer, sizes[2:], strides[2:]), RUN)
    return base + y * indexing.multiple(strides[1], RUN) + x * strides[0]


@triton.jit
def hwsel_pointwise(
    out: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    scalar: tl.tensor,
    sizes: tl.tuple,
    out_strides: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    FORMULA: tl.constexpr,
    X: tl.constexpr,
    Y: tl.constexpr,
    FLAT: tl.constexpr,
    RUN: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One Y by X tile of the first two axes. `FLAT` says that there is only one, and saves dividing."""
    number = indexing.program(WIDE)
    if FLAT:
        outer, y = number * 0, 0
        x = number * X + tl.arange(0, X)
        inside = x < sizes[0]
    else:
        across, down = tl.cdiv(sizes[0], X), tl.cdiv(sizes[1], Y)
        outer = number // across // down
        y = number // across % down * Y + tl.arange(0, Y)[:, None]
        x = number % across * X + tl.arange(0, X)[None, :]
        inside = (x < indexing.multiple(sizes[0], RUN)) & (y < sizes[1])
    # Like torch, round each input to the promoted type before computing.
    promoted = out.dtype.element_ty
    values = (tl.load(_tile(a, outer, y, x, sizes, a_strides, RUN), inside).to(promoted).to(tl.float32),)
    if b is not None:
        other = tl.load(_tile(b, outer, y, x, sizes, b_strides, RUN), inside)
        values += (other.to(promoted).to(tl.float32),)  # type: ignore
    if scalar is not None:
        values += (scalar,)  # type: ignore
    tl.store(_tile(out, outer, y, x, sizes, out_strides, RUN), FORMULA(*values).to(promoted), inside)


def plan(
    builder: Builder,
    formula: triton.JITFunction,
    a: torch.Tensor,
    b: torch.Tensor | None = None,
    scalar: float | None = None,
    result_strides: Sequence[int] | None = None,
) -> torch.Tensor:
    """The formula gets those of `a`, `b` and `scalar` that are not None."""
    inputs = [a] if b is None else [a, b]
    shape, strides, dtype = layout.pointwise_result(*inputs)
    strides = tuple(result_strides or strides)

    steps = [strides] + [layout.broadcast_strides(t.shape, t.stride(), shape) for t in (inputs[0], inputs[-1])]
    order = sorted(range(len(shape)), key=strides.__getitem__)
    axes = layout.merge(layout.Axis(shape[dim], tuple(s[dim] for s in steps)) for dim in order)
    flat = len(axes) <= 1
    while len(axes) < 3:
        axes.append(layout.Axis(1, (0, 0, 0)))

    # An input that runs along another axis than the output makes that the tile's second axis, so
    # that reads and writes both cover whole cache lines.
    crossing = [i for i, axis in enumerate(axes) if i and 1 in axis.strides and _jumps(axes[0], axis)]
    if crossing:
        axes.insert(1, axes.pop(crossing[0]))
    width, elements, warps = _block(dtype, bool(crossing))
    x = elements if flat else layout.power_of_two(axes[0].size, 4, width)
    y = elements // x
    programs = layout.cdiv(axes[0].size, x) * layout.cdiv(axes[1].size, y) * math.prod(a.size for a in axes[2:])
    wide = layout.needs_int64(*inputs, counts=[shape[dim] * strides[dim] for dim in order])
    # Triton itself uses vectors only if the rows' length and strides are multiples of 16.
    eights = not flat and math.gcd(16, axes[0].size, *(step for axis in axes[1:] for step in axis.strides)) == 8
    constants = *layout.columns(axes, 3), formula, x, y, flat, 8 if eights else 1, wide
    out, scalar = builder.empty(shape, dtype, strides), None if scalar is None else as_float(scalar)
    builder.launch(hwsel_pointwise, programs, out, a, b, scalar, constants=constants, warps=warps)
    return out


def _block(dtype: torch.dtype, crossing: bool) -> tuple[int, int, int]:
    """A tile's greatest width, its elements and its warps."""
    if crossing:
        return 64, 4096, 2 * dtype.itemsize
    elements = 4096 // dtype.itemsize  # Each thread makes two 16-byte accesses.
    return elements, elements, 4


def _jumps(first: layout.Axis, other: layout.Axis) -> bool:
    return any(along == 1 and across > 1 for across, along in zip(first.strides, other.strides, strict=True))
