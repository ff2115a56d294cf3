"""2-D convolution, with an optional bias and activation: the choice among its kernels."""

import math

import torch

from .. import tuning
from ..blocks.epilogue import Epilogue, Results
from ..runtime.builder import Builder
from ..tuning import target, tiles
from ..tuning.tiles import Tile, Work
from . import depthwise, packed, portable, tma
from .problem import Problem, Tensors, describe

__all__ = ["Problem", "Tensors", "depthwise", "describe", "plan", "plan_as", "work"]
# With fewer, as in a stem or a patch layer, cuDNN mostly computes in full float32 even where it may use TF32.
_FEWEST_CHANNELS_IN_TF32 = 8


def _kinds(p: Problem, precision: str) -> list[str]:
    """Those of `tiles.CANDIDATES` that suit this convolution. The last is for a card that is not tuned."""
    name = precision if p.dtype == torch.float32 else "half"
    if name == "half" and p.x_strides[1] == p.w_strides[1] == 1 and p.w_shape[1] % 16 == 0:
        return ["conv half channels-last"]
    if name == "ieee" or not packed.suits(p):
        return [f"conv {name} gathered"]
    ways = ["packed", "in place"] if packed.reads_in_place(p) else ["packed"]
    return [f"conv {name} {way}" for way in ways]


def work(kind: str, p: Problem) -> Work:
    if kind.endswith(("packed", "in place")):
        return packed.work(p)
    return Work(*p.sizes, (math.prod(p.x_shape) + math.prod(p.w_shape)) * p.dtype.itemsize)


def plan(builder: Builder, p: Problem, tensors: Tensors, finish: Epilogue, allow_tf32: bool) -> Results:
    if depthwise.suits(p):
        return depthwise.plan(builder, p, tensors, finish)
    chip = target.of(builder.device)
    precision = chip.precision(p.dtype, allow_tf32 and p.w_shape[1] >= _FEWEST_CHANNELS_IN_TF32)
    kinds, may_use_tma = _kinds(p, precision), True
    if kinds == ["conv half channels-last"]:  # Only this kind has TMA read the caller's own tensors.
        may_use_tma = tma.suits(p) and builder.is_aligned(tensors.x) and builder.is_aligned(tensors.weight)
    timed = [(*found, kind) for kind in kinds if (found := tuning.fastest(chip, kind, work(kind, p), may_use_tma))]
    if timed:
        _, tile, kind = min(timed)
    else:
        tile, kind = tiles.portable(work(kinds[-1], p), p.dtype.itemsize, chip.multiprocessors), kinds[-1]
    return plan_as(builder, kind, tile, p, tensors, finish, precision)


def plan_as(
    builder: Builder, kind: str, tile: Tile, p: Problem, tensors: Tensors, finish: Epilogue, precision: str
) -> Results:
    if kind.endswith(("packed", "in place")):
        return packed.plan(builder, p, tensors, finish, tile, precision, kind.endswith("in place"))
    return (tma if tile.tma else portable).plan(builder, p, tensors, finish, tile, precision)
