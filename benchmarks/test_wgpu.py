"""The wgpu bridge, in strict mode and in a process of its own, in turns with CUDA in this one."""

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import torch_hwsel as hw

from . import bridge

ADAPTER = "wgpu:0"


@pytest.fixture(scope="module")
def card():
    adapters = [d for d in hw.list_devices() if str(d) == ADAPTER and d.uuid and d.kind != "software"]
    if not adapters:
        pytest.skip("no hardware wgpu adapter")
    return f"{adapters[0].name} (wgpu)"


def start_the_bridge():
    os.environ["HWSEL_WGPU_STRICT"] = "1"
    hw.resolve(ADAPTER)


@pytest.fixture(scope="module")
def worker(card):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_the_bridge) as pool:
        yield pool


def test_wgpu_memory(card, worker, benchmark):
    readings = benchmark.pedantic(lambda: worker.submit(bridge.memory_over_steps, ADAPTER).result())
    (device_before, host_before), (device_after, host_after) = readings
    assert device_after <= 1.1 * device_before
    benchmark.extra_info.update(
        device=card,
        note=f"Between steps 100 and 1,000 of training a small conv net, GPU memory goes from "
        f"{device_before / 2**20:.1f} to {device_after / 2**20:.1f} MiB, "
        f"and the process's from {host_before / 2**20:.0f} to {host_after / 2**20:.0f} MiB.",
    )


@pytest.mark.parametrize("case", bridge.CASES)
def test_wgpu(case, card, worker, benchmark):
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.backends.cudnn.benchmark = False
    names = ["cuda"] if torch.cuda.device_count() else []
    names += ["cpu"] if case == bridge.RESNET or not names else []
    ours = worker.submit(bridge.prepare, case, ADAPTER).result()
    for name in names:
        peer = bridge.prepare(case, name)
        sample, expected = (torch.tensor(side["sample"]) for side in (ours, peer))
        assert (sample - expected).norm() <= 1e-5 * expected.norm()
        assert case not in bridge.STEPS or ours["progress"] == pytest.approx(peer["progress"], rel=0.05)

    turns, peers = [], {name: [] for name in names}
    benchmark.pedantic(
        lambda: turns.append(worker.submit(bridge.turn, ADAPTER).result()),
        setup=lambda: peers[names[0]].append(bridge.turn(names[0])[0]),
        rounds=9,
    )
    for name in names[1:]:  # afterwards, since the card would go idle during its turns
        peers[name] = [bridge.turn(name)[0] for _ in range(3)]
    seconds, host = map(statistics.median, zip(*turns, strict=True))
    benchmark.extra_info.update(
        device=card,
        group="wgpu, float32",
        case=case,
        first_call=ours["first_call"],
        host=host,
        eager={"hwsel": seconds} | {name.upper(): statistics.median(times) for name, times in peers.items()},
    )


@pytest.mark.parametrize("case", bridge.COMPILED)
def test_compiled(case, card, worker, benchmark):
    """Beside the same call in eager mode, on the bridge and on CUDA."""
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "ieee"
    torch.backends.cudnn.benchmark = False
    assert worker.submit(bridge.compiled_error, case, ADAPTER).result() <= 1e-3
    ours, _ = (worker.submit(bridge.prepare, case, ADAPTER, is_compiled).result() for is_compiled in (True, False))
    sides = {
        "hwsel": lambda: worker.submit(bridge.turn, ADAPTER, True).result(),
        "eager wgpu": lambda: worker.submit(bridge.turn, ADAPTER).result(),
    }
    if torch.cuda.device_count():
        bridge.prepare(case, "cuda")
        sides["CUDA"] = lambda: bridge.turn("cuda")
    turns = []
    benchmark.pedantic(lambda: turns.append({name: turn() for name, turn in sides.items()}), rounds=5)
    benchmark.extra_info.update(
        device=card,
        group="wgpu, float32, compiled",
        case=f"{case} ({ours['route']})",
        host=statistics.median(each["hwsel"][1] for each in turns),
        eager={name: statistics.median(each[name][0] for each in turns) for name in sides},
    )
