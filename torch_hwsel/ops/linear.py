"""linear."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .. import _torch_private as private
from . import activations
from .layer import Layer
from .matmul import MATMUL
from .op import Plan
from .pointwise import broadcastable, sum_to
from .toolchain import covers, kernels


class Linear(Layer):
    allows_tf32 = staticmethod(private.matmul_allows_tf32)

    def twin(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        activation: str = "none",
    ) -> torch.Tensor:
        return activations.FORWARD[self.activation(activation)](F.linear(x, weight, bias))

    def check(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str) -> None:
        self.activation(activation)
        if x.dim() == 0 or weight.dim() not in (1, 2) or x.shape[-1] != weight.shape[-1]:
            raise self.error(
                f"expected x of shape (..., in) and weight of shape (out, in), "
                f"but x is {tuple(x.shape)} and weight is {tuple(weight.shape)}"
            )
        shape = (*x.shape[:-1], *weight.shape[:-1])
        if bias is not None and not broadcastable(bias.shape, shape):
            raise self.error(f"bias of shape {tuple(bias.shape)} does not fit a result of shape {shape}")
        self.check_alike(x=x, weight=weight, bias=bias)

    def covered(self, *args: Any) -> bool:
        x, weight, bias, _ = args
        plain_bias = bias is None or bias.shape in (weight.shape[:1], (1,), ())
        return weight.dim() == 2 and plain_bias and covers(x, weight, bias)

    def allocate(self, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
        return x.new_empty((*x.shape[:-1], weight.shape[0]))

    def plan_fused(self, finish: Any, x: torch.Tensor, weight: torch.Tensor, *rest: Any) -> Plan:
        return kernels("matmul").plan(x, weight.T, finish, self.allows_tf32())

    def gradients(
        self,
        needed: Sequence[bool],
        grad: torch.Tensor,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor,
    ) -> tuple[torch.Tensor | None, ...]:
        return (
            MATMUL.call(grad, weight) if needed[0] else None,
            MATMUL.call(_rows(grad).T, _rows(x)) if needed[1] else None,
            sum_to(grad, bias.shape) if needed[2] else None,
        )

    def batch(self, size: int, dims: tuple[int | None, ...], *args: Any) -> torch.Tensor:
        x, *rest = args
        if dims[1] is None and dims[2] is None and x.dim() > 1:
            return self.call(x.movedim(dims[0] or 0, 0), *rest)
        return super().batch(size, dims, *args)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


Linear("linear", 'Tensor x, Tensor weight, Tensor? bias=None, str activation="none"')
