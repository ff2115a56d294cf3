"""Tile choices. A chip with a table gets those of the nearest shape that benchmarks/tune.py timed."""

import functools
import json
import math
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

from . import layout
from .target import Target


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    splits: int = 1  # parts that K is cut into
    tma: bool = False
    resident: int = 0  # persistent programs a multiprocessor; 0 launches one program a tile
    pieces: int = 1  # column slices that the epilogue works in, to save shared memory


# For chips without a table, largest first. Each fits 64 KiB of shared memory, the least of any target.
PORTABLE = {
    2: (Tile(128, 128, 32, 4, 3), Tile(64, 64, 32, 4, 3), Tile(16, 32, 64, 2, 3)),
    4: (Tile(128, 64, 16, 4, 3), Tile(32, 32, 32, 4, 2)),
}


@functools.cache
def table(arch: str) -> dict[str, list[tuple[list[int], list[Tile]]]]:
    """For each kind of work, the timed shapes, each with its best tile and its best without TMA."""
    file = resources.files(__package__) / "tables" / f"{arch}.json"
    kinds = json.loads(file.read_text()) if file.is_file() else {}
    return {kind: [(shape, [Tile(*tile) for tile in best]) for shape, *best in rows] for kind, rows in kinds.items()}


def choose(chip: Target, kind: str, shape: Sequence[int], itemsize: int, tma: bool) -> Tile:
    """The tile for `shape`, which is (matrices, M, N, K). `tma` says whether the tensors allow TMA."""
    rows = table(chip.arch).get(kind)
    if rows:
        _, best = min(rows, key=lambda row: _distance(row[0], shape))
        return best[0] if tma else best[-1]
    matrices, m, n, k = shape
    for tile in PORTABLE[itemsize]:
        count = matrices * layout.cdiv(m, tile.m) * layout.cdiv(n, tile.n)
        if count >= chip.multiprocessors and tile.m < 2 * m and tile.n < 2 * n:
            return tile
    return tile._replace(splits=max(1, min(chip.multiprocessors // max(count, 1), k // 256)))


def _distance(a: Sequence[int], b: Sequence[int]) -> float:
    return sum(math.log(max(x, 1) / max(y, 1)) ** 2 for x, y in zip(a, b, strict=True))
