"""Random numbers. Each op draws its seed from the CPU's generator, so `torch.manual_seed` governs them."""

import math
from typing import Any

import torch

from .. import faults, launch_record, tensors
from ..dispatch import aten, check_writable, kernel
from ..shaders import pointwise
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported

_UNIFORM = "unit_interval(random_words(i, a).x)"


def _draw(x: torch.Tensor, generator: Any, formula: Formula, *inputs: Any) -> torch.Tensor:
    launch_record.mark_not_cacheable()
    check_writable(x)
    seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    return pointwise.into(x, formula, seed, *inputs)


def new_seed(device: torch.device) -> torch.Tensor:
    """A seed in a tensor. Kernels that read theirs from one can be replayed."""
    return _draw(tensors.empty(device, (), torch.int64), None, Formula("a", "i", "i"))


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
        pointwise.require(faults.PROBABILITY, "at_most(0.0, a) && at_most(a, 1.0)", "f", p)
    elif not 0 <= p <= 1:
        raise Unsupported
    return _draw(x, generator, Formula(f"{_UNIFORM} < b", "if", "b"), p)


@kernel(getattr(aten.random_, "from"))
def random_between_(x: torch.Tensor, low: int, high: int | None, *, generator: Any = None) -> torch.Tensor:
    if high is None or low >= high or high - low >= 2**48:  # The remainder of 63 bits is even to 1 part in 2^15.
        raise Unsupported
    torch.empty(1, dtype=x.dtype, device="cpu").random_(
        low, high, generator=generator
    )  # This checks that the dtype holds them.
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


@kernel(aten.multinomial.default)
def multinomial(p: torch.Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> torch.Tensor:
    if p.dim() not in (1, 2) or not p.is_floating_point() or count < 1 or not p.shape[-1]:
        raise Unsupported
    if count > p.shape[-1] and not replacement:
        raise Unsupported
    pointwise.require(faults.PROBABILITY, "is_finite(a) && a >= 0.0 && b > 0.0", "ff", p, p.amax(-1, keepdim=True))
    if replacement and count > 1:
        # The running sums round differently, so a category that cannot come up takes its neighbour's.
        ends = torch.where(p > 0, p.cumsum(-1, dtype=torch.float32), 0).cummax(-1).values
        draws = uniform_(ends.new_empty(*p.shape[:-1], count), generator=generator)
        return torch.searchsorted(ends, draws * ends[..., -1:], right=True).clamp_(max=p.shape[-1] - 1)
    # A race of exponential clocks. All 32 bits go into each, since a rare category wins only with a tiny one.
    code = "b / -log_one_plus(-min((f32(random_words(i, a).x) + 0.5) / 4294967296.0, 0.99999994))"
    speeds = _draw(p.new_empty(p.shape, dtype=torch.float32), generator, Formula(code, "if", "f"), p)
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


@kernel(aten.randperm.generator_out)
def randperm(count: int, *, generator: Any, out: torch.Tensor) -> torch.Tensor:
    keys = _draw(out.new_empty(count, dtype=torch.int64), generator, Formula("random_words(i, a)", "i", "i"))
    return out.resize_(count).copy_(keys.argsort())


@kernel(aten.geometric_.default)
def geometric_(x: torch.Tensor, p: float, *, generator: Any = None) -> torch.Tensor:
    if not 0 < p < 1 or x.dtype == torch.bool:
        raise Unsupported
    return _draw(x, generator, Formula(f"floor(log_one_plus(-{_UNIFORM}) / b) + 1.0", "if", "f"), math.log1p(-p))
