"""Losses whose decompositions check too little, or pass over the logits too often."""

import torch

from .. import faults, tensors
from ..dispatch import aten, kernel
from ..shaders import pointwise
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported

Optional = torch.Tensor | None
_NONE, _MEAN, _SUM = range(3)


@kernel(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    x: torch.Tensor, y: torch.Tensor, weight: Optional = None, reduction: int = _MEAN
) -> torch.Tensor:
    if (x.shape, x.dtype) != (y.shape, y.dtype) or not x.is_floating_point():
        raise Unsupported
    code = f"""if !(at_most(0.0, smaller(a, b)) && at_most(larger(a, b), 1.0)) {{ fault({faults.PROBABILITY}u); }}
      return c * ((b - 1.0) * max(log_one_plus(-a), -100.0) - b * max(logarithm(a), -100.0));"""
    each = pointwise.new(x.dtype, Formula(code, "fff", "f"), x, y, 1.0 if weight is None else weight.expand(x.shape))
    return each if reduction == _NONE else each.mean() if reduction == _MEAN else each.sum()


@kernel(aten.nll_loss_backward.default)
def nll_loss_backward(
    grad: torch.Tensor, x: torch.Tensor, target: torch.Tensor, weight: Optional, reduction: int, ignored: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:  # fmt: skip
    code = "select(0.0, -a * d / e, long_equal(b, long(i32(i) % n0)) && !long_equal(b, c))"
    rows = (-1, 1)[: x.dim()]
    inputs = (grad.reshape(rows), target.reshape(rows), ignored, 1.0 if weight is None else weight)
    out = tensors.empty(x.device, x.shape, x.dtype)
    divisor = total_weight if reduction == _MEAN else 1.0
    return pointwise.into(out, Formula(code, "fiiff", "f"), *inputs, divisor, settings=[x.shape[-1]])
