"""layer_norm."""

import math
from collections.abc import Sequence
from typing import Self

import torch
import torch.nn.functional as F

from hwsel_kernels.runtime.builder import Builder

from .._dispatch.composite import Composite, Stage, StageBackward
from .._dispatch.op import Context, Gradients
from .._dispatch.registry import register

_Three = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@register(
    "layer_norm(Tensor input, SymInt[1] normalized_shape, Tensor? weight=None, Tensor? bias=None, "
    "float eps=1e-5) -> Tensor"
)
class LayerNorm(Composite):
    input: torch.Tensor
    normalized_shape: Sequence[int]
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    eps: float = 1e-5

    autocasts = True

    def reference(self) -> torch.Tensor:
        return F.layer_norm(self.input, self.normalized_shape, self.weight, self.bias, self.eps)

    def autocast(self, device_type: str) -> Self:
        return self if device_type == "cpu" else self.cast(torch.float32, *self.tensor_names)

    def covered(self) -> bool:
        x, shape = self.input, tuple(self.normalized_shape)
        vectors_fit = all(t.shape == shape and t.dtype == x.dtype for t in self.tensors()[1:])
        if not (shape and x.shape[-len(shape) :] == shape and vectors_fit and x.numel() and super().covered()):
            return False
        from hwsel_kernels.norm import layer

        return math.prod(shape) <= layer.WIDEST

    def stage(self) -> "LayerNormStage":
        return LayerNormStage(self.input, len(self.normalized_shape), self.weight, self.bias, self.eps)

    def expand(self) -> torch.Tensor:
        return self.stage().call()[0]


@register("_layer_norm(Tensor x, int dims, Tensor? weight, Tensor? bias, float eps) -> (Tensor, Tensor, Tensor)")
class LayerNormStage(Stage):
    """Also gives each row's mean and inverse deviation."""

    x: torch.Tensor
    dims: int
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float

    def first_result(self) -> torch.Tensor:
        return F.layer_norm(self.x, self.x.shape[-self.dims :], self.weight, self.bias, self.eps)

    def plan(self, builder: Builder) -> _Three:
        from hwsel_kernels.norm import layer

        return layer.plan(builder, self.x, self.dims, self.weight, self.bias, self.eps)

    def allocate(self) -> _Three:
        from hwsel_kernels.norm import layer

        means = self.x.new_empty(layer.stats_shape(self.x, self.dims), dtype=torch.float32)
        return self.x.new_empty(self.x.shape), means, torch.empty_like(means)

    def gradients(self, ctx: Context) -> Gradients:
        grads = ctx.run(LayerNormBackward(ctx.grads[0], self.x, self.dims, self.weight, *ctx.results[1:]))
        return dict(zip(("x", "weight", "bias"), grads, strict=True))


@register(
    "_layer_norm_backward(Tensor grad, Tensor x, int dims, Tensor? weight, Tensor means, Tensor inverses) "
    "-> (Tensor, Tensor, Tensor)"
)
class LayerNormBackward(StageBackward):
    grad: torch.Tensor
    x: torch.Tensor
    dims: int
    weight: torch.Tensor | None
    means: torch.Tensor
    inverses: torch.Tensor

    def plan(self, builder: Builder) -> _Three:
        from hwsel_kernels.norm import layer

        return layer.plan_backward(builder, *self.arguments())

    def allocate(self) -> _Three:
        x = self.x
        return x.new_empty(x.shape), x.new_empty(x.shape[-self.dims :]), x.new_empty(x.shape[-self.dims :])
