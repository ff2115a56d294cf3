"""What linear and conv2d share: a bias and an activation, fused into the product's kernel."""

import functools
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from . import activations, bridge, front, registry
from .activation_and_bias import ActivationAndBiasBackward
from .op import Gradients, Op
from .sum_to import sum_to

if TYPE_CHECKING:
    from hwsel_kernels.blocks.epilogue import Epilogue, Plan


def _as_vector(summed: torch.Tensor) -> torch.Tensor:
    return summed if summed.dim() == 1 else summed.reshape(summed.shape[0])


class Layer(Op):
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    activation: str

    autocasts = repeats = True
    # True for a layer's second op, which also returns the activation's input.
    keeps_input: ClassVar[bool] = False

    def before_activation(self) -> torch.Tensor:
        """The product and the bias, in ATen."""
        raise NotImplementedError

    def new_result(self) -> torch.Tensor:
        raise NotImplementedError

    def keeping_input(self) -> "Layer":
        """This call, of the op that `keeps_input`."""
        raise NotImplementedError

    def bias_shape(self, result: torch.Tensor) -> Sequence[int]:
        """That of a bias with a value for each output, as it is broadcast to the result."""
        raise NotImplementedError

    def for_backward(self, needs: frozenset[str]) -> "Layer":
        """This call, without the tensors that torch's own op leaves a program free to change."""
        return self.replace(bias=None)

    def gradients(self, needs: frozenset[str], grad: torch.Tensor) -> Gradients:
        """Of x and the weight, from the gradient of the activation's input."""
        raise NotImplementedError

    def differentiates_in_aten(self) -> bool:
        """Whether `gradients` is one call of ATen's convolution_backward, which front.cpp then makes itself."""
        return False

    def canonical_activation(self) -> str:
        return activations.canonical(self.activation, f"hwsel.{self.name}")

    def epilogue(self) -> "Epilogue":
        from hwsel_kernels.blocks.epilogue import Epilogue

        stride = None if self.bias is None else self.bias.stride(0) if self.bias.numel() > 1 else 0
        return Epilogue(stride, self.canonical_activation(), self.keeps_input)

    def twin(self) -> Any:
        activation = self.canonical_activation()
        if activation != "none" and bridge.holds(self.x) and (fused := bridge.fused(self, activation)) is not None:
            return fused
        before = self.before_activation()
        after = activations.FORWARD[activation](before)
        return (after, before) if self.keeps_input else after

    def run(self, plan: "Plan") -> Any:
        results = plan(self.x, self.weight, self.bias)
        return results if self.keeps_input else results[0]

    def allocate(self) -> Any:
        return (self.new_result(), self.new_result()) if self.keeps_input else self.new_result()

    def forward(self, ctx: Any) -> Any:
        """An activation's input is a second result of the node, so that a second derivative can go through it."""
        activation = self.canonical_activation()
        if activation in activations.NEEDS_INPUT:
            results = _, saved = self.keeping_input().call()
        else:
            results = self.call()
            saved = None if activation == "none" else results
        ctx.set_materialize_grads(False)
        self.for_backward(ctx.needs).save(ctx, saved)
        return results

    def from_node(self, results: Any) -> torch.Tensor:
        return results[0] if isinstance(results, tuple) else results

    def tell_front(self) -> None:
        activation = self.canonical_activation()
        if not self.has_backward:
            return super().tell_front()
        front.answer_with_node(f"hwsel::{self.name}", (activation != "none") + (activation in activations.NEEDS_INPUT))

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor | None, of_input: torch.Tensor | None = None) -> Gradients:
        if grad is None and of_input is None:
            return {}
        layer, (saved,) = cls.restore(ctx)
        inner, bias = layer.through_epilogue(grad, of_input, saved, "bias" in ctx.needs)
        return layer.gradients(ctx.needs, inner) | {"bias": bias}

    def through_epilogue(
        self, grad: torch.Tensor | None, of_input: torch.Tensor | None, saved: torch.Tensor | None, of_bias: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The gradients of the activation's input, and of the bias. Autograd sums the latter if the bias is one value.

        `grad` is the result's, and `of_input` what a second derivative has sent straight to the activation's input.
        """
        activation = self.canonical_activation()
        if grad is not None and saved is not None:
            if of_bias and of_input is None:
                grad, summed = ActivationAndBiasBackward(grad, saved, activation, self.bias_shape(grad)).call()
                return grad, _as_vector(summed)
            grad = activations.ActivationBackward(grad, saved, activation).call()
        inner = functools.reduce(torch.add, [t for t in (grad, of_input) if t is not None])
        return inner, _as_vector(sum_to(inner, self.bias_shape(inner))) if of_bias else None

    @classmethod
    def define_gradients(cls, arguments: str) -> None:
        """The backward of front.cpp's node. Its last result, if any, is the gradient that ATen is to go on from."""

        def gradients(
            grad: torch.Tensor,
            of_input: torch.Tensor | None,
            saved: torch.Tensor | None,
            wanted: list[bool],
            *args: Any,
        ) -> Any:
            layer, needs = cls(*args), frozenset(itertools.compress(cls.tensor_names, wanted))
            inner, bias = layer.through_epilogue(grad, of_input, saved, "bias" in needs)
            if layer.differentiates_in_aten() and needs - {"bias"}:
                return None, None, bias, inner
            found = layer.gradients(needs, inner)
            return found.get("x"), found.get("weight"), bias, None

        first = "Tensor grad, Tensor? of_input, Tensor? saved, bool[] wanted"
        results = "Tensor?, Tensor?, Tensor?, Tensor?"
        schema = f"_{cls.name}_gradients({first}, {arguments.replace('Tensor ', 'Tensor? ')}) -> ({results})"
        registry.define_for_front(schema, gradients)
