"""The tiles that kernels may run, and the rule that picks one.

`hwsel tune` times each candidate on a spread of shapes, and fits its time to the `terms` below. A call gets the tile,
and the number of parts of K, for which that sum is least. So there are no shapes that are served better than others.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..runtime import layout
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

    def fits(self, chip: Target, itemsize: int) -> bool:
        """A persistent program's epilogue cannot take over the memory of the loop."""
        loop = self.stages * (self.m + self.n) * self.k
        result = self.m * self.n // self.pieces if self.resident else 0
        return (chip.has_tma or not self.tma) and (loop + result) * itemsize < chip.shared_memory


class Timed(NamedTuple):
    tile: Tile
    costs: tuple[float, ...]  # microseconds for each of the `terms`

    def slowed(self, factor: float) -> "Timed":
        """If each step along K took `factor` times as long."""
        return Timed(self.tile, (*self.costs[:2], *(factor * cost for cost in self.costs[2:6]), *self.costs[6:]))


class Work(NamedTuple):
    """A stack of matrix products, whose K runs over `taps` times."""

    matrices: int
    m: int
    n: int
    k: int
    read: int  # bytes of the operands
    taps: int = 1
    may_split: bool = False


def _tma(*rows: tuple[int, int, int, int, int, int, int]) -> list[Tile]:
    return [Tile(*row[:5], tma=True, resident=row[5], pieces=row[6]) for row in rows]


def _pointers(*rows: tuple[int, int, int, int, int, int]) -> list[Tile]:
    return [Tile(*row[:5], pieces=row[5]) for row in rows]


