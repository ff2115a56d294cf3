"""What importing and selecting cost. Each cold figure comes from new processes."""

import compileall
import statistics
import timeit

import pytest
import torch

import torch_hwsel as hw
from tests.children import python

COLD = """
import sys, time, torch
start = time.perf_counter()
import torch_hwsel as hw
imported = time.perf_counter()
answer = hw.best_device().type != "cpu" if sys.argv[1] == "hwsel" else torch.cuda.is_available()
print(imported - start, time.perf_counter() - imported, int(answer))
"""


def test_import_and_selection(benchmark):
    if torch.cuda.is_initialized():
        pytest.skip("an open context keeps the driver warm: run this file first, or alone")
    compileall.compile_dir(hw.__path__[0], quiet=1)  # as pip does when it installs
    samples = {"hwsel": [], "torch": []}

    def cold(who):
        samples[who].append([float(word) for word in python("-c", COLD, who).stdout.split()])

    benchmark.pedantic(lambda: cold("hwsel"), setup=lambda: cold("torch"), rounds=3)
    (imported, first, gpu), (_, peer, torchs) = (map(statistics.median, zip(*s, strict=True)) for s in samples.values())
    assert gpu >= torchs
    info = hw.device_info(hw.best_device())
    repeat = timeit.timeit(hw.best_device, number=100_000) / 100_000
    beside = f", {first / peer:.2f}x a cold `torch.cuda.is_available()` ({peer * 1e3:.0f} ms)" if torchs else ""
    benchmark.extra_info.update(
        device=f"{info.name} ({info.backend})",
        note=f"`import torch_hwsel` adds {imported * 1e3:.0f} ms to `import torch`. The first `best_device()` takes "
        f"{first * 1e3:.0f} ms{beside}, and a repeat {repeat * 1e6:.1f} µs.",
    )
