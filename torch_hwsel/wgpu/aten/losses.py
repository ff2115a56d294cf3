"""Losses whose decompositions check too little, or pass over the logits too often."""

import torch

from ..device import tensors
from ..driver import faults
from ..shaders import pointwise
from ..shaders.pointwise import Formula
from ..shaders.shader import FLOATS, Unsupported
from .dispatch import Optional, aten, decomposed, kernel

_NONE, _MEAN, _SUM = range(3)


@kernel(aten.binary_cross_entropy.default)
def binary_cross_entropy(
    x: torch.Tensor, y: torch.Tensor, weight: Optional = None, reduction: int = _MEAN
) -> torch.Tensor:
    if (x.shape, x.dtype) != (y.shape, y.dtype) or not x.is_floating_point():
        raise Unsupported
    code = f"""if !(at_most(0.0, smaller(a, b)) && at_most(larger(a, b), 1.0)) {{ fault({faults.PROBABILITY}u); }}
      return c * ((b - 1.0) * max(log_one_plus(-a), -100.0) - b * max(logarithm(a), -100.0));"""
    dtype = x.dtype if reduction == _NONE else torch.float32
    each = pointwise.new(dtype, Formula(code, "fff", "f"), x, y, 1.0 if weight is None else weight.expand(x.shape))
    return (each if reduction == _NONE else each.mean() if reduction == _MEAN else each.sum()).to(x.dtype)


@kernel(aten.nll_loss_forward.default)
def nll_loss(
    x: torch.Tensor, target: torch.Tensor, weight: Optional, reduction: int, ignored: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Also gives the total weight, in float32, since a count of targets soon overflows a half type."""
    target = target.long() if target.dtype == torch.uint8 else target
    if x.dim() not in (1, 2) or target.shape != x.shape[:-1] or target.dtype != torch.int64 or not x.numel():
        return decomposed(aten.nll_loss_forward.default, x, target, weight, reduction, ignored)
    if x.dtype not in FLOATS or (weight is not None and (weight.shape, weight.dtype) != (x.shape[-1:], x.dtype)):
        raise Unsupported
    code = f"""if long_equal(a, b) {{ return 0.0; }}
      if a.y != 0u || a.x >= u32(n0) {{ fault({faults.INDEX}u); return 0.0; }}
      let weight = {"1.0" if weight is None else "read1(i32(a.x) * n3)"};"""
    whole = [x] if weight is None else [x, weight]
    settings = [x.shape[-1], *(0, *x.stride())[-2:], whole[-1].stride(0)]

    def each(result: str, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        formula = Formula(f"{code} return {result};", "ii", "f", "f" * len(whole))
        out = tensors.empty(x.device, target.shape, dtype)
        return pointwise.into(out, formula, target.to(x.device), ignored, whole=whole, settings=settings)

    loss = "-weight * read0(i32(i) * n1 + i32(a.x) * n2)"
    if reduction == _NONE and x.dim() == 2:
        return each(loss, x.dtype), x.new_zeros((), dtype=torch.float32)
    total, total_weight = each(loss).sum(), each("weight").sum()
    return (total / total_weight if reduction == _MEAN else total).to(x.dtype), total_weight


@kernel(aten.nll_loss_backward.default)
def nll_loss_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: Optional,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    code = "select(0.0, -a * d / e, long_equal(b, long(i32(i) % n0)) && !long_equal(b, c))"
    rows = (-1, 1)[: x.dim()]
    inputs = (grad.reshape(rows), target.reshape(rows), ignored, 1.0 if weight is None else weight)
    out = tensors.empty(x.device, x.shape, x.dtype)
    divisor = total_weight if reduction == _MEAN else 1.0
    return pointwise.into(out, Formula(code, "fiiff", "f"), *inputs, divisor, settings=[x.shape[-1]])


@kernel(aten.nll_loss2d_forward.default)
def nll_loss_of_images(
    x: torch.Tensor, target: torch.Tensor, weight: Optional, reduction: int, ignored: int
) -> tuple[torch.Tensor, torch.Tensor]:
    if x.dim() != 4 or target.shape != x.shape[:1] + x.shape[2:] or target.dtype not in (torch.int64, torch.uint8):
        raise Unsupported
    loss, total_weight = nll_loss(x.movedim(1, -1).flatten(0, 2), target.flatten(), weight, reduction, ignored)
    return loss.view(target.shape) if reduction == _NONE else loss, total_weight


@kernel(aten.nll_loss2d_backward.default)
def nll_loss_of_images_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: Optional,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    grad, classes = grad.unsqueeze(1) if reduction == _NONE else grad, torch.arange(x.shape[1], device=x.device)
    inputs = (grad, target.unsqueeze(1), ignored, 1.0 if weight is None else weight[:, None, None])
    formula = Formula("select(0.0, -a * d / e, long_equal(b, f) && !long_equal(b, c))", "fiiffi", "f")
    divisor = total_weight if reduction == _MEAN else 1.0
    return pointwise.into(tensors.empty(x.device, x.shape, x.dtype), formula, *inputs, divisor, classes[:, None, None])
