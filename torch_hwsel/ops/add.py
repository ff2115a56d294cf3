"""add."""

from collections.abc import Collection
from typing import Any

import torch

from .._dispatch.op import Context, Gradients
from .._dispatch.pointwise import Pointwise
from .._dispatch.registry import register
from .mul import Scale
from .sum_to import sum_to


@register("add(Tensor a, Tensor b, *, Scalar alpha=1) -> Tensor")
class Add(Pointwise):
    a: torch.Tensor
    b: torch.Tensor
    alpha: Any = 1

    def reference(self) -> torch.Tensor:
        return torch.add(self.a, self.b, alpha=self.alpha)

    def covered(self) -> bool:
        return not isinstance(self.alpha, bool | complex) and super().covered()

    def formula(self) -> Any:
        from hwsel_kernels.blocks import formulas

        return formulas.add

    def scalar(self) -> Any:
        return self.alpha

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        return ()

    def backward(self, ctx: Context) -> Gradients:
        grads: Gradients = {name: sum_to(ctx, ctx.grads[0], ctx.shapes[name]) for name in sorted(ctx.needs)}
        if (of_b := grads.get("b")) is not None and self.alpha != 1:
            grads["b"] = ctx.run(Scale(of_b, self.alpha))
        return grads
