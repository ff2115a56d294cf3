import pytest
import torch

import torch_hwsel as hw


@pytest.fixture
def device(monkeypatch):
    """For the files that test_wgpu.py runs in processes of their own."""
    monkeypatch.setenv("HWSEL_WGPU_STRICT", "1")
    torch.manual_seed(0)
    return hw.resolve("wgpu:0")
