"""The pointwise family: each op is a row that gives its WGSL for floats and for integers."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from ..driver import faults
from ..shaders import pointwise, shader
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported
from .dispatch import KERNELS, aten, check_writable, numbers_as_tensors
from .memory import apart_from

ACTIVATIONS = {
    "relu": "select(a, 0.0, less(a, 0.0))",
    "sigmoid": "sigmoid(a)",
    "tanh": "hyperbolic_tangent(a)",
    "gelu": "a * normal_cdf(a)",
    "gelu_tanh": "a * gelu_gate(a)",
    "silu": "a * sigmoid(a)",
}
PROMOTES = "promotes"  # integers become the default float type
_SAMPLES: dict[type, Any] = {bool: True, int: 1, float: 1.0, complex: 1j}


class Rule(NamedTuple):
    floats: str | None
    integers: str | None = None
    tests: bool = False  # whether the result is a bool


def _signature(value: Any) -> Any:
    return (value.dtype, value.dim() > 0) if isinstance(value, torch.Tensor) else type(value)


@functools.cache
def _promoted(default: torch.dtype, *signatures: Any) -> torch.dtype:
    """torch's type promotion: tensors with dimensions outrank those without, which outrank numbers."""
    ranked = sorted(signatures, key=lambda s: -1 - s[1] if isinstance(s, tuple) else 0)
    first, *rest = (
        torch.empty((1,) * s[1], dtype=s[0], device="cpu") if isinstance(s, tuple) else _SAMPLES[s] for s in ranked
    )
    for other in rest:
        first = first.to(torch.result_type(first, other))
    return first.dtype


def promoted(operands: Iterable[Any]) -> torch.dtype:
    return _promoted(torch.get_default_dtype(), *map(_signature, operands))


@functools.lru_cache(4096, typed=True)
def _cpu_accepts(op: Any, names: tuple[str, ...], default: torch.dtype, *values: Any) -> bool:
    args = [torch.ones((1,) * v[1], dtype=v[0], device="cpu") if isinstance(v, tuple) else v for v in values]
    positional = len(args) - len(names)
    try:
        op(*numbers_as_tensors(op, args[:positional]), **dict(zip(names, args[positional:], strict=True)))
    except (RuntimeError, TypeError, OverflowError):
        return False
    return True


