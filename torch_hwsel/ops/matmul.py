"""matmul."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import torch

from .. import _torch_private as private
from . import batching, plans
from .mul import save_factors
from .op import Dims, Gradients, Op
from .pointwise import broadcastable
from .registry import register
from .sum_to import sum_to
from .toolchain import multiplies

if TYPE_CHECKING:
    from hwsel_kernels.blocks import epilogue


@register("matmul(Tensor a, Tensor b) -> Tensor")
class Matmul(Op):
    a: torch.Tensor
    b: torch.Tensor

    autocasts = repeats = True

    def twin(self) -> torch.Tensor:
        return torch.matmul(self.a, self.b)

    def check(self) -> None:
        a, b, problem = self.a, self.b, None
        if a.dim() == 0 or b.dim() == 0:
            problem = "both need at least one dimension"
        elif a.shape[-1] != b.shape[-min(b.dim(), 2)]:
            problem = "their inner sizes differ"
        elif not broadcastable(a.shape[:-2], b.shape[:-2]):
            problem = "their batch dimensions do not broadcast"
        if problem:
            raise self.error(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}: {problem}")
        self.check_alike("a", "b")

    def covered(self) -> bool:
        return super().covered() and multiplies(self.a.device)

    def plan_key(self) -> Hashable:
        return plans.layout(self.a), plans.layout(self.b), private.matmul_allows_tf32()

    def plan(self) -> "epilogue.Plan":
        from hwsel_kernels import matmul
        from hwsel_kernels.blocks.epilogue import Epilogue

        return matmul.plan(self.a, self.b, Epilogue(), private.matmul_allows_tf32())

    def run(self, plan: "epilogue.Plan") -> torch.Tensor:
        return plan(self.a, self.b, None)[0]

    def allocate(self) -> torch.Tensor:
        from hwsel_kernels import matmul

        return self.a.new_empty(matmul.result_shape(self.a, self.b))

    def forward(self, ctx: Any) -> torch.Tensor:
        save_factors(ctx, self.a, self.b)
        return self.call()

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor) -> Gradients:
        (a, b), a_shape, b_shape = ctx.saved_tensors, ctx.a_shape, ctx.b_shape
        # Treat vectors as matrices of one row or one column.
        if len(b_shape) == 1:
            grad, b = grad.unsqueeze(-1), None if b is None else b.unsqueeze(-1)
        if len(a_shape) == 1:
            grad, a = grad.unsqueeze(-2), None if a is None else a.unsqueeze(0)
        return {
            "a": None if b is None else _summed_product(grad, b.mT, a_shape[:-2]).reshape(a_shape),
            "b": None if a is None else _summed_product(a.mT, grad, b_shape[:-2]).reshape(b_shape),
        }

    def batch(self, size: int, dims: Dims) -> torch.Tensor:
        a_rank, b_rank = batching.rank(self.a, dims["a"]), batching.rank(self.b, dims["b"])
        if 0 in (a_rank, b_rank):
            raise self.error("both arguments need at least one dimension besides the mapped one")
        a, b = batching.in_front(self.a, dims["a"], a_rank), batching.in_front(self.b, dims["b"], b_rank)
        a, b = a.unsqueeze(-2) if a_rank == 1 else a, b.unsqueeze(-1) if b_rank == 1 else b
        a, b = (
            batching.in_front(t, None if dim is None else 0, max(a_rank, b_rank, 2))
            for t, dim in ((a, dims["a"]), (b, dims["b"]))
        )
        out = Matmul(a, b).call()
        out = out.squeeze(-2) if a_rank == 1 else out
        return out.squeeze(-1) if b_rank == 1 else out


def rows(tensor: torch.Tensor) -> torch.Tensor:
    """As a matrix. Not by flatten, which `is_grads_batched` has no rule for."""
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _summed_product(a: torch.Tensor, b: torch.Tensor, batch: torch.Size) -> torch.Tensor:
    """`a @ b`, summed down to the batch shape `batch`."""
    if not batch and a.dim() > 2 and a.shape[:-2] == b.shape[:-2]:
        # A sum over the whole batch is one product with a longer K, and needs no stack of results.
        return Matmul(rows(a.transpose(-1, -2)).T, rows(b)).call()
    product = Matmul(a, b).call()
    return sum_to(product, (*batch, *product.shape[-2:]))
