"""The kept launch, which the interpreter never takes: on a fake driver here, and for real on a GPU."""

import contextlib
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ..children import python

triton = pytest.importorskip("triton")

from hwsel_kernels.runtime import _private, launch  # noqa: E402


class Recorder:
    """Stands for a kernel that needs Triton's launcher, as AMD's do, and for the current device and stream."""

    function, packed_metadata = "function", "metadata"

    def __init__(self):
        self.compiles, self.calls, self.current = [], [], 1

    def warmup(self, *args, grid, **options):
        self.compiles.append((args, options))
        self.compiled_on = self.current
        return self

    def run(self, *args):
        self.calls.append(args)

    @contextlib.contextmanager
    def device(self, device):
        before, self.current = self.current, device.index
        yield
        self.current = before


@pytest.fixture
def kernel(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(launch, "triton", SimpleNamespace(knobs=SimpleNamespace(runtime=SimpleNamespace(interpret=0))))
    monkeypatch.setattr(torch, "get_device_module", lambda device: recorder)
    monkeypatch.setattr(_private, "cuda_shortcuts", lambda: (lambda: recorder.current, "stream {}".format, None))
    monkeypatch.setattr(_private, "plain_cubin", lambda compiled: None)
    return recorder


@pytest.mark.slow
@pytest.mark.versions
def test_our_launcher_and_the_front_on_a_fake_driver(tmp_path):
    here = Path(__file__).parent
    subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", here / "fake_cuda.c"], check=True)
    assert (
        " passed"
        in python(
            "-m", "pytest", "--noconftest", here / "on_fake_cuda.py", LD_LIBRARY_PATH=tmp_path, HWSEL_CACHE_DIR=tmp_path
        ).stdout
    )


def test_later_calls_pass_addresses_and_new_values_straight_on(kernel):
    run, x, y = launch.Launch(kernel, torch.device("cuda:1"), "fixed", warps=2), torch.ones(8), torch.ones(8)
    run(3, x, None, 0.5, 16, (1, 2))
    run(5, y, None, 2.5, 7, (3, 4))
    handles = ("function", "metadata", None, None, None)
    assert kernel.calls[1] == (5, 1, 1, "stream 1", *handles, y.data_ptr(), None, 2.5, 7, (3, 4), "fixed")
    ((args, options),) = kernel.compiles
    assert args[3] == args[4][0] > 2**31 and args[3] % 16
    assert options == {"num_warps": 2, "num_stages": 1, "enable_fp_fusion": True}


def test_a_misaligned_tensor_neither_uses_nor_becomes_the_kept_kernel(kernel):
    run, x = launch.Launch(kernel, torch.device("cuda:1")), torch.ones(8)
    compiles = [(run(1, x, second), len(kernel.compiles))[1] for second in (x[1:], x, x, x[1:], x)]
    assert compiles == [1, 2, 2, 3, 3] and len(kernel.calls) == 5


def test_it_launches_on_its_own_device_whichever_is_current(kernel):
    run, x = launch.Launch(kernel, torch.device("cuda:1")), torch.ones(8)
    run(1, x)
    kernel.current = 0
    run(1, x)
    assert (len(kernel.compiles), kernel.compiled_on, kernel.calls[1][3], kernel.current) == (2, 1, "stream 1", 0)


@pytest.mark.gpu
def test_a_gpu_takes_the_kept_launch(monkeypatch):
    x = torch.randn(1001, device="cuda")
    torch.ops.hwsel.add(x, x, alpha=2.0)
    monkeypatch.delattr(launch.Launch, "_through_triton")
    assert torch.equal(torch.ops.hwsel.add(x, x, alpha=-1.0), x * 0)
