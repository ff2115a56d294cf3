"""2-D convolution, with an optional bias and activation: the choice among its kernels."""

import math

import torch

from ..blocks.epilogue import Epilogue, Plan
from ..runtime import layout, target, tiles
from ..runtime.tiles import Tile
from . import depthwise, packed, portable, tma
from .problem import Problem, describe

__all__ = ["Problem", "depthwise", "describe", "kind_of", "plan"]


def kind_of(p: Problem, precision: str) -> str:
    """The section of the tile table for this convolution."""
    order = "nhwc" if p.x_strides[1] == 1 else "nchw"
    return f"conv {precision if p.dtype == torch.float32 else 'half'} {order}"


def plan(
    p: Problem,
    x: torch.Tensor,
    weight: torch.Tensor,
    finish: Epilogue,
    allow_tf32: bool,
    tile: Tile | None = None,
) -> Plan:
    if tile is None and depthwise.suits(p):
        return depthwise.plan(p, finish)
    chip = target.of(p.device)
    precision = chip.precision(p.dtype, allow_tf32)
    wide = layout.needs_int64(x, weight, counts=[math.prod(p.out_shape)])

    def choose(with_tma: bool) -> Tile:
        return tiles.choose(chip, kind_of(p, precision), p.sizes, p.dtype.itemsize, with_tma)

    tile = tile or choose(tma.suits(p))
    if not tile.tma:
        return portable.plan(p, finish, tile, precision, wide)
    aligned = tma.plan(p, finish, tile, precision)
    misaligned = portable.plan(p, finish, choose(False), precision, wide)
    return lambda x, w, bias: (misaligned if (x.data_ptr() | w.data_ptr()) & 15 else aligned)(x, w, bias)
