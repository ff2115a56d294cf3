"""The backward of a layer's activation and of its bias, in one pass over the gradient."""

from collections.abc import Sequence

import torch

from hwsel_kernels.runtime import layout
from hwsel_kernels.runtime.builder import Builder

from .._dispatch.op import Op
from .._dispatch.registry import register
from .activations import ActivationBackward


@register(
    "_activation_and_bias_backward(Tensor grad, Tensor saved, str activation, SymInt[] shape) -> (Tensor, Tensor)"
)
class ActivationAndBiasBackward(Op):
    """The gradient of the activation's input, and that summed down to `shape`."""

    grad: torch.Tensor
    saved: torch.Tensor
    activation: str
    shape: Sequence[int]

    has_backward = False

    def first(self) -> ActivationBackward:
        return ActivationBackward(self.grad, self.saved, self.activation)

    def reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        inner = self.first().reference()
        return inner, inner.sum_to_size(self.shape).clone()  # The sum may have returned its input.

    def allocate(self) -> tuple[torch.Tensor, torch.Tensor]:
        inner = self.first().allocate()
        return inner, inner.new_empty(self.shape)

    def plan(self, builder: Builder) -> tuple[torch.Tensor, torch.Tensor]:
        from hwsel_kernels import reduce

        shape, strides, dtype = layout.pointwise_result(self.grad, self.saved)
        if not strides == self.grad.stride() == self.saved.stride():
            inner = self.first().plan(builder)
            return inner, reduce.plan(builder, inner, self.shape, dtype)
        inner = builder.empty(shape, dtype, strides)
        return inner, reduce.plan(builder, self.grad, self.shape, dtype, self.first().formula(), self.saved, inner)
