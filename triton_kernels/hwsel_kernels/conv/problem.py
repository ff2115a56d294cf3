"""A 2-D convolution reduced to sizes and strides."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..runtime import layout


class Tensors(NamedTuple):
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None


@dataclass(frozen=True)
class Problem:
    """Shapes and strides are in NCHW order, with a batch of 1 for an input that has none."""

    x_shape: tuple[int, ...]
    x_strides: tuple[int, ...]
    w_shape: tuple[int, ...]
    w_strides: tuple[int, ...]
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    batched: bool
    channels_last: bool
    dtype: torch.dtype

    @property
    def result(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides of the tensor that the caller gets."""
        skip = 0 if self.batched else 1
        return self.out_shape[skip:], self.out_strides[skip:]

    @property
    def gradient_strides(self) -> tuple[int, ...]:
        """Of x's gradient, which has the result's memory format."""
        return layout.dense_strides(self.x_shape, _order(self.channels_last))

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """As matrix products: how many, then pixels, output channels and terms of each."""
        images, channels, height, width = self.out_shape
        return self.groups, images * height * width, channels // self.groups, math.prod(self.w_shape[1:])

    @property
    def wide(self) -> bool:
        tensors = (self.x_shape, self.x_strides), (self.w_shape, self.w_strides), (self.out_shape, self.out_strides)
        reaches = [sum((n - 1) * s for n, s in zip(*tensor, strict=True)) for tensor in tensors]
        return layout.needs_int64(counts=reaches + [math.prod(shape) for shape, _ in tensors])


def _order(channels_last: bool) -> tuple[int, ...]:
    return (1, 3, 2, 0) if channels_last else (3, 2, 1, 0)


def describe(
    x: torch.Tensor,
    weight: torch.Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Problem:
    batched = x.dim() == 4
    x = x if batched else x.unsqueeze(0)
    image = [
        (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, pad, gap in zip(x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    ]
    shape = (x.shape[0], weight.shape[0], *image)
    channels_last = any(layout.looks_channels_last(t.shape, t.stride()) for t in (x, weight))
    return Problem(
        tuple(x.shape),
        x.stride(),
        tuple(weight.shape),
        weight.stride(),
        shape,
        layout.dense_strides(shape, _order(channels_last)),
        tuple(stride),
        tuple(padding),
        tuple(dilation),
        groups,
        batched,
        channels_last,
        x.dtype,
    )
