"""relu, sigmoid and tanh, and the activations that layers take by name."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.nn.functional as F

from .._dispatch.op import Context, Gradients
from .._dispatch.pointwise import Pointwise
from .._dispatch.registry import register

FORWARD: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}

# The backward of these reads their input. That of the others reads their output.
NEEDS_INPUT = frozenset({"gelu", "gelu_tanh", "silu"})


def _silu_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    gate = torch.sigmoid(x)  # aten.silu_backward has no derivative.
    return grad * gate * (1 + x * (1 - gate))


BACKWARD: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "relu": lambda grad, y: torch.ops.aten.threshold_backward(grad, y, 0),
    "sigmoid": lambda grad, y: torch.ops.aten.sigmoid_backward(grad, y),
    "tanh": lambda grad, y: torch.ops.aten.tanh_backward(grad, y),
    "gelu": lambda grad, x: torch.ops.aten.gelu_backward(grad, x),
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": _silu_backward,
}


def canonical(name: str, asker: str) -> str:
    """`name` as the tables spell it. Case and surrounding space do not count, and `-` equals `_`."""
    spelt = name.strip().lower().replace("-", "_") if isinstance(name, str) else None
    if spelt not in FORWARD:
        raise ValueError(f"{asker}: unknown activation {name!r}. Use one of {', '.join(FORWARD)}")
    return spelt


@dataclasses.dataclass(eq=False, repr=False)
class Activation(Pointwise):
    """The activation that has the op's name."""

    x: torch.Tensor

    def reference(self) -> torch.Tensor:
        return FORWARD[self.name](self.x)

    def formula(self) -> Any:
        from hwsel_kernels.blocks import formulas

        return formulas.activation(self.name, self.x.itemsize)

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        return [0]

    def backward(self, ctx: Context) -> Gradients:
        return {"x": ctx.run(ActivationBackward(ctx.grads[0], ctx.results[0], self.name))}


@register("relu(Tensor x) -> Tensor")
class Relu(Activation):
    pass


@register("sigmoid(Tensor x) -> Tensor")
class Sigmoid(Activation):
    pass


@register("tanh(Tensor x) -> Tensor")
class Tanh(Activation):
    pass


@register("_activation_backward(Tensor grad, Tensor saved, str activation) -> Tensor")
class ActivationBackward(Pointwise):
    grad: torch.Tensor
    saved: torch.Tensor  # the activation's input if it `NEEDS_INPUT`, or else its output
    activation: str

    has_backward = False

    def reference(self) -> torch.Tensor:
        return BACKWARD[self.activation](self.grad, self.saved)

    def formula(self) -> Any:
        from hwsel_kernels.blocks import formulas

        return formulas.activation_backward(self.activation, self.grad.itemsize)