def _check_on_cpu(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Try the CPU's op on one element, so that its rules for dtypes and numbers, and their errors, are ours too."""
    values = (_signature(v) if isinstance(v, torch.Tensor) else v for v in (*args, *kwargs.values()))
    if not _cpu_accepts(op, tuple(kwargs), torch.get_default_dtype(), *values):
        raise Unsupported


def _narrowed(value: Any, dtype: torch.dtype, rule: Rule) -> Any:
    """torch first converts each operand to the common dtype, which may wrap or round it.

    Arithmetic in a half type takes a single number at its full precision.
    """
    is_tensor = isinstance(value, torch.Tensor)
    if is_tensor and (value.dtype == dtype or value.dtype == torch.bool):
        return value
    if dtype.is_floating_point and not rule.tests and not (is_tensor and value.dim()):
        return value
    return (value if is_tensor else torch.tensor(value, device="cpu")).to(dtype)


def apply(rule: Rule, operands: tuple[Any, ...], *settings: Any, out: torch.Tensor | None = None) -> torch.Tensor:
    """Promote `operands` and compute. `settings` are further inputs, which take no part in promotion."""
    dtype = promoted(operands)
    if rule.integers == PROMOTES and shader.letter(dtype) != "f":
        dtype = torch.get_default_dtype()
    kind = "f" if shader.letter(dtype) == "f" else "i"
    if (code := rule.floats if kind == "f" else rule.integers) is None:
        raise Unsupported
    if dtype not in (torch.float32, torch.int64):
        operands = tuple(_narrowed(x, dtype, rule) for x in operands)
    formula = Formula(code, kind * (len(operands) + len(settings)), "b" if rule.tests else kind)
    dtype = torch.bool if rule.tests else dtype
    if out is None:
        return pointwise.new(dtype, formula, *operands, *settings)
    if pointwise.broadcast_shape([x for x in operands if isinstance(x, torch.Tensor)]) != out.shape or out.is_cpu:
        raise Unsupported
    check_writable(out)
    return pointwise.into(out, formula, *(apart_from(out, x) for x in operands), *settings)


def _run(op: Any, choose: Callable[..., tuple[Any, ...]], in_place: bool, *args: Any, **kwargs: Any) -> torch.Tensor:
    _check_on_cpu(op, args, kwargs)
    return apply(*choose(*args, **kwargs), out=args[0] if in_place else None)


def define(name: str, overloads: str, choose: Callable[..., tuple[Any, ...]], in_place_name: str = "") -> None:
    """Register an op and its in-place form. `choose` turns the op's arguments into `apply`'s."""
    for overload in overloads.split():
        op = getattr(getattr(aten, name), overload)
        KERNELS[op] = functools.partial(_run, op, choose, False)
        in_place = getattr(aten, in_place_name or f"{name}_", None)
        overload = overload if in_place is None or overload in in_place.overloads() else overload.partition("_")[2]
        if in_place is not None and overload in in_place.overloads():
            op = getattr(in_place, overload)
            KERNELS[op] = functools.partial(_run, op, choose, True)


def _plain(rule: Rule) -> Callable[..., tuple[Any, ...]]:
    return lambda *operands: (rule, operands)


def _dividing(code: str) -> str:
    return f"if !nonzero(b) {{ fault({faults.DIVISOR}u); }} return {code};"


_FLOAT_FUNCTIONS = {
    "exp": "exponential(a)",
    "exp2": "power_of_two(a)",
    "expm1": "exp_minus_one(a)",
    "log": "logarithm(a)",
    "log2": "logarithm_in(a, 1.0, 1.4426950409)",
    "log10": "decimal_logarithm(a)",
    "log1p": "log_one_plus(a)",
    "sqrt": "exact_root(a)",
    "rsqrt": "quotient(1.0, exact_root(a))",
    "reciprocal": "quotient(1.0, a)",
    "sigmoid": ACTIVATIONS["sigmoid"],
    "tanh": ACTIVATIONS["tanh"],
    "erf": "erf(a)",
    "sin": "sine_cosine(a).x",
    "cos": "sine_cosine(a).y",
    "tan": "sine_cosine(a).x / sine_cosine(a).y",
    "sinh": "hyperbolic_sine(a)",
    "cosh": "scaled_exponential(a, -1) + scaled_exponential(-a, -1)",
    "atanh": "(log_one_plus(a) - log_one_plus(-a)) / 2.0",
    "asin": "angle_of(a, other_side(a))",
    "acos": "angle_of(other_side(a), a)",
    "atan": "angle_of(a, 1.0)",
    "atan2": "angle_of(a, b)",
    "asinh": "area_sine(a)",
    "acosh": "area_cosine(a)",
    "erfc": "erfc(a)",
    "erfinv": "inverse_erf(a, 1.0 - abs(a))",
    "special_erfcx": "erfcx(a)",
    "special_log_ndtr": "log_normal_cdf(a)",
    "special_ndtri": "1.4142135624 * inverse_erf(2.0 * a - 1.0, 2.0 * smaller(a, 1.0 - a))",
    "lgamma": "log_gamma(a)",
    "digamma": "digamma(a)",
    "angle": "select(3.1415926536 * f32(less(a, 0.0)), a, is_nan(a))",
}
_ONE_FORM = {
    **{name: Rule(code, PROMOTES) for name, code in _FLOAT_FUNCTIONS.items()},
    **{name: Rule(f"{name}(a)", "a") for name in ("floor", "ceil", "trunc", "round")},
    "neg": Rule("-a", "long_neg(a)"),
    "abs": Rule("abs(a)", "long_abs(a)"),
    "sign": Rule("f32(less(0.0, a)) - f32(less(a, 0.0))", "long(select(i32(nonzero(a)), -1, negative(a)))"),
    "signbit": Rule("sign_bit(a)", "negative(a)", tests=True),
    "isnan": Rule("is_nan(a)", "false", tests=True),
    "logical_not": Rule("magnitude(a) == 0u", "!nonzero(a)", tests=True),
    "relu": Rule(ACTIVATIONS["relu"], "long_larger(a, Long())"),
    "silu": Rule(ACTIVATIONS["silu"]),
    "maximum": Rule("larger(a, b)", "long_larger(a, b)"),
    "minimum": Rule("smaller(a, b)", "long_smaller(a, b)"),
    "fmax": Rule("select(select(max(a, b), a, is_nan(b)), b, is_nan(a))", "long_larger(a, b)"),
    "fmin": Rule("select(select(min(a, b), a, is_nan(b)), b, is_nan(a))", "long_smaller(a, b)"),
    "hypot": Rule("hypotenuse(a, b)"),
    "logaddexp": Rule("log_add_exp(a, b)"),
    "floor_divide": Rule("floor_quotient(a, b)", _dividing("long_floor_divide(a, b)")),
    "sigmoid_backward": Rule("a * (1.0 - b) * b"),
    "tanh_backward": Rule("a * (1.0 - b * b)"),
    "silu_backward": Rule("a * sigmoid(b) * (1.0 + b * (1.0 - sigmoid(b)))"),
    **{
        f"logical_{name}": Rule(
            f"(magnitude(a) != 0u) {sign} (magnitude(b) != 0u)", f"nonzero(a) {sign} nonzero(b)", tests=True
        )
        for name, sign in (("and", "&&"), ("or", "||"), ("xor", "!="))
    },
}
_COMPARISONS = {
    "eq": "equal(a, b)",
    "ne": "!equal(a, b)",
    "lt": "less(a, b)",
    "gt": "less(b, a)",
    "le": "at_most(a, b)",
    "ge": "at_most(b, a)",
}
_TENSOR_OR_SCALAR = {
    **{
        name: Rule(code, ("!" if name == "ne" else "") + "long_" + code.lstrip("!"), tests=True)
        for name, code in _COMPARISONS.items()
    },
    **{f"bitwise_{name}": Rule(None, f"a {sign} b") for name, sign in (("and", "&"), ("or", "|"), ("xor", "^"))},
    "mul": Rule("a * b", "long_mul(a, b)"),
    "div": Rule("quotient(a, b)", PROMOTES),
    "copysign": Rule("copy_sign(a, b)", PROMOTES),
    "fmod": Rule("trunc_remainder(a, b)", _dividing("long_add(a, long_neg(long_mul(b, long_trunc_divide(a, b))))")),
    "remainder": Rule(
        "floor_remainder(a, b)", _dividing("long_add(a, long_neg(long_mul(b, long_floor_divide(a, b))))")
    ),
}
for _name, _rule in _ONE_FORM.items():
    define(_name, "default", _plain(_rule))
for _name, _rule in _TENSOR_OR_SCALAR.items():
    define(_name, "Tensor Scalar", _plain(_rule))

_ADD = Rule("a + c * b", "long_add(a, long_mul(c, b))")
_DIVISIONS = {
    None: _TENSOR_OR_SCALAR["div"],
    "floor": _ONE_FORM["floor_divide"],
    "trunc": Rule("trunc(quotient(a, b))", _dividing("long_trunc_divide(a, b)")),
}
_GELU_SLOPES = {
    "none": "normal_cdf(b) + b * 0.3989422804 * exponential(-0.5 * b * b)",
    "tanh": "gelu_gate(b) * (1.0 + b * (1.0 - gelu_gate(b)) * 1.5957691216 * (1.0 + 0.134145 * b * b))",
}
_GELUS = {"none": ACTIVATIONS["gelu"], "tanh": ACTIVATIONS["gelu_tanh"]}
_SIMPLE_POWERS = {  # torch computes these this way.
    2: "a * a",
    3: "a * a * a",
    0.5: _FLOAT_FUNCTIONS["sqrt"],
    -0.5: _FLOAT_FUNCTIONS["rsqrt"],
    -1: _FLOAT_FUNCTIONS["reciprocal"],
    -2: "quotient(1.0, a * a)",
}


def _known(table: dict[Any, Any], key: Any) -> Any:
    if key not in table:
        raise Unsupported
    return table[key]


def _clamp(x: torch.Tensor, min: Any = None, max: Any = None) -> tuple[Any, ...]:
    code, operands, floats = "a", [x], float in (type(min), type(max))
    for bound, function in ((min, "larger"), (max, "smaller")):
        if type(bound) is int and x.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32) and not floats:
            # One beyond the dtype wraps on some versions of torch and saturates on others, so ask the CPU.
            limits, is_floor = torch.iinfo(x.dtype), function == "larger"
            end = torch.tensor(limits.min if is_floor else limits.max, dtype=x.dtype, device="cpu")
            bound = (end.clamp(min=bound) if is_floor else end.clamp(max=bound)).item()
        if bound is not None:
            code = f"{{0}}{function}({code}, {pointwise.NAMES[len(operands)]})"
            operands.append(bound)
    if len(operands) == 1:
        raise Unsupported
    return Rule(code.format(""), code.format("long_")), tuple(operands)


