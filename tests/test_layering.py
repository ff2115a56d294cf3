"""Imports run one way. Those inside functions and those for type checking count too."""

import ast
import graphlib
import importlib.util
import re

import pytest

from .children import ROOT, python
from .sources import MODULES

BASE = {"errors", "_torch_private", "_version"}
# Each of these imports only those before it.
DEVICES = [f"devices.{name}" for name in ("policy", "discovery", "sharing", "selection", "launch")]
# Each part, and all that it may import besides itself. A module belongs to the longest name that holds it.
PARTS = {
    **{name: set() for name in (*BASE, "devices")},
    **{name: {*BASE, *DEVICES[:at]} for at, name in enumerate(DEVICES)},
    "cli": {*BASE, *DEVICES, "ops", "tuner"},
    "pytest_plugin": {"devices.selection"},
    "hwsel_kernels.runtime": set(),
    "hwsel_kernels.blocks": {"hwsel_kernels.runtime"},
    "hwsel_kernels": {"hwsel_kernels.runtime", "hwsel_kernels.blocks"},
    "ops": (OPS := {*BASE, "hwsel_kernels", "hwsel_kernels.runtime", "hwsel_kernels.blocks"}),
    "overrides": {*OPS, "ops"},
    "tuner": {*OPS, "ops"},
    "eml": {*OPS, "ops"},
    "_layer_guards": {"errors"},
    "nn": {"_layer_guards", "ops"},
    "wgpu": BASE,
}
# The package's own front door, which may import anything.
TOP = {"torch_hwsel", "__main__", "_moved"}
# The one place where each other part meets wgpu.
MEETINGS = {("devices.discovery.wgpu", "wgpu"), ("ops.bridge", "wgpu.for_ops"), ("eml.wgsl", "wgpu.shaders.pointwise")}
# Public conveniences that need something above them, and import it when they are called.
LATE = {
    ("devices.policy.backend", "devices.selection.inventory"),  # Backend.is_available
    ("devices.policy.machine", "devices.selection.inventory"),  # Machine.current and DeviceInfo.torch_device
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


def edges(nodes=ast.walk):
    return {(short(a), short(b)) for a in MODULES for b in imports(a, nodes) if b in MODULES and a != b}


def part(module):
    return max((name for name in PARTS if f"{module}.".startswith(f"{name}.")), key=len)


def test_each_part_imports_only_those_below_it():
    crossing = {(a, b) for a, b in edges() if a not in TOP and (b in TOP or part(b) not in {part(a), *PARTS[part(a)]})}
    layouts = {(a, b) for a, b in crossing if part(a) == "wgpu" and b == "hwsel_kernels.runtime.layout"}
    assert crossing - layouts == MEETINGS | LATE


def test_there_is_no_circle_and_late_imports_are_late():
    order = graphlib.TopologicalSorter()
    for a, b in edges() - LATE:
        order.add(a, b)
    order.prepare()  # raises, naming the circle
    assert LATE <= edges() - edges(ast.iter_child_nodes)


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


def test_private_api_is_confined():
    private = re.compile(r"\b(torch|triton)(\.\w+)*\._(?!_)\w+|from (torch|triton)\S* import _")
    users = {short(name) for name, path in MODULES.items() if private.search(path.read_text("utf-8"))}
    assert users == {"_torch_private", "wgpu._private", "hwsel_kernels.runtime._private"}


@pytest.mark.skipif(not (ROOT / "torch_hwsel").exists(), reason="needs the sources")
def test_the_pages_for_developers_name_files_that_exist():
    pages = "".join((ROOT / page).read_text("utf-8") for page in ("docs/architecture.md", "CONTRIBUTING.md"))
    named = re.findall(r"`([\w./]+(?:/|\.py|\.md|\.json|\.toml))`", pages)
    roots = [ROOT, ROOT / "torch_hwsel", ROOT / "triton_kernels"]
    assert len(named) > 40
    assert not [name for name in named if not any((root / name).exists() for root in roots)]
