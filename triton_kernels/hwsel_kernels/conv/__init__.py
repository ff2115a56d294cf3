"""2-D convolution, with an optional bias and activation: the choice among its kernels."""

import math

import torch

from ..blocks.epilogue import Epilogue, Plan
from ..runtime import target, tiles, tuning
from ..runtime.tiles import Tile, Work
from . import depthwise, packed, portable, tma
from .problem import Problem, describe

__all__ = ["Problem", "depthwise", "describe", "plan", "plan_as", "work"]


def _kinds(p: Problem, precision: str) -> list[str]:
    """Those of `tiles.CANDIDATES` that suit this convolution. The last is for a card that is not tuned."""
    name = precision if p.dtype == torch.float32 else "half"
    if name == "half" and p.x_strides[1] == p.w_strides[1] == 1 and p.w_shape[1] % 16 == 0:
        return ["conv half channels-last"]
    if name == "ieee" or not packed.suits(p):
        return [f"conv {name} gathered"]
    return [f"conv {name} {way}" for way in ("packed", "in place")[: 1 + packed.reads_in_place(p)]]


def work(kind: str, p: Problem) -> Work:
    if kind.endswith(("packed", "in place")):
        return packed.work(p)
    return Work(*p.sizes, (math.prod(p.x_shape) + math.prod(p.w_shape)) * p.dtype.itemsize)


def plan(p: Problem, finish: Epilogue, allow_tf32: bool) -> Plan:
    if depthwise.suits(p):
        return depthwise.plan(p, finish)
    chip = target.of(p.device)
    precision = chip.precision(p.dtype, allow_tf32)
    kinds = _kinds(p, precision)

    def best(may_use_tma: bool) -> tuple[str, Tile]:
        timed = [(*found, kind) for kind in kinds if (found := tuning.fastest(chip, kind, work(kind, p), may_use_tma))]
        if timed:
            return min(timed)[2], min(timed)[1]
        return kinds[-1], tiles.portable(work(kinds[-1], p), p.dtype.itemsize, chip.multiprocessors)

    has_boxes = kinds == ["conv half channels-last"]
    kind, tile = best(tma.suits(p) or not has_boxes)
    aligned = plan_as(kind, tile, p, finish, precision)
    if not (has_boxes and tile.tma):
        return aligned
    misaligned = plan_as(*best(False), p, finish, precision)
    return lambda x, w, bias: (misaligned if (x.data_ptr() | w.data_ptr()) & 15 else aligned)(x, w, bias)


def plan_as(kind: str, tile: Tile, p: Problem, finish: Epilogue, precision: str) -> Plan:
    if kind.endswith(("packed", "in place")):
        return packed.plan(p, finish, tile, precision, kind.endswith("in place"))
    return (tma if tile.tma else portable).plan(p, finish, tile, precision)
