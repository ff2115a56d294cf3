"""Matrix products, with an optional bias and activation: the choice among their kernels."""

import torch

from ..blocks.epilogue import Epilogue, Plan
from ..runtime import target, tiles
from ..runtime.tiles import Tile
from . import portable, split, tma
from .problem import Problem, describe, result_shape

__all__ = ["describe", "kind_of", "plan", "result_shape"]


def kind_of(p: Problem, finish: Epilogue, precision: str) -> str:
    """The section of the tile table for this product."""
    if p.dtype == torch.float32:
        return f"matmul {precision}"
    if finish.activation not in ("none", "relu"):
        return "matmul half activated"
    return "matmul half nt" if p.b.k_stride == 1 else "matmul half nn"


def plan(a: torch.Tensor, b: torch.Tensor, finish: Epilogue, allow_tf32: bool, tile: Tile | None = None) -> Plan:
    """`tile` overrules the table, for the tuner."""
    p, chip = describe(a, b), target.of(a.device)
    precision = chip.precision(p.dtype, allow_tf32)
    if tile is None:
        if p.dtype == torch.float32 and precision == "ieee" and split.wins(chip, p, "portable"):
            return split.plan(p, finish)
        tile = tiles.choose(chip, kind_of(p, finish, precision), p.sizes, p.dtype.itemsize, tma.suits(p))
    return (tma if tile.tma else portable).plan(p, finish, tile, precision)
