"""The backward of broadcasting."""

from collections.abc import Sequence

import torch

from hwsel_kernels.runtime.builder import Builder

from .._dispatch.op import Context, Op
from .._dispatch.registry import register


def sum_to(ctx: Context, grad: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """The gradient of a tensor of `shape` that was broadcast to `grad`'s."""
    return grad if grad.shape == tuple(shape) else ctx.run(SumTo(grad, shape))


@register("_sum_to(Tensor x, SymInt[] shape) -> Tensor")
class SumTo(Op):
    x: torch.Tensor
    shape: Sequence[int]

    has_backward = False

    def reference(self) -> torch.Tensor:
        return self.x.sum_to_size(self.shape)

    def plan(self, builder: Builder) -> torch.Tensor:
        from hwsel_kernels import reduce

        return reduce.plan(builder, self.x, self.shape, self.x.dtype)

    def allocate(self) -> torch.Tensor:
        return self.x.new_empty(self.shape)
