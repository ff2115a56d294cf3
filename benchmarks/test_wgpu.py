"""The wgpu bridge, in strict mode and in a process of its own, beside CUDA and the CPU in this one."""

import collections
import json

import pytest
import torch

import torch_hwsel as hw
from tests.children import python

from . import bridge


@pytest.fixture(scope="module")
def measured():
    adapters = [d for d in hw.list_devices() if str(d) == "wgpu:0" and d.uuid and d.kind != "software"]
    if not adapters:
        pytest.skip("no hardware wgpu adapter")
    done = python("-m", "benchmarks.bridge", HWSEL_WGPU_STRICT=1, check=False)
    results = collections.defaultdict(lambda: pytest.fail(done.stderr[-3000:]), device=f"{adapters[0].name} (wgpu)")
    for line in done.stdout.splitlines():  # a crash costs only the cases after it
        results |= json.loads(line)
    return results


@pytest.mark.parametrize("case", bridge.CASES)
def test_wgpu(case, measured, benchmark):
    """pytest-benchmark's own time here is the peer's whole measurement: the figures are in `extra_info`."""
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "ieee"
    names = ["cuda"] * bool(torch.cuda.device_count())
    names += ["cpu"] * (case == bridge.RESNET or not names)
    ours = measured[case]
    peers = benchmark.pedantic(lambda: {name.upper(): bridge.measure(case, torch.device(name)) for name in names})
    for peer in peers.values():
        sample, expected = (torch.tensor(side["sample"]) for side in (ours, peer))
        assert (sample - expected).norm() <= 1e-5 * expected.norm()
        assert ours.get("progress") == pytest.approx(peer.get("progress"), rel=0.05)
    benchmark.extra_info.update(
        device=measured["device"], group="wgpu, float32", case=case, first_call=ours["first_call"], host=ours["host"],
        eager={"hwsel": ours["seconds"]} | {name: peer["seconds"] for name, peer in peers.items()},
    )  # fmt: skip


def test_wgpu_memory(measured, benchmark):
    (device_before, host_before), (device_after, host_after) = benchmark.pedantic(lambda: measured["memory"])
    assert device_after <= 1.1 * device_before
    benchmark.extra_info.update(
        device=measured["device"],
        note=f"Between steps 100 and 1,000 of training a small conv net, GPU memory goes from "
        f"{device_before / 2**20:.1f} to {device_after / 2**20:.1f} MiB, "
        f"and the process's from {host_before / 2**20:.0f} to {host_after / 2**20:.0f} MiB.",
    )
