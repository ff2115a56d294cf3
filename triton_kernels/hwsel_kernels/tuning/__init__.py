"""What was measured on a kind of card: `hwsel tune`'s record of it, or else the package's table for its architecture.

docs/tuning.md describes the format. Both kinds of file have it.
"""

import json
import math
import os
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import triton

from .. import cache_directory
from . import tiles
from .target import Target
from .tiles import AttentionTiles, Tile, Timed

FORMAT = 1
_MOST_BYTES = 1 << 20
Choice = TypeVar("Choice")


class Split(NamedTuple):
    """The float32 split. Times are microseconds on one multiprocessor."""

    tile: Tile
    step: float  # for one block of K
    overhead: float  # for a tile, beyond its steps
    rival: float  # torch's multiply-adds in a microsecond, on a large cube
    bandwidth: float  # the bytes that splitting moves in a microsecond, on the whole card
    truncation: float  # the mean share by which tensor cores, which round towards zero, shrink a block's sum


@dataclass(frozen=True)
class Tuning:
    tiles: Mapping[str, Sequence[Timed]] = field(default_factory=dict)  # by kind of work
    split: Split | None = None  # None where it is less accurate than torch, or was not measured
    attention: Mapping[int, AttentionTiles] = field(default_factory=dict)  # by width
    gains: Mapping[str, float] = field(default_factory=dict)  # torch's GPU time over ours, where we won
    limits: Mapping[str, int] = field(default_factory=dict)  # the smallest size that won, where it was measured


class Found(NamedTuple):
    tuning: Tuning
    source: Path | str | None  # a record's path, a table's name, or None for a card that is not tuned
    complaint: str | None = None  # why a record was ignored


FOUND: dict[Target, Found] = {}  # the tuner puts its drafts here


def of(chip: Target) -> Tuning:
    return find(chip).tuning


def find(chip: Target) -> Found:
    if chip not in FOUND:
        FOUND[chip] = _look(chip)
    return FOUND[chip]


def _look(chip: Target) -> Found:
    file, complaint = path(chip), None
    try:
        with open(file, "rb") as opened:
            record = json.loads(opened.read(_MOST_BYTES))
        if {name: record[name] for name in _key(chip)} == _key(chip):
            return Found(_parse(record, chip), file)
        complaint = f"{file} is stale: it has another format, card or version"
    except (FileNotFoundError, NotADirectoryError):
        if others := sorted(file.parent.glob("*.json")):
            complaint = f"{others[-1]} is stale: this is torch {torch.__version__} with Triton {triton.__version__}"
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        complaint = f"{file} is damaged: {error!r:.120}"
    table = resources.files(__package__) / "tables" / f"{chip.arch}.json"
    if table.is_file() and not set((shipped := json.loads(table.read_bytes()))["except"]) & set(chip.name.split()):
        return Found(_parse(shipped, chip), chip.arch, complaint)
    return Found(Tuning(), None, complaint)


def _key(chip: Target) -> dict[str, Any]:
    card = f"{chip.name}, {chip.arch}, {chip.multiprocessors} multiprocessors"
    return {"format": FORMAT, "card": card, "torch": str(torch.__version__), "triton": triton.__version__}


def path(chip: Target) -> Path:
    """Environments that share a cache each have their own."""
    card, versions = _key(chip)["card"], f"torch {torch.__version__} triton {triton.__version__}"
    folder, stem = (re.sub(r"[^\w.+]+", "-", name) for name in (card, versions))
    return cache_directory.path() / "tuning" / folder / f"{stem}.json"


def _among(choices: Sequence[Choice], stored: Any) -> Choice:
    return choices[json.loads(json.dumps(choices)).index(stored)]


def _amounts(numbers: Sequence[Any], count: int, least: float = 0.0) -> tuple[float, ...]:
    if len(numbers) != count or not all(type(n) in (int, float) and least <= n < math.inf for n in numbers):
        raise ValueError(f"expected {count} amounts, not {numbers}")
    return tuple(map(float, numbers))


def _parse(record: dict[str, Any], chip: Target) -> Tuning:
    """Only candidates are let through, so that no file can make a kernel run a tile that it was not written for."""

    def usable(choices: Sequence[Tile]) -> list[Tile]:
        return [tile for tile in choices if chip.has_tma or not tile.tma]

    timed = {
        kind: [
            Timed(_among(usable(tiles.CANDIDATES[kind]), tile), _amounts(costs, tiles.TERMS)) for tile, costs in rows
        ]
        for kind, rows in record["tiles"].items()
    }
    if (split := record["split"]) is not None:
        step, overhead, truncation = _amounts([split["step"], split["overhead"], split["truncation"]], 3)
        rival, bandwidth = _amounts([split["rival"], split["bandwidth"]], 2, 1e-6)
        split = Split(_among(usable(tiles.SPLIT), split["tile"]), step, overhead, rival, bandwidth, truncation)
        if truncation > 2**-20:
            raise ValueError(f"a truncation of {truncation} is more than rounding")
    attention = {int(width): _among(tiles.ATTENTION[int(width)], own) for width, own in record["attention"].items()}
    gains, limits = (
        dict(zip(table, _amounts([*table.values()], len(table), 1), strict=True))
        for table in (record["gains"], record.get("limits", {}))
    )
    return Tuning(timed, split, attention, gains, {work: int(size) for work, size in limits.items()})


def save(chip: Target, tuning: Tuning) -> Path:
    """Readers see the earlier record or this one, whole."""
    record = _key(chip) | vars(tuning) | {"split": tuning.split and tuning.split._asdict()}
    file = path(chip)
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f"{uuid.uuid4().hex}.draft")
    try:
        with open(draft, "w", encoding="utf-8") as opened:
            json.dump(record, opened)
            opened.flush()
            os.fsync(opened.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    FOUND[chip] = Found(tuning, file)
    return file


def fastest(chip: Target, kind: str, work: tiles.Work, tma: bool = True) -> tuple[float, Tile] | None:
    return tiles.fastest(of(chip).tiles.get(kind, ()), work, chip.multiprocessors, tma)


def tile_for(chip: Target, kind: str, work: tiles.Work, itemsize: int, tma: bool = True) -> Tile:
    best = fastest(chip, kind, work, tma)
    return best[1] if best else tiles.portable(work, itemsize, chip.multiprocessors)
