"""torch's matrix products: float32 ones through the split kernel, and half ones whose odd sizes slow cuBLAS."""

import functools
import itertools
from typing import Any, ClassVar

import torch

from hwsel_kernels.runtime.builder import Builder

from .. import _torch_private as private
from .._dispatch import toolchain
from .._dispatch.pointwise import broadcastable
from ..ops.linear import Linear
from . import cards
from .override import CHOSEN_PRECISION, NO_KERNEL, TOO_SMALL, UNMEASURED, Override, override, unsupported_op

# Most matmuls are turned away on size alone, before anything slower is asked.
_SMALLEST_OPERANDS = 2**35  # the product of their numbers of elements
_SMALLEST_MATMUL = 2**29  # multiply-adds. Above this, an estimate from the card's record decides.
_SMALLEST_ODD_SIDE = 256
_HALVES = (torch.float16, torch.bfloat16)
_AS_FAST = "torch is as fast in this dtype"


class _Matmul(Override):
    """out = beta * bias + alpha * a @ b. torch reports any fault in the arguments."""

    dtypes: ClassVar[tuple[torch.dtype, ...]]  # those for which the switch is on
    rank: ClassVar[int]

    def addmm(self) -> "_Addmm":
        raise NotImplementedError

    def unsupported_now(self, keyset: Any) -> str | None:
        call = self.addmm()
        if call.out is None:
            return None
        # The last kernel reads the inputs after the result is written. dispatch.cpp makes no key for such a call.
        storages = [t.untyped_storage().data_ptr() for t in (call.a, call.b, call.bias) if t is not None]
        return NO_KERNEL if call.out.untyped_storage().data_ptr() in storages else None

    def unsupported(self) -> str | None:
        call = self.addmm()
        if call.a.numel() * call.b.numel() < _SMALLEST_OPERANDS:
            return TOO_SMALL
        if call.a.dtype not in self.dtypes:
            return _AS_FAST
        if call.a.dtype is torch.float32:
            return _unsupported_float32(call, self.rank)
        is_plain = self.rank == 2 and call.out is None and call.alpha == call.beta == 1
        return _unsupported_half(call) if is_plain else _AS_FAST

    def plan(self, builder: Builder) -> torch.Tensor:
        from hwsel_kernels import matmul
        from hwsel_kernels.blocks.epilogue import Epilogue

        call = self.addmm()
        if call.a.dtype is not torch.float32:
            finish = Linear(call.a, call.b.T, call.bias).epilogue()
            return matmul.plan(builder, matmul.Tensors(call.a, call.b, call.bias), finish, False, saves_memory=True)[0]
        tensors = matmul.Tensors(call.a, call.b, None if call.beta == 0 else call.bias)
        problem, addmm = (
            matmul.describe(call.a, call.b, fold=False),
            matmul.split.Addmm(call.alpha, call.beta, call.out),
        )
        return matmul.split.plan(builder, problem, tensors, Epilogue(), addmm, lean=builder.offer_lean())[0]


@override("addmm")
class _Addmm(_Matmul):
    bias: torch.Tensor | None
    a: torch.Tensor
    b: torch.Tensor
    beta: Any = 1
    alpha: Any = 1
    out: torch.Tensor | None = None

    def addmm(self) -> "_Addmm":
        return self


@override("mm")
class _Mm(_Matmul):
    a: torch.Tensor
    b: torch.Tensor
    out: torch.Tensor | None = None

    def addmm(self) -> _Addmm:
        return _Addmm(None, self.a, self.b, out=self.out)


@functools.cache
def overrides(float32: bool, half: bool) -> tuple[type[Override], ...]:
    """A class for each overload. Each choice of dtypes has its own, so that its decisions have keys of their own."""
    dtypes = [dtype for dtype in (torch.float32, *_HALVES) if (half if dtype in _HALVES else float32)]
    forms = {"mm": (_Mm, 2), "addmm": (_Addmm, 2), "bmm": (_Mm, 3), "baddbmm": (_Addmm, 3)}
    return tuple(
        type(base.__name__, (base,), {"overload": overload, "rank": rank, "dtypes": dtypes})
        for name, (base, rank) in forms.items()
        for overload in (name, f"{name}.out")  # Compiled code calls the out= forms.
        if dtypes
    )


def _unsupported_half(call: _Addmm) -> str | None:
    a, b = call.a, call.b
    if not (a.dim() == b.dim() == 2 and any(n % 8 for n in (max(a.stride()), max(b.stride()), b.shape[1]))):
        return _AS_FAST  # cuBLAS has its fast kernels for rows that start on 16 bytes.
    if a.numel() * b.shape[1] < cards.smallest(a, "odd product") or min(*a.shape, *b.shape) < _SMALLEST_ODD_SIDE:
        return TOO_SMALL
    linear = Linear(a, b.T, call.bias)
    if a.shape[1] != b.shape[0] or any(t.dtype != a.dtype for t in linear.tensors()):
        return NO_KERNEL
    return unsupported_op(linear, "odd product")


def _unsupported_float32(call: _Addmm, rank: int) -> str | None:
    a, b, bias, out = call.a, call.b, call.bias, call.out
    if private.matmul_precision() not in ("none", "ieee"):
        return CHOSEN_PRECISION
    if call.alpha == 0 or type(call.alpha) is complex or type(call.beta) is complex:
        return NO_KERNEL
    if not (a.dim() == b.dim() == rank and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]):
        return NO_KERNEL
    shape = (*a.shape[:-1], b.shape[-1])
    if out is not None and (out.shape != shape or _overlaps_itself(out)):
        return NO_KERNEL
    if bias is not None and not (
        bias.dim() <= rank and broadcastable(bias.shape, shape) and torch.broadcast_shapes(bias.shape, shape) == shape
    ):
        return NO_KERNEL
    if a.numel() * shape[-1] < _SMALLEST_MATMUL:  # This comes before Triton is loaded.
        return TOO_SMALL
    if not toolchain.covers(a, b, bias, out, dtypes=(torch.float32,)):
        return NO_KERNEL
    if "float32 product" not in toolchain.tuning_of(a.device).tuning.gains:
        return UNMEASURED
    from hwsel_kernels.matmul import describe, split
    from hwsel_kernels.tuning import target

    return None if split.wins(target.of(a.device), describe(a, b, fold=False)) else TOO_SMALL


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    axes = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    return any(outer < inner * size for (inner, size), (outer, _) in itertools.pairwise([(1, 1), *axes]))
