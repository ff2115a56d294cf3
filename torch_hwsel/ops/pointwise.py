"""add, mul, relu, sigmoid and tanh, and the pieces that their backward passes are made of."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from . import activations, batching
from .op import Op, Plan
from .toolchain import covers, kernels


def broadcastable(a: Sequence[int], b: Sequence[int]) -> bool:
    return all(x == y or x == 1 or y == 1 for x, y in zip(reversed(a), reversed(b), strict=False))


class Pointwise(Op):
    """An op that is one formula of `hwsel_kernels.formulas`, over its tensor arguments."""

    def formula(self, *args: Any) -> str:
        return self.name

    def allocate(self, *args: Any) -> torch.Tensor:
        shape, strides, dtype = kernels("layout").pointwise_result(*_tensors(args))
        return args[0].new_empty_strided(shape, strides, dtype=dtype)

    def plan(self, *args: Any) -> Plan:
        formula = getattr(kernels("formulas"), self.formula(*args))
        return kernels("pointwise").plan(formula, *_tensors(args))

    def batch(self, size: int, dims: tuple[int | None, ...], *args: Any) -> torch.Tensor:
        tensors = list(zip(_tensors(args), dims, strict=False))
        full_rank = max(batching.rank(*pair) for pair in tensors)
        moved = [batching.in_front(*pair, full_rank) for pair in tensors]
        return self.call(*moved, *args[len(moved) :])


def _tensors(args: tuple[Any, ...]) -> list[torch.Tensor]:
    return [a for a in args if isinstance(a, torch.Tensor)]


class Binary(Pointwise):
    def check(self, a: torch.Tensor, b: torch.Tensor, *rest: Any) -> None:
        if not broadcastable(a.shape, b.shape):
            raise self.error(f"shapes {tuple(a.shape)} and {tuple(b.shape)} do not broadcast")
        if a.device != b.device and not any(t.dim() == 0 and t.is_cpu for t in (a, b)):
            self.check_alike(a=a, b=b)


class Add(Binary):
    def twin(self, a: torch.Tensor, b: torch.Tensor, alpha: Any = 1) -> torch.Tensor:
        return torch.add(a, b, alpha=alpha)

    def call(self, *args: Any) -> torch.Tensor:
        return self.overload(*args[:2], alpha=args[2])

    def key(self, a: torch.Tensor, b: torch.Tensor, alpha: Any) -> Any:
        return a.shape, a.stride(), a.dtype, a.device, b.shape, b.stride(), b.dtype, b.device, type(alpha)

    def covered(self, *args: Any) -> bool:
        return not isinstance(args[2], bool | complex) and covers(*args[:2])

    def forward(self, ctx: Any, *args: Any) -> torch.Tensor:
        a, b, ctx.alpha = args
        ctx.shapes = a.shape, b.shape
        return self.call(*args)

    def backward(self, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_a = sum_to(grad, ctx.shapes[0]) if ctx.needs_input_grad[0] else None
        grad_b = sum_to(grad, ctx.shapes[1]) if ctx.needs_input_grad[1] else None
        if grad_b is not None and ctx.alpha != 1:
            grad_b = SCALE.call(grad_b, ctx.alpha)
        return grad_a, grad_b


class Mul(Binary):
    def twin(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.mul(a, b)

    def forward(self, ctx: Any, *args: Any) -> torch.Tensor:
        save_for_product(ctx, *args)
        return self.call(*args)

    def backward(self, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return tuple(
            None if other is None else sum_to(self.call(grad, other), shape)
            for other, shape in zip(reversed(ctx.saved_tensors), ctx.shapes, strict=True)
        )


def save_for_product(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> None:
    """Keep each factor only if the other's gradient needs it, as torch does."""
    ctx.shapes = a.shape, b.shape
    ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)


class Activation(Pointwise):
    def __init__(self, name: str) -> None:
        super().__init__(name, "(Tensor x) -> Tensor")

    def twin(self, x: torch.Tensor) -> torch.Tensor:
        return activations.FORWARD[self.name](x)

    def forward(self, ctx: Any, *args: Any) -> torch.Tensor:
        y = self.call(*args)
        ctx.save_for_backward(y)
        return y

    def backward(self, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (ACTIVATION_BACKWARD.call(grad, *ctx.saved_tensors, self.name),)


class ActivationBackward(Pointwise):
    has_backward = False

    def twin(self, grad: torch.Tensor, saved: torch.Tensor, activation: str) -> torch.Tensor:
        return activations.BACKWARD[activation](grad, saved)

    def formula(self, *args: Any) -> str:
        return f"{args[2]}_backward"

    def plan(self, *args: Any) -> Plan:
        run = super().plan(*args)
        return lambda grad, saved, activation: run(grad, saved)


class Scale(Pointwise):
    has_backward = False

    def twin(self, x: torch.Tensor, factor: Any) -> torch.Tensor:
        return x * factor

    def formula(self, *args: Any) -> str:
        return "mul"

    def key(self, *args: Any) -> Hashable:
        return super().key(args[0])

    def plan(self, *args: Any) -> Plan:
        run = super().plan(*args)
        return lambda x, factor: run(x, None, factor)


class SumTo(Op):
    has_backward = False

    def twin(self, x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return x.sum_to_size(shape)

    def allocate(self, x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return x.new_empty(shape)

    def plan(self, x: torch.Tensor, shape: Sequence[int]) -> Plan:
        run = kernels("reduce").plan(x, shape, x.dtype)
        return lambda x, shape: run(x)


def sum_to(grad: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The gradient of a tensor of `shape` that was broadcast to `grad`'s."""
    return grad if grad.shape == tuple(shape) else SUM_TO.call(grad, shape)


Add("add", "(Tensor a, Tensor b, *, Scalar alpha=1) -> Tensor")
Mul("mul", "(Tensor a, Tensor b) -> Tensor")
Activation("relu")
Activation("sigmoid")
Activation("tanh")
ACTIVATION_BACKWARD = ActivationBackward(
    "_activation_backward", "(Tensor grad, Tensor saved, str activation) -> Tensor"
)
SCALE = Scale("_scale", "(Tensor x, Scalar factor) -> Tensor")
SUM_TO = SumTo("_sum_to", "(Tensor x, SymInt[] shape) -> Tensor")
