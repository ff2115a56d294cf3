"""What pointwise ops share. Each is one formula over its one or two tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from hwsel_kernels.runtime import layout
from hwsel_kernels.runtime.builder import Builder

from . import batching
from .op import Dims, Op


def broadcastable(a: Sequence[int], b: Sequence[int]) -> bool:
    return all(x == y or x == 1 or y == 1 for x, y in zip(reversed(a), reversed(b), strict=False))


class Pointwise(Op):
    def formula(self) -> Any:
        """The Triton function of the values."""
        raise NotImplementedError

    def scalar(self) -> Any:
        """The formula's last argument, if it takes a number too."""
        return None

    def check(self) -> None:
        first, last = self.tensors()[0], self.tensors()[-1]
        if not broadcastable(first.shape, last.shape):
            raise self.error(f"shapes {tuple(first.shape)} and {tuple(last.shape)} do not broadcast")
        if first.device != last.device and not any(t.dim() == 0 and t.is_cpu for t in (first, last)):
            self.check_alike(*self.tensor_names)

    def plan(self, builder: Builder) -> torch.Tensor:
        from hwsel_kernels import pointwise

        a, *others = self.tensors()
        return pointwise.plan(builder, self.formula(), a, others[0] if others else None, self.scalar())

    def allocate(self) -> torch.Tensor:
        shape, strides, dtype = layout.pointwise_result(*self.tensors())
        return self.tensors()[0].new_empty_strided(shape, strides, dtype=dtype)

    def batch(self, size: int, dims: Dims) -> torch.Tensor:
        rank = max(batching.rank(getattr(self, name), dim) for name, dim in dims.items())
        return self.replace(**{n: batching.batch_first(getattr(self, n), dim, rank) for n, dim in dims.items()}).call()