def _power(base: Any, exponent: Any) -> tuple[Any, ...]:
    code = _SIMPLE_POWERS.get(exponent) if isinstance(exponent, int | float) else None
    return Rule(code or "power(a, b)", "long_power(a, b)"), (base, exponent)


def _where(condition: torch.Tensor, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    dtype = promoted((x, y))
    if condition.dtype != torch.bool:
        raise Unsupported
    kind = shader.letter(dtype)
    return pointwise.new(dtype, Formula("select(c, b, a)", f"b{kind}{kind}", kind), condition, x, y)


def _masked_fill_(x: torch.Tensor, mask: torch.Tensor, value: Any) -> torch.Tensor:
    if mask.dtype != torch.bool or (isinstance(value, torch.Tensor) and value.dim()):
        raise Unsupported
    kind = shader.letter(x.dtype)
    if not isinstance(value, torch.Tensor) or value.dtype != x.dtype:  # The CPU refuses a value that overflows.
        value = torch.full((), value.item() if isinstance(value, torch.Tensor) else value, dtype=x.dtype, device="cpu")
    return pointwise.into(x, Formula("select(a, c, b)", f"{kind}b{kind}", kind), x, mask.expand(x.shape), value)


define("add", "Tensor Scalar", lambda a, b, alpha=1: (_ADD, (a, b), alpha))
define("sub", "Tensor Scalar", lambda a, b, alpha=1: (_ADD, (a, b), -alpha))
define("div", "Tensor_mode Scalar_mode", lambda a, b, rounding_mode: (_known(_DIVISIONS, rounding_mode), (a, b)))
define("addcmul", "default", lambda a, b, c, value=1: (Rule("a + d * b * c"), (a, b, c), value))
define("addcdiv", "default", lambda a, b, c, value=1: (Rule("a + quotient(d * b, c)"), (a, b, c), value))
define("lerp", "Scalar Tensor", _plain(Rule("select(b - (b - a) * (1.0 - c), a + c * (b - a), abs(c) < 0.5)")))
define("pow", "Tensor_Scalar Tensor_Tensor", _power)
define("clamp", "default Tensor", _clamp)
define("clamp_min", "default Tensor", _clamp)
define("clamp_max", "default Tensor", lambda x, bound: _clamp(x, None, bound))
for _side, _operator in (("left", "lshift"), ("right", "rshift")):
    _shift = _plain(Rule(None, f"long_shift_{_side}(a, b)"))
    define(f"bitwise_{_side}_shift", "Tensor", _shift)
    define(f"__{_operator}__", "Tensor Scalar", _shift, f"__i{_operator}__")
define("bitwise_not", "default", lambda x: (Rule(None, "a ^ long(1)" if x.dtype == torch.bool else "~a"), (x,)))
define("gelu", "default", lambda x, approximate="none": (Rule(_known(_GELUS, approximate)), (x,)))
define(
    "gelu_backward",
    "default",
    lambda g, x, approximate="none": (Rule(f"a * ({_known(_GELU_SLOPES, approximate)})"), (g, x)),
)
define("threshold_backward", "default", lambda g, x, edge: (Rule("select(a, 0.0, at_most(b, c))"), (g, x), edge))
define("native_dropout_backward", "default", lambda g, kept, scale: (Rule("a * b * c", PROMOTES), (g, kept), scale))
define("hardswish", "default", _plain(Rule("a * smaller(larger(a + 3.0, 0.0), 6.0) / 6.0")))
define(
    "hardtanh_backward",
    "default",
    lambda g, x, low, high: (Rule("select(a, 0.0, at_most(b, c) || at_most(d, b))"), (g, x), low, high),
)
define("leaky_relu", "default", lambda x, slope=0.01: (Rule("select(a * b, a, less(0.0, a))"), (x,), slope))
define(
    "leaky_relu_backward",
    "default",
    lambda g, x, slope, is_result: (Rule("select(a * c, a, less(0.0, b))"), (g, x), slope),
)
define("remainder", "Scalar_Tensor", _plain(_TENSOR_OR_SCALAR["remainder"]))
KERNELS[aten.pow.Scalar] = functools.partial(_run, aten.pow.Scalar, _power, False)
KERNELS[aten.where.self] = _where
KERNELS[aten.masked_fill_.Scalar] = KERNELS[aten.masked_fill_.Tensor] = _masked_fill_
_reciprocal = KERNELS[aten.reciprocal.default]
KERNELS[aten.reciprocal.default] = lambda x: (
    pointwise.new(x.dtype, Formula("double_reciprocal(a)", "r", "r"), x) if x.dtype == torch.float64 else _reciprocal(x)
)
