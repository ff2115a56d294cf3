"""Tune the two kernels that split float32 into high and low float16 parts: the matmul, and attention."""

import dataclasses
import functools
from typing import Any

import torch
import torch.nn.functional as F

from hwsel_kernels import attention
from hwsel_kernels.blocks.epilogue import Epilogue
from hwsel_kernels.matmul import Tensors, describe, split
from hwsel_kernels.runtime.builder import Builder
from hwsel_kernels.tuning import Split, Tuning, tiles
from hwsel_kernels.tuning.tiles import AttentionTiles, Tile

from .bench import Bench, Function, error, planned

_SIDE, _DEPTH = 128, 64  # a tile's columns, and a block of K
_BLOCKS = 8, 64  # of K, in a short matmul and a long one
_UNTIMED = 1.0, 1e9, 1.0, 1.0, 0.0  # with such an overhead, K stays whole
_LENGTH = 1024  # of attention


def _run(measured: Split, a: torch.Tensor, b: torch.Tensor) -> Function:
    return planned(
        lambda builder, a, b: split.plan(builder, describe(a, b), Tensors(a, b), Epilogue(), trial=measured), a, b
    )


def _matmul(measured: Split, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return _run(measured, a, b)(a, b)[0]


def measure_split(bench: Bench, draft: Tuning) -> Tuning:
    processors = bench.chip.multiprocessors
    side = max(3, round((8 * processors) ** 0.5)) * _SIDE  # Each multiprocessor gets about eight tiles.
    short, long = ([bench.randn(torch.float32, side, n * _DEPTH) for _ in "ab"] for n in _BLOCKS)
    short, long = [short[0], short[1].T], [long[0], long[1].T]
    trials = {f"split tile {list(tile)}": Split(tile, *_UNTIMED) for tile in tiles.SPLIT if _may_fit(tile, bench)}
    working = bench.attempt({name: functools.partial(_matmul, trial, *short) for name, trial in trials.items()})
    runs = {trials[name].tile: _run(trials[name], *long) for name in working}
    if not runs:
        return dataclasses.replace(draft, split=None)
    times = bench.race({**runs, None: torch.mm}, long)
    tile = min(runs, key=times.__getitem__)
    trial = Split(tile, *_UNTIMED)

    # Splitting moves bytes at about three quarters of a copy's rate. The rest of the time is the tiles'.
    bandwidth = 0.75 * 2 * long[0].nbytes / bench.race({"copy": torch.clone}, long[:1])["copy"]
    waves = -(-(side // tile.m) * (side // _SIDE) // processors)
    totals = bench.race({tile: _run(trial, *short)}, short)[tile], times[tile]
    quick, slow = (
        (total - 4 * a.nbytes / bandwidth) / waves for total, (a, _) in zip(totals, (short, long), strict=True)
    )
    step = max(slow - quick, 0) / (_BLOCKS[1] - _BLOCKS[0])
    rival = long[0].numel() * side / times[None] / processors

    exact = bench.exactly(short[0]) @ bench.exactly(short[1])
    shrunk = 1 - (bench.exactly(_matmul(trial, *short)) * exact).sum() / exact.square().sum()
    numbers = step, max(quick - _BLOCKS[0] * step, 0), rival, bandwidth, min(max(shrunk.item(), 0), 2**-21)
    measured = Split(tile, *(float(f"{number:.3g}") for number in numbers))
    worst = _inaccuracy(bench, measured, short[0], short[1])
    verdict = "so it is never used" if worst > 1.25 else "at worst"
    bench.notes.append(f"float32 split: {worst:.2f} times torch's error, {verdict}")
    return dataclasses.replace(draft, split=None if worst > 1.25 else measured)


def _may_fit(tile: Tile, bench: Bench) -> bool:
    """Chips whose tensor cores read registers keep one stage there."""
    return tile._replace(stages=2 * max(tile.stages - 1, 1)).fits(bench.chip, 2)


def _inaccuracy(bench: Bench, measured: Split, a: torch.Tensor, b: torch.Tensor) -> float:
    """The split's error over torch's, or over one float32 step if that is more, on the data that suits it least."""
    wide = torch.logspace(-6, 6, a.shape[1], device=a.device)
    ratios = []
    for left, right in ((a, b), (a.abs(), b.abs()), (a * wide, b), (a * wide, (b.T / wide).T)):
        exact = bench.exactly(left) @ bench.exactly(right)
        ratios.append(error(_matmul(measured, left, right), exact) / max(error(left @ right, exact), 2**-23))
    return max(ratios)


def _plan_attention(choice: AttentionTiles, builder: Builder, grad: torch.Tensor, *tensors: torch.Tensor) -> Any:
    query, key, value, mask = tensors
    inputs = attention.Inputs(query, key, value, mask, query.shape[3] ** -0.5)
    out, log_sums = attention.plan(builder, False, True, *inputs, tiles=choice)
    return out, *attention.plan_backward(builder, grad, out, log_sums, False, False, *inputs, tiles=choice)[:3]


def _exact_attention(grad: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    leaves = [t.requires_grad_() for t in tensors[:3]]
    out = F.scaled_dot_product_attention(leaves[0], leaves[1], leaves[2], tensors[3])
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def measure_attention(bench: Bench, draft: Tuning) -> Tuning:
    """With a float mask, for which the kernels need most memory."""
    heads, mask = max(1, bench.chip.multiprocessors // 4), bench.randn(torch.float32, 1, 1, _LENGTH, _LENGTH)
    args = {
        width: [*(bench.randn(torch.float32, 1, heads, _LENGTH, width) for _ in range(4)), mask]
        for width in tiles.ATTENTION
    }
    names = {
        f"attention tiles {[list(tile) for tile in choice]} for width {width}": (width, choice)
        for width, choices in tiles.ATTENTION.items()
        for choice in choices
    }
    steps = {
        name: planned(functools.partial(_plan_attention, own), *args[width]) for name, (width, own) in names.items()
    }
    results = bench.attempt({name: functools.partial(steps[name], *args[width]) for name, (width, _) in names.items()})
    best = {}
    for width, tensors in args.items():
        exact = _exact_attention(*map(bench.exactly, tensors))
        errors = {name: error(result, exact) for name, result in results.items() if names[name][0] == width}
        bench.notes += [
            f"{name}: left out, since the result is wrong by {e:.1e}" for name, e in errors.items() if e > 2e-6
        ]
        if runs := {names[name][1]: steps[name] for name, e in errors.items() if e <= 2e-6}:
            times = bench.race(runs, tensors)
            best[width] = min(times, key=times.__getitem__)
    return dataclasses.replace(draft, attention=best)
