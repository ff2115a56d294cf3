"""What follows a matrix product or a convolution in the same kernel: bias, activation and stores."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ..runtime.builder import Builder
from . import formulas

# The result and, if it is kept, the activation's input.
Results = tuple[torch.Tensor, torch.Tensor | None]


class Epilogue(NamedTuple):
    bias_stride: int | None = None  # None without a bias
    activation: str = "none"
    keep_input: bool = False  # also return the activation's input, which its backward needs

    def formula(self, dtype: torch.dtype) -> triton.JITFunction:
        return formulas.activation(self.activation, dtype.itemsize)

    def allocate(
        self, builder: Builder, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> Results:
        return builder.empty(shape, dtype, strides), builder.empty(shape, dtype, strides) if self.keep_input else None


@triton.jit
def add_bias(total: tl.tensor, bias: tl.tensor, stride: tl.tensor, n: tl.tensor, N: tl.tensor) -> tl.tensor:
    if bias is not None:
        total += tl.load(bias + n * stride, n < N, 0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def store(
    out: tl.tensor, pre: tl.tensor, offsets: tl.tensor, inside: tl.tensor, total: tl.tensor, ACTIVATION: tl.constexpr
) -> None:
    if pre is not None:
        tl.store(pre + offsets, total.to(pre.dtype.element_ty), inside)
    tl.store(out + offsets, ACTIVATION(total).to(out.dtype.element_ty), inside)


@triton.jit
def store_block(
    out: tl.tensor_descriptor, pre: tl.tensor_descriptor, corner: tl.tuple, total: tl.tensor, ACTIVATION: tl.constexpr
) -> None:
    if pre is not None:
        pre.store(corner, total.to(pre.dtype).reshape(pre.block_shape))
    out.store(corner, ACTIVATION(total).to(out.dtype).reshape(out.block_shape))


@triton.jit
def cut_in_two(tile: tl.tensor) -> tl.tuple:
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def slices(tile: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """`tile` cut into 1, 2 or 4 slices of columns."""
    if COUNT == 1:
        parts = (tile,)
    elif COUNT == 2:
        parts = cut_in_two(tile)
    else:
        left, right = cut_in_two(tile)
        parts = cut_in_two(left) + cut_in_two(right)
    return parts
