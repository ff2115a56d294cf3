"""add."""

from typing import TYPE_CHECKING, Any

import torch

from .mul import Scale
from .op import Gradients
from .pointwise import Pointwise
from .registry import register
from .sum_to import sum_to

if TYPE_CHECKING:
    from hwsel_kernels import pointwise


@register("add(Tensor a, Tensor b, *, Scalar alpha=1) -> Tensor")
class Add(Pointwise):
    a: torch.Tensor
    b: torch.Tensor
    alpha: Any = 1

    def twin(self) -> torch.Tensor:
        return torch.add(self.a, self.b, alpha=self.alpha)

    def covered(self) -> bool:
        return not isinstance(self.alpha, bool | complex) and super().covered()

    def plan_key(self) -> tuple[Any, ...]:
        a, b = self.a, self.b  # written out, since the host's time is most of a small add's
        return (
            a.shape, a.stride(), a.dtype, a.get_device(), b.shape, b.stride(), b.dtype, b.get_device(), type(self.alpha)
        )  # fmt: skip

    def formula(self) -> Any:
        from hwsel_kernels.blocks import formulas

        return formulas.add

    def run(self, plan: "pointwise.Plan") -> torch.Tensor:
        return plan(self.a, self.b, self.alpha)

    def forward(self, ctx: Any) -> torch.Tensor:
        ctx.a_shape, ctx.b_shape, ctx.alpha = self.a.shape, self.b.shape, self.alpha
        return self.call()

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor) -> Gradients:
        grads: Gradients = {}
        if "a" in ctx.needs:
            grads["a"] = sum_to(grad, ctx.a_shape)
        if "b" in ctx.needs:
            summed = sum_to(grad, ctx.b_shape)
            grads["b"] = summed if ctx.alpha == 1 else Scale(summed, ctx.alpha).call()
        return grads
