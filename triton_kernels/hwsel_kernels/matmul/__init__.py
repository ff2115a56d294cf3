"""Matrix products, with an optional bias and activation: the choice among their kernels."""

from collections.abc import Callable

import torch

from .. import pointwise
from ..blocks import formulas
from ..blocks.epilogue import Epilogue, Plan
from ..runtime import layout, target, tuning
from ..runtime.tiles import Tile
from . import portable, split, straddling, tma
from .problem import Problem, describe, result_shape

__all__ = ["describe", "kind_of", "plan", "result_shape"]

# An operand is worth a copy from this many elements, if each is used this many times.
_WORTH_TURNING, _USES = 2**14, {"ieee": 8, "tf32": 512}


def kind_of(p: Problem, finish: Epilogue, precision: str) -> str:
    """As in `tiles.CANDIDATES`."""
    if p.dtype == torch.float32:
        return "matmul ieee tn" if precision == "ieee" and p.a.k_stride != 1 else f"matmul {precision}"
    if finish.activation not in ("none", "relu"):
        return "matmul half activated"
    return "matmul half nt" if p.b.k_stride == 1 else "matmul half nn"


def plan(a: torch.Tensor, b: torch.Tensor, finish: Epilogue, allow_tf32: bool, tile: Tile | None = None) -> Plan:
    """`tile` is for the tuner."""
    p, chip = describe(a, b), target.of(a.device)
    precision = chip.precision(p.dtype, allow_tf32)
    if tile is None and p.dtype == torch.float32:
        ours = tuning.fastest(chip, kind_of(p, finish, "ieee"), p.work)
        if precision == "ieee" and split.wins(chip, p, ours and ours[0]):
            return split.plan(p, finish)
        # Plain multiply-adds are twice as fast if B's rows are dense, and TF32's tensor cores if K is in both operands.
        plain, uses = precision == "ieee", _USES[precision]
        left = _turned(a, -1) if not plain and p.b.rows >= uses else None
        right = _turned(b, -1 if plain else -2) if p.a.rows >= uses else None
        if left or right:
            (a, turn_a), (b, turn_b) = left or (a, lambda t: t), right or (b, lambda t: t)
            run = plan(a, b, finish, allow_tf32)
            return lambda a, b, bias: run(turn_a(a), turn_b(b), bias)
    kind = kind_of(p, finish, precision)
    if tile is None and (chosen := straddling.choose(chip, kind, p)):
        return tma.plan(p, finish, chosen[0], precision, chosen[1])
    tile = tile or tuning.tile_for(chip, kind, p.work, p.dtype.itemsize, tma.suits(p))
    return (tma if tile.tma else portable).plan(p, finish, tile, precision)


def _turned(x: torch.Tensor, inner: int) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]] | None:
    """An empty copy of `x` that is dense along `inner`, and what makes such copies. None if that would not pay."""
    if x.dim() < 2 or x.stride(inner) == 1 or min(x.shape[-2:]) < 16 or x.numel() < _WORTH_TURNING or 0 in x.stride():
        return None
    strides = layout.dense_strides(x.shape, [inner, -3 - inner, *reversed(range(x.dim() - 2))])
    copy = pointwise.plan(formulas.identity, x, result_strides=strides)
    return x.new_empty_strided(x.shape, strides), lambda t: copy(t)
