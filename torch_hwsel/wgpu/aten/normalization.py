"""Softmax, layer norm and group norm. Their decompositions would pass over the data three times as often."""

from collections.abc import Sequence

import torch

from ..device import tensors
from ..shaders import pointwise, rows
from ..shaders.pointwise import NAMES, Formula
from ..shaders.reduction import reduce
from ..shaders.rows import Passes
from ..shaders.shader import Unsupported
from .dispatch import Optional, aten, decomposed, kernel
from .reductions import moments, terms, wrapped

_EXPONENTIALS = (("top", "max", "a"), ("total", "add", "exponential(a - top)"))
_SOFTMAX = Passes(_EXPONENTIALS, "exponential(a - top) / total")
_SAFE_SOFTMAX = Passes(_EXPONENTIALS, "select(exponential(a - top) / total, 0.0, is_inf(top) && sign_bit(top))")
_LOG_SOFTMAX = Passes(_EXPONENTIALS, "a - top - logarithm(total)")
_SOFTMAX_BACKWARD = Passes((("total", "add", "a * b"),), "b * (a - total)")
_LOG_SOFTMAX_BACKWARD = Passes((("total", "add", "a"),), "a - exponential(b) * total")
# The second pass also finds the rounding error of the first, so that a constant row normalises to zero.
_SCALE = "(1.0 / root(larger(spread - drift * drift, 0.0) + eps))"
_LAYER_NORM = Passes(
    (("centre", "mean", "a"), ("drift spread", "mean", "a - centre", "(a - centre) * (a - centre)")),
    f"(a - centre - drift) * {_SCALE} * b + c",
    ("centre + drift", _SCALE),
)
# Over the gradient, the input, its mean, its scale and the weight.
_LAYER_NORM_BACKWARD = Passes(
    (("level aligned", "mean", "a * e", "a * e * (b - c) * d"),), "(a * e - level - (b - c) * d * aligned) * d"
)


def _along(passes: Passes, dim: int, dtype: torch.dtype, *inputs: torch.Tensor) -> torch.Tensor:
    """In one launch along the last dimension, and otherwise in one for each fold."""
    x, dims = inputs[0], wrapped(inputs[0], dim)
    if not all(t.is_floating_point() and t.shape == x.shape for t in inputs):
        raise Unsupported
    if dims == [x.dim() - 1] and 0 < x.shape[-1] <= rows.WIDEST:
        return rows.along_rows(passes, dtype, *(t.reshape(-1, x.shape[-1]) for t in inputs))[0].view(x.shape)
    known, names = [*inputs], ""
    for name, fold, term in passes.folds:
        formula = Formula(f"{names} return {term};", "f" * len(known), "f")
        names += f"let {name} = {NAMES[len(known)]};"
        known.append(reduce("max" if fold == "max" else "sum", dims, torch.float32, formula, *known))
    formula = Formula(f"{names} return {passes.result};", "f" * len(known), "f")
    return pointwise.into(tensors.empty(x.device, x.shape, dtype), formula, *known)


@kernel(aten._softmax.default)
def softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    return _along(_SOFTMAX, dim, torch.float32 if half_to_float else x.dtype, x)


@kernel(aten._safe_softmax.default)
def safe_softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return _along(_SAFE_SOFTMAX, dim, dtype or x.dtype, x.to(dtype or x.dtype))


@kernel(aten._log_softmax.default)
def log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    return _along(_LOG_SOFTMAX, dim, torch.float32 if half_to_float else x.dtype, x)


@kernel(aten._softmax_backward_data.default)
def softmax_backward(grad: torch.Tensor, y: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    return _along(_SOFTMAX_BACKWARD, dim, dtype, grad, y)


@kernel(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad: torch.Tensor, y: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    return _along(_LOG_SOFTMAX_BACKWARD, dim, dtype, grad, y)


def _row(values: Optional, default: float) -> torch.Tensor | float:
    return default if values is None else values.reshape(1, -1)


@kernel(aten.native_layer_norm.default)
def layer_norm(
    x: torch.Tensor, shape: Sequence[int], weight: Optional, bias: Optional, eps: float
) -> Sequence[torch.Tensor]:
    given = [t for t in (weight, bias) if t is not None]
    if not shape or any(t.shape != tuple(shape) or t.dtype not in (x.dtype, torch.float32) for t in given):
        raise Unsupported
    if x.shape[-len(shape) :] != tuple(shape):
        raise Unsupported
    if not 0 < (width := terms(x, range(-len(shape), 0))) <= rows.WIDEST:
        return decomposed(aten.native_layer_norm.default, x, shape, weight, bias, eps)
    inputs = (x.reshape(-1, width), _row(weight, 1.0), _row(bias, 0.0))
    out, *saved = rows.along_rows(_LAYER_NORM, x.dtype, *inputs, eps=eps)
    return out.view(x.shape), *(t.view(*x.shape[: -len(shape)], *[1] * len(shape)) for t in saved)


@kernel(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    shape: Sequence[int],
    mean: torch.Tensor,
    scale: torch.Tensor,
    weight: Optional,
    bias: Optional,
    needed: Sequence[bool],
) -> Sequence[Optional]:
    if not 0 < (width := terms(x, range(-len(shape), 0))) <= rows.WIDEST:
        return decomposed(aten.native_layer_norm_backward.default, grad, x, shape, mean, scale, weight, bias, needed)
    inputs = (grad.reshape(-1, width), x.reshape(-1, width), mean.reshape(-1, 1), scale.reshape(-1, 1))
    grads: list[Optional] = [None] * 3
    if needed[0]:
        grads[0] = rows.along_rows(_LAYER_NORM_BACKWARD, x.dtype, *inputs, _row(weight, 1.0))[0].view(x.shape)
    if needed[1] and weight is not None:
        grads[1] = reduce("sum", [0], weight.dtype, Formula("a * (b - c) * d", "ffff", "f"), *inputs).view(shape)
    if needed[2] and bias is not None:
        grads[2] = reduce("sum", [0], bias.dtype, Formula("a", "f", "f"), inputs[0]).view(shape)
    return tuple(grads)


@kernel(aten.native_group_norm.default)
def group_norm(
    x: torch.Tensor, weight: Optional, bias: Optional, count: int, channels: int, area: int, groups: int, eps: float
) -> Sequence[torch.Tensor]:
    given = [t for t in (weight, bias) if t is not None]
    if not x.is_floating_point() or groups < 1 or channels % groups or x.numel() != count * channels * area:
        raise Unsupported
    if any(t.shape != (channels,) or t.dtype not in (x.dtype, torch.float32) for t in given):
        raise Unsupported
    by_group = (groups, channels // groups, 1)
    grouped = x.reshape(count, *by_group[:2], area)
    variance, centre = moments(grouped, [2, 3])
    scale = pointwise.new(torch.float32, Formula("1.0 / root(a + b)", "ff", "f"), variance, eps)
    affine = (default if t is None else t.reshape(by_group) for t, default in ((weight, 1.0), (bias, 0.0)))
    out = pointwise.new(x.dtype, Formula("(a - b) * c * d + e", "fffff", "f"), grouped, centre, scale, *affine)
    saved = (t.view(count, groups).to(given[0].dtype if given else x.dtype) for t in (centre, scale))
    return out.reshape(x.shape), *saved
