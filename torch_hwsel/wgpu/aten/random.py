"""Random numbers. Each op draws its seed from the CPU's generator, so `torch.manual_seed` governs them."""

import math
from typing import Any

import torch

from ..device import tensors
from ..driver import faults, launch_record
from ..replay import schedule
from ..shaders import pointwise
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported
from .dispatch import aten, check_writable, kernel

_SPARE = torch.Generator("cpu")
_UNIFORM = "unit_interval(random_words(i, a).x)"


def _draw(x: torch.Tensor, generator: Any, formula: Formula, *inputs: Any) -> torch.Tensor:
    check_writable(x)
    pointwise.into(x, formula, seed := schedule.draw_seed(generator), *inputs)
    if generator or not x.numel():
        launch_record.mark_not_cacheable()
    elif launch_record.thread.record:
        launch_record.thread.record.seeded(seed)
    return x


def new_seed(device: torch.device) -> torch.Tensor:
    """A seed in a tensor. Kernels that read theirs from one can be replayed."""
    return _draw(tensors.empty(device, (), torch.int64), None, Formula("a", "i", "i"))


@kernel(aten.uniform_.default)
def uniform_(x: torch.Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> torch.Tensor:
    if not x.is_floating_point():
        raise Unsupported
    _check_on_cpu(torch.Tensor.uniform_, x, low, high)
    first, end = torch.tensor([low, high], dtype=x.dtype, device="cpu")
    last = max(end.nextafter(first), first).item()  # Rounding to the dtype must not reach `high`.
    return _draw(x, generator, Formula(f"clamp(b + {_UNIFORM} * c, d, e)", "iffff", "f"), low, high - low, first, last)


def _check_on_cpu(method: Any, x: torch.Tensor, *settings: Any) -> None:
    """The CPU knows which settings the op and the dtype allow."""
    method(torch.empty(1, dtype=x.dtype, device="cpu"), *settings, generator=_SPARE)


def _distribution(name: str, code: str, *defaults: float) -> None:
    """`code` gives a draw from the seed `a` and the op's settings."""

    @kernel(getattr(aten, name).default)
    def draw(x: torch.Tensor, *settings: float, generator: Any = None) -> torch.Tensor:
        settings += defaults[len(settings) :]
        _check_on_cpu(getattr(torch.Tensor, name), x, *settings)
        if not x.is_floating_point():
            raise Unsupported
        limits = torch.finfo(x.dtype)
        least = limits.tiny * (limits.eps if x.dtype == torch.float16 else 1)  # above 0, and safe from flushing
        return _draw(x, generator, Formula(code, "i" + "f" * (len(settings) + 1), "f"), *settings, least)


_distribution("normal_", "b + c * standard_normal(random_words(i, a))", 0, 1)
_distribution("log_normal_", "max(exponential(b + c * standard_normal(random_words(i, a))), d)", 1, 2)
_distribution("exponential_", "max(standard_exponential(random_words(i, a).x) / b, c)", 1)
_distribution("cauchy_", "b + c * standard_cauchy(random_words(i, a).x)", 0, 1)


@kernel(aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)
def normal(mean: Any, std: Any = 1.0, *, generator: Any = None) -> torch.Tensor:
    given = [t for t in (mean, std) if isinstance(t, torch.Tensor)]
    if any(t.is_cpu or not t.is_floating_point() for t in given) or not (isinstance(std, torch.Tensor) or std >= 0):
        raise Unsupported
    code = f"if !at_most(0.0, c) {{ fault({faults.SPREAD}u); }} return b + c * standard_normal(random_words(i, a));"
    out = tensors.empty(given[0].device, pointwise.broadcast_shape(given), given[0].dtype)
    return _draw(out, generator, Formula(code, "iff", "f"), mean, std)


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
    torch.empty(1, dtype=x.dtype, device="cpu").random_(low, high, generator=_SPARE)  # The dtype must hold them.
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
        # Each draw is above 0 and at most the total, so the first end that reaches it has a weight.
        draws = 1 - uniform_(ends.new_empty(*p.shape[:-1], count), generator=generator)
        return torch.searchsorted(ends, draws * ends[..., -1:]).clamp_(max=p.shape[-1] - 1)
    code = "b / standard_exponential(random_words(i, a).x)"  # a race of exponential clocks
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
