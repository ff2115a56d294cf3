"""A matrix product reduced to sizes and strides, whatever the ranks of its operands."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..runtime import layout
from ..runtime.layout import Operand
from ..tuning.tiles import Work


class Tensors(NamedTuple):
    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class Problem:
    a: Operand
    b: Operand  # transposed
    k: int
    batch_sizes: tuple[int, ...]  # fastest first
    shape: tuple[int, ...]  # of the contiguous result
    dtype: torch.dtype
    wide: bool

    @property
    def matrices(self) -> int:
        return math.prod(self.batch_sizes)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.matrices, self.a.rows, self.b.rows, self.k

    @property
    def work(self) -> Work:
        return Work(*self.sizes, self.bytes_of(self.a) + self.bytes_of(self.b), may_split=True)

    def bytes_of(self, x: Operand) -> int:
        return (self.matrices if any(x.batch_strides) else 1) * x.rows * self.k * self.dtype.itemsize


def result_shape(a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    columns = b.shape[-1:] if b.dim() > 1 else ()
    return (*layout.broadcast_shape(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)


def describe(a: torch.Tensor, b: torch.Tensor, fold: bool = True) -> Problem:
    """`a @ b`. With `fold`, a batch that shares one B becomes more rows of A where strides allow."""
    shape = result_shape(a, b)
    a, b = a.unsqueeze(0) if a.dim() == 1 else a, b.unsqueeze(0) if b.dim() == 1 else b.mT
    batch = layout.broadcast_shape(a.shape[:-2], b.shape[:-2])
    strides = [layout.broadcast_strides(t.shape[:-2], t.stride()[:-2], batch) for t in (a, b)]
    axes = layout.merge(layout.Axis(n, (x, y)) for n, x, y in reversed(list(zip(batch, *strides, strict=True))))
    m, row_stride = a.shape[-2], a.stride(-2)
    if fold and axes and axes[0].strides[1] == 0 and (m == 1 or axes[0].strides[0] == m * row_stride):
        inner = axes.pop(0)
        m, row_stride = m * inner.size, inner.strides[0] if m == 1 else row_stride
    batch_sizes, a_strides, b_strides = layout.columns(axes, 2)
    return Problem(
        Operand(m, row_stride, a.stride(-1), a_strides),
        Operand(b.shape[-2], b.stride(-2), b.stride(-1), b_strides),
        a.shape[-1],
        batch_sizes,
        shape,
        a.dtype,
        layout.needs_int64(a, b, counts=[math.prod(shape)]),
    )
