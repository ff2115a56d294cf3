"""torch's matrix products: float32 ones through the split kernel, and half ones whose odd sizes slow cuBLAS."""

import functools
import itertools
import math
from typing import TYPE_CHECKING, Any

import torch

from .. import _torch_private as private
from ..ops import memory, toolchain
from ..ops.linear import Linear
from ..ops.plans import layout
from ..ops.pointwise import broadcastable
from . import cards
from .override import NO_KERNEL, TOO_SMALL, UNMEASURED, Override, judged, objection

if TYPE_CHECKING:
    from hwsel_kernels.blocks import epilogue
    from hwsel_kernels.matmul import split

_RANKS = {"mm": 2, "addmm": 2, "bmm": 3, "baddbmm": 3}
# Most products are turned away on size alone, before anything slower is asked.
_SMALLEST_OPERANDS = 2**35  # the product of their numbers of elements
_SMALLEST_PRODUCT = 2**29  # multiply-adds. Above this, an estimate from the card's record decides.
_SMALLEST_ODD_SIDE = 256
_HALVES = (torch.float16, torch.bfloat16)
_AS_FAST = "torch is as fast in this dtype"
_CHOSEN = "the program has chosen another precision for float32, such as TF32"


def overrides(float32: bool, half: bool) -> list[Override]:
    dtypes = (torch.float32,) * float32 + _HALVES * half
    return [
        Override(overload, functools.partial(_product, dtypes, rank), repeats_as=f"{overload} {dtypes}")
        for name, rank in _RANKS.items()
        for overload in (name, f"{name}.out")  # compiled code calls the out= forms
        if dtypes
    ]


def _product(
    dtypes: tuple[torch.dtype, ...], rank: int, keyset: Any, *tensors: torch.Tensor, **kwargs: Any
) -> torch.Tensor | str:
    """torch reports any fault in the arguments."""
    a, b = tensors[-2:]
    if a.numel() * b.numel() < _SMALLEST_OPERANDS:
        return TOO_SMALL
    if (dtype := a.dtype) not in dtypes:
        return _AS_FAST
    bias = tensors[0] if len(tensors) > 2 else None
    if dtype is torch.float32:
        return _split_product(rank, a, b, bias, **kwargs)
    return _AS_FAST if rank == 3 or kwargs else _odd_product(a, b, bias)


def _odd_product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor | str:
    if not (a.dim() == b.dim() == 2 and (max(a.stride()) | max(b.stride()) | b.shape[1]) & 7):
        return _AS_FAST  # cuBLAS has its fast kernels for rows that start on 16 bytes
    if a.numel() * b.shape[1] < cards.smallest(a, "odd product") or min(*a.shape, *b.shape) < _SMALLEST_ODD_SIDE:
        return TOO_SMALL
    call = Linear(a, b.T, bias)
    plan = judged(call.plan_key(), _plan_odd, call)
    return plan if type(plan) is str else call.run(plan)


def _plan_odd(call: Linear) -> "epilogue.Plan | str":
    if call.x.shape[1] != call.weight.shape[1] or any(t.dtype != call.x.dtype for t in call.tensors()):
        return NO_KERNEL
    if reason := objection(call, "odd product"):
        return reason
    from hwsel_kernels import matmul
    from hwsel_kernels.matmul import tma
    from hwsel_kernels.runtime import target, tuning

    a, b, finish, chip = call.x, call.weight.T, call.epilogue(), target.of(call.x.device)
    problem = matmul.describe(a, b)
    kind = matmul.kind_of(problem, finish, "ieee")
    tile = tuning.tile_for(chip, kind, problem.work, a.itemsize, tma.suits(problem))
    # Each part of a split K has a float32 result, and together they must stay within a tenth of torch's memory.
    entries = math.prod(problem.shape)
    most = (problem.work.read + entries * a.itemsize) // 11 // (4 * entries)
    return matmul.plan(a, b, finish, False, tile._replace(splits=max(1, min(tile.splits, most))))


def _split_product(
    rank: int, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None,
    *, beta: Any = 1, alpha: Any = 1, out: torch.Tensor | None = None,
) -> torch.Tensor | str:  # fmt: skip
    if private.matmul_precision() not in ("none", "ieee"):
        return _CHOSEN
    if alpha == 0 or type(alpha) is complex or type(beta) is complex:
        return NO_KERNEL
    if out is not None:  # the last kernel reads the inputs after the result is written
        storage = out.untyped_storage().data_ptr()
        if any(t is not None and t.untyped_storage().data_ptr() == storage for t in (a, b, bias)):
            return NO_KERNEL
    key = (rank, beta == 0, layout(a), layout(b), layout(bias), layout(out))
    plan = judged(key, _plan, rank, a, b, bias, out, beta == 0)
    return plan if type(plan) is str else plan(a, b, None if beta == 0 else bias, float(alpha), float(beta), out)[0]


def _plan(
    rank: int, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor | None,
    ignore_bias: bool,
) -> "split.Plan | str":  # fmt: skip
    if not (a.dim() == b.dim() == rank and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]):
        return NO_KERNEL
    shape = (*a.shape[:-1], b.shape[-1])
    if out is not None and (out.shape != shape or _overlaps_itself(out)):
        return NO_KERNEL
    if bias is not None and not (
        bias.dim() <= rank and broadcastable(bias.shape, shape) and torch.broadcast_shapes(bias.shape, shape) == shape
    ):
        return NO_KERNEL
    if a.numel() * shape[-1] < _SMALLEST_PRODUCT:  # before Triton is loaded
        return TOO_SMALL
    if not toolchain.covers(a, b, bias, out, dtypes=(torch.float32,)):
        return NO_KERNEL
    if "float32 product" not in toolchain.tuning_of(a.device).tuning.gains:
        return UNMEASURED
    from hwsel_kernels.blocks.epilogue import Epilogue
    from hwsel_kernels.matmul import describe, split
    from hwsel_kernels.runtime import target

    problem = describe(a, b, fold=False)
    if not split.wins(target.of(a.device), problem):
        return TOO_SMALL
    strides = None if bias is None or ignore_bias else (0, *bias.expand(shape).stride())[-3:]
    out_strides = None if out is None else (0, *out.stride())[-3:]  # compiled code pads its rows
    fastest, lean = (split.plan(problem, Epilogue(), strides, out_strides, lean=lean) for lean in (False, True))
    result = 0 if out is not None else math.prod(shape) * a.itemsize
    return memory.by_room(fastest, lean, a.device, split.saved_by_lean(problem), result)


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    axes = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    return any(outer < inner * size for (inner, size), (outer, _) in itertools.pairwise([(1, 1), *axes]))
