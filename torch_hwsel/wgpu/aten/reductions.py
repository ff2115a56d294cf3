"""Sums, extremes and their kin."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..shaders import pointwise, shader
from ..shaders.pointwise import Formula
from ..shaders.reduction import reduce
from ..shaders.shader import Unsupported
from .dispatch import KERNELS, aten, decomposed, kernel

Dims = int | Sequence[int] | None
_SAMPLE = 256  # values, whose mean is a first guess at that of all


def wrapped(x: torch.Tensor, dims: Dims) -> list[int]:
    """The dimensions meant, from 0. None and [] mean all. Bad ones are left for the CPU to report."""
    dims, rank = [dims] if isinstance(dims, int) else dims or range(x.dim()), max(x.dim(), 1)
    if rank > 64 or any(not -rank <= d < rank for d in dims) or len({d % rank for d in dims}) < len(dims):
        raise Unsupported
    return [d % rank for d in dims if x.dim()]


def terms(x: torch.Tensor, dims: Sequence[int]) -> int:
    return math.prod(x.shape[d] for d in dims)


def kind_of(dtype: torch.dtype) -> str:
    return "f" if shader.letter(dtype) == "f" else "i"


def _floating(x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    x = x.to(dtype or x.dtype)
    if kind_of(x.dtype) != "f":
        raise Unsupported
    return x


def _accumulate(
    fold: str, x: torch.Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> torch.Tensor:
    x = x.to(dtype or x.dtype)
    kind = kind_of(x.dtype)
    result = dtype or (x.dtype if kind == "f" else torch.int64)
    return reduce(fold, wrapped(x, dim), result, Formula("a", kind, kind), x, keepdim=keepdim)


def extreme(fold: str, x: torch.Tensor, dim: Dims = None, keepdim: bool = False) -> torch.Tensor:
    dims, kind = wrapped(x, dim), kind_of(x.dtype)
    if not terms(x, dims):
        raise Unsupported
    return reduce(fold, dims, x.dtype, Formula("a", kind, kind), x, keepdim=keepdim)


def _located(fold: str, x: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[torch.Tensor, ...]:
    """The extreme, and where it first stands."""
    best, kind = extreme(fold, x, dim, True), kind_of(x.dtype)
    found = "is_nan(a) || equal(a, b)" if kind == "f" else "long_equal(a, b)"
    formula = Formula(f"Long(select(0xffffffffu, i, {found}), 0u)", kind * 2, "i")
    place = reduce("min", wrapped(x, dim), torch.int64, formula, x, best, keepdim=keepdim)
    return best.view(place.shape), place


def _truth(fold: str, x: torch.Tensor, dim: Dims = None, keepdim: bool = False) -> torch.Tensor:
    dims = [] if dim == [] else wrapped(x, dim)
    if not terms(x, dims):
        raise Unsupported
    result = torch.uint8 if x.dtype == torch.uint8 else torch.bool
    return reduce(fold, dims, result, Formula("Long(u32(a), 0u)", "b", "i"), x, keepdim=keepdim)


KERNELS |= dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), partial(_accumulate, "sum"))
KERNELS |= dict.fromkeys((aten.prod.default, aten.prod.dim_int), partial(_accumulate, "prod"))
for _fold, _test in (("max", aten.any), ("min", aten.all)):
    _op = getattr(aten, _fold)
    KERNELS |= dict.fromkeys((_op.default, getattr(aten, f"a{_fold}").default), partial(extreme, _fold))
    KERNELS |= dict.fromkeys((_test.default, _test.dim, _test.dims), partial(_truth, _fold))
    KERNELS[_op.dim] = partial(_located, _fold)
    KERNELS[getattr(aten, f"arg{_fold}").default] = partial(lambda *args: _located(*args)[1], _fold)


def mean_of(formula: Formula, dims: Sequence[int], x: torch.Tensor, *inputs: Any, lost: float = 0) -> torch.Tensor:
    """In float32, with `dims` kept, over the number of terms less `lost`."""
    return reduce("sum", dims, torch.float32, formula, x, *inputs).div_(max(terms(x, dims) - lost, 0))


def _shaped(result: torch.Tensor, x: torch.Tensor, dims: list[int], keepdim: bool) -> torch.Tensor:
    return (result if keepdim else result.squeeze(dims)).to(x.dtype)


@kernel(aten.mean.default, aten.mean.dim)
def mean(x: torch.Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> torch.Tensor:
    x, dims = _floating(x, dtype), wrapped(x, dim)
    return _shaped(mean_of(Formula("a", "f", "f"), dims, x), x, dims, keepdim)


def moments(x: torch.Tensor, dims: Sequence[int], lost: float = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """The variance and the mean. The sum is of distances from a guess, so that equal values have their own mean."""
    sample, room = x, _SAMPLE
    for dim in sorted(dims, key=x.stride):
        sample = sample.narrow(dim, 0, min(x.shape[dim], room))
        room //= max(sample.shape[dim], 1)
    share, finite = 1 / max(terms(sample, dims), 1), "select(0.0, a, is_finite(a))"
    guess = reduce("sum", dims, torch.float32, Formula("a * b", "ff", "f"), sample, share, finish=finite)
    centre = reduce("sum", dims, torch.float32, Formula("a - b", "ff", "f"), x, guess)
    pointwise.into(centre, Formula("b + quotient(a, c)", "fff", "f"), centre, guess, terms(x, dims))
    return mean_of(Formula("(a - b) * (a - b)", "ff", "f"), dims, x, centre, lost=lost), centre


def _spread(is_std: bool, x: torch.Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    """The variance or the standard deviation, and the mean."""
    dims = wrapped(x, dim)
    variance, centre = moments(_floating(x), dims, 1 if correction is None else correction)
    return tuple(_shaped(t, x, dims, keepdim) for t in (variance.sqrt_() if is_std else variance, centre))


for _alone, _with_mean, _is_std in ((aten.var, aten.var_mean, False), (aten.std, aten.std_mean, True)):
    KERNELS[_with_mean.correction] = partial(_spread, _is_std)
    KERNELS[_alone.correction] = partial(lambda *args, **kwargs: _spread(*args, **kwargs)[0], _is_std)


@kernel(aten.linalg_vector_norm.default)
def vector_norm(x: torch.Tensor, order: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """The usual one is a single fold, since clipping takes it of every gradient."""
    if order != 2 or dtype not in (None, x.dtype):
        return decomposed(aten.linalg_vector_norm.default, x, order, dim, keepdim, dtype=dtype)
    squares = Formula("a * a", "f", "f")
    return reduce("sum", wrapped(x, dim), x.dtype, squares, _floating(x), keepdim=keepdim, finish="exact_root(a)")


@kernel(aten.equal.default)
def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and (not a.numel() or bool((a == b).all()))
