"""The arithmetic that spectra need, in complex64. A kernel sees an element as its raw bits, which are two floats."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from ..shaders import pointwise
from ..shaders.pointwise import NAMES, Formula
from ..shaders.shader import Unsupported
from . import elementwise, reductions  # noqa: F401  Their kernels are extended here.
from .dispatch import KERNELS, aten, kernel

# Each sees its operands, and then any `alpha`, as pairs of floats.
_TO_COMPLEX = {
    "add": "a + complex_scale(b, c)",
    "sub": "a - complex_scale(b, c)",
    "mul": "complex_mul(a, b)",
    "div": "complex_div(a, b)",
    "neg": "-a",
}
_TO_REAL = {"abs": "hypotenuse(a.x, a.y)", "angle": "angle_of(a.y, a.x)"}


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (isinstance(value, torch.Tensor) and value.is_complex())


def _raw(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and (value.dim() or not value.is_cpu):
        return value.to(torch.complex64)
    return int.from_bytes(struct.pack("<ff", complex(value).real, complex(value).imag), "little")


def compute(code: str, *operands: Any, dtype: torch.dtype = torch.complex64) -> torch.Tensor:
    """A new tensor from an expression over pairs of floats."""
    pairs = "".join(f"let {name} = bitcast<vec2<f32>>({name});" for name in NAMES[: len(operands)])
    result = f"bitcast<Long>({code})" if dtype.is_complex else code
    formula = Formula(f"{{ {pairs} return {result}; }}", "r" * len(operands), "r" if dtype.is_complex else "f")
    return pointwise.new(dtype, formula, *map(_raw, operands))


def _arithmetic(name: str, in_place: bool, of_reals: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not any(map(_is_complex, args)):
        return of_reals(*args, **kwargs)
    operands = (*args, *kwargs.values(), 1)[:3] if name in ("add", "sub") else args
    if elementwise.promoted(args[:2]) != torch.complex64 or any(type(each) is bool for each in operands):
        raise Unsupported
    if name in _TO_REAL:
        result = compute(_TO_REAL[name], *operands, dtype=torch.float32)
    else:
        result = compute(_TO_COMPLEX[name], *operands)
    if not in_place:
        return result
    if (args[0].shape, args[0].dtype) != (result.shape, result.dtype):
        raise Unsupported
    return args[0].copy_(result)


for _name in (*_TO_COMPLEX, *_TO_REAL):
    for _packet in (getattr(aten, _name), getattr(aten, f"{_name}_", None)):
        for _op in filter(KERNELS.__contains__, (getattr(_packet, n, None) for n in ("default", "Tensor", "Scalar"))):
            KERNELS[_op] = functools.partial(_arithmetic, _name, _packet is not getattr(aten, _name), KERNELS[_op])


def _single(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.complex64:
        raise Unsupported
    return x


@kernel(aten._conj_physical.default)
def conjugate(x: torch.Tensor) -> torch.Tensor:
    return compute("vec2(a.x, -a.y)", _single(x)) if x.is_complex() else x.clone()


@kernel(aten.sgn.default)
def sgn(x: torch.Tensor) -> torch.Tensor:
    if not x.is_complex():
        return x.sign()
    return compute("select(a / hypotenuse(a.x, a.y), vec2(0.0), equal(a.x, 0.0) && equal(a.y, 0.0))", _single(x))


def _from_reals(code: str, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    if (a.dtype, b.dtype) != (torch.float32, torch.float32):
        raise Unsupported
    return pointwise.new(torch.complex64, Formula(f"bitcast<Long>({code})", "ff", "r"), a, b)


KERNELS[aten.complex.default] = functools.partial(_from_reals, "vec2(a, b)")
KERNELS[aten.polar.default] = functools.partial(_from_reals, "a * sine_cosine(b).yx")


def _by_parts(of_reals: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """For a sum or a mean."""
    if x.dtype != torch.complex64 or kwargs.get("dtype") not in (None, x.dtype):
        return of_reals(x, *args, **kwargs)
    return torch.complex(of_reals(x.real, *args), of_reals(x.imag, *args))


for _op in (aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim):
    KERNELS[_op] = functools.partial(_by_parts, KERNELS[_op])
