"""What pointwise ops share. Each is one formula over its one or two tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from . import batching
from .op import Dims, Op

if TYPE_CHECKING:
    from hwsel_kernels import pointwise


def broadcastable(a: Sequence[int], b: Sequence[int]) -> bool:
    return all(x == y or x == 1 or y == 1 for x, y in zip(reversed(a), reversed(b), strict=False))


class Pointwise(Op):
    repeats = True

    def formula(self) -> Any:
        """The Triton function of the values."""
        raise NotImplementedError

    def check(self) -> None:
        first, last = self.tensors()[0], self.tensors()[-1]
        if not broadcastable(first.shape, last.shape):
            raise self.error(f"shapes {tuple(first.shape)} and {tuple(last.shape)} do not broadcast")
        if first.device != last.device and not any(t.dim() == 0 and t.is_cpu for t in (first, last)):
            self.check_alike(*self.tensor_names)

    def plan(self) -> "pointwise.Plan":
        from hwsel_kernels import pointwise

        return pointwise.plan(self.formula(), *self.tensors())

    def run(self, plan: "pointwise.Plan") -> torch.Tensor:
        a, *others = self.tensors()
        return plan(a, others[0] if others else None)

    def allocate(self) -> torch.Tensor:
        from hwsel_kernels.runtime import layout

        shape, strides, dtype = layout.pointwise_result(*self.tensors())
        return self.tensors()[0].new_empty_strided(shape, strides, dtype=dtype)

    def batch(self, size: int, dims: Dims) -> torch.Tensor:
        rank = max(batching.rank(getattr(self, name), dim) for name, dim in dims.items())
        return self.replace(**{n: batching.in_front(getattr(self, n), dim, rank) for n, dim in dims.items()}).call()
