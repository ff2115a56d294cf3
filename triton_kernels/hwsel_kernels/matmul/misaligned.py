"""The choice for half-type operands whose rows are an odd multiple of 16 bytes apart.

Every other row then crosses the memory's 32-byte sectors, and TMA loads the operand at half the rate. A large tile
hides that for one operand, and a copy into alignment can pay for the other.
"""

import itertools
from typing import Any

from .. import tuning
from ..tuning import tiles
from ..tuning.target import Target
from ..tuning.tiles import Tile
from . import tma
from .problem import Problem

_SUMS_A_ROW = 48  # a step is bound by its loads if the tile has fewer sums than this for each row that it loads
_LAUNCH = 2.0  # microseconds that a copy takes beyond its bytes


def choose(chip: Target, kind: str, p: Problem) -> tuple[Tile, Any] | None:
    """A TMA tile, and whether to copy A and B. None if neither is misaligned, or such tiles have not been timed."""
    misaligned = [tma.is_aligned(x, p.dtype) and not tma.is_aligned(x, p.dtype, 32) for x in (p.a, p.b)]
    if p.dtype.itemsize != 2 or not any(misaligned) or not tma.suits(p):
        return None
    measured, work, options = tuning.of(chip), p.work, []
    timed = [row for row in measured.tiles.get(kind, ()) if row.tile.tma]
    copying = [_LAUNCH + 2 * p.bytes_of(x) / measured.split.bandwidth for x in (p.a, p.b)] if measured.split else []
    for copies in itertools.product(*[(False, True) if slow and copying else (False,) for slow in misaligned]):
        left = [slow and not copied for slow, copied in zip(misaligned, copies, strict=True)]
        slowed = [row.slowed(_slowdown(row.tile, work, left)) for row in timed]
        if best := tiles.fastest(slowed, work, chip.multiprocessors):
            options.append((best[0] + sum(itertools.compress(copying, copies)), best[1], copies))
    return min(options)[1:] if options else None


def _slowdown(tile: Tile, work: tiles.Work, misaligned: list[bool]) -> float:
    rows = min(tile.m, work.m), min(tile.n, work.n)
    step = max(sum(rows), tile.m * tile.n / _SUMS_A_ROW)
    return max(1, (sum(rows) + sum(itertools.compress(rows, misaligned))) / step)
