import os

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.compiler import frames

from .scripts import untimed, without_inductor  # noqa: F401

# The bridge needs a process of its own: see tests/wgpu/test_wgpu.py.
DEVICES = ["wgpu:0"] if os.environ.get("HWSEL_TEST_WGPU") else ["cpu", "cuda:0"][: 1 + bool(torch.cuda.device_count())]


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    monkeypatch.setenv("HWSEL_WGPU_STRICT", "1")
    return hw.resolve(request.param) if request.param.startswith("wgpu") else torch.device(request.param)


@pytest.fixture
def compiles():
    """Gives the number of frames that have been compiled in this test."""
    before = frames.compiles
    return lambda: frames.compiles - before
