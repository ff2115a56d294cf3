"""What linear and conv2d share: a bias and an activation, fused into the product's kernel."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch

from . import activations
from .op import Gradients, Op

if TYPE_CHECKING:
    from hwsel_kernels.blocks.epilogue import Epilogue, Plan


class Layer(Op):
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    activation: str

    autocasts = True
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

    def gradients(self, needs: frozenset[str], grad: torch.Tensor) -> Gradients:
        """From the gradient of the activation's input."""
        raise NotImplementedError

    def canonical_activation(self) -> str:
        return activations.canonical(self.activation, f"hwsel.{self.name}")

    def epilogue(self) -> "Epilogue":
        from hwsel_kernels.blocks.epilogue import Epilogue

        stride = None if self.bias is None else self.bias.stride(0) if self.bias.numel() > 1 else 0
        return Epilogue(stride, self.canonical_activation(), self.keeps_input)

    def twin(self) -> Any:
        before = self.before_activation()
        after = activations.FORWARD[self.canonical_activation()](before)
        return (after, before) if self.keeps_input else after

    def run(self, plan: "Plan") -> Any:
        results = plan(self.x, self.weight, self.bias)
        return results if self.keeps_input else results[0]

    def allocate(self) -> Any:
        return (self.new_result(), self.new_result()) if self.keeps_input else self.new_result()

    def forward(self, ctx: Any) -> torch.Tensor:
        activation = self.canonical_activation()
        if activation in activations.NEEDS_INPUT:
            out, saved = self.keeping_input().call()
        else:
            out = self.call()
            saved = None if activation == "none" else out
        self.save(ctx, saved)
        return out

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor) -> Gradients:
        layer, (saved,) = cls.restore(ctx)
        activation = layer.canonical_activation()
        if activation in activations.NEEDS_INPUT and torch.is_grad_enabled():
            saved = layer.replace(activation="none").call()  # a second derivative needs its graph
        if saved is not None:
            grad = activations.ActivationBackward(grad, saved, activation).call()
        return layer.gradients(ctx.needs, grad)
