"""matmul."""

import math
from collections.abc import Collection, Sequence

import torch

from hwsel_kernels.runtime.builder import Builder

from .. import _torch_private as private
from .._dispatch import batching
from .._dispatch.op import Context, Dims, Gradients, Op
from .._dispatch.pointwise import broadcastable
from .._dispatch.registry import register
from .._dispatch.toolchain import multiplies
from .mul import factors_for
from .sum_to import sum_to


@register("matmul(Tensor a, Tensor b) -> Tensor")
class Matmul(Op):
    a: torch.Tensor
    b: torch.Tensor

    autocasts = True

    def reference(self) -> torch.Tensor:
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

    def plan(self, builder: Builder) -> torch.Tensor:
        from hwsel_kernels import matmul
        from hwsel_kernels.blocks.epilogue import Epilogue

        return matmul.plan(builder, matmul.Tensors(self.a, self.b), Epilogue(), private.matmul_allows_tf32())[0]

    def allocate(self) -> torch.Tensor:
        from hwsel_kernels import matmul

        return self.a.new_empty(matmul.result_shape(self.a, self.b))

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        return factors_for(needs)

    def backward(self, ctx: Context) -> Gradients:
        grad, a_shape, b_shape = ctx.grads[0], ctx.shapes["a"], ctx.shapes["b"]
        a, b = self.a if "b" in ctx.needs else None, self.b if "a" in ctx.needs else None
        # Treat vectors as matrices of one row or one column.
        if len(b_shape) == 1:
            grad, b = grad.unsqueeze(-1), None if b is None else b.unsqueeze(-1)
        if len(a_shape) == 1:
            grad, a = grad.unsqueeze(-2), None if a is None else a.unsqueeze(0)
        return {
            "a": None if b is None else _summed_matmul(ctx, grad, b.mT, a_shape[:-2]).reshape(a_shape),
            "b": None if a is None else _summed_matmul(ctx, a.mT, grad, b_shape[:-2]).reshape(b_shape),
        }

    def batch(self, size: int, dims: Dims) -> torch.Tensor:
        a_rank, b_rank = batching.rank(self.a, dims["a"]), batching.rank(self.b, dims["b"])
        if 0 in (a_rank, b_rank):
            raise self.error("both arguments need at least one dimension besides the mapped one")
        a, b = batching.batch_first(self.a, dims["a"], a_rank), batching.batch_first(self.b, dims["b"], b_rank)
        a, b = a.unsqueeze(-2) if a_rank == 1 else a, b.unsqueeze(-1) if b_rank == 1 else b
        a, b = (
            batching.batch_first(t, None if dim is None else 0, max(a_rank, b_rank, 2))
            for t, dim in ((a, dims["a"]), (b, dims["b"]))
        )
        out = Matmul(a, b).call()
        out = out.squeeze(-2) if a_rank == 1 else out
        return out.squeeze(-1) if b_rank == 1 else out


def rows(tensor: torch.Tensor) -> torch.Tensor:
    """As a matrix. Not by flatten, which `is_grads_batched` has no rule for."""
    return tensor if tensor.dim() == 2 else tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _summed_matmul(ctx: Context, a: torch.Tensor, b: torch.Tensor, batch: Sequence[int]) -> torch.Tensor:
    """`a @ b`, summed down to the batch shape `batch`."""
    if not batch and a.dim() > 2 and a.shape[:-2] == b.shape[:-2]:
        # A sum over the whole batch is one matmul with a longer K, and needs no stack of results.
        return ctx.run(Matmul(rows(a.transpose(-1, -2)).T, rows(b)))
    stack = ctx.run(Matmul(a, b))
    return sum_to(ctx, stack, (*batch, *stack.shape[-2:]))
