"""Depthwise convolution. cuDNN keeps every other kind."""

import math
from typing import Any

import torch

from ..ops import registry
from ..ops.conv2d import Conv2d, DepthwiseBackward
from ..ops.sum_to import SumTo
from . import cards
from .override import NO_KERNEL, TOO_SMALL, Override, judged, objection

_SMALLEST_TAPS = 49  # of a channels-last kernel
_CUDNN = "not a depthwise convolution at stride 1"
_AS_FAST = "cuDNN is as fast in this dtype and layout"


def _plan(call: Conv2d) -> Any:
    x, weight = call.x, call.weight
    if not (x.dim() == weight.dim() == 4 and weight.shape[1] == 1):
        return _CUDNN
    if x.numel() * (taps := math.prod(weight.shape[2:])) < cards.smallest(x, "depthwise"):
        return TOO_SMALL
    try:
        call.check()
    except RuntimeError:  # torch has its own words for it
        return NO_KERNEL
    if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
        return NO_KERNEL  # which layout torch gives the result is less sure
    if reason := objection(call, "depthwise") or (None if call.is_depthwise() else _CUDNN):
        return reason
    if call.problem().channels_last:
        return call.plan() if x.dtype is torch.float32 and taps >= _SMALLEST_TAPS else _AS_FAST
    return _AS_FAST if x.dtype is torch.float16 else call.plan()  # torch gives cuDNN only that type in NCHW


def _judge(call: Conv2d, transposed: bool) -> Any:
    if transposed or not torch.backends.cudnn.enabled:  # without cuDNN, torch's results are never channels-last
        return NO_KERNEL
    return judged(call.plan_key(), _plan, call)


def _forward(
    keyset: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, stride: list[int],
    padding: list[int], dilation: list[int], transposed: bool, output_padding: list[int], groups: int,
) -> Any:  # fmt: skip
    if groups == 1:
        return _CUDNN
    call = Conv2d(x, weight, bias, stride, padding, dilation, groups)
    plan = _judge(call, transposed)
    return plan if type(plan) is str else call.run(plan)


def _backward(
    keyset: Any, grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias_shape: Any, stride: list[int],
    padding: list[int], dilation: list[int], transposed: bool, output_padding: list[int], groups: int, mask: list[bool],
) -> Any:  # fmt: skip
    if groups == 1:
        return _CUDNN
    call = Conv2d(x, weight, None, stride, padding, dilation, groups)
    if type(plan := _judge(call, transposed)) is str:
        return plan
    if (grad.shape, grad.dtype) != (call.problem().out_shape, x.dtype):
        return NO_KERNEL
    padding = call.pairs()[1]
    grads = [
        registry.execute(DepthwiseBackward(grad, x, weight, padding, bool(i))) if mask[i] else None for i in (0, 1)
    ]
    return *grads, registry.execute(SumTo(grad, (groups, 1, 1))).flatten() if mask[2] else None


OVERRIDES = [
    Override("convolution", _forward, repeats_as="convolution"),
    Override("convolution_backward", _backward, repeats_as="convolution_backward"),
]
