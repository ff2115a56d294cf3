"""Treat this card as one that the package does not know and that has no TMA, tune it, and time what that gains.

`python -m benchmarks.unknown_card`, with empty caches. It prints the figures as JSON.
"""

import dataclasses
import json
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import psutil
import torch

import torch_hwsel as hw
from hwsel_kernels import tuning
from hwsel_kernels.tuning import target
from torch_hwsel import tuner

from . import timing

CARD = torch.device("cuda:0")


def speedup(function: Callable[..., Any], args: tuple[Any, ...], graph: bool) -> float:
    batches, samples = {}, {False: [], True: []}
    for on in samples:
        with hw.accelerate(on):
            batches[on] = timing.batch(function, [args], CARD, 0.02, graph)
    for _ in range(5):
        for on, times in samples.items():
            with hw.accelerate(on):
                times.append(batches[on].seconds())
    return statistics.median(samples[False]) / statistics.median(samples[True])


def main() -> dict[str, Any]:
    chip = dataclasses.replace(target.of(CARD), arch="sm_99", name="unknown", has_tma=False)
    target.of = lambda device: chip
    with warnings.catch_warnings(record=True) as advice, hw.accelerate():
        torch.mm(*torch.ones(2, 2048, 2048, device=CARD))
    assert len(advice) == 1 and not any(calls.taken for calls in hw.acceleration().ops.values())

    report = tuner.tune(CARD)
    seconds = time.time() - psutil.Process().create_time()
    tuning.FOUND.clear()  # so that the record is read back
    assert not tuning.of(chip).split.tile.tma

    a, b = torch.randn(2, 4096, 4096, device=CARD)
    with hw.accelerate():
        ours, exact = a @ b, a.double() @ b.double()
    assert (ours - exact).norm() < (a @ b - exact).norm()
    matmul = speedup(torch.mm, (a, b), graph=True)

    from . import models  # late, since loading the libraries is no part of tuning

    with CARD:
        job = models.gpt2()
    step = speedup(models.stepper(job.model, job.loss), job.batch, graph=False)
    return {"seconds": seconds, "matmul": matmul, "step": step, "report": report}


if __name__ == "__main__":
    print(json.dumps(main()))
