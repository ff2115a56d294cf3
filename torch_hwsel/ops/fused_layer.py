"""What linear and conv2d share: a bias and an activation, fused into the matmul's kernel."""

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from hwsel_kernels.runtime.builder import Builder

from .._dispatch import bridge
from .._dispatch.op import Context, Gradients, Op
from . import activations
from .activation_and_bias_backward import ActivationAndBiasBackward
from .sum_to import sum_to

if TYPE_CHECKING:
    from hwsel_kernels.blocks.epilogue import Epilogue, Results


def _as_vector(summed: torch.Tensor) -> torch.Tensor:
    return summed if summed.dim() == 1 else summed.reshape(summed.shape[0])


class Layer(Op):
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    activation: str

    autocasts = True
    # True for a layer's second op, which also returns the activation's input.
    keeps_input: ClassVar[bool] = False

    def before_activation(self) -> torch.Tensor:
        """The matmul and the bias, in ATen."""
        raise NotImplementedError

    def new_result(self) -> torch.Tensor:
        raise NotImplementedError

    def keeping_input(self) -> "Layer":
        """This call, of the op that `keeps_input`."""
        raise NotImplementedError

    def bias_shape(self, result: torch.Tensor) -> Sequence[int]:
        """That of a bias with a value for each output, as it is broadcast to the result."""
        raise NotImplementedError

    def plan_results(self, builder: Builder) -> "Results":
        raise NotImplementedError

    def saved_arguments(self, needs: frozenset[str]) -> list[str]:
        """None of those that torch's own op leaves a program free to change."""
        return ["x", "weight"]

    def gradients(self, ctx: Context, grad: torch.Tensor) -> Gradients:
        """Of x and the weight, from the gradient of the activation's input."""
        raise NotImplementedError

    def canonical_activation(self) -> str:
        return activations.canonical(self.activation, f"hwsel.{self.name}")

    def epilogue(self) -> "Epilogue":
        from hwsel_kernels.blocks.epilogue import Epilogue

        stride = None if self.bias is None else self.bias.stride(0) if self.bias.numel() > 1 else 0
        return Epilogue(stride, self.canonical_activation(), self.keeps_input)

    def reference(self) -> Any:
        activation = self.canonical_activation()
        if activation != "none" and bridge.holds(self.x) and (fused := bridge.fused(self, activation)) is not None:
            return fused
        before = self.before_activation()
        after = activations.FORWARD[activation](before)
        return (after, before) if self.keeps_input else after

    def allocate(self) -> Any:
        return (self.new_result(), self.new_result()) if self.keeps_input else self.new_result()

    def plan(self, builder: Builder) -> Any:
        results = self.plan_results(builder)
        return results if self.keeps_input else results[0]

    def for_training(self) -> Op:
        """An activation's input is a second result of the node, so that a second derivative can go through it."""
        return self.keeping_input() if self.canonical_activation() in activations.NEEDS_INPUT else self

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        if self.canonical_activation() == "none":
            return self.saved_arguments(needs)
        return *self.saved_arguments(needs), 1 if self.keeps_input else 0

    def backward(self, ctx: Context) -> Gradients:
        """Autograd sums the bias's gradient further if the bias is one value."""
        activation, saved, of_bias = self.canonical_activation(), ctx.results[-1], "bias" in ctx.needs
        # A second derivative may send a gradient straight to the activation's input.
        grad, of_input = ctx.grads if self.keeps_input else (ctx.grads[0], None)
        if grad is not None and saved is not None:
            if of_bias and of_input is None:
                grad, summed = ctx.run(ActivationAndBiasBackward(grad, saved, activation, self.bias_shape(grad)))
                return self.gradients(ctx, grad) | {"bias": _as_vector(summed)}
            grad = ctx.run(activations.ActivationBackward(grad, saved, activation))
        grad = functools.reduce(torch.add, [t for t in (grad, of_input) if t is not None])
        bias = _as_vector(sum_to(ctx, grad, self.bias_shape(grad))) if of_bias else None
        return self.gradients(ctx, grad) | {"bias": bias}
