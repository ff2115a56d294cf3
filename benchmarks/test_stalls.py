"""What accelerate() costs on the host: compiling, and the time of a call."""

import json
import statistics
import time

import pytest
import torch

import torch_hwsel as hw
from tests.children import python

from .conftest import relative_error
from .test_training import on_hopper


def test_first_steps(cuda, benchmark, tmp_path):
    def run(contender, steps):
        done = python(
            "-m",
            "benchmarks.first_steps",
            contender,
            steps,
            TRITON_CACHE_DIR=tmp_path / contender,
            HWSEL_CACHE_DIR=tmp_path,
        )
        return json.loads(done.stdout)

    torchs, cold, warm = benchmark.pedantic(lambda: (run("torch", 60), run("hwsel", 60), run("hwsel", 0)))
    benchmark.extra_info.update(
        device=f"{torch.cuda.get_device_name(cuda)} (cuda)",
        note=f"In a new process, BERT's first step takes {torchs['first']:.1f} s by default. `accelerate` adds "
        f"{cold['first'] - torchs['first']:.1f} s from empty caches, for {cold['at first']} kernels, and "
        f"{warm['first'] - torchs['first']:.1f} s from warm ones. The next 60 steps, of random lengths from 60 to "
        f"300, compile {cold['later']} more and run at {torchs['rest'] / cold['rest']:.2f}x in wall time.",
    )


@pytest.mark.parametrize("case", ["forward", "input gradient", "weight gradient", "left to torch"])
def test_host_time_of_a_matmul(case, cuda, benchmark):
    """The time to queue a call, with a queue too short to fill."""
    x, weight = torch.randn(4096, 768, device=cuda), torch.randn(768, 768, device=cuda)
    a, b = {"forward": (x, weight.T), "input gradient": (x, weight), "weight gradient": (x.T, x.clone())}.get(
        case, (x[:64], weight)
    )
    samples = {"hwsel": [], "torch": []}

    def turn():
        for name, times in samples.items():
            with hw.accelerate(name == "hwsel"):
                torch.mm(a, b)
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(100):
                    torch.mm(a, b)
                times.append((time.perf_counter() - start) / 100)

    def taken():
        return getattr(hw.acceleration().ops.get("mm"), "taken", 0)

    before = taken()
    benchmark.pedantic(turn, rounds=15)
    with hw.accelerate():
        assert relative_error(torch.mm(a, b), a.double() @ b.double()) < 2e-6
    assert (taken() > before) == (case != "left to torch" and on_hopper())
    benchmark.extra_info.update(
        device=f"{torch.cuda.get_device_name(cuda)} (cuda)",
        group="host time of a float32 matmul with accelerate",
        case=case,
        eager={name: statistics.median(times) for name, times in samples.items()},
    )
