"""Batch norm. Where channels lie in long runs, each direction reads its inputs once for all of its statistics."""

from collections.abc import Sequence
from typing import Any

import torch

from ..device import tensors
from ..shaders import channels, pointwise, shader
from ..shaders.channels import CHUNK, Sums
from ..shaders.pointwise import Formula
from ..shaders.reduction import reduce
from ..shaders.shader import Unsupported
from .dispatch import Optional, aten, kernel
from .reductions import moments, terms

_SCALE = Formula("1.0 / root(a + b)", "ff", "f")
# Sums are of distances from one of the values, so that equal values have their own mean.
_CHUNK_MEAN = "(first + quotient(distance, count))"
_CHUNK_MOMENTS = Sums(
    (("distance", "a - first"), ("squares", f"(a - {_CHUNK_MEAN}) * (a - {_CHUNK_MEAN})")), (_CHUNK_MEAN, "squares")
)
# Over the chunks' means and squares. n0 is a channel's length, which leaves the last chunk shorter.
_LENGTH, _MEAN = f"min({CHUNK}.0, n0 - {CHUNK}.0 * i)", "(first + quotient(distance, n0))"
_MOMENTS = (("distance", f"{_LENGTH} * (a - first)"), ("squares", f"b + {_LENGTH} * (a - {_MEAN}) * (a - {_MEAN})"))
_STATISTICS = (_MEAN, "1.0 / root(quotient(squares, n0) + n1)")
_RUNNING = (f"c * n2 + {_MEAN} * n3", "d * n2 + quotient(squares, n0 - 1.0) * n3")
_CHUNK_GRADIENTS = Sums((("level aligned", "a", "a * (b - c) * d"),), ("level", "aligned"))
_GRADIENTS = Sums((("level aligned", "a", "b"),), ("level", "aligned"))


def _by_channel(x: torch.Tensor, values: Optional, default: float = 0.0) -> torch.Tensor | float:
    return default if values is None else values.view(x.shape[1], *[1] * (x.dim() - 2))


def _in_chunks(sums: Sums, *inputs: torch.Tensor) -> list[torch.Tensor]:
    """Two results, as the inputs of the launch that joins them."""
    views = [t if t.dim() == 1 else t.flatten(2) for t in inputs]
    results = _floats(views[0], channels.chunks(views[0]))
    channels.add_up(sums, results, *views)
    return [t[None] for t in results]


def _floats(x: torch.Tensor, *more: int) -> list[torch.Tensor]:
    return [tensors.empty(x.device, (x.shape[1], *more), torch.float32) for _ in range(2)]


def _statistics(
    x: torch.Tensor, running: Sequence[Optional], updated: Sequence[Optional], momentum: float, eps: float
) -> list[torch.Tensor]:
    """The mean and the scale. The new running statistics go into `updated`."""
    dims, old, new = [0, *range(2, x.dim())], *([t for t in side if t is not None] for side in (running, updated))
    count = terms(x, dims)
    if channels.suits(x) and len(old) != 1:
        sums, numbers = Sums(_MOMENTS, _STATISTICS + _RUNNING[: len(old)]), (count, eps, 1 - momentum, momentum)
        channels.add_up(sums, [*(results := _floats(x)), *new], *_in_chunks(_CHUNK_MOMENTS, x), *old, numbers=numbers)
        return results
    variance, centre = (t.flatten() for t in moments(x, dims))
    factors = 1.0, count / (count - 1) if count > 1 else float("nan")
    for target, before, value, factor in zip(updated, running, (centre, variance), factors, strict=True):
        if target is not None:
            pointwise.into(
                target, Formula("a * c + b * d", "ffff", "f"), before, value, 1 - momentum, momentum * factor
            )
    return [centre, pointwise.new(torch.float32, _SCALE, variance, eps)]


@kernel(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(
    x: torch.Tensor,
    weight: Optional,
    bias: Optional,
    running_mean: Optional,
    running_var: Optional,
    training: bool,
    momentum: float,
    eps: float,
    *,
    updated: Sequence[Optional] = (),
) -> tuple[Any, ...]:
    running = running_mean, running_var
    given = [t for t in (weight, bias, *running) if t is not None]
    if not x.numel() or any(shader.letter(t.dtype) != "f" for t in (x, *given)):
        raise Unsupported
    if any(t.shape != x.shape[1:2] for t in given) or not (training or all(t is not None for t in running)):
        raise Unsupported
    if training:
        centre, scale = _statistics(x, running, updated or running, momentum, eps)
    else:
        assert running_mean is not None
        centre, scale = running_mean, pointwise.new(torch.float32, _SCALE, running_var, eps)
    inputs = (_by_channel(x, centre), _by_channel(x, scale), _by_channel(x, weight, 1.0), _by_channel(x, bias))
    out = pointwise.new(x.dtype, Formula("(a - b) * c * d + e", "fffff", "f"), x, *inputs)
    return (out, centre, scale) if training else (out, x.new_empty(0), x.new_empty(0))


@kernel(aten._native_batch_norm_legit_functional.default)
def batch_norm_in_a_graph(*args: Any) -> tuple[torch.Tensor, ...]:
    """It returns the new running statistics, and leaves the old ones alone."""
    running, training = args[3:5], args[5]
    updated = [torch.empty_like(t) if training else t.clone() for t in running]
    return *batch_norm(*args, updated=updated), *updated


def _gradients(grad: torch.Tensor, x: torch.Tensor, centre: torch.Tensor, scale: torch.Tensor) -> list[torch.Tensor]:
    """Those of the bias and of the weight."""
    if channels.suits(grad, x) and grad.shape == x.shape and centre.shape == scale.shape == x.shape[1:2]:
        channels.add_up(_GRADIENTS, results := _floats(x), *_in_chunks(_CHUNK_GRADIENTS, grad, x, centre, scale))
        return results
    dims, inputs = [0, *range(2, x.dim())], (grad, x, _by_channel(x, centre), _by_channel(x, scale))
    return [
        reduce("sum", dims, torch.float32, Formula("a", "f", "f"), grad, keepdim=False),
        reduce("sum", dims, torch.float32, Formula("a * (b - c) * d", "ffff", "f"), *inputs, keepdim=False),
    ]


@kernel(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: Optional,
    running_mean: Optional,
    running_var: Optional,
    saved_mean: Optional,
    saved_scale: Optional,
    training: bool,
    eps: float,
    needed: Sequence[bool],
) -> tuple[Optional, ...]:
    centre = saved_mean if training else running_mean
    scale = saved_scale if training else pointwise.new(torch.float32, _SCALE, running_var, eps)
    if centre is None or scale is None or any(shader.letter(t.dtype) != "f" for t in (grad, x, centre, scale)):
        raise Unsupported
    grad_x, (grad_bias, grad_weight) = None, _gradients(grad, x, centre, scale)
    if needed[0]:
        code = "(a - (f + (b - c) * d * g) * h) * d * e" if training else "a * d * e"
        inputs = (_by_channel(x, t, 1.0) for t in (centre, scale, weight, grad_bias, grad_weight))
        share = x.shape[1] / max(x.numel(), 1)
        grad_x = pointwise.new(x.dtype, Formula(code, "f" * 8, "f"), grad, x, *inputs, share)
    dtype = x.dtype if weight is None else weight.dtype
    return grad_x, *(
        g.to(dtype) if flag else None for g, flag in zip((grad_weight, grad_bias), needed[1:], strict=True)
    )
