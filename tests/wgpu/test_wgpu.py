"""The bridge takes over its process, so each of these starts another."""

import functools
import json
import math
import re
import signal

import pytest
import torch

import torch_hwsel as hw

from ..children import needs, python
from ..devices.test_neutral import check_the_example
from ..test_docs import RECIPES
from ..test_examples import accuracy
from .survey import VERDICTS

pytestmark = pytest.mark.slow
# Thousands of shaders run on a few elements each, which llvmpipe's optimiser and its threads only slow down.
QUICK_COMPILES = {"GALLIVM_PERF": "nopt", "LP_NUM_THREADS": 0}


@functools.cache
def adapters():
    return [device for device in hw.list_devices() if device.backend is hw.Backend.WGPU and device.uuid]


@pytest.fixture(autouse=True)
def _needs_an_adapter():
    needs(
        adapters(), "a wgpu adapter: install the wgpu extra and a Vulkan driver, such as Debian's mesa-vulkan-drivers"
    )


@pytest.fixture(autouse=True)
def _children_hear_ctrl_c():
    """A shell's background job ignores SIGINT, and would pass that on."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def outcomes(*arguments, **variables):
    """Run pytest. Returns its counts, which hold no failure."""
    summary = python("-m", "pytest", "-q", *arguments, timeout=1800, **variables).stdout.splitlines()[-1]
    return {word: int(count) for count, word in re.findall(r"(\d+) (passed|skipped)", summary)}


@pytest.mark.parametrize(
    "files",
    [
        "attention",
        "in_process interrupts",
        "scripts libraries",
        pytest.param("kernels values", marks=pytest.mark.versions),
    ],
)
def test_ordinary_code(files):
    variables = QUICK_COMPILES if files == "kernels values" else {}
    assert outcomes(*(f"tests/wgpu/{file}.py" for file in files.split()), **variables).keys() == {"passed"}


@pytest.mark.parametrize(
    "files",
    [
        "ops/test_opinfo",
        "ops/test_layouts",
        "ops/test_integration ops/test_errors ops/test_nn ops/test_decode_attention eml/test_eml",
    ],
)
def test_the_op_suite(files):
    variables = {"HWSEL_TEST_WGPU": 1, "CUDA_VISIBLE_DEVICES": ""}  # torch's test inputs would initialise CUDA
    # Each geometry compiles three shaders, and here the activation is a separate op, which the other tests cover.
    chosen = "wgpu and not (test_layouts and test_conv2d and (relu or silu))"
    counts = outcomes(*(f"tests/{file}.py" for file in files.split()), "-k", chosen, **variables, **QUICK_COMPILES)
    assert counts["passed"] > max(15, counts.get("skipped", 0))


@pytest.mark.parametrize(
    "files",
    [
        "wgpu/compiled",
        "compiler/test_habits compiler/test_models compiler/test_libraries",
        "compiler/test_check compiler/test_known_faults compiler/test_late_changes compiler/test_programs",
        "compiler/test_whole_steps",
    ],
)
def test_compiled_code(files):
    paths = (f"tests/{file}.py" for file in files.split())
    chosen = "-k", "not a_wrong_replay"  # That one is about CUDA graphs.
    assert outcomes(*paths, *chosen, HWSEL_TEST_WGPU=1, CUDA_VISIBLE_DEVICES="", **QUICK_COMPILES).keys() == {"passed"}


def test_generate():
    """Those whose outcome rests on how launches are recorded."""
    paths = "tests/compiler/test_generate.py", "tests/compiler/test_generate_families.py"
    chosen = "first_call or architectures or interrupt or rows_that_end or autocast_casts or host or weight or data"
    chosen = "-k", f"({chosen}) and not qwen3_5"  # Its prompt solves a triangular system, on the CPU.
    assert outcomes(*paths, *chosen, HWSEL_TEST_WGPU=1, CUDA_VISIBLE_DEVICES="", **QUICK_COMPILES)["passed"] >= 25


def test_the_accelerate_recipe():
    assert "ran on wgpu:0" in python("-c", RECIPES["Accelerate"], HWSEL_DEVICE="wgpu:0", HWSEL_WGPU_STRICT=1).stdout


@pytest.mark.versions
def test_the_trainer_recipe_trains_saves_and_resumes():
    output = python("-c", RECIPES["transformers' Trainer"], HWSEL_DEVICE="wgpu:0", HWSEL_WGPU_STRICT=1).stdout
    (first, before), (last, after) = re.findall(r"step (\d+) loss (\S+)", output)
    assert "ran on wgpu:0" in output and (first, last) == ("4", "8") and float(after) < float(before) < math.log(50)


def test_the_example_that_does_not_branch():
    output = check_the_example("wgpu:0", HWSEL_WGPU_STRICT=1)
    half = "float16" if "float16" in adapters()[0].dtypes else "float32"
    assert f"products in torch.{half}" in output and re.search(r"peak bytes: \d{5}", output)


def test_digits_in_strict_mode():
    output = python("examples/digits.py", "--epochs=4", HWSEL_DEVICE="wgpu:0", HWSEL_WGPU_STRICT=1, timeout=1800).stdout
    assert "device: wgpu:0" in output and "kernels: wgsl" in output and accuracy(output) >= 97


@pytest.mark.parametrize("shard", ["0/2", "1/2"])
def test_each_op_in_torchs_database_gets_its_stored_verdict(shard):
    output = python("-m", "tests.wgpu.survey", "--shard", shard, "--most", 2, timeout=3000, **QUICK_COMPILES).stdout
    assert int(re.search(r"(?m)^float32: .*?(\d+) native", output)[1]) > 240


def test_at_least_500_ops_are_native():
    assert list(json.loads(VERDICTS.read_text())["ops"].values()).count("native") >= 500


def test_the_survey_fails_when_a_kernel_crashes():
    script = """
