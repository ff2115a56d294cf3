"""Running sums, products and extremes."""

from typing import Any

import torch

from ..device import tensors
from ..shaders import pointwise, shader
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported
from .dispatch import aten, kernel
from .reductions import kind_of, terms, wrapped

_RADIX = 16


def scan(x: torch.Tensor, dim: int, dtype: torch.dtype, join: str, keys: torch.Tensor | None = None) -> torch.Tensor:
    """Each pass joins 16 totals that lie `reach` apart, and the next one reaches 16 times as far.

    With sorted `keys`, one for each place along `dim`, the total starts again at each new key.
    """
    dims, kind = wrapped(x, dim), kind_of(x.dtype)
    length, inner = terms(x, dims), terms(x, range(dims[0] + 1, x.dim())) if dims else 1
    segments = [] if keys is None else [keys]
    code = f"""var total = read0(i32(i)); let place = i32(i) / n1 % n0;
      for (var back = 1; back < min({_RADIX}, place / n2 + 1); back++) {{
        {"if !long_equal(read1(place), read1(place - back * n2)) { break; }" if segments else ""}
        total = {shader.JOINS[join][kind == "i"].format("total", "read0(i32(i) - back * n2 * n1)")};
      }} return total;"""
    total, reach, formula = x.contiguous(), 1, Formula(code, "", kind, kind + "i" * len(segments))
    while True:
        last = reach * _RADIX >= length
        out = tensors.empty(x.device, x.shape, dtype if last else torch.float32 if kind == "f" else torch.int64)
        total = pointwise.into(out, formula, whole=[total, *segments], settings=(length, inner, reach))
        if last:
            return total
        reach *= _RADIX


def _accumulated(join: str, x: torch.Tensor, dim: int, dtype: Any) -> torch.Tensor:
    x = x.to(dtype or x.dtype)
    return scan(x, dim, dtype or (x.dtype if x.is_floating_point() else torch.int64), join)


@kernel(aten.cumsum.default)
def cumsum(x: torch.Tensor, dim: int, *, dtype: Any = None) -> torch.Tensor:
    return _accumulated("add", x, dim, dtype)


@kernel(aten.cumprod.default)
def cumprod(x: torch.Tensor, dim: int, *, dtype: Any = None) -> torch.Tensor:
    return _accumulated("mul", x, dim, dtype)


@kernel(aten._logcumsumexp.default)
def logcumsumexp(x: torch.Tensor, dim: int) -> torch.Tensor:
    if not x.is_floating_point():
        raise Unsupported
    return scan(x, dim, x.dtype, "log_add_exp")


def _running_extreme(join: str, x: torch.Tensor, values: torch.Tensor, places: torch.Tensor, dim: int) -> None:
    values.copy_(scan(x, dim, x.dtype, join))
    dims, kind = wrapped(x, dim), kind_of(x.dtype)
    counting = torch.arange(terms(x, dims), device=x.device).view(
        [n if d in dims else 1 for d, n in enumerate(x.shape)]
    )
    reached = "is_nan(a) || equal(a, b)" if kind == "f" else "long_equal(a, b)"
    marks = pointwise.new(
        torch.int32, Formula(f"select(Long(), c, {reached})", f"{kind * 2}i", "i"), x, values, counting
    )
    places.copy_(scan(marks, dim, torch.int64, "max"))


@kernel(aten._cummax_helper.default)
def cummax(x: torch.Tensor, values: torch.Tensor, places: torch.Tensor, dim: int) -> None:
    _running_extreme("max", x, values, places, dim)


@kernel(aten._cummin_helper.default)
def cummin(x: torch.Tensor, values: torch.Tensor, places: torch.Tensor, dim: int) -> None:
    _running_extreme("min", x, values, places, dim)
