"""Launches of compiled kernels, which the interpreter never makes: on fakes here, and for real on a GPU."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ..children import python

triton = pytest.importorskip("triton")

from hwsel_kernels.runtime import compiler, executor, native  # noqa: E402
from hwsel_kernels.runtime.builder import build  # noqa: E402


class Recorder:
    """Stands for a kernel that needs Triton's launcher, as AMD's do, and for the current device."""

    def __init__(self):
        self.compiles, self.calls, self.current = [], [], 0

    def warmup(self, *args, grid, **options):
        self.compiles.append((self.current, args, options))
        return self

    def __getitem__(self, grid):
        return lambda *args: self.calls.append((self.current, grid, args))

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before


@pytest.mark.slow
@pytest.mark.versions
def test_our_launcher_and_the_cpp_cache_on_a_fake_driver():
    assert " passed" in python("-m", "pytest", "--noconftest", Path(__file__).with_name("on_fake_cuda.py")).stdout


def test_tritons_launcher_gets_each_calls_values_on_the_plans_own_device(monkeypatch):
    kernel, x, y = Recorder(), torch.ones(8), torch.ones(8)
    monkeypatch.setattr(
        executor, "triton", SimpleNamespace(knobs=SimpleNamespace(runtime=SimpleNamespace(interpret=0)))
    )
    monkeypatch.setattr(torch, "get_device_module", lambda device: kernel)
    monkeypatch.setattr(compiler, "can_precompile", lambda device: False)
    monkeypatch.setattr(native, "load", lambda launch, device: None)

    def plan(builder, x, scale):
        builder.launch(kernel, 3, x, None, scale, 16, (1, 2), constants=("fixed",), warps=2)
        return x

    run = executor.Executor(build(plan, x, 0.5, device=torch.device("cuda:1")))
    assert run(x, 0.5) is x and run(y, 2.5) is y
    assert kernel.calls[1] == (1, (3, 1, 1), (y, None, 2.5, 16, (1, 2), "fixed")) and kernel.current == 0
    ((device, args, options),) = kernel.compiles
    assert device == 1 and args[3] == args[4][0] > 2**31 and args[3] % 16
    assert options == {"num_warps": 2, "num_stages": 1, "enable_fp_fusion": True}


@pytest.mark.gpu
def test_an_nvidia_gpu_takes_our_launcher(in_python, monkeypatch):
    x = torch.randn(1001, device="cuda")
    monkeypatch.delattr(executor.Executor, "_launch_through_triton")
    assert torch.equal(torch.ops.hwsel.add(x, x, alpha=-1.0), x * 0)
