"""Time the candidate tiles of a kind of matmul or convolution, and fit each one's costs."""

import collections
import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from hwsel_kernels import conv, matmul
from hwsel_kernels.blocks.epilogue import Epilogue
from hwsel_kernels.tuning import Tuning, tiles
from hwsel_kernels.tuning.tiles import Tile, Timed, Work

from .bench import Bench, Function, error, planned

KINDS = tuple(tiles.CANDIDATES)
_SHAPES = 28  # for each kind
# Beyond those, matmuls in which one term of the rule is nearly all: a long K, few rows, a short K, and few columns,
# whose time goes on reading. Without them a tile's cost for that term is a guess.
_EXTREMES = [
    (32, 64, 8192),
    (96, 192, 30000),
    (192, 64, 60000),
    (320, 448, 12000),
    (16, 3072, 5000),
    (48, 7168, 3000),
    (112, 3584, 3500),
    (60000, 192, 64),
    (12000, 3072, 64),
    (30000, 640, 128),
    (50000, 64, 1536),
    (140000, 128, 320),
    (24000, 192, 3072),
]
_WITHIN = {"half": 4e-3, "tf32": 3e-3, "ieee": 2e-5}


class _Case(NamedTuple):
    work: Work
    args: tuple[Any, ...]
    plan: Callable[..., Any]  # of a tile, a builder and the arguments
    reference: Callable[..., torch.Tensor]


def _sizes(kind: str, multiprocessors: int) -> list[float]:
    """Multiply-adds, rising from a few microseconds' worth to a millisecond's."""
    most = {"half": 31, "tf32": 29, "ieee": 26}[kind.split()[1]]
    most = min(most, 25 if "gathered" in kind else 27 if "in place" in kind else 29 if "conv" in kind else most)
    return [multiprocessors * 2 ** (19 + (most - 19) * (at / (_SHAPES - 1)) ** 0.8) for at in range(_SHAPES)]


def _shapes(kind: str, multiprocessors: int, dice: random.Random) -> Iterator[tuple[int, int, int]]:
    """M, N and K, as multiples of 16, 64 and 64, so that they share their kernels."""
    for size in _sizes(kind, multiprocessors):
        reach = max(0.7, min(4.5, (40 - math.log2(size)) / 2.5))  # The larger it is, the nearer to a cube.
        skews = [dice.uniform(-reach, reach) for _ in range(3)]
        sides = [size ** (1 / 3) * 2 ** (skew - sum(skews) / 3) for skew in skews]
        m, n, k = (unit * max(1, round(side / unit)) for side, unit in zip(sides, (16, 64, 64), strict=True))
        yield m, n, k
    for m, n, k in _EXTREMES:
        scale = multiprocessors / 128
        yield (m, n, 64 * math.ceil(k * scale / 64)) if k > m else (16 * math.ceil(m * scale / 16), n, k)


def _matmul(bench: Bench, kind: str, dtype: torch.dtype, m: int, n: int, k: int) -> _Case:
    a = (bench.randn(dtype, k, m).T if kind.endswith("tn") else bench.randn(dtype, m, k)) / k**0.5
    b = bench.randn(dtype, k, n) if kind.endswith(("nn", "tn", "ieee")) else bench.randn(dtype, n, k).T
    finish, bias = (Epilogue(1, "gelu"), bench.randn(dtype, n)) if "activated" in kind else (Epilogue(), None)
    return _Case(
        matmul.describe(a, b).work,
        (a, b, bias),
        lambda tile, builder, *args: matmul.plan(builder, matmul.Tensors(*args), finish, "tf32" in kind, tile),
        lambda a, b, bias: a @ b if bias is None else F.gelu(a @ b + bias),
    )


