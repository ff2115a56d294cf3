"""What linear and conv2d share: a bias and an activation, fused into the product's kernel.

Their arguments are (x, weight, bias, ..., activation).
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from . import activations
from .op import Op, Plan
from .pointwise import ACTIVATION_BACKWARD
from .toolchain import kernels


class Layer(Op):
    autocasts = True

    allows_tf32: Callable[[], bool]

    plan_fused: Callable[..., Plan]
    """From the epilogue and the arguments, `run(x, weight, bias)`, which returns a tuple."""

    gradients: Callable[..., tuple[torch.Tensor | None, ...]]
    """From the needed gradients, that of the activation's input and the arguments, the first three's."""

    def __init__(self, name: str, parameters: str) -> None:
        super().__init__(name, f"({parameters}) -> Tensor")
        self._keeping = _KeepingInput(self, parameters)

    def activation(self, name: str) -> str:
        return activations.canonical(name, f"hwsel.{self.name}")

    def key(self, *args: Any) -> Hashable:
        return super().key(*args), self.allows_tf32()

    def planned(self, args: tuple[Any, ...], keep_input: bool) -> Plan:
        bias = args[2]
        stride = None if bias is None else bias.stride(0) if bias.numel() > 1 else 0
        return self.plan_fused(kernels("epilogue").Epilogue(stride, self.activation(args[-1]), keep_input), *args)

    def plan(self, *args: Any) -> Plan:
        run = self.planned(args, keep_input=False)
        return lambda x, weight, bias, *settings: run(x, weight, bias)[0]

    def forward(self, ctx: Any, *args: Any) -> torch.Tensor:
        ctx.settings, ctx.activation = args[3:-1], self.activation(args[-1])
        if ctx.activation in activations.NEEDS_INPUT:
            out, saved = self._keeping.call(*args)
        else:
            out = self.call(*args)
            saved = None if ctx.activation == "none" else out
        ctx.save_for_backward(*args[:3], saved)
        return out

    def backward(self, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        *tensors, saved = ctx.saved_tensors
        if ctx.activation in activations.NEEDS_INPUT and torch.is_grad_enabled():
            saved = self.call(*tensors, *ctx.settings, "none")  # a second derivative needs its graph
        if saved is not None:
            grad = ACTIVATION_BACKWARD.call(grad, saved, ctx.activation)
        return self.gradients(ctx.needs_input_grad[:3], grad, *tensors, *ctx.settings)


class _KeepingInput(Op):
    """A layer that also returns its activation's input."""

    has_backward = False

    def __init__(self, layer: Layer, parameters: str) -> None:
        self._layer = layer
        super().__init__(f"_{layer.name}_keeping_input", f"({parameters}) -> (Tensor, Tensor)")

    def defaults(self) -> tuple[Any, ...]:
        return self._layer.defaults()

    def twin(self, *args: Any) -> tuple[torch.Tensor, torch.Tensor]:
        before = self._layer.twin(*args[:-1], "none")
        return activations.FORWARD[self._layer.activation(args[-1])](before), before

    def key(self, *args: Any) -> Hashable:
        return self._layer.key(*args)

    def allocate(self, *args: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self._layer.allocate(*args), self._layer.allocate(*args)

    def plan(self, *args: Any) -> Plan:
        run = self._layer.planned(args, keep_input=True)
        return lambda x, weight, bias, *settings: run(x, weight, bias)
