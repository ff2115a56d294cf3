"""Arithmetic on shapes and strides. It also runs on symbolic sizes, when an op is traced."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

# Masked lanes index up to a tile past the end, and their indices must not wrap either.
_INT32_REACH = 2**31 - 2**20


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor


class Operand(NamedTuple):
    """A stack of matrices, seen as [rows, K]."""

    rows: int
    row_stride: int
    k_stride: int
    batch_strides: tuple[int, ...]

    @property
    def strides(self) -> tuple[int, int, tuple[int, ...]]:
        return self.row_stride, self.k_stride, self.batch_strides


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(n: int, low: int = 1, high: int = 2**62) -> int:
    """The first power of two that holds `n`, kept within `low` and `high`."""
    return max(low, min(high, 1 << max(n - 1, 0).bit_length()))


def needs_int64(*tensors: torch.Tensor | None, counts: Iterable[int] = ()) -> bool:
    """Whether an offset into one of `tensors`, or one of `counts`, could overflow int32."""
    reaches = list(counts)
    for t in tensors:
        if t is not None:
            reaches += [t.numel(), sum((n - 1) * s for n, s in zip(t.shape, t.stride(), strict=True))]
    return max(reaches, default=0) >= _INT32_REACH


def broadcast_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    rank = max(len(a), len(b))
    a, b = (1,) * (rank - len(a)) + tuple(a), (1,) * (rank - len(b)) + tuple(b)
    return tuple(y if x == 1 else x for x, y in zip(a, b, strict=True))


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], to: Sequence[int]) -> tuple[int, ...]:
    lead = len(to) - len(shape)
    return (0,) * lead + tuple(
        0 if n == 1 and full != 1 else s for n, s, full in zip(shape, strides, to[lead:], strict=True)
    )


def dense_strides(shape: Sequence[int], fastest_first: Iterable[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in fastest_first:
        strides[dim] = step
        step = step * torch.sym_max(shape[dim], 1)
    return tuple(strides)


def merge(fastest_first: Iterable[Axis]) -> list[Axis]:
    """Drop axes of size 1, and join neighbours that every tensor steps through as one."""
    merged: list[Axis] = []
    for axis in fastest_first:
        if axis.size == 1:
            continue
        if merged and axis.strides == tuple(s * merged[-1].size for s in merged[-1].strides):
            merged[-1] = Axis(merged[-1].size * axis.size, merged[-1].strides)
        else:
            merged.append(axis)
    return merged


def grouped(x: torch.Tensor, counts: Sequence[int]) -> tuple[int, ...] | None:
    """One stride for each run of `counts` dimensions, or None if some run does not step evenly."""
    axes = [Axis(size, (stride,)) for size, stride in zip(x.shape, x.stride(), strict=True)]
    ends = itertools.accumulate(counts)
    runs = [merge(reversed(axes[end - count : end])) for end, count in zip(ends, counts, strict=True)]
    return None if any(len(run) > 1 for run in runs) else tuple(run[0].strides[0] if run else 0 for run in runs)


def dense_like(x: torch.Tensor) -> tuple[int, ...]:
    """Contiguous strides, or channels-last ones if dimension 1 is the innermost in `x`."""
    last_first = list(reversed(range(x.dim())))
    channels_last = x.stride(1) == 1 and x.shape[1] > 1
    return dense_strides(x.shape, [1, *(dim for dim in last_first if dim != 1)] if channels_last else last_first)


def columns(axes: Sequence[Axis], tensors: int) -> list[tuple[int, ...]]:
    """The sizes of `axes`, then each tensor's strides: the form that `indexing.offset` takes."""
    axes = axes or [Axis(1, (0,) * tensors)]
    return [tuple(a.size for a in axes), *zip(*(a.strides for a in axes), strict=True)]


def pointwise_result(*inputs: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    """The shape, strides and dtype that torch gives the pointwise result of one or two tensors."""
    shape = broadcast_shape(inputs[0].shape, inputs[-1].shape)
    dtype = inputs[0].dtype if inputs[0].dtype == inputs[-1].dtype else torch.result_type(*inputs)
    return shape, pointwise_strides(shape, inputs), dtype


def pointwise_strides(shape: Sequence[int], inputs: Iterable[torch.Tensor]) -> tuple[int, ...]:
    """Dimensions keep the order in memory of the first input that has an opinion on them."""
    all_strides = [broadcast_strides(t.shape, t.stride(), shape) for t in inputs]

    def is_slower(first: int, second: int) -> bool | None:
        for strides in all_strides:
            if strides[first] != 0 and strides[second] != 0:
                if strides[first] != strides[second]:
                    return bool(strides[first] > strides[second])
                if shape[first] > shape[second]:
                    return True
        return None

    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for before in reversed(range(start)):
            slower = is_slower(order[before], order[moving])
            if slower:
                order[before], order[moving], moving = order[moving], order[before], before
            elif slower is not None:
                break
    return dense_strides(shape, order)


def looks_channels_last(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether torch reads these four strides as channels-last. Ambiguous ones are NCHW."""
    floor = strides[1]
    if floor == 0:
        return False
    for dim in (1, 3, 2, 0):
        if shape[dim] == 0 or strides[dim] < floor or (dim == 0 and floor == strides[1]):
            return False
        floor = strides[dim] * shape[dim]
    return True
