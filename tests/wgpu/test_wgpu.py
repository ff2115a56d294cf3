"""The bridge takes over its process, so each of these starts another."""

import functools
import os

import pytest

import torch_hwsel as hw

from ..children import python
from ..test_examples import accuracy

pytestmark = pytest.mark.slow


@functools.cache
def adapters():
    return [device for device in hw.list_devices() if device.backend is hw.Backend.WGPU and device.uuid]


@pytest.fixture(autouse=True)
def _needs_an_adapter():
    if not adapters():
        reason = "no wgpu adapter: install the wgpu extra and a Vulkan driver, such as Debian's mesa-vulkan-drivers"
        (pytest.fail if os.environ.get("HWSEL_TEST_NEEDS_WGPU") else pytest.skip)(reason)


def test_ordinary_code():
    assert " passed" in python("-m", "pytest", "-q", "tests/wgpu/in_process.py", timeout=1800).stdout


def test_the_op_suite():
    files = [f"tests/ops/test_{name}.py" for name in ("opinfo", "layouts", "integration", "errors", "nn", "eml")]
    variables = {"HWSEL_TEST_WGPU": 1, "CUDA_VISIBLE_DEVICES": ""}  # torch's test inputs would initialise CUDA
    assert " passed" in python("-m", "pytest", "-q", *files, "-k", "wgpu", timeout=1800, **variables).stdout


def test_digits_in_strict_mode():
    output = python("examples/digits.py", HWSEL_DEVICE="wgpu:0", HWSEL_WGPU_STRICT=1, timeout=1800).stdout
    assert "device: wgpu:0" in output and "kernels: wgsl" in output and accuracy(output) >= 97


def test_no_op_in_torchs_database_returns_a_wrong_value():
    assert "native" in python("-m", "tests.wgpu.survey", timeout=3000).stdout.splitlines()[-1]


def test_it_registers_only_once_chosen_even_after_a_backward():
    script = """
import sys, torch, torch_hwsel as hw
hw.list_devices(), hw.available_backends(), hw.explain(prefer="wgpu:0"), hw.best_device(prefer="cpu")
assert not hasattr(torch, "wgpu") and "wgpu" not in sys.modules
torch.ones(1, requires_grad=True).sum().backward()
x = torch.ones(2, device=hw.best_device(prefer="wgpu:0", verify=True), requires_grad=True)
(x * 3).sum().backward()
print(x.grad)
"""
    assert python("-c", script).stdout == "tensor([3., 3.], device='wgpu:0')\n"


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ("torch.utils.rename_privateuse1_backend('npu')", "'npu' has taken it"),
        ("torch.xpu.is_initialized = lambda: True", "already uses"),
    ],
)
def test_where_it_cannot_work_it_says_so(setup, words):
    done = python(
        "-c",
        f"import torch, torch_hwsel as hw; {setup}; hw.best_device()",
        HWSEL_DEVICE="wgpu:0",
        check=False,
    )
    assert "NoDeviceError" in done.stderr and words in done.stderr
