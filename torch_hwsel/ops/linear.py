"""linear."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from hwsel_kernels.runtime.builder import Builder

from .. import _torch_private as private
from .._dispatch.op import Context, Dims, Gradients
from .._dispatch.pointwise import broadcastable
from .._dispatch.registry import register
from .._dispatch.toolchain import multiplies
from .fused_layer import Layer
from .matmul import Matmul, rows

if TYPE_CHECKING:
    from hwsel_kernels.blocks import epilogue

_ARGUMENTS = 'Tensor x, Tensor weight, Tensor? bias=None, str activation="none"'


@register(f"linear({_ARGUMENTS}) -> Tensor")
class Linear(Layer):
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    activation: str = "none"

    def before_activation(self) -> torch.Tensor:
        return F.linear(self.x, self.weight, self.bias)

    def check(self) -> None:
        self.canonical_activation()
        x, weight, bias = self.x, self.weight, self.bias
        if x.dim() == 0 or weight.dim() not in (1, 2) or x.shape[-1] != weight.shape[-1]:
            raise self.error(
                f"expected x of shape (..., in) and weight of shape (out, in), "
                f"but x is {tuple(x.shape)} and weight is {tuple(weight.shape)}"
            )
        shape = (*x.shape[:-1], *weight.shape[:-1])
        if bias is not None and not broadcastable(bias.shape, shape):
            raise self.error(f"bias of shape {tuple(bias.shape)} does not fit a result of shape {shape}")
        self.check_alike("x", "weight", "bias")

    def covered(self) -> bool:
        plain_bias = self.bias is None or self.bias.shape in (self.weight.shape[:1], (1,), ())
        return self.weight.dim() == 2 and plain_bias and super().covered() and multiplies(self.x.device)

    def plan_results(self, builder: Builder) -> "epilogue.Results":
        from hwsel_kernels import matmul

        tensors = matmul.Tensors(self.x, self.weight.T, self.bias)
        return matmul.plan(builder, tensors, self.epilogue(), private.matmul_allows_tf32())

    def new_result(self) -> torch.Tensor:
        return self.x.new_empty((*self.x.shape[:-1], self.weight.shape[0]))

    def keeping_input(self) -> Layer:
        return LinearKeepingInput(**vars(self))

    def bias_shape(self, result: torch.Tensor) -> Sequence[int]:
        return result.shape[-1:]

    def saved_arguments(self, needs: frozenset[str]) -> list[str]:
        return [other for name, other in (("x", "weight"), ("weight", "x")) if name in needs]

    def gradients(self, ctx: Context, grad: torch.Tensor) -> Gradients:
        return {
            "x": ctx.run(Matmul(grad, self.weight)) if "x" in ctx.needs else None,
            "weight": ctx.run(Matmul(rows(grad).T, rows(self.x))) if "weight" in ctx.needs else None,
        }

    def batch(self, size: int, dims: Dims) -> torch.Tensor:
        if dims["weight"] is None and dims["bias"] is None and self.x.dim() > 1:
            return self.replace(x=self.x.movedim(dims["x"] or 0, 0)).call()
        return super().batch(size, dims)


@register(f"_linear_keeping_input({_ARGUMENTS}) -> (Tensor, Tensor)")
class LinearKeepingInput(Linear):
    keeps_input, has_backward, autocasts = True, False, False
