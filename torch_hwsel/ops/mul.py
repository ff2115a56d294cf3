"""mul."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from . import plans
from .op import Gradients
from .pointwise import Pointwise
from .registry import register
from .sum_to import sum_to

if TYPE_CHECKING:
    from hwsel_kernels import pointwise


def save_factors(ctx: Any, a: torch.Tensor, b: torch.Tensor) -> None:
    """Keep each factor only if the other's gradient needs it, as torch does."""
    ctx.a_shape, ctx.b_shape = a.shape, b.shape
    ctx.save_for_backward(a if "b" in ctx.needs else None, b if "a" in ctx.needs else None)


@register("mul(Tensor a, Tensor b) -> Tensor")
class Mul(Pointwise):
    a: torch.Tensor
    b: torch.Tensor

    def twin(self) -> torch.Tensor:
        return torch.mul(self.a, self.b)

    def plan_key(self) -> Hashable:
        return plans.layout(self.a), plans.layout(self.b)

    def formula(self) -> Any:
        from hwsel_kernels.blocks import formulas

        return formulas.mul

    def run(self, plan: "pointwise.Plan") -> torch.Tensor:
        return plan(self.a, self.b)

    def forward(self, ctx: Any) -> torch.Tensor:
        save_factors(ctx, self.a, self.b)
        return self.call()

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor) -> Gradients:
        a, b = ctx.saved_tensors
        return {
            "a": None if b is None else sum_to(Mul(grad, b).call(), ctx.a_shape),
            "b": None if a is None else sum_to(Mul(grad, a).call(), ctx.b_shape),
        }


@register("_scale(Tensor x, Scalar factor) -> Tensor")
class Scale(Pointwise):
    x: torch.Tensor
    factor: Any

    has_backward = False

    def twin(self) -> torch.Tensor:
        return self.x * self.factor

    def formula(self) -> Any:
        from hwsel_kernels.blocks import formulas

        return formulas.mul

    def run(self, plan: "pointwise.Plan") -> torch.Tensor:
        return plan(self.x, None, self.factor)
