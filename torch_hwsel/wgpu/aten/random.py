"""Random numbers. Each op draws its seed from the CPU's generator, so `torch.manual_seed` governs them."""

from typing import Any

import torch

from ..dispatch import aten, kernel
from ..shaders import pointwise
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported

_UNIFORM = "unit_interval(random_words(i, a).x)"


def _draw(x: torch.Tensor, generator: Any, formula: Formula, *inputs: Any) -> torch.Tensor:
    seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    return pointwise.into(x, formula, seed, *inputs)


@kernel(aten.uniform_.default)
def uniform_(x: torch.Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> torch.Tensor:
    if not x.is_floating_point() or low > high:
        raise Unsupported
    # No finer than the dtype, so that rounding to it cannot reach `high`.
    steps = 2 / torch.finfo(x.dtype).eps
    return _draw(x, generator, Formula(f"b + floor({_UNIFORM} * d) / d * c", "ifff", "f"), low, high - low, steps)


@kernel(aten.normal_.default)
def normal_(x: torch.Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> torch.Tensor:
    if not x.is_floating_point() or not std >= 0:
        raise Unsupported
    code = """let words = random_words(i, a); let radius = root(-2.0 * logarithm(1.0 - unit_interval(words.x)));
      return b + c * radius * sine_cosine(6.2831853072 * unit_interval(words.y)).x;"""
    return _draw(x, generator, Formula(code, "iff", "f"), mean, std)


@kernel(aten.bernoulli_.float, aten.bernoulli_.Tensor)
def bernoulli_(x: torch.Tensor, p: Any = 0.5, *, generator: Any = None) -> torch.Tensor:
    if isinstance(p, torch.Tensor):
        p = p.to(x.device).expand(x.shape)
    elif not 0 <= p <= 1:
        raise Unsupported
    return _draw(x, generator, Formula(f"{_UNIFORM} < b", "if", "b"), p)


@kernel(getattr(aten.random_, "from"))
def random_between_(x: torch.Tensor, low: int, high: int | None, *, generator: Any = None) -> torch.Tensor:
    if high is None or low >= high or high - low >= 2**48:  # the remainder of 63 bits is even to 1 part in 2^15
        raise Unsupported
    torch.empty(1, dtype=x.dtype, device="cpu").random_(
        low, high, generator=generator
    )  # checks that the dtype holds them
    code = """let n = random_words(i, a) >> vec2(0u, 1u);
      return long_add(b, long_add(n, long_neg(long_mul(c, long_trunc_divide(n, c)))));"""
    return _draw(x, generator, Formula(code, "iii", "i"), low, high - low)


@kernel(aten.random_.to)
def random_below_(x: torch.Tensor, high: int, *, generator: Any = None) -> torch.Tensor:
    return random_between_(x, 0, high, generator=generator)


@kernel(aten.native_dropout.default)
def dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    p = 0 if train is False else p
    kept = bernoulli_(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return pointwise.new(x.dtype, Formula("a * b * c", "fff", "f"), x, kept, 0 if p == 1 else 1 / (1 - p)), kept
