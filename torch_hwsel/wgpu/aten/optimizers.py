"""The foreach and fused forms of the optimizers' ops, and the gradient scaler's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._torch_private import privateuse
from ..shaders import lists, pointwise
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported
from .dispatch import Optional, aten, kernel

Tensors = list[torch.Tensor]

# The result from `x` and the op's next arguments `a`, `b` and `c`, those arguments' defaults, and the overloads.
_BINARY = "Scalar List ScalarList Tensor"
_FOREACH = {
    "add": ("x + a * b", (None, 1), _BINARY),
    "sub": ("x - a * b", (None, 1), "Scalar List ScalarList"),
    "mul": ("x * a", (None,), _BINARY),
    "div": ("quotient(x, a)", (None,), _BINARY),
    "maximum": ("larger(x, a)", (None,), "Scalar List ScalarList"),
    "addcmul": ("x + c * a * b", (None, None, 1), "Scalar ScalarList"),
    "addcdiv": ("x + quotient(c * a, b)", (None, None, 1), "Scalar ScalarList"),
    "lerp": ("select(a - (a - x) * (1.0 - b), x + b * (a - x), abs(b) < 0.5)", (None, None), "Scalar List ScalarList"),
    "sqrt": ("exact_root(x)", (), "default"),
    "neg": ("-x", (), "default"),
    "zero": ("0.0", (), "default"),
}


def _foreach(op: Any, name: str, in_place: bool, members: Tensors, *args: Any, **kwargs: Any) -> Tensors | None:
    code, defaults, _ = _FOREACH[name]
    given = [*args, *kwargs.values()]
    operands = dict(zip("abc", [*given, *defaults[len(given) :]], strict=False))
    try:
        for value in operands.values():  # torch's own loop knows broadcasting and promotion.
            if isinstance(value, torch.Tensor) and value.dim():
                raise Unsupported
            if isinstance(value, list) and value and isinstance(value[0], torch.Tensor):
                if not members or value[0].dtype != members[0].dtype:
                    raise Unsupported
        if in_place:
            lists.each(f"x = {code};", "x", False, x=members, **operands)
            return None
        results = [torch.empty_like(t) for t in members]
        lists.each(f"y = {code};", "y", False, x=members, y=results, **operands)
        return results
    except Unsupported:
        return privateuse.by_the_cpus_kernel(op, members, *args, **kwargs)


for _name, (_code, _defaults, _overloads) in _FOREACH.items():
    for _in_place in (True,) if _name == "zero" else (True, False):
        for _overload in _overloads.split():
            _op = getattr(getattr(aten, f"_foreach_{_name}_" if _in_place else f"_foreach_{_name}"), _overload)
            kernel(_op, planned=False)(functools.partial(_foreach, _op, _name, _in_place))


def _step(code: str, writes: str, grad_scale: Optional, found_inf: Optional, **operands: Any) -> None:
    """One fused step. It sees `slope`: the gradient, unscaled, and negated for `maximize`."""
    if not operands["param"]:
        return
    code = f"let slope = grad * direction; {code}"
    if grad_scale is not None:
        code, writes, operands["scale"] = f"grad /= scale; {code}", f"{writes} grad", grad_scale
    if found_inf is not None:
        code, operands["found"] = f"if found != 1.0 {{ {code} }}", found_inf
    operands = {name: v.item() if isinstance(v, torch.Tensor) and v.is_cpu else v for name, v in operands.items()}
    try:
        return lists.each(code, writes, **operands)
    except Unsupported:
        pass
    packed = {name: [t.contiguous() for t in v] for name, v in operands.items() if isinstance(v, list)}
    lists.each(code, writes, **operands | packed)
    for name in writes.split():
        for target, result in zip(operands[name], packed[name], strict=True):
            target.copy_(result)


def _adam(
    decoupled: bool,
    params: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Optional = None,
    found_inf: Optional = None,
) -> None:
    code = "let g = slope; param -= lr * decay * param;" if decoupled else "let g = slope + decay * param;"
    # The betas come as their distances from 1, which float32 holds far better.
    code += f"""mean += fade1 * (g - mean); square += fade2 * (g * g - square);
      {("peak = larger(peak, square);" if amsgrad else "")}
      let first_bias = -exp_minus_one(steps * log_one_plus(-fade1));
      let second_bias = -exp_minus_one(steps * log_one_plus(-fade2));
      param -= lr / first_bias * mean / (root({"peak" if amsgrad else "square"} / second_bias) + eps);"""
    _step(
        code,
        "param mean square" + (" peak" if amsgrad else ""),
        grad_scale,
        found_inf,
        param=params,
        grad=grads,
        mean=means,
        square=squares,
        **({"peak": peaks} if amsgrad else {}),
        steps=steps,
        lr=lr,
        fade1=1 - beta1,
        fade2=1 - beta2,
        decay=weight_decay,
        eps=eps,
        direction=-1 if maximize else 1,
    )


kernel(aten._fused_adam_.default, aten._fused_adam_.tensor_lr, planned=False)(functools.partial(_adam, False))
kernel(aten._fused_adamw_.default, aten._fused_adamw_.tensor_lr, planned=False)(functools.partial(_adam, True))


@kernel(aten._fused_sgd_.default, aten._fused_sgd_.tensor_lr, planned=False)
def sgd(
    params: Tensors,
    grads: Tensors,
    velocities: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Optional = None,
    found_inf: Optional = None,
) -> None:
    code = "var g = slope + decay * param;"
    if velocities:
        if is_first_step:  # torch leaves them uninitialised, and the scaler may skip this step.
            aten._foreach_zero_(velocities)
        code += f"velocity = {'g' if is_first_step else 'momentum * velocity + kept * g'};"
        code += f"g = {'g + momentum * velocity' if nesterov else 'velocity'};"
    _step(
        f"{code} param -= lr * g;",
        "param" + (" velocity" if velocities else ""),
        grad_scale,
        found_inf,
        param=params,
        grad=grads,
        **({"velocity": velocities} if velocities else {}),
        lr=lr,
        decay=weight_decay,
        momentum=momentum,
        kept=1 - dampening,
        direction=-1 if maximize else 1,
    )


@kernel(aten._amp_foreach_non_finite_check_and_unscale_.default)
def check_and_unscale(grads: Sequence[torch.Tensor], found_inf: torch.Tensor, inverse: torch.Tensor) -> None:
    if not all(grad.is_floating_point() for grad in grads) or found_inf.numel() != 1 or inverse.numel() != 1:
        raise Unsupported
    for grad in grads:
        flag = Formula("if !is_finite(a) { write(0, 1.0); }", "f", "f", scatters="set")
        pointwise.into(found_inf, flag, grad, over=grad.shape)
    aten._foreach_mul_.Tensor(list(grads), inverse.view(()))


@kernel(aten._amp_update_scale_.default)
def update_scale(
    scale: torch.Tensor, streak: torch.Tensor, found_inf: torch.Tensor, growth: float, backoff: float, interval: int
) -> torch.Tensor:
    grows = "i32(b.x) + 1 == i32(f.x) && is_finite(a * d)"
    formula = Formula(f"select(select(a, a * d, {grows}), a * e, c)", "fibffi", "f")
    pointwise.into(scale, formula, scale, streak.view(()), found_inf.view(()), growth, backoff, interval)
    formula = Formula("long(select(i32(a.x) + 1, 0, b || a.x + 1u == c.x))", "ibi", "i")
    pointwise.into(streak, formula, streak, found_inf.view(()), interval)
    return scale
