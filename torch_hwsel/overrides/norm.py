"""Layer, group and batch norm. Forward and backward keep ATen's statistics, so either may run without the other."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..ops.channel_norm import BatchNorm, ChannelNormBackward, GroupNorm
from ..ops.composite import Composite
from ..ops.layer_norm import LayerNorm, LayerNormBackward
from ..ops.op import Op
from . import cards
from .override import NO_KERNEL, TOO_SMALL, Override, judged, objection

_Optional = torch.Tensor | None
_SMALLEST_PLANE = 512  # positions of a channel in NCHW; below that, torch's batch norm is as fast
_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}
_DENSE = (torch.contiguous_format, *_RANKS)
_INFERENCE = "torch is as fast with fixed statistics"
_AS_FAST = "torch is as fast in this layout"


def _run(call: Op, public: Composite, *formats: torch.memory_format) -> Any:
    """`public` says whether the kernels take the arguments. In `formats`, they lay results out as torch does."""
    plan = judged((type(call), call.plan_key()), _plan, call, public, formats)
    return plan if type(plan) is str else call.run(plan)


def _plan(call: Op, public: Composite, formats: tuple[torch.memory_format, ...]) -> Any:
    x = public.tensors()[0]
    fitting = [order for order in formats if _RANKS.get(order, x.dim()) == x.dim()]
    if formats and not any(x.is_contiguous(memory_format=order) for order in fitting):
        return NO_KERNEL
    if (grad := call.tensors()[0]).shape != x.shape or grad.dtype != x.dtype:
        return NO_KERNEL
    return objection(public, public.name.replace("_", " ")) or call.plan()


def _wanted(grads: Any, mask: Sequence[bool]) -> Any:
    return grads if type(grads) is str else tuple(g if on else None for g, on in zip(grads, mask, strict=True))


def _layer(keyset: Any, x: torch.Tensor, shape: list[int], weight: _Optional, bias: _Optional, eps: float) -> Any:
    if x.numel() < cards.smallest(x, "layer norm"):
        return TOO_SMALL
    public = LayerNorm(x, shape, weight, bias, eps)
    return _run(public.stage(), public) if list(x.shape[-len(shape) :]) == shape else NO_KERNEL


def _layer_backward(
    keyset: Any, grad: torch.Tensor, x: torch.Tensor, shape: list[int], means: torch.Tensor, inverses: torch.Tensor,
    weight: _Optional, bias: _Optional, mask: list[bool],
) -> Any:  # fmt: skip
    if x.numel() < cards.smallest(x, "layer norm"):
        return TOO_SMALL
    call = LayerNormBackward(grad, x, len(shape), weight, means, inverses)
    return _wanted(_run(call, LayerNorm(x, shape, weight, bias)), mask)


def _group(
    keyset: Any, x: torch.Tensor, weight: _Optional, bias: _Optional, samples: int, channels: int, positions: int,
    groups: int, eps: float,
) -> Any:  # fmt: skip
    if x.numel() < cards.smallest(x, "group norm"):
        return TOO_SMALL
    public = GroupNorm(x, groups, weight, bias, eps)
    return (
        _run(public.stage(x.dtype), public, torch.contiguous_format)
        if x.shape[:2] == (samples, channels)
        else NO_KERNEL
    )


def _group_backward(
    keyset: Any, grad: torch.Tensor, x: torch.Tensor, means: torch.Tensor, inverses: torch.Tensor, weight: _Optional,
    samples: int, channels: int, positions: int, groups: int, mask: list[bool],
) -> Any:  # fmt: skip
    if x.numel() < cards.smallest(x, "group norm"):
        return TOO_SMALL
    if x.shape[:2] != (samples, channels):
        return NO_KERNEL
    call = ChannelNormBackward(grad, x, groups, weight, means, inverses, True, x.dtype)
    return _wanted(_run(call, GroupNorm(x, groups, weight), torch.contiguous_format), mask)


def _batch_objection(x: torch.Tensor, training: bool) -> str | None:
    if x.numel() < cards.smallest(x, "batch norm"):
        return TOO_SMALL
    if not training:
        return _INFERENCE
    if x.is_contiguous():
        return None if math.prod(x.shape[2:]) >= _SMALLEST_PLANE else _AS_FAST
    # cuDNN's channels-last kernels beat ours, but torch does not use them for bfloat16.
    return None if x.dtype is torch.bfloat16 and x.numel() >= 4 * cards.smallest(x, "batch norm") else _AS_FAST


def _batch(
    keyset: Any, x: torch.Tensor, weight: _Optional, bias: _Optional, running_mean: _Optional, running_var: _Optional,
    training: bool, momentum: float, eps: float,
) -> Any:  # fmt: skip
    if reason := _batch_objection(x, training):
        return reason
    if eps <= 0:
        return NO_KERNEL
    public = BatchNorm(x, running_mean, running_var, weight, bias, training, momentum, eps)
    return _run(public.stage(), public, *_DENSE)


def _batch_backward(
    keyset: Any, grad: torch.Tensor, x: torch.Tensor, weight: _Optional, running_mean: _Optional,
    running_var: _Optional, means: _Optional, inverses: _Optional, training: bool, eps: float, mask: Sequence[bool],
) -> Any:  # fmt: skip
    if reason := _batch_objection(x, training):
        return reason
    if means is None or inverses is None:
        return NO_KERNEL
    dtype = torch.float32 if weight is None else weight.dtype
    call = ChannelNormBackward(grad, x, None, weight, means, inverses, True, dtype)
    return _wanted(_run(call, BatchNorm(x, None, None, weight, None, True), *_DENSE), mask)


def _cudnn(keyset: Any, x: torch.Tensor, *settings: Any) -> Any:
    # In channels-last, cuDNN's backward needs the reserve that only its forward can fill.
    results = _batch(keyset, x, *settings) if x.is_contiguous() else _AS_FAST
    return results if type(results) is str else (*results, x.new_empty(0, dtype=torch.uint8))


def _cudnn_backward(
    keyset: Any, x: torch.Tensor, grad: torch.Tensor, weight: torch.Tensor, running_mean: _Optional,
    running_var: _Optional, means: _Optional, inverses: _Optional, eps: float, reserve: torch.Tensor,
) -> Any:  # fmt: skip
    return _batch_backward(keyset, grad, x, weight, None, None, means, inverses, True, eps, (True, True, True))


_TAKERS: dict[str, Callable[..., Any]] = {
    "native_layer_norm": _layer,
    "native_layer_norm_backward": _layer_backward,
    "native_group_norm": _group,
    "native_group_norm_backward": _group_backward,
    "native_batch_norm": _batch,
    "native_batch_norm_backward": _batch_backward,
    "cudnn_batch_norm": _cudnn,
    "cudnn_batch_norm_backward": _cudnn_backward,
}
OVERRIDES = [Override(name, take, repeats_as=name) for name, take in _TAKERS.items()]
