import os

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.compiler import frames, targets

from . import graphs_on_cpu
from .scripts import interpreted, untimed, without_inductor  # noqa: F401

# The bridge needs a process of its own: see tests/wgpu/test_wgpu.py.
if os.environ.get("HWSEL_TEST_WGPU"):
    DEVICES = ["wgpu:0"]
else:
    DEVICES = ["cpu", "cuda:0" if torch.cuda.device_count() else "cpu-replayed"]


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    monkeypatch.setenv("HWSEL_WGPU_STRICT", "1")
    torch.compiler.reset()  # Dynamo keeps code by function, and would serve what another test's target has compiled.
    if request.param == "cpu-replayed":
        target = targets.TARGETS["cpu"]._replace(compile=interpreted, graphs=graphs_on_cpu.Memory)
        monkeypatch.setitem(targets.TARGETS, "cpu", target)
        return torch.device("cpu")
    return hw.resolve(request.param) if request.param.startswith("wgpu") else torch.device(request.param)


@pytest.fixture
def segments(device, monkeypatch):
    """Lists the graphs that the device's compiler is given."""
    target, graphs = targets.TARGETS[device.type], []
    counting = target._replace(compile=lambda graph, inputs: graphs.append(graph) or target.compile(graph, inputs))
    monkeypatch.setitem(targets.TARGETS, device.type, counting)
    return graphs


@pytest.fixture
def compiles():
    """Gives the number of frames that have been compiled in this test."""
    before = frames.compiles
    return lambda: frames.compiles - before
