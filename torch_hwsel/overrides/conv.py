"""Depthwise convolution. cuDNN keeps every other kind."""

import math
from typing import Any

import torch

from hwsel_kernels.runtime.builder import Builder

from ..ops.conv2d import Conv2d, DepthwiseBackward
from ..ops.sum_to import SumTo
from . import cards
from .override import NO_CUDNN, NO_KERNEL, TOO_SMALL, Override, override, unsupported_op

_SMALLEST_TAPS = 49  # of a channels-last kernel
_CUDNN = "not a depthwise convolution at stride 1"
_AS_FAST = "cuDNN is as fast in this dtype and layout"


def _unsupported(call: Conv2d, transposed: bool) -> str | None:
    x, weight = call.x, call.weight
    if call.groups == 1 or not (x.dim() == weight.dim() == 4 and weight.shape[1] == 1):
        return _CUDNN
    if transposed:
        return NO_KERNEL
    if not torch.backends.cudnn.enabled:
        return NO_CUDNN
    if x.numel() * (taps := math.prod(weight.shape[2:])) < cards.smallest(x, "depthwise"):
        return TOO_SMALL
    try:
        call.check()
    except RuntimeError:  # torch has its own words for it.
        return NO_KERNEL
    if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
        return NO_KERNEL  # Which layout torch gives the result is less sure.
    if reason := unsupported_op(call, "depthwise") or (None if call.is_depthwise() else _CUDNN):
        return reason
    if call.problem().channels_last:
        return None if x.dtype is torch.float32 and taps >= _SMALLEST_TAPS else _AS_FAST
    return _AS_FAST if x.dtype is torch.float16 else None  # torch gives cuDNN only that type in NCHW.


@override("convolution")
class Convolution(Override):
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def ours(self) -> Conv2d:
        return Conv2d(self.x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def unsupported(self) -> str | None:
        return _unsupported(self.ours(), self.transposed)

    def plan(self, builder: Builder) -> Any:
        return self.ours().plan(builder)


@override("convolution_backward")
class ConvolutionBackward(Override):
    grad: torch.Tensor
    x: torch.Tensor
    weight: torch.Tensor
    bias_shape: list[int] | None
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int
    wanted: list[bool]

    def forward(self) -> Conv2d:
        return Conv2d(self.x, self.weight, None, self.stride, self.padding, self.dilation, self.groups)

    def unsupported(self) -> str | None:
        if reason := _unsupported(self.forward(), self.transposed):
            return reason
        fits = self.grad.shape == self.forward().problem().out_shape and self.grad.dtype == self.x.dtype
        return None if fits else NO_KERNEL

    def plan(self, builder: Builder) -> Any:
        (of_x, of_weight, of_bias), args = self.wanted, (self.grad, self.x, self.weight, self.forward().pairs()[1])
        return (
            DepthwiseBackward(*args, of_weight=False).plan(builder) if of_x else None,
            DepthwiseBackward(*args, of_weight=True).plan(builder) if of_weight else None,
            SumTo(self.grad, (self.groups, 1, 1)).plan(builder).flatten() if of_bias else None,
        )


OVERRIDES: list[type[Override]] = [Convolution, ConvolutionBackward]
