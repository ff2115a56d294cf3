"""The backward of a layer's activation and of its bias, in one pass over the gradient."""

from collections.abc import Callable, Sequence

import torch

from .activations import ActivationBackward
from .op import Op
from .registry import register

_Plan = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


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

    def twin(self) -> tuple[torch.Tensor, torch.Tensor]:
        inner = self.first().twin()
        return inner, inner.sum_to_size(self.shape).clone()  # which may have had nothing to sum

    def allocate(self) -> tuple[torch.Tensor, torch.Tensor]:
        inner = self.first().allocate()
        return inner, inner.new_empty(self.shape)

    def plan(self) -> _Plan:
        from hwsel_kernels import reduce
        from hwsel_kernels.runtime.launch import allocator

        like = self.first().allocate()
        if not like.stride() == self.grad.stride() == self.saved.stride():
            first, second = self.first().plan(), reduce.plan(like, self.shape, like.dtype)
            return lambda grad, saved: (inner := first(grad, saved), second(inner))
        both = reduce.plan(like, self.shape, like.dtype, self.first().formula())
        new = allocator(like.device, like.shape, like.dtype, like.stride())
        return lambda grad, saved: (inner := new(), both(grad, saved, inner))

    def run(self, plan: _Plan) -> tuple[torch.Tensor, torch.Tensor]:
        return plan(self.grad, self.saved)
