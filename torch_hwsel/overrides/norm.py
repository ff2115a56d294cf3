"""Layer, group and batch norm. Forward and backward keep ATen's statistics, so either may run without the other."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hwsel_kernels.runtime.builder import Builder

from .._dispatch.composite import Composite
from ..ops.batch_norm import BatchNorm
from ..ops.channel_norm import ChannelNormBackward
from ..ops.group_norm import GroupNorm
from ..ops.layer_norm import LayerNorm, LayerNormBackward
from . import cards
from .override import NO_KERNEL, TOO_SMALL, Override, override, unsupported_op

_Optional = torch.Tensor | None
_SMALLEST_PLANE = 512  # positions of a channel in NCHW; below that, torch's batch norm is as fast
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by rank
_INFERENCE = "torch is as fast with fixed statistics"
_AS_FAST = "torch is as fast in this layout"


def _unsupported(call: Composite, grad: _Optional = None, has_kernel: bool = True) -> str | None:
    """`call` is our op for the forward. Without `has_kernel`, ours would not lay its results out as torch does."""
    x, work = call.tensors()[0], call.name.replace("_", " ")
    if x.numel() < cards.smallest(x, work):
        return TOO_SMALL
    if not has_kernel or (grad is not None and (grad.shape, grad.dtype) != (x.shape, x.dtype)):
        return NO_KERNEL
    return unsupported_op(call, work)


def _unsupported_batch(call: BatchNorm, grad: _Optional = None, has_kernel: bool = True) -> str | None:
    x, smallest = call.input, cards.smallest(call.input, "batch norm")
    if x.numel() < smallest:
        return TOO_SMALL
    if not call.training:
        return _INFERENCE
    if x.is_contiguous():
        return _unsupported(call, grad, has_kernel) if math.prod(x.shape[2:]) >= _SMALLEST_PLANE else _AS_FAST
    # cuDNN's channels-last kernels beat ours, but torch does not use them for bfloat16.
    if x.dtype is not torch.bfloat16 or x.numel() < 4 * smallest:
        return _AS_FAST
    is_dense = x.is_contiguous(memory_format=_CHANNELS_LAST.get(x.dim(), torch.contiguous_format))
    return _unsupported(call, grad, has_kernel and is_dense)


def _only(wanted: Sequence[bool], grads: Sequence[torch.Tensor]) -> tuple[_Optional, ...]:
    return tuple(grad if is_wanted else None for grad, is_wanted in zip(grads, wanted, strict=True))


@override("native_layer_norm")
class NativeLayerNorm(Override):
    x: torch.Tensor
    shape: list[int]
    weight: _Optional
    bias: _Optional
    eps: float

    def unsupported(self) -> str | None:
        return _unsupported(LayerNorm(*self.arguments()))

    def plan(self, builder: Builder) -> Any:
        return LayerNorm(*self.arguments()).stage().plan(builder)


@override("native_layer_norm_backward")
class NativeLayerNormBackward(Override):
    grad: torch.Tensor
    x: torch.Tensor
    shape: list[int]
    means: torch.Tensor
    inverses: torch.Tensor
    weight: _Optional
    bias: _Optional
    wanted: list[bool]

    def unsupported(self) -> str | None:
        return _unsupported(LayerNorm(self.x, self.shape, self.weight, self.bias), self.grad)

    def plan(self, builder: Builder) -> Any:
        call = LayerNormBackward(self.grad, self.x, len(self.shape), self.weight, self.means, self.inverses)
        return _only(self.wanted, call.plan(builder))


@override("native_group_norm")
class NativeGroupNorm(Override):
    x: torch.Tensor
    weight: _Optional
    bias: _Optional
    samples: int
    channels: int
    positions: int
    groups: int
    eps: float

    def ours(self) -> GroupNorm:
        return GroupNorm(self.x, self.groups, self.weight, self.bias, self.eps)

    def unsupported(self) -> str | None:
        is_plain = self.x.is_contiguous() and self.x.shape[:2] == (self.samples, self.channels)
        return _unsupported(self.ours(), has_kernel=is_plain)

    def plan(self, builder: Builder) -> Any:
        return self.ours().stage(self.x.dtype).plan(builder)


@override("native_group_norm_backward")
class NativeGroupNormBackward(Override):
    grad: torch.Tensor
    x: torch.Tensor
    means: torch.Tensor
    inverses: torch.Tensor
    weight: _Optional
    samples: int
    channels: int
    positions: int
    groups: int
    wanted: list[bool]

    def unsupported(self) -> str | None:
        is_plain = self.x.is_contiguous() and self.x.shape[:2] == (self.samples, self.channels)
        return _unsupported(GroupNorm(self.x, self.groups, self.weight), self.grad, is_plain)

    def plan(self, builder: Builder) -> Any:
        statistics = self.means, self.inverses
        call = ChannelNormBackward(self.grad, self.x, self.groups, self.weight, *statistics, True, self.x.dtype)
        return _only(self.wanted, call.plan(builder))


@override("native_batch_norm")
class NativeBatchNorm(Override):
    x: torch.Tensor
    weight: _Optional
    bias: _Optional
    running_mean: _Optional
    running_var: _Optional
    training: bool
    momentum: float
    eps: float

    def ours(self) -> BatchNorm:
        running, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        return BatchNorm(self.x, *running, *affine, self.training, self.momentum, self.eps)

    def unsupported(self) -> str | None:
        return _unsupported_batch(self.ours())

    def plan(self, builder: Builder) -> Any:
        return self.ours().stage().plan(builder)


@override("cudnn_batch_norm")
class CudnnBatchNorm(NativeBatchNorm):
    def unsupported(self) -> str | None:
        # In channels-last, cuDNN's backward needs the reserve that only its forward can fill.
        return super().unsupported() if self.x.is_contiguous() else _AS_FAST

    def plan(self, builder: Builder) -> Any:
        return *super().plan(builder), builder.empty((0,), torch.uint8)


@override("native_batch_norm_backward")
class NativeBatchNormBackward(Override):
    grad: torch.Tensor
    x: torch.Tensor
    weight: _Optional
    running_mean: _Optional
    running_var: _Optional
    means: Any  # These two may be None.
    inverses: Any
    training: bool
    eps: float
    wanted: list[bool]

    def unsupported(self) -> str | None:
        has_statistics = self.means is not None and self.inverses is not None
        return _unsupported_batch(
            BatchNorm(self.x, None, None, self.weight, None, self.training), self.grad, has_statistics
        )

    def plan(self, builder: Builder) -> Any:
        dtype = torch.float32 if self.weight is None else self.weight.dtype
        call = ChannelNormBackward(self.grad, self.x, None, self.weight, self.means, self.inverses, True, dtype)
        return _only(self.wanted, call.plan(builder))


@override("cudnn_batch_norm_backward")
class CudnnBatchNormBackward(Override):
    x: torch.Tensor
    grad: torch.Tensor
    weight: torch.Tensor
    running_mean: _Optional
    running_var: _Optional
    means: _Optional
    inverses: _Optional
    eps: float
    reserve: torch.Tensor

    def native(self) -> NativeBatchNormBackward:
        settings = True, self.eps, [True, True, True]
        return NativeBatchNormBackward(self.grad, self.x, self.weight, None, None, self.means, self.inverses, *settings)

    def unsupported(self) -> str | None:
        return self.native().unsupported()

    def plan(self, builder: Builder) -> Any:
        return self.native().plan(builder)


OVERRIDES: list[type[Override]] = [
    NativeLayerNorm,
    NativeLayerNormBackward,
    NativeGroupNorm,
    NativeGroupNormBackward,
    NativeBatchNorm,
    NativeBatchNormBackward,
    CudnnBatchNorm,
    CudnnBatchNormBackward,
]
