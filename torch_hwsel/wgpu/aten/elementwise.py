"""The pointwise family: each op is a row that gives its WGSL for floats and for integers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..dispatch import KERNELS, aten
from ..shaders import pointwise, shader
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported
from .memory import apart_from, check_writable

PROMOTES = "promotes"  # integers become the default float type
_SAMPLES: dict[type, Any] = {bool: True, int: 1, float: 1.0, complex: 1j}


class Rule(NamedTuple):
    floats: str | None
    integers: str | None = None
    bools: bool = False  # whether the integer form serves bool too
    tests: bool = False  # whether the result is a bool


def _signature(value: Any) -> Any:
    return (value.dtype, value.dim() > 0) if isinstance(value, torch.Tensor) else type(value)


@functools.cache
def _promoted(*signatures: Any) -> torch.dtype:
    """torch's type promotion: tensors with dimensions outrank those without, which outrank numbers."""
    ranked = sorted(signatures, key=lambda s: -1 - s[1] if isinstance(s, tuple) else 0)
    first, *rest = (
        torch.empty((1,) * s[1], dtype=s[0], device="cpu") if isinstance(s, tuple) else _SAMPLES[s] for s in ranked
    )
    for other in rest:
        first = first.to(torch.result_type(first, other))
    return first.dtype


def apply(rule: Rule, operands: tuple[Any, ...], *settings: Any, out: torch.Tensor | None = None) -> torch.Tensor:
    """Promote `operands` and compute. `settings` are further inputs, which take no part in promotion."""
    dtype = _promoted(*map(_signature, operands))
    if rule.integers == PROMOTES and shader.letter(dtype) != "f":
        dtype = torch.get_default_dtype()
    kind = "f" if shader.letter(dtype) == "f" else "i"
    code = rule.floats if kind == "f" else rule.integers
    if code is None or (dtype == torch.bool and not rule.bools) or (kind == "i" and float in map(type, settings)):
        raise Unsupported
    if rule.tests and dtype not in (torch.float32, torch.int64):  # a comparison is made in the narrow type
        operands = tuple(
            torch.as_tensor(x, device=None if isinstance(x, torch.Tensor) else "cpu").to(dtype) for x in operands
        )
    formula = Formula(code, kind * (len(operands) + len(settings)), "b" if rule.tests else kind)
    dtype = torch.bool if rule.tests else dtype
    if out is None:
        return pointwise.new(dtype, formula, *operands, *settings)
    fits = pointwise.broadcast_shape([x for x in operands if isinstance(x, torch.Tensor)]) == out.shape
    if not (fits and torch.can_cast(dtype, out.dtype)) or out.is_cpu:
        raise Unsupported
    check_writable(out)
    return pointwise.into(out, formula, *(apart_from(out, x) for x in operands), *settings)


def define(name: str, overloads: str, choose: Callable[..., tuple[Any, ...]]) -> None:
    """Register an op and its in-place form. `choose` turns the op's arguments into `apply`'s."""
    for overload in overloads.split():
        KERNELS[getattr(getattr(aten, name), overload)] = lambda *args, **kwargs: apply(*choose(*args, **kwargs))
        in_place = getattr(aten, f"{name}_", None)
        overload = overload if in_place is None or overload in in_place.overloads() else overload.partition("_")[2]
        if in_place is not None and overload in in_place.overloads():
            KERNELS[getattr(in_place, overload)] = lambda *args, **kwargs: apply(*choose(*args, **kwargs), out=args[0])


def _plain(rule: Rule) -> Callable[..., tuple[Any, ...]]:
    return lambda *operands: (rule, operands)


