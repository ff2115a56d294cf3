"""Sum a tensor down to a shape that it was broadcast from: the backward of broadcasting."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .blocks import indexing
from .runtime import layout
from .runtime.builder import Builder
from .tuning import target


@triton.jit
def hwsel_sum(
    out: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    terms: tl.tensor,
    kept: tl.tensor,
    summed: tl.tensor,
    chunk: tl.tensor,
    kept_sizes: tl.tuple,
    kept_strides: tl.tuple,
    summed_sizes: tl.tuple,
    summed_strides: tl.tuple,
    FORMULA: tl.constexpr,
    KEPT: tl.constexpr,
    SUMMED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Row `part` of `out` gets the sums over that part's `chunk` of the summed elements.

    Given `other`, it sums `FORMULA(x, other)`, and stores that in `terms`. Both have x's strides.
    """
    number = indexing.program(WIDE)
    part = number // tl.cdiv(kept, KEPT)
    i = number % tl.cdiv(kept, KEPT) * KEPT + tl.arange(0, KEPT)
    starts = indexing.offset(i, kept_sizes, kept_strides)
    total = tl.zeros((SUMMED, KEPT), tl.float32)
    for step in range(chunk // SUMMED):
        j = part * chunk + step * SUMMED + tl.arange(0, SUMMED)
        offsets = starts[None, :] + indexing.offset(j, summed_sizes, summed_strides)[:, None]
        inside = (i < kept)[None, :] & (j < summed)[:, None]
        values = tl.load(x + offsets, inside, 0.0).to(tl.float32)
        if other is not None:
            values = FORMULA(values, tl.load(other + offsets, inside, 0.0).to(tl.float32))
            tl.store(terms + offsets, values.to(terms.dtype.element_ty), inside)
        total += values
    tl.store(out + part * kept + i, tl.sum(total, 0).to(out.dtype.element_ty), i < kept)


def plan(
    builder: Builder,
    x: torch.Tensor,
    shape: Sequence[int],
    dtype: torch.dtype,
    formula: triton.JITFunction | None = None,
    other: torch.Tensor | None = None,
    terms: torch.Tensor | None = None,
) -> torch.Tensor:
    """The sum is contiguous. A `formula` must keep zero at zero; `other` and `terms` are as in the kernel."""
    padded = (1,) * (x.dim() - len(shape)) + tuple(shape)
    axes = [layout.Axis(n, (s,)) for n, s in zip(x.shape, x.stride(), strict=True)]
    kept = [axis for axis, n in zip(axes, padded, strict=True) if n == axis.size]
    summed = [axis for axis, n in zip(axes, padded, strict=True) if n != axis.size]
    kept, summed = layout.merge(reversed(kept)), layout.merge(sorted(summed, key=lambda axis: axis.strides))
    first = _pass(builder.device, kept, summed, layout.needs_int64(x), True, formula)
    out, count = builder.empty(shape, dtype), math.prod(shape)
    if first.parts == 1:
        builder.launch(hwsel_sum, first.programs, out, x, other, terms, constants=first.constants)
        return out
    # A second pass adds the parts, and not atomics, so that results repeat bit for bit.
    parts = builder.empty((first.parts, count), torch.float32)
    second = _pass(builder.device, [layout.Axis(count, (1,))], [layout.Axis(first.parts, (count,))], False, False, None)
    builder.launch(hwsel_sum, first.programs, parts, x, other, terms, constants=first.constants)
    builder.launch(hwsel_sum, second.programs, out, parts, None, None, constants=second.constants)
    return out


class _Pass(NamedTuple):
    programs: int
    parts: int
    constants: tuple[object, ...]


def _pass(
    device: torch.device,
    kept: list[layout.Axis],
    summed: list[layout.Axis],
    wide: bool,
    may_split: bool,
    formula: triton.JITFunction | None,
) -> _Pass:
    outputs, terms = math.prod(a.size for a in kept), math.prod(a.size for a in summed)
    along_kept = bool(kept) and (not summed or kept[0].strides < summed[0].strides)
    # The last pass has few columns and programs, so it takes many rows at once.
    block_kept = (64 if may_split else 16) if along_kept else 2048 // layout.power_of_two(terms, 32, 2048)
    block_summed = 2048 // block_kept
    blocks, steps = layout.cdiv(outputs, block_kept), layout.cdiv(terms, block_summed)
    wanted = 8 * target.of(device).multiprocessors // max(blocks, 1) if may_split else 1
    parts = max(1, min(wanted, steps if formula else steps // 4))
    chunk = layout.cdiv(steps, parts) * block_summed
    parts = layout.cdiv(terms, chunk) if terms else 1
    axes = *layout.columns(kept, 1), *layout.columns(summed, 1)
    return _Pass(blocks * parts, parts, (outputs, terms, chunk, *axes, formula, block_kept, block_summed, wide))
