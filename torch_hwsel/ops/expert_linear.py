"""The linear layers of a mixture of experts, for `hw.compile`: each row is multiplied by its own expert's weight."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from hwsel_kernels.runtime.builder import Builder

from .._dispatch.composite import Composite, StageBackward
from .._dispatch.op import Context, Gradients, Op
from .._dispatch.registry import register
from .._dispatch.toolchain import covers, multiplies


def has_kernel(weight: torch.Tensor) -> bool:
    return covers(weight) and multiplies(weight.device)


@register("_expert_linear(Tensor input, Tensor weight, Tensor experts) -> Tensor")
class ExpertLinear(Composite):
    """`weight` is [experts, out, in], and `experts` has an index for each row. One that is too large gives zeros."""

    input: torch.Tensor
    weight: torch.Tensor
    experts: torch.Tensor

    def expands(self) -> bool:
        return True

    def expand(self) -> torch.Tensor:
        count, (experts, order) = len(self.weight), self.experts.flatten().sort(stable=True)
        numbers = torch.arange(count + 2, device=order.device)
        bounds = torch.searchsorted(experts.clamp(max=count), numbers, out_int32=True)
        rows = SortedLinear(self.input.flatten(0, -2), self.weight, order, bounds).call()
        return rows.view(*self.experts.shape, -1)

    reference = expand


@dataclasses.dataclass(eq=False, repr=False)
class _Sorted(Op):
    """`hwsel_kernels/experts.py` explains the order and the bounds."""

    x: torch.Tensor
    other: torch.Tensor
    order: torch.Tensor
    bounds: torch.Tensor

    always_own_backward = True

    def covered(self) -> bool:
        return has_kernel(self.other)

    def rows(self) -> Iterator[torch.Tensor]:
        """Each expert's."""
        return (self.order[start:end] for start, end in itertools.pairwise(self.bounds[:-1].tolist()))


_ARGUMENTS = "(Tensor x, Tensor other, Tensor order, Tensor bounds) -> Tensor"


@register(f"_sorted_linear{_ARGUMENTS}")
class SortedLinear(_Sorted):
    """`other` is the weight."""

    def reference(self) -> torch.Tensor:
        out = self.allocate().zero_()
        with torch.autocast(self.x.device.type, enabled=False):
            for rows, weight in zip(self.rows(), self.other, strict=True):
                out[rows] = self.x[rows] @ weight.T
        return out

    def plan(self, builder: Builder) -> Any:
        from hwsel_kernels import experts

        return experts.plan(builder, self.x, self.other, self.order, self.bounds)

    def allocate(self) -> torch.Tensor:
        return self.x.new_empty(self.x.shape[0], self.other.shape[1])

    def backward(self, ctx: Context) -> Gradients:
        calls = {"x": self.replace(x=ctx.grads[0], other=self.other.mT)}
        calls["other"] = SortedLinearWeightGradient(self.x, ctx.grads[0], self.order, self.bounds)  # type: ignore[assignment]
        return {name: ctx.run(calls[name]) for name in sorted(ctx.needs)}


@register(f"_sorted_linear_weight_gradient{_ARGUMENTS}")
class SortedLinearWeightGradient(_Sorted, StageBackward):
    """`other` is the result's gradient."""

    def reference(self) -> torch.Tensor:
        with torch.autocast(self.x.device.type, enabled=False):
            return torch.stack([self.other[rows].T @ self.x[rows] for rows in self.rows()])

    def plan(self, builder: Builder) -> Any:
        from hwsel_kernels import experts

        return experts.plan_weight_gradient(builder, self.other, self.x, self.order, self.bounds)

    def allocate(self) -> torch.Tensor:
        return self.x.new_empty(self.bounds.shape[0] - 2, self.other.shape[1], self.x.shape[1])
