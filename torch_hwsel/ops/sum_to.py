"""The backward of broadcasting."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from .op import Op
from .registry import register

if TYPE_CHECKING:
    from hwsel_kernels import reduce


def sum_to(grad: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The gradient of a tensor of `shape` that was broadcast to `grad`'s."""
    return grad if grad.shape == tuple(shape) else SumTo(grad, shape).call()


@register("_sum_to(Tensor x, SymInt[] shape) -> Tensor")
class SumTo(Op):
    x: torch.Tensor
    shape: Sequence[int]

    has_backward = False

    def twin(self) -> torch.Tensor:
        return self.x.sum_to_size(self.shape)

    def plan(self) -> "reduce.Plan":
        from hwsel_kernels import reduce

        return reduce.plan(self.x, self.shape, self.x.dtype)

    def run(self, plan: "reduce.Plan") -> torch.Tensor:
        return plan(self.x)

    def allocate(self) -> torch.Tensor:
        return self.x.new_empty(self.shape)