import sys, torch
from tests.wgpu import survey
from torch_hwsel.wgpu.aten import dispatch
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
        "-c", f"import torch, torch_hwsel as hw; {setup}; hw.best_device()", HWSEL_DEVICE="wgpu:0", check=False
    )
    assert "NoDeviceError" in done.stderr and words in done.stderr


@pytest.mark.versions
def test_choosing_it_loads_no_triton_and_leaves_no_llvm_for_triton_to_trip_on():
    script = """
import ctypes, sys, torch, torch_hwsel as hw
torch.ones(2, device=hw.resolve("wgpu:0")).sum().item()
assert "triton" not in sys.modules and not hasattr(ctypes.CDLL(None), "LLVMContextCreate")
"""
    python("-c", script)


def test_workers_that_touch_its_tensors_raise_and_others_work():
    script = """
import os, sys, pytest, torch, torch_hwsel as hw
from torch.utils.data import DataLoader
device = hw.resolve("wgpu:0")
if not (child := os.fork()):  # The device is chosen, and not yet used.
    sys.exit(torch.ones(3, device=device).sum().item() != 3)
assert os.waitpid(child, 0)[1] == 0
x = torch.ones(4, 2, device=device)
if not (child := os.fork()):
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
for data, options in (
    (x, {}), (x, {"batch_size": None}), ([x], {"collate_fn": lambda batch: batch[0] + 1}),
    ([1], {"collate_fn": lambda batch: torch.ones(1, device=device)}), (x, {"multiprocessing_context": "spawn"}),
):
    with pytest.raises(RuntimeError, match="keep the dataset on the CPU"):
        next(iter(DataLoader(data, num_workers=1, timeout=60, **options)))
with pytest.raises(RuntimeError, match="cannot be shared"):
    x.share_memory_()
print(sum(batch.to(device).sum() for batch in DataLoader(torch.ones(8), 2, num_workers=1)))
"""
    assert python("-c", script, timeout=120).stdout == "tensor(8., device='wgpu:0')\n"


@pytest.mark.parametrize("moment", ["before", "during a wait"])
def test_a_lost_device_raises_and_goes_on_raising(moment):
    script = """
import sys, threading, pytest, torch, torch_hwsel as hw
x = torch.ones(4, device=hw.resolve("wgpu:0"))
from torch_hwsel.wgpu.driver import runtime
device = runtime.of(0)._device
if sys.argv[1] == "before":
    device.destroy()
else:  # a wait that nothing answers
    device._poller._poll_func = lambda block: threading.Event().wait(0.1)
    threading.Timer(0.5, device.destroy).start()
for use in (lambda: (x + x).cpu(), lambda: x + x, lambda: torch.ones(1).to(x.device), torch.wgpu.synchronize):
    with pytest.raises(RuntimeError, match="wgpu:0 .* was lost"):
        use()
"""
    python("-c", script, moment, timeout=60)


def test_two_ranks_end_with_the_weights_that_two_on_the_cpu_get(tmp_path):
    for name in ("cpu", "wgpu:0"):
        launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
        python(
            *launch,
            "tests/wgpu/two_ranks.py",
            name,
            tmp_path,
            timeout=240,
            HWSEL_WGPU_STRICT=1,
            GLOO_SOCKET_IFNAME="lo",
        )
    expected, *others = (torch.load(tmp_path / f"{name}.pt") for name in ("cpu0", "cpu1", "wgpu0", "wgpu1"))
    assert others[1] == others[2] and others == [pytest.approx(expected, abs=1e-5)] * 3


def test_faulthandlers_handler_stays():
    script = """
import faulthandler, signal, sys, torch_hwsel as hw
signal.signal(signal.SIGUSR1, lambda *args: print("handled"))
faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
hw.resolve("wgpu:0")
signal.raise_signal(signal.SIGUSR1)
"""
    output = python("-c", script).stdout
    assert "most recent call first" in output and "handled" in output


def test_triton_loads_after_the_script_has_used_wgpu_itself():
    pytest.importorskip("triton")
    script = """
import wgpu
wgpu.gpu.enumerate_adapters_sync()
import torch, torch_hwsel as hw
x = torch.ones(2, device=hw.resolve("wgpu:0"))
import triton
print((x + x).tolist())
"""
    assert python("-c", script).stdout == "[2.0, 2.0]\n"
