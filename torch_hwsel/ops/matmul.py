"""matmul."""

from collections.abc import Hashable
from typing import Any

import torch

from .. import _torch_private as private
from . import batching
from .op import Op, Plan
from .pointwise import broadcastable, save_for_product, sum_to
from .toolchain import kernels


class Matmul(Op):
    autocasts = True

    def twin(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.matmul(a, b)

    def check(self, a: torch.Tensor, b: torch.Tensor) -> None:
        problem = None
        if a.dim() == 0 or b.dim() == 0:
            problem = "both need at least one dimension"
        elif a.shape[-1] != b.shape[-min(b.dim(), 2)]:
            problem = "their inner sizes differ"
        elif not broadcastable(a.shape[:-2], b.shape[:-2]):
            problem = "their batch dimensions do not broadcast"
        if problem:
            raise self.error(f"cannot multiply shapes {tuple(a.shape)} and {tuple(b.shape)}: {problem}")
        self.check_alike(a=a, b=b)

    def key(self, *args: Any) -> Hashable:
        return super().key(*args), private.matmul_allows_tf32()

    def allocate(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a.new_empty(kernels("matmul").result_shape(a, b))

    def plan(self, a: torch.Tensor, b: torch.Tensor) -> Plan:
        run = kernels("matmul").plan(a, b, kernels("epilogue").Epilogue(), private.matmul_allows_tf32())
        return lambda a, b: run(a, b)[0]

    def forward(self, ctx: Any, *args: Any) -> torch.Tensor:
        save_for_product(ctx, *args)
        return self.call(*args)

    def backward(self, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (a, b), (a_shape, b_shape) = ctx.saved_tensors, ctx.shapes
        # Treat vectors as matrices of one row or one column.
        if len(b_shape) == 1:
            grad, b = grad.unsqueeze(-1), None if b is None else b.unsqueeze(-1)
        if len(a_shape) == 1:
            grad, a = grad.unsqueeze(-2), None if a is None else a.unsqueeze(0)
        grad_a = grad_b = None
        if b is not None:
            grad_a = _summed_product(grad, b.mT, a_shape[:-2]).reshape(a_shape)
        if a is not None:
            grad_b = _summed_product(a.mT, grad, b_shape[:-2]).reshape(b_shape)
        return grad_a, grad_b

    def batch(self, size: int, dims: tuple[int | None, ...], *args: Any) -> torch.Tensor:
        a, b = args
        a_rank, b_rank = batching.rank(a, dims[0]), batching.rank(b, dims[1])
        if 0 in (a_rank, b_rank):
            raise self.error("both arguments need at least one dimension besides the mapped one")
        a, b = batching.in_front(a, dims[0], a_rank), batching.in_front(b, dims[1], b_rank)
        a, b = a.unsqueeze(-2) if a_rank == 1 else a, b.unsqueeze(-1) if b_rank == 1 else b
        a, b = (
            batching.in_front(t, None if dim is None else 0, max(a_rank, b_rank, 2))
            for t, dim in zip((a, b), dims, strict=True)
        )
        out = self.call(a, b)
        out = out.squeeze(-2) if a_rank == 1 else out
        return out.squeeze(-1) if b_rank == 1 else out


def _summed_product(a: torch.Tensor, b: torch.Tensor, batch: torch.Size) -> torch.Tensor:
    """`a @ b`, summed down to the batch shape `batch`."""
    if not batch and a.dim() > 2 and a.shape[:-2] == b.shape[:-2]:
        # A sum over the whole batch is one product with a longer K, and needs no stack of results.
        return MATMUL.call(a.mT.flatten(0, -2).mT, b.flatten(0, -2))
    product = MATMUL.call(a, b)
    return sum_to(product, (*batch, *product.shape[-2:]))


MATMUL = Matmul("matmul", "(Tensor a, Tensor b) -> Tensor")
