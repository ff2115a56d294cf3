import os

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.frontend import tracer
from torch_hwsel.compiler.skipping import attempt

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
    torch.compiler.reset()  # Dynamo keeps code by function, and would serve what another test's backend has compiled.
    if request.param == "cpu-replayed":
        backend = BACKENDS["cpu"]._replace(compile=interpreted, graph_pool=graphs_on_cpu.GraphPool)
        monkeypatch.setitem(BACKENDS, "cpu", backend)
        return torch.device("cpu")
    return hw.resolve(request.param) if request.param.startswith("wgpu") else torch.device(request.param)


@pytest.fixture
def partitions(device, monkeypatch):
    """Lists the graphs that the device's compiler is given."""
    backend, graphs = BACKENDS[device.type], []
    counting = backend._replace(
        compile=lambda graph, inputs, place: graphs.append(graph) or backend.compile(graph, inputs, place)
    )
    monkeypatch.setitem(BACKENDS, device.type, counting)
    return graphs


@pytest.fixture
def lenient(monkeypatch):
    """For a test in which the compiler is meant to fail."""
    monkeypatch.setenv("HWSEL_COMPILE_STRICT", "0")


@pytest.fixture
def compiles():
    """Gives the number of frames that have been compiled in this test."""
    before = tracer.compiles
    return lambda: tracer.compiles - before


@pytest.fixture
def skips_work(device, monkeypatch):
    """However little that saves."""
    monkeypatch.setattr(attempt, "FEWEST_SAVED", 0)
    if not BACKENDS[device.type].skips_work:
        pytest.skip("this device computes everything")


@pytest.fixture
def small_buckets(monkeypatch):
    monkeypatch.setattr("torch_hwsel.compiler.generation.memory.FEWEST_SLOTS", 16)


@pytest.fixture
def graphs(device):
    """A device on which a first call is replayed already."""
    if not BACKENDS[device.type].in_place_pool:
        pytest.skip("this device's steps are transformers' until they are compiled")
    return device


@pytest.fixture
def compiles_soon(device, monkeypatch):
    if BACKENDS[device.type].recorder:
        pytest.skip("this device's steps are never compiled")
    monkeypatch.setattr("torch_hwsel.compiler.generation.variant.COMPILE_AFTER_REPLAYS", 8)


@pytest.fixture
def own_entries_stay_eager(monkeypatch):
    """So what `generate` leaves to transformers is not compiled either."""
    monkeypatch.setattr("torch_hwsel.compiler.routing.dispatcher.WINDOW", 1)
