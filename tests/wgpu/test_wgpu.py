"""The bridge takes over its process, so each of these starts another."""

import functools
import re

import pytest

import torch_hwsel as hw

from ..children import needs, python
from ..test_examples import accuracy

pytestmark = pytest.mark.slow


@functools.cache
def adapters():
    return [device for device in hw.list_devices() if device.backend is hw.Backend.WGPU and device.uuid]


@pytest.fixture(autouse=True)
def _needs_an_adapter():
    needs(
        adapters(), "a wgpu adapter: install the wgpu extra and a Vulkan driver, such as Debian's mesa-vulkan-drivers"
    )


def outcomes(*arguments, **variables):
    """Run pytest. Returns its counts, which hold no failure."""
    summary = python("-m", "pytest", "-q", *arguments, timeout=1800, **variables).stdout.splitlines()[-1]
    return {word: int(count) for count, word in re.findall(r"(\d+) (passed|skipped)", summary)}


def test_ordinary_code():
    assert outcomes("tests/wgpu/in_process.py").keys() == {"passed"}


@pytest.mark.parametrize(
    "files", ["ops/test_opinfo", "ops/test_layouts", "ops/test_integration ops/test_errors ops/test_nn eml/test_eml"]
)
def test_the_op_suite(files):
    variables = {"HWSEL_TEST_WGPU": 1, "CUDA_VISIBLE_DEVICES": ""}  # torch's test inputs would initialise CUDA
    counts = outcomes(*(f"tests/{file}.py" for file in files.split()), "-k", "wgpu", **variables)
    assert counts["passed"] > max(15, counts.get("skipped", 0))


def test_digits_in_strict_mode():
    output = python("examples/digits.py", "--epochs=4", HWSEL_DEVICE="wgpu:0", HWSEL_WGPU_STRICT=1, timeout=1800).stdout
    assert "device: wgpu:0" in output and "kernels: wgsl" in output and accuracy(output) >= 97


@pytest.mark.parametrize("shard", ["0/3", "1/3", "2/3"])
def test_each_op_in_torchs_database_gets_its_stored_verdict(shard):
    output = python("-m", "tests.wgpu.survey", "--shard", shard, timeout=3000).stdout
    assert int(re.search(r"(\d+) native", output.splitlines()[-1])[1]) > 120


def test_the_survey_fails_when_a_kernel_crashes():
    script = """
import sys, torch
from tests.wgpu import survey
from torch_hwsel.wgpu import aten, dispatch
dispatch.KERNELS[torch.ops.aten.tanh.default] = lambda x: 1 / 0
sys.exit(survey.main())
"""
    done = python("-c", script, "tanh", check=False)
    assert done.returncode == 1 and "tanh is refused with ZeroDivisionError, not native" in done.stdout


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
