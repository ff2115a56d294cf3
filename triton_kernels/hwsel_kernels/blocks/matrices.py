"""Products of matrices whose rows are picked by an index."""

import triton
import triton.language as tl

from ..tuning.tiles import Tile
from . import formulas


@triton.jit
def product(
    left: tl.tuple, right: tl.tuple, WIDTH: tl.constexpr, PRECISION: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """Each row of one times each of the other. A side is its rows' starts, which of them exist, and their step."""
    k, total = tl.arange(0, BK), tl.zeros((left[0].shape[0], right[0].shape[0]), tl.float32)
    for step in range(tl.cdiv(WIDTH, BK)):
        at = k + step * BK
        a = tl.load(left[0][:, None] + at[None, :] * left[2], left[1][:, None] & (at < WIDTH)[None, :], 0.0)
        b = tl.load(right[0][None, :] + at[:, None] * right[2], right[1][None, :] & (at < WIDTH)[:, None], 0.0)
        total = formulas.multiply(a, b, total, PRECISION)
    return total


def tile_for(itemsize: int, shared_memory: int) -> Tile:
    """Two programs fit on one of Hopper's multiprocessors, so one multiplies while the other finishes its tile."""
    stages = 3 if shared_memory >= 96 << 10 else 2
    return Tile(128, 128, 64, 4, stages) if itemsize == 2 else Tile(128, 64, 32, 4, stages)
