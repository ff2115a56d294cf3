"""What importing does, and what happens without Triton."""

import ast
import doctest
import importlib
import re

import pytest
import torch

import torch_hwsel as hw

from .children import ROOT, python
from .sources import MODULES


def test_importing_only_registers_the_ops():
    script = """
import sys, torch
before = set(sys.modules)
import torch_hwsel
heavy = {"triton", "pynvml", "wgpu", "torch._dynamo", "psutil", "filelock", "sympy"}
heavy |= {"torch_hwsel.overrides", "torch_hwsel.devices.discovery"}
assert not heavy & (set(sys.modules) - before) and not torch.cuda.is_initialized()
assert torch.ops.hwsel.relu(torch.tensor([-1.0, 2.0], requires_grad=True)).tolist() == [0, 2]
assert not {"triton", "torch._dynamo"} & set(sys.modules)
"""
    python("-c", script)


def test_every_public_name_is_there_and_has_its_type():
    source = MODULES["torch_hwsel"].read_text("utf-8")
    imported = {
        alias.name for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom) for alias in node.names
    }
    assert set(hw.__all__) <= imported & set(dir(hw)) and all(hasattr(hw, name) for name in hw.__all__)


def test_the_changelog_starts_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.M)[1] == hw.__version__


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
    tests = doctest.DocTestFinder().find(importlib.import_module(module), extraglobs={"torch": torch})
    assert sum(len(test.examples) for test in tests) == MODULES[module].read_text("utf-8").count(">>> ")
    assert not [test.name for test in tests if doctest.DocTestRunner().run(test).failed]


@pytest.mark.slow
@pytest.mark.parametrize(
    "second",
    ["torch", "torch.nn", "torch_hwsel.nn", "torch_hwsel.eml.forest", "torch_hwsel.ops", "hwsel_kernels.runtime.plan"],
)
def test_importing_imports_no_torch_and_the_ops_register_when_that_comes(second):
    script = f"""
import sys, torch_hwsel as hw
hw.best_device, hw.wgpu.fallback_counts(), hw.explain()
assert not {{"torch", "numpy"}} & set(sys.modules)
import {second}, torch
assert torch.ops.hwsel.relu(torch.tensor(-1.0)) == 0 and torch.ops.hwsel.eml_forest and torch.ops.hwsel.attention
assert hw.kernel_for("relu", torch.ones(1)) == "aten" and hw.eml.Forest
"""
    python("-c", script)


@pytest.mark.slow
def test_each_documented_form_passes_mypy(tmp_path):
    pytest.importorskip("mypy")
    program = """
import torch, torch_hwsel as hw
hw.best_device(prefer="cuda:1,mps", claim=False).type
hw.best_device(prefer=["cuda", "mps"]), hw.best_device(prefer=hw.Backend.CUDA), hw.best_device(prefer=0)
hw.best_devices(2, prefer=(hw.Backend.ROCM, "cpu", torch.device("cuda:0"))), hw.explain(prefer=hw.list_devices())
hw.resolve(None), hw.resolve("meta"), hw.resolve(0), hw.resolve(torch.device("cpu"))
hw.eml.Forest.parse("x0"), hw.kernel_for("relu", torch.ones(1)).upper(), hw.nn.Linear(1, 1), hw.accelerate()
hw.best_device(prefer=1.5)
"""
    (tmp_path / "program.py").write_text(program)
    found = python("-m", "mypy", "--follow-imports=silent", tmp_path / "program.py", check=False).stdout
    assert re.findall(r"program.py:(\d+): error", found) == ["8"], found
