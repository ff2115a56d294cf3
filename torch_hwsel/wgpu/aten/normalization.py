"""Softmax and batch norm. Their decompositions would pass over the data three times as often."""

from collections.abc import Sequence

import torch

from .. import tensors
from ..dispatch import aten, kernel
from ..shaders import pointwise
from ..shaders.pointwise import Formula
from ..shaders.reduction import reduce
from ..shaders.shader import Unsupported
from .reductions import moments, terms, wrapped

Optional = torch.Tensor | None


def _softmax(code: str, x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    if not x.is_floating_point():
        raise Unsupported
    dims = wrapped(x, dim)
    top = reduce("max", dims, torch.float32, Formula("a", "f", "f"), x)
    total = reduce("sum", dims, torch.float32, Formula("exponential(a - b)", "ff", "f"), x, top)
    out = tensors.empty(x.device, x.shape, torch.float32 if half_to_float else x.dtype)
    return pointwise.into(out, Formula(code, "fff", "f"), x, top, total)


@kernel(aten._softmax.default)
def softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    return _softmax("exponential(a - b) / c", x, dim, half_to_float)


@kernel(aten._log_softmax.default)
def log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    return _softmax("a - b - logarithm(c)", x, dim, half_to_float)


@kernel(aten._softmax_backward_data.default)
def softmax_backward(grad: torch.Tensor, y: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    total = reduce("sum", wrapped(y, dim), torch.float32, Formula("a * b", "ff", "f"), grad, y)
    return pointwise.new(dtype, Formula("b * (a - c)", "fff", "f"), grad, y, total)


@kernel(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad: torch.Tensor, y: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    total = reduce("sum", wrapped(y, dim), torch.float32, Formula("a", "f", "f"), grad)
    return pointwise.new(dtype, Formula("a - exponential(b) * c", "fff", "f"), grad, y, total)


def _by_channel(x: torch.Tensor, values: Optional, default: float = 0.0) -> torch.Tensor | float:
    return default if values is None else values.view(x.shape[1], *[1] * (x.dim() - 2))


@kernel(aten.native_batch_norm.default, aten._native_batch_norm_legit.default)
def batch_norm(
    x: torch.Tensor, weight: Optional, bias: Optional, running_mean: Optional, running_var: Optional,
    training: bool, momentum: float, eps: float,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    if (
        not x.numel()
        or not x.is_floating_point()
        or not (training or (running_mean is not None and running_var is not None))
    ):
        raise Unsupported
    dims = [0, *range(2, x.dim())]
    variance, centre = (t.flatten() for t in moments(x, dims)) if training else (running_var, running_mean)
    scale = pointwise.new(torch.float32, Formula("1.0 / root(a + b)", "ff", "f"), variance, eps)
    inputs = (
        _by_channel(x, centre),
        _by_channel(x, scale),
        _by_channel(x, weight, 1.0),
        _by_channel(x, bias),
    )
    out = pointwise.new(x.dtype, Formula("(a - b) * c * d + e", "fffff", "f"), x, *inputs)
    if not training:
        return out, x.new_empty(0), x.new_empty(0)
    unbiased = terms(x, dims) / (terms(x, dims) - 1) if terms(x, dims) > 1 else float("nan")
    for running, value, factor in ((running_mean, centre, 1.0), (running_var, variance, unbiased)):
        if running is not None:
            pointwise.into(
                running,
                Formula("a * c + b * d", "ffff", "f"),
                running,
                value,
                1 - momentum,
                momentum * factor,
            )
    assert centre is not None
    return out, centre, scale


@kernel(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: Optional, running_mean: Optional, running_var: Optional,
    saved_mean: Optional, saved_scale: Optional, training: bool, eps: float, needed: Sequence[bool],
) -> tuple[Optional, ...]:  # fmt: skip
    if not training:
        saved_mean = running_mean
        saved_scale = pointwise.new(torch.float32, Formula("1.0 / root(a + b)", "ff", "f"), running_var, eps)
    dims, centre, scale = [0, *range(2, x.dim())], _by_channel(x, saved_mean), _by_channel(x, saved_scale)
    grad_bias = reduce("sum", dims, torch.float32, Formula("a", "f", "f"), grad)
    grad_weight = reduce("sum", dims, torch.float32, Formula("a * (b - c) * d", "ffff", "f"), grad, x, centre, scale)
    grad_x = None
    if needed[0]:
        code = "(a - (f + (b - c) * d * g) * h) * d * e" if training else "a * d * e"
        inputs = (
            centre,
            scale,
            _by_channel(x, weight, 1.0),
            grad_bias,
            grad_weight,
            1 / max(terms(x, dims), 1),
        )
        grad_x = pointwise.new(x.dtype, Formula(code, "f" * 8, "f"), grad, x, *inputs)
    dtype = x.dtype if weight is None else weight.dtype
    return grad_x, *(
        g.flatten().to(dtype) if flag else None for g, flag in zip((grad_weight, grad_bias), needed[1:], strict=True)
    )