_FLOAT_FUNCTIONS = {
    "exp": "exponential(a)", "exp2": "power(2.0, a)", "expm1": "exp_minus_one(a)", "log": "logarithm(a)",
    "log2": "logarithm(a) * 1.4426950409", "log10": "logarithm(a) * 0.4342944819", "log1p": "log_one_plus(a)",
    "sqrt": "root(a)", "rsqrt": "1.0 / root(a)", "reciprocal": "1.0 / a", "sigmoid": "sigmoid(a)",
    "tanh": "hyperbolic_tangent(a)", "erf": "erf(a)", "sin": "sine_cosine(a).x", "cos": "sine_cosine(a).y",
    "tan": "sine_cosine(a).x / sine_cosine(a).y", "sinh": "(exp_minus_one(a) - exp_minus_one(-a)) / 2.0",
    "cosh": "(exponential(a) + exponential(-a)) / 2.0", "atanh": "(log_one_plus(a) - log_one_plus(-a)) / 2.0",
}  # fmt: skip
_ONE_FORM = {
    **{name: Rule(code, PROMOTES) for name, code in _FLOAT_FUNCTIONS.items()},
    **{name: Rule(f"{name}(a)", "a") for name in ("floor", "ceil", "trunc", "round")},
    "neg": Rule("-a", "long_neg(a)"),
    "abs": Rule("abs(a)", "long_abs(a)"),
    "sign": Rule("f32(less(0.0, a)) - f32(less(a, 0.0))", "long(select(i32(nonzero(a)), -1, negative(a)))", True),
    "signbit": Rule("sign_bit(a)", "negative(a)", True, True),
    "isnan": Rule("is_nan(a)", "false", True, True),
    "logical_not": Rule("magnitude(a) == 0u", "!nonzero(a)", True, True),
    "relu": Rule("select(a, 0.0, less(a, 0.0))", "long_larger(a, Long())"),
    "silu": Rule("a * sigmoid(a)"),
    "maximum": Rule("larger(a, b)", "long_larger(a, b)", True),
    "minimum": Rule("smaller(a, b)", "long_smaller(a, b)", True),
    "floor_divide": Rule(None, "long_floor_divide(a, b)"),
    "sigmoid_backward": Rule("a * (1.0 - b) * b"),
    "tanh_backward": Rule("a * (1.0 - b * b)"),
    "silu_backward": Rule("a * sigmoid(b) * (1.0 + b * (1.0 - sigmoid(b)))"),
    **{
        f"logical_{name}": Rule(
            f"(magnitude(a) != 0u) {sign} (magnitude(b) != 0u)", f"nonzero(a) {sign} nonzero(b)", True, True
        )
        for name, sign in (("and", "&&"), ("or", "||"), ("xor", "!="))
    },
}
_COMPARISONS = {
    "eq": "equal(a, b)", "ne": "!equal(a, b)", "lt": "less(a, b)", "gt": "less(b, a)", "le": "at_most(a, b)",
    "ge": "at_most(b, a)",
}  # fmt: skip
_TENSOR_OR_SCALAR = {
    **{
        name: Rule(code, "!" * (name == "ne") + "long_" + code.lstrip("!"), True, True)
        for name, code in _COMPARISONS.items()
    },
    **{f"bitwise_{name}": Rule(None, f"a {sign} b", True) for name, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    "mul": Rule("a * b", "long_mul(a, b)", True),
    "div": Rule("a / b", PROMOTES),
    "copysign": Rule("copy_sign(a, b)", PROMOTES),
    "fmod": Rule(None, "long_add(a, long_neg(long_mul(b, long_trunc_divide(a, b))))"),
    "remainder": Rule(None, "long_add(a, long_neg(long_mul(b, long_floor_divide(a, b))))"),
}
for _name, _rule in _ONE_FORM.items():
    define(_name, "default", _plain(_rule))
for _name, _rule in _TENSOR_OR_SCALAR.items():
    define(_name, "Tensor Scalar", _plain(_rule))

_ADD = Rule("a + c * b", "long_add(a, long_mul(c, b))", True)
_DIVISIONS = {
    None: _TENSOR_OR_SCALAR["div"], "floor": _ONE_FORM["floor_divide"], "trunc": Rule(None, "long_trunc_divide(a, b)"),
}  # fmt: skip
_GELU_SLOPES = {
    "none": "normal_cdf(b) + b * 0.3989422804 * exponential(-0.5 * b * b)",
    "tanh": "gelu_gate(b) * (1.0 + b * (1.0 - gelu_gate(b)) * 1.5957691216 * (1.0 + 0.134145 * b * b))",
}
_GELUS = {"none": "a * normal_cdf(a)", "tanh": "a * gelu_gate(a)"}


def _known(table: dict[Any, Any], key: Any) -> Any:
    if key not in table:
        raise Unsupported
    return table[key]


def _clamp(x: torch.Tensor, min: Any = None, max: Any = None) -> tuple[Any, ...]:
    code, operands = "a", [x]
    for bound, function in ((min, "larger"), (max, "smaller")):
        if bound is not None:
            code = f"{{0}}{function}({code}, {pointwise.NAMES[len(operands)]})"
            operands.append(bound)
    if len(operands) == 1:
        raise Unsupported
    return Rule(code.format(""), code.format("long_")), tuple(operands)


def _power(base: Any, exponent: Any) -> tuple[Any, ...]:
    if isinstance(exponent, int | float) and exponent in (
        2,
        0.5,
        -0.5,
    ):  # torch computes these three this way
        code = {2: "a * a", 0.5: "root(a)", -0.5: "1.0 / root(a)"}[exponent]
        return Rule(code, "long_mul(a, a)"), (base, exponent)
    return Rule("power(a, b)"), (base, exponent)


def _where(condition: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    dtype = _promoted(_signature(x), _signature(y))
    if condition.dtype != torch.bool:
        raise Unsupported
    kind = shader.letter(dtype)
    return pointwise.new(dtype, Formula("select(c, b, a)", f"b{kind}{kind}", kind), condition, x, y)


def _masked_fill_(x: torch.Tensor, mask: torch.Tensor, value: Any) -> torch.Tensor:
    if mask.dtype != torch.bool or (isinstance(value, torch.Tensor) and value.dim()):
        raise Unsupported
    kind = shader.letter(x.dtype)
    value = value if isinstance(value, torch.Tensor) else torch.full((), value, dtype=x.dtype, device="cpu")
    return pointwise.into(x, Formula("select(a, c, b)", f"{kind}b{kind}", kind), x, mask.expand(x.shape), value)


define("add", "Tensor Scalar", lambda a, b, alpha=1: (_ADD, (a, b), alpha))
define("sub", "Tensor Scalar", lambda a, b, alpha=1: (_ADD._replace(bools=False), (a, b), -alpha))
define("div", "Tensor_mode Scalar_mode", lambda a, b, rounding_mode: (_known(_DIVISIONS, rounding_mode), (a, b)))
define("addcmul", "default", lambda a, b, c, value=1: (Rule("a + d * b * c"), (a, b, c), value))
define("addcdiv", "default", lambda a, b, c, value=1: (Rule("a + d * b / c"), (a, b, c), value))
define("lerp", "Scalar Tensor", _plain(Rule("select(b - (b - a) * (1.0 - c), a + c * (b - a), abs(c) < 0.5)")))
define("pow", "Tensor_Scalar Tensor_Tensor", _power)
define("clamp", "default Tensor", _clamp)
define("clamp_min", "default Tensor", _clamp)
define("clamp_max", "default Tensor", lambda x, bound: _clamp(x, None, bound))
define(
    "bitwise_not",
    "default",
    lambda x: (Rule(None, "a ^ long(1)" if x.dtype == torch.bool else "~a", True), (x,)),
)
define("gelu", "default", lambda x, approximate="none": (Rule(_known(_GELUS, approximate)), (x,)))
define(
    "gelu_backward",
    "default",
    lambda g, x, approximate="none": (Rule(f"a * ({_known(_GELU_SLOPES, approximate)})"), (g, x)),
)
define("threshold_backward", "default", lambda g, x, edge: (Rule("select(a, 0.0, at_most(b, c))"), (g, x), edge))
KERNELS[aten.pow.Scalar] = lambda base, exponent: apply(*_power(base, exponent))
KERNELS[aten.where.self] = _where
KERNELS[aten.masked_fill_.Scalar] = KERNELS[aten.masked_fill_.Tensor] = _masked_fill_
