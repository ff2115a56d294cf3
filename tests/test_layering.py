"""Imports run one way. Those inside functions and those for type checking count too."""

import ast
import graphlib
import importlib.util
import re

import pytest

from .children import ROOT, python
from .sources import MODULES

# A folder imports only those that come before it. A module belongs to the longest name that holds it.
BASE = ["hwsel_kernels.cache_directory", "errors", "_platform", "_switches", "_torch_private", "_version"]
DEVICES = ["devices", *(f"devices.{name}" for name in ("policy", "discovery", "sharing", "selection", "launch"))]
KERNELS = ["hwsel_kernels.runtime", "hwsel_kernels.tuning", "hwsel_kernels.blocks", "hwsel_kernels"]
OPS = ["_dispatch", "ops", "overrides", "tuner", "eml", "_layer_guards", "nn"]
IN_COMPILER = """
    state partition passes runtime cudagraphs skipping updates later backends pipeline frontend routing generation
    report entries api everywhere
""".split()
COMPILER = ["compiler", *(f"compiler.{name}" for name in IN_COMPILER)]
IN_WGPU = "fallbacks driver device shaders replay aten compiler integrations for_ops registration".split()
WGPU = [*(f"wgpu.{name}" for name in IN_WGPU), "wgpu"]
STACKS = [
    [*BASE, *DEVICES, "pytest_plugin"],
    [*BASE, *KERNELS, *OPS, *COMPILER],
    [*BASE, "hwsel_kernels.runtime", *COMPILER, *WGPU],
]
# These may import anything.
TOP = ["cli", "report", "_moved", "__main__", "torch_hwsel"]
# The one place where each other stack reaches wgpu.
TO_WGPU = {
    ("devices.discovery.wgpu", "wgpu"),
    ("devices.discovery.wgpu", "wgpu.driver"),
    ("devices.discovery.wgpu", "wgpu.driver.vulkan"),
    ("_dispatch.bridge", "wgpu.for_ops"),
    ("eml.wgsl", "wgpu.shaders.pointwise"),
}


def short(module):
    return module.removeprefix("torch_hwsel.")


def imports(module, nodes=ast.walk):
    """Every module that `module` imports, ours or not."""
    path = MODULES[module]
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in nodes(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (name if (name := f"{base}.{alias.name}") in MODULES else base for alias in node.names)


def edges():
    return {(short(a), short(b)) for a in MODULES for b in imports(a) if b in MODULES and a != b}


def folder(module):
    names = [*TOP, *(name for stack in STACKS for name in stack)]
    return max((name for name in names if f"{module}.".startswith(f"{name}.")), key=len)


def may_import(a, b):
    return a in TOP or any(a in stack and b in stack[: stack.index(a) + 1] for stack in STACKS)


def test_each_folder_imports_only_those_before_it():
    assert {(a, b) for a, b in edges() if not may_import(folder(a), folder(b))} == TO_WGPU


def test_the_ops_folder_holds_ops_alone():
    from torch_hwsel._dispatch.registry import OPS

    # Each file defines an op, or the base class of several.
    defined = {cls.__module__ for op in OPS.values() for cls in op.__mro__}
    assert not {name for name in MODULES if name.startswith("torch_hwsel.ops.")} - defined


def test_there_is_no_circle():
    order = graphlib.TopologicalSorter()
    for a, b in edges():
        order.add(a, b)
    order.prepare()  # raises, naming the circle


@pytest.mark.parametrize("module", [name for name in MODULES if short(name).startswith("devices.policy")])
def test_the_policy_is_pure(module):
    outside = {name.partition(".")[0] for name in imports(module) if name not in MODULES}
    at_run_time = outside - {"torch"} | {name for name in imports(module, ast.iter_child_nodes) if name == "torch"}
    assert at_run_time <= set("collections dataclasses decimal enum json math numbers re typing".split())


def test_importing_the_devices_imports_no_torch():
    """In a package whose own __init__, which registers the ops, has not run."""
    script = f"""
import importlib, importlib.util, sys
sys.modules["torch_hwsel"] = importlib.util.module_from_spec(importlib.util.find_spec("torch_hwsel"))
for name in {[name for name in MODULES if short(name).startswith("devices")]}:
    importlib.import_module(name)
    assert "torch" not in sys.modules, name
"""
    python("-c", script)


def test_no_module_of_ours_is_imported_by_a_string():
    """Such an import would escape these tests, and mypy."""
    by_string = re.compile(r"""(import_module|__import__)\(f?["'](\.|torch_hwsel|hwsel_kernels)""")
    assert not [name for name, path in MODULES.items() if by_string.search(path.read_text("utf-8"))]


def test_the_product_imports_no_mocks():
    assert not [name for name in MODULES if any(each.startswith("unittest") for each in imports(name))]


def test_private_api_is_confined():
    private = re.compile(r"\b(torch|triton)(\.\w+)*\._(?!_)\w+|from (torch|triton)\S* import _")
    users = {
        re.sub(r"(_private)\..*", r"\1", short(name))
        for name, path in MODULES.items()
        if private.search(path.read_text("utf-8"))
    }
    assert users == {"_torch_private", "hwsel_kernels.runtime._private"}


@pytest.mark.skipif(not (ROOT / "torch_hwsel").exists(), reason="needs the sources")
def test_the_pages_for_developers_name_files_that_exist():
    pages = "".join((ROOT / page).read_text("utf-8") for page in ("docs/architecture.md", "CONTRIBUTING.md"))
    named = re.findall(r"`([\w./]+(?:/|\.py|\.md|\.json|\.toml))`", pages)
    roots = [ROOT, ROOT / "torch_hwsel", ROOT / "triton_kernels"]
    assert len(named) > 40
    assert not [name for name in named if not any((root / name).exists() for root in roots)]
