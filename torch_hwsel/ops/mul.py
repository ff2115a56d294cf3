"""mul."""

from collections.abc import Collection
from typing import Any

import torch

from .._dispatch.op import Context, Gradients
from .._dispatch.pointwise import Pointwise
from .._dispatch.registry import register
from .sum_to import sum_to


def factors_for(needs: frozenset[str]) -> list[str]:
    """Each of the factors `a` and `b` is saved only for the other's gradient, as in torch."""
    return [other for name, other in (("a", "b"), ("b", "a")) if name in needs]


@register("mul(Tensor a, Tensor b) -> Tensor")
class Mul(Pointwise):
    a: torch.Tensor
    b: torch.Tensor

    def reference(self) -> torch.Tensor:
        return torch.mul(self.a, self.b)

    def formula(self) -> Any:
        from hwsel_kernels.blocks import formulas

        return formulas.mul

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        return factors_for(needs)

    def backward(self, ctx: Context) -> Gradients:
        return {
            name: sum_to(ctx, ctx.run(Mul(ctx.grads[0], other)), ctx.shapes[name])
            for name, other in (("a", self.b), ("b", self.a))
            if name in ctx.needs
        }


@register("_scale(Tensor x, Scalar factor) -> Tensor")
class Scale(Pointwise):
    x: torch.Tensor
    factor: Any

    has_backward = False

    def reference(self) -> torch.Tensor:
        return self.x * self.factor

    def formula(self) -> Any:
        from hwsel_kernels.blocks import formulas

        return formulas.mul

    def scalar(self) -> Any:
        return self.factor