def _packed(k: int) -> list[Tile]:
    by_tma = _tma(
        (128, 128, k, 4, 3, 2, 4),
        (256, 128, k, 8, 4, 0, 4),
        (128, 64, k, 4, 4, 2, 2),
        (256, 64, k // 2, 4, 4, 0, 4),
        (128, 128, k, 8, 3, 0, 2),
        (64, 64, k, 4, 4, 0, 1),
    )
    return by_tma + _pointers((128, 128, k, 8, 3, 2), (128, 64, k, 4, 3, 2), (64, 64, k // 2, 4, 3, 1))


def _in_place(k: int) -> list[Tile]:
    return _pointers((128, 256, k, 8, 3, 4), (128, 128, k, 4, 3, 2), (128, 64, k, 4, 3, 1), (64, 128, k, 4, 3, 1))


_HALF = _tma(
    (128, 256, 64, 8, 3, 1, 1),
    (128, 256, 64, 8, 4, 1, 4),
    (256, 128, 64, 8, 4, 1, 2),
    (128, 128, 64, 4, 5, 1, 1),
    (128, 128, 64, 4, 3, 2, 2),
    (128, 128, 64, 4, 3, 0, 1),
    (128, 64, 64, 4, 4, 2, 1),
    (64, 128, 64, 4, 6, 0, 1),
    (64, 64, 128, 4, 6, 0, 1),
    (64, 32, 256, 4, 4, 0, 1),
) + _pointers(
    (128, 256, 64, 8, 3, 1),
    (128, 128, 64, 4, 3, 1),
    (128, 64, 32, 4, 4, 1),
    (64, 64, 64, 4, 4, 1),
    (16, 64, 128, 4, 3, 1),
    (16, 32, 256, 4, 5, 1),
)
_SINGLE = _pointers(
    (128, 128, 32, 8, 3, 1), (128, 64, 32, 4, 3, 1), (64, 64, 32, 4, 3, 1), (64, 32, 32, 4, 3, 1), (16, 32, 64, 2, 4, 1)
)
_BOXES = _tma(
    (256, 128, 64, 8, 3, 1, 1), (128, 128, 64, 4, 5, 1, 1), (128, 64, 64, 4, 4, 2, 1), (64, 64, 64, 4, 4, 0, 1)
)
_GATHERED = _pointers((256, 64, 32, 4, 2, 1), (128, 64, 32, 4, 3, 1), (64, 64, 32, 4, 3, 1))

# By kind of work. Its second word says how operands are multiplied.
CANDIDATES = {
    **{f"matmul half {form}": _HALF for form in ("nt", "nn", "activated")},
    "matmul ieee": _SINGLE,
    "matmul ieee tn": _SINGLE + _pointers((32, 32, 64, 2, 3, 1)),
    "matmul tf32": _tma((128, 256, 32, 8, 3, 1, 4), (128, 128, 32, 4, 3, 0, 2), (64, 64, 32, 4, 4, 0, 1)) + _SINGLE,
    "conv tf32 packed": _packed(32),
    "conv tf32 in place": _in_place(32),
    "conv half packed": _packed(64),
    "conv half in place": _in_place(64),
    "conv half channels-last": _BOXES
    + _pointers((128, 128, 64, 4, 3, 1), (128, 64, 64, 4, 3, 1), (64, 64, 32, 4, 4, 1)),
    **{f"conv {precision} gathered": _GATHERED for precision in ("half", "tf32", "ieee")},
}

# For what has not been timed, by item size and largest first. Each fits 64 KiB of shared memory, the least of any chip.
PORTABLE = {
    2: (Tile(128, 128, 32, 4, 3), Tile(64, 64, 32, 4, 3), Tile(16, 32, 64, 2, 3)),
    4: (Tile(128, 64, 16, 4, 3), Tile(32, 32, 32, 4, 2)),
}
TERMS = 9
# How much faster than TMA a tile that loads by pointers must look. Its time swings with the pitch of the rows, which no
# term holds.
_MARGIN = 1.1


def _count(tile: Tile, work: Work) -> int:
    return work.matrices * layout.cdiv(work.m, tile.m) * layout.cdiv(work.n, tile.n)


def terms(tile: Tile, work: Work, multiprocessors: int) -> tuple[float, ...]:
    """What a matmul's time is made of. Which of these count depends on the tile, and on how many share a processor."""
    blocks = work.taps * layout.cdiv(work.k, tile.k)
    steps = layout.cdiv(blocks, tile.splits)
    parts = layout.cdiv(blocks, steps) if blocks else 1
    share = _count(tile, work) * parts / multiprocessors
    waves = layout.cdiv(_count(tile, work) * parts, multiprocessors)
    joined = parts * work.matrices * work.m * work.n if parts > 1 else 0
    loops = steps, waves * steps, layout.cdiv(waves, 2) * steps, share * steps
    return 1, waves, *loops, work.read / 2**20, parts > 1, joined / 2**20


def with_splits(tile: Tile, work: Work, multiprocessors: int) -> Iterator[Tile]:
    """With K whole, and then in as many parts as give each multiprocessor one, two or four."""
    count, most = max(_count(tile, work), 1), work.k // tile.k // 2
    wanted = (1, 2, 4) if work.may_split and count < 2 * multiprocessors else ()
    for splits in sorted({1, *(max(1, min(n * multiprocessors // count, most)) for n in wanted)}):
        yield tile._replace(splits=splits)


def fastest(timed: Sequence[Timed], work: Work, multiprocessors: int, tma: bool = True) -> tuple[float, Tile] | None:
    """The microseconds that the best of these takes, and that tile. `tma` says whether the tensors allow TMA."""
    options = [
        (sum(cost * term for cost, term in zip(costs, terms(tile, work, multiprocessors), strict=True)), tile)
        for whole, costs in timed
        if tma or not whole.tma
        for tile in with_splits(whole, work, multiprocessors)
    ]
    return min(options, key=lambda option: option[0] * (1 if option[1].tma else _MARGIN), default=None)


def portable(work: Work, itemsize: int, multiprocessors: int) -> Tile:
    for tile in PORTABLE[itemsize]:
        if _count(tile, work) >= multiprocessors and tile.m < 2 * work.m and tile.n < 2 * work.n:
            return tile
    splits = min(2 * multiprocessors // max(_count(tile, work), 1), work.k // 256) if work.may_split else 1
    return tile._replace(splits=max(1, splits))


class AttentionTile(NamedTuple):
    own: int  # rows that a program keeps
    step: int  # rows of the other side that it takes at a time
    warps: int
    stages: int


class AttentionTiles(NamedTuple):
    forward: AttentionTile
    query_gradient: AttentionTile
    key_gradients: AttentionTile


def _attention(forward: tuple[int, int, int, int], backward: tuple[int, int, int, int]) -> AttentionTiles:
    return AttentionTiles(AttentionTile(*forward), AttentionTile(*backward), AttentionTile(*backward))


# By the heads' width. The last of each is portable.
ATTENTION = {
    64: [_attention((64, 64, 4, 2), (64, 64, 4, 2)), _attention((64, 32, 4, 1), (64, 32, 4, 1))],
    128: [
        AttentionTiles(AttentionTile(128, 64, 8, 2), AttentionTile(128, 64, 8, 1), AttentionTile(128, 32, 8, 2)),
        _attention((128, 64, 8, 2), (128, 64, 8, 1)),
        _attention((64, 32, 4, 1), (64, 32, 4, 1)),
        _attention((32, 16, 4, 1), (32, 16, 4, 1)),
    ],
}
# For the float32 split, whose stages hold two float16 blocks of each operand. Its columns and depth are fixed.
SPLIT = _tma((128, 128, 64, 8, 3, 0, 1)) + _pointers(
    (128, 128, 64, 8, 3, 1), (128, 128, 64, 8, 2, 1), (64, 128, 64, 4, 2, 1), (64, 128, 64, 8, 2, 1)
)