def _convolution(bench: Bench, kind: str, dtype: torch.dtype, size: float, dice: random.Random) -> _Case:
    taps = 1 if "in place" in kind else dice.choice((1, 3)) if "channels-last" in kind else 3
    # The kernels that gather or load boxes are compiled for a side's factors of two.
    sides = (4, 8, 12, 16, 28, 32, 56, 64) if kind.endswith(("packed", "in place")) else (16, 32, 48)
    widths = (16,) if "gathered" in kind else (64, 128, 256, 320, 512, 1024)
    layers = list(itertools.product(widths, (64, 128, 192, 256, 512, 1024), sides))
    counts = {layer: round(size / (layer[0] * layer[1] * (taps * layer[2]) ** 2)) for layer in layers}
    inputs, outputs, side = layer = dice.choice([layer for layer in layers if 1 <= counts[layer] <= 256] or layers[:1])
    pictures = min(max(counts[layer], 1), 256)
    order = torch.channels_last if "channels-last" in kind else torch.contiguous_format
    x = bench.randn(dtype, pictures, inputs, side, side).to(memory_format=order)
    weight = bench.randn(dtype, outputs, inputs, taps, taps).to(memory_format=order)
    problem = conv.describe(x, weight, (1, 1), (taps // 2,) * 2, (1, 1), 1)
    precision, finish = bench.chip.precision(dtype, "tf32" in kind), Epilogue(1, "relu")
    return _Case(
        conv.work(kind, problem),
        (x, weight, bench.randn(dtype, outputs)),
        lambda tile, builder, *args: conv.plan_as(builder, kind, tile, problem, conv.Tensors(*args), finish, precision),
        lambda x, weight, bias: F.relu(F.conv2d(x, weight, bias, padding=taps // 2)),
    )


def _cases(bench: Bench, kind: str, dtype: torch.dtype) -> Iterator[_Case]:
    dice, processors = random.Random(kind), bench.chip.multiprocessors
    if kind.startswith("matmul"):
        return (_matmul(bench, kind, dtype, *shape) for shape in _shapes(kind, processors, dice))
    return (_convolution(bench, kind, dtype, size, dice) for size in _sizes(kind, processors))


def fit(rows: list[tuple[tuple[float, ...], float]]) -> tuple[float, ...]:
    """The costs, none negative, for which the rows' terms add up nearest to their times, in relative error."""
    shares = np.array([np.array(terms, float) / time for terms, time in rows])
    scales = np.maximum(np.linalg.norm(shares, axis=0), 1e-30)
    gram, wanted, costs = (shares / scales).T @ (shares / scales), (shares / scales).sum(0), np.zeros(len(scales))
    for _ in range(2000):  # This is coordinate descent.
        for at in range(len(costs)):
            costs[at] = max(0.0, costs[at] + wanted[at] - gram[at] @ costs)
    return tuple(round(float(cost), 5) for cost in costs / scales)


def measure(kind: str, bench: Bench, draft: Tuning) -> Tuning:
    precision, processors = kind.split()[1], bench.chip.multiprocessors
    dtype = bench.half if precision == "half" else torch.float32
    usable = [tile for tile in tiles.CANDIDATES[kind] if tile.fits(bench.chip, dtype.itemsize)]
    rows: dict[Tile, list[tuple[tuple[float, ...], float]]] = collections.defaultdict(list)
    for case in _cases(bench, kind, dtype):
        bench.check_time()
        runs = {
            tile: planned(functools.partial(case.plan, tile), *case.args)
            for whole in usable
            for tile in tiles.with_splits(whole, case.work, processors)
        }
        faulty = {tile._replace(splits=1) for tile in _faulty(bench, kind, case, runs)}
        usable = [tile for tile in usable if tile not in faulty]
        runs = {tile: run for tile, run in runs.items() if tile._replace(splits=1) in usable}
        for tile, time in bench.race(runs, case.args).items():
            rows[tile._replace(splits=1)].append((tiles.terms(tile, case.work, processors), time))
    timed = [Timed(tile, fit(rows[tile])) for tile in usable]
    return dataclasses.replace(draft, tiles={**draft.tiles, kind: timed})


def _faulty(bench: Bench, kind: str, case: _Case, runs: dict[Tile, Function]) -> list[Tile]:
    """Those that do not run, or whose result is wrong. float32 is exact enough to judge the half types."""
    widen = torch.Tensor.float if "half" in kind else bench.exactly
    exact, names = case.reference(*(t if t is None else widen(t) for t in case.args)), {f"{kind}, {t}": t for t in runs}
    results = bench.attempt({name: functools.partial(runs[tile], *case.args) for name, tile in names.items()})
    errors = {name: error(result[0], exact) for name, result in results.items()}
    wrong = {name: size for name, size in errors.items() if size > _WITHIN[kind.split()[1]]}
    bench.notes += [f"{name}: left out, since its result is wrong by {size:.1e}" for name, size in wrong.items()]
    return [tile for name, tile in names.items() if name in wrong or name not in errors]
