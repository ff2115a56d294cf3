"""What importing does, and what happens without Triton."""

import doctest
import importlib

import pytest

from .children import python
from .sources import MODULES


def test_importing_only_registers_the_ops():
    script = """
import gc, sys, torch
before = set(sys.modules)
import torch_hwsel
assert gc.isenabled()
heavy = {"triton", "hwsel_kernels", "pynvml", "wgpu", "torch._dynamo", "psutil", "filelock", "sympy"}
assert not heavy & (set(sys.modules) - before) and not torch.cuda.is_initialized()
assert torch.ops.hwsel.relu(torch.tensor([-1.0, 2.0], requires_grad=True)).tolist() == [0, 2]
assert not {"triton", "torch._dynamo"} & set(sys.modules)
"""
    python("-c", script)


@pytest.mark.gpu
@pytest.mark.parametrize("missing", ["triton", "compiler"])
def test_a_gpu_without_the_toolchain_runs_aten_and_warns_once(missing, tmp_path):
    script = f"""
import sys, warnings, torch, torch_hwsel as hw
if "{missing}" == "triton":
    sys.modules["triton"] = None
x = torch.ones(2, 2, device="cuda")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert torch.ops.hwsel.matmul(x, torch.ops.hwsel.add(x, x)).sum().item() == 16
    assert hw.kernel_for("relu", x) == "aten"
assert [w.category for w in caught] == [hw.HwselWarning], caught
"""
    python("-c", script, CC="/no/such/compiler", TRITON_CACHE_DIR=tmp_path)


@pytest.mark.parametrize("module", [name for name, path in MODULES.items() if ">>> " in path.read_text("utf-8")])
def test_docstring_examples(module):
    tests = doctest.DocTestFinder().find(importlib.import_module(module))
    assert sum(len(test.examples) for test in tests) == MODULES[module].read_text("utf-8").count(">>> ")
    assert not [test.name for test in tests if doctest.DocTestRunner().run(test).failed]
