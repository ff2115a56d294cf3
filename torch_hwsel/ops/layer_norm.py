"""layer_norm."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from typing_extensions import Self

from .composite import Composite, Stage, StageBackward
from .op import Gradients
from .registry import register

if TYPE_CHECKING:
    from hwsel_kernels.norm import layer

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

    def twin(self) -> torch.Tensor:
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

    def reference(self) -> torch.Tensor:
        return F.layer_norm(self.x, self.x.shape[-self.dims :], self.weight, self.bias, self.eps)

    def plan(self) -> "layer.Forward":
        from hwsel_kernels.norm import layer

        return layer.plan(self.x, self.dims)

    def run(self, plan: "layer.Forward") -> _Three:
        return plan(self.x, self.weight, self.bias, self.eps)

    def allocate(self) -> _Three:
        from hwsel_kernels.norm import layer

        means = self.x.new_empty(layer.stats_shape(self.x, self.dims), dtype=torch.float32)
        return self.x.new_empty(self.x.shape), means, torch.empty_like(means)

    def gradients(self, needs: frozenset[str], grad: torch.Tensor, kept: tuple[torch.Tensor, ...]) -> Gradients:
        grad_x, grad_weight, grad_bias = LayerNormBackward(grad, self.x, self.dims, self.weight, *kept).call()
        return {"x": grad_x, "weight": grad_weight, "bias": grad_bias}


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

    def plan(self) -> "layer.Backward":
        from hwsel_kernels.norm import layer

        return layer.plan_backward(self.grad, self.x, self.dims)

    def run(self, plan: "layer.Backward") -> tuple[torch.Tensor, ...]:
        return plan(self.grad, self.x, self.weight, self.means, self.inverses)

    def allocate(self) -> _Three:
        x = self.x
        return x.new_empty(x.shape), x.new_empty(x.shape[-self.dims :]), x.new_empty(x.shape[-self.dims :])
