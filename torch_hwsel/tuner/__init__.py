"""`hwsel tune`: measure a card step by step, and store what was found. It needs Triton."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import psutil
import torch
import tqdm

from hwsel_kernels import tuning
from hwsel_kernels.tuning import Tuning

from .._dispatch import cache, toolchain
from . import gains, split_kernels, tile_costs
from .bench import Bench, OutOfTime

# Nothing starts after this many seconds, which leaves what has started a minute of the five.
_DEADLINE = 240.0


class _Step(NamedTuple):
    name: str
    run: Callable[[Bench, Tuning], Tuning]  # adds what it finds


def _steps(bench: Bench) -> list[_Step]:
    """Those that gain most come first. A gain is measured after the tiles that it runs on."""

    def gain(*names: str) -> list[_Step]:
        is_used = not torch.version.hip and bench.device.type != "xpu"  # accelerate() acts only on NVIDIA cards.
        return [_Step(", ".join(names), functools.partial(gains.measure, names))] if is_used else []

    def fit(*kinds: str) -> list[_Step]:
        usable = [kind for kind in kinds if bench.chip.has_tf32 or "tf32" not in kind]
        return [_Step(f"{kind} tiles", functools.partial(tile_costs.measure, kind)) for kind in usable]

    others = gain("layer norm", "group norm", "batch norm", "loss", "depthwise")
    if not toolchain.multiplies(bench.device):
        return others
    first = [
        _Step("float32 split", split_kernels.measure_split),
        _Step("attention tiles", split_kernels.measure_attention),
    ]
    rest = [kind for kind in tile_costs.KINDS if not kind.startswith("matmul half n")]
    odd = fit("matmul half nt", "matmul half nn") + gain("odd product")
    return first + gain("float32 product", "attention") + others + odd + fit(*rest)


def tune(device: torch.device, started: float | None = None) -> list[str]:
    """The report's lines. Time counts from `started`, which by default is the start of this process."""
    started = started or psutil.Process().create_time()
    bench = Bench(device, started + _DEADLINE)
    before, left_out = tuning.find(bench.chip), list[str]()
    draft = before.tuning  # What there is no time for stays as it was.
    try:
        with bench.ready():
            for step in (bar := tqdm.tqdm(_steps(bench), unit="step", leave=False, dynamic_ncols=True)):
                bar.set_description(step.name)
                tuning.FOUND[bench.chip] = tuning.Found(draft, "draft")
                cache.clear()
                try:
                    draft = step.run(bench, draft)
                except OutOfTime:
                    left_out.append(step.name)
                except torch.OutOfMemoryError:
                    bench.notes.append(f"{step.name}: not measured, since the card's memory ran out")
                bench.end_step()
    finally:
        tuning.FOUND[bench.chip] = before
        cache.clear()
    if not draft.split:
        draft = dataclasses.replace(draft, gains={k: v for k, v in draft.gains.items() if k != "float32 product"})
    file = tuning.save(bench.chip, draft)
    lines = [f"Tuned {bench.chip.name} in {time.time() - started:.0f} s.", *bench.notes]
    if left_out:
        lines.append(
            f"No time was left for: {'; '.join(left_out)}. A second run has less to compile, and gets further."
        )
    return [*lines, f"Stored in {file}"]
