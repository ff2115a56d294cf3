"""Matrix products."""

import functools
import math
from typing import Any

import torch

from ..shaders import gemm, pointwise, shader
from ..shaders.access import Access
from ..shaders.pointwise import Formula
from ..shaders.reduction import reduce
from ..shaders.shader import Unsupported
from .dispatch import Optional, aten, kernel
from .elementwise import ACTIVATIONS
from .reductions import kind_of


def _of_integers(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The product as a reduction, which follows the larger operand through memory."""
    inputs = sorted((a.unsqueeze(-2), b.mT.unsqueeze(-3)), key=torch.numel, reverse=True)
    return reduce("sum", [a.dim()], a.dtype, Formula("long_mul(a, b)", "ii", "i"), *inputs, keepdim=False)


def matmul(
    a: torch.Tensor, b: torch.Tensor, rank: int, bias: Optional = None, beta: Any = 1, alpha: Any = 1, finish: str = "a"
) -> torch.Tensor:
    """`finish` is an expression of each result `a`, for floats."""
    if not (a.dim() == b.dim() == rank and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]):
        raise Unsupported
    if a.dtype != b.dtype or a.dtype == torch.bool or (bias is not None and bias.dtype != a.dtype):
        raise Unsupported
    shape = (*a.shape[:-1], b.shape[-1])
    bias = None if bias is None else bias.expand(shape)
    if not (a.is_floating_point() and a.shape[-1]) or (bias is not None and (beta, alpha) != (1, 1)):
        out = _of_floats(a, b, shape, dtype=torch.float32) if a.is_floating_point() else _of_integers(a, b)
        out = out if bias is None else _blend(bias, out, beta, alpha)
        return (out if finish == "a" else pointwise.into(out, Formula(finish, "f", "f"), out)).to(a.dtype)
    return _of_floats(a, b, shape, bias, finish)


def _of_floats(
    a: torch.Tensor,
    b: torch.Tensor,
    shape: tuple[int, ...],
    bias: Optional = None,
    finish: str = "a",
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    access = Access(
        "at = z * a_z + row * a_row + k * a_k;",
        "at = z * b_z + row * b_row + k * b_k;",
        "at = (z * height + m) * width + n;",
        a.stride(-1) == 1,
        b.stride(-2) == 1,
        "z * bias_z + m * bias_m + n * bias_n",
        gathers=False,
    )
    names = ("height", "width", "a_z", "a_row", "a_k", "b_z", "b_k", "b_row", "bias_z", "bias_m", "bias_n")
    values = [*shape[-2:], *(step for t in (a, b, bias) if t is not None for step in (0, *t.stride())[-3:])]
    sizes = (math.prod(shape[:-2]), *shape[-2:], a.shape[-1])
    return gemm.matmul(access, a, b, shape, sizes, bias, finish, dtype, **dict(zip(names, values, strict=False)))


def linear(x: torch.Tensor, weight: torch.Tensor, bias: Optional, finish: str) -> torch.Tensor:
    if weight.dim() != 2 or not x.numel() or (bias is not None and bias.dim() > 1):
        raise Unsupported
    return matmul(x.reshape(-1, x.shape[-1]), weight.T, 2, bias, finish=finish).view(*x.shape[:-1], len(weight))


def _blend(bias: torch.Tensor, product: torch.Tensor, beta: Any, alpha: Any) -> torch.Tensor:
    kind = kind_of(product.dtype)
    times, plus = (shader.JOINS[join][kind == "i"].format for join in ("mul", "add"))
    code = times("c", "a") if beta == 0 else plus(times("c", "a"), times("d", "b"))  # A zero beta ignores NaN.
    return pointwise.into(product, Formula(code, kind * 4, kind), product, bias, alpha, beta)


def _with_bias(rank: int, bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **factors: Any) -> torch.Tensor:
    return matmul(a, b, rank, bias, **factors)


for _plain, _biased, _rank in ((aten.mm, aten.addmm, 2), (aten.bmm, aten.baddbmm, 3)):
    kernel(_plain.default)(functools.partial(matmul, rank=_rank))
    kernel(_biased.default)(functools.partial(_with_bias, _rank))


@kernel(aten._addmm_activation.default)
def addmm_activation(
    bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1, use_gelu: bool = False
) -> torch.Tensor:
    if not a.is_floating_point():
        raise Unsupported
    return matmul(a, b, 2, bias, beta, alpha, ACTIVATIONS["gelu" if use_gelu else "relu"])


@kernel(aten.addmv.default)
def addmv(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    return matmul(a, b.unsqueeze(-1), 2, bias.unsqueeze(-1), beta, alpha).squeeze(1)


@kernel(aten.addbmm.default)
def addbmm(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    if a.dim() != 3 or b.dim() != 3 or len(a) != len(b):
        raise Unsupported
    return matmul(a.transpose(0, 1).flatten(1), b.flatten(0, 1), 2, bias, beta, alpha)
