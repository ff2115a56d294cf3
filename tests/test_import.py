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
heavy = {"triton", "hwsel_kernels", "pynvml", "wgpu", "torch._dynamo", "psutil", "filelock", "sympy"}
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
