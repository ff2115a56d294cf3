"""One suite runs on every device present. Without a GPU, "interpreter" runs the real kernels on the CPU.

Calls go through the C++ dispatch cache, as they do for users of NVIDIA cards. With HWSEL_TEST_DISPATCH=python, they all
go through Python, as they do until that library is built.
"""

import dataclasses
import importlib.util
import os
import shutil
from typing import NamedTuple

import hypothesis
import pytest
import torch

from .startup import sitecustomize  # noqa: F401

os.environ["HWSEL_COMPILE_STRICT"] = "1"  # A failure of the compiler's must not hide behind a slower route.
HAS_GPU = torch.cuda.device_count() > 0 or torch.xpu.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined
    if importlib.util.find_spec("triton"):
        from . import interpreter

        interpreter.speed_up()

from torch_hwsel._dispatch import cache, cpp, toolchain  # noqa: E402

CAN_USE_CPP = importlib.util.find_spec("triton") and shutil.which("c++") and (torch.version.cuda or not HAS_GPU)
USES_CPP = bool(CAN_USE_CPP) and os.environ.get("HWSEL_TEST_DISPATCH", "c++") == "c++"

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=20,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


class Place(NamedTuple):
    device: torch.device
    kernel: str


def _places():
    places = {"cpu": Place(torch.device("cpu"), "aten")}
    for kind in ("cuda", "xpu"):
        for index in range(getattr(torch, kind).device_count()):
            places[f"{kind}:{index}"] = Place(torch.device(kind, index), "triton")
    if torch.backends.mps.is_available():
        places["mps"] = Place(torch.device("mps:0"), "aten")
    if not HAS_GPU and importlib.util.find_spec("triton"):
        places["interpreter"] = Place(torch.device("cpu"), "triton")
    if os.environ.get("HWSEL_TEST_WGPU"):  # the bridge needs a process of its own: see test_wgpu.py
        import torch_hwsel

        places = {"wgpu": Place(torch_hwsel.resolve("wgpu:0"), "wgsl")}
    return places


PLACES = _places()


@pytest.fixture(autouse=True)
def _full_float32():
    torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "ieee"


@pytest.fixture(autouse=True, scope="session")
def _dispatch():
    if not USES_CPP or "wgpu" in PLACES:
        cpp.load_for = lambda tensor: None
        return
    if not HAS_GPU:
        from . import cpp_on_interpreter

        cpp_on_interpreter.install()
    cpp.load(waits=True)
    assert not cpp.failure


@pytest.fixture
def in_python(monkeypatch):
    """For a test that patches what C++ does for itself."""
    monkeypatch.setattr(cpp, "take_key", lambda: None)
    cache.clear()


def forget():
    """Drop every cached choice of kernel, and read the environment again."""
    cache.clear()
    for cached in vars(toolchain).values():
        if hasattr(cached, "cache_clear"):
            cached.cache_clear()


def _enter(name, monkeypatch):
    monkeypatch.setenv("HWSEL_KERNELS", "triton" if name == "interpreter" else "auto")
    torch.manual_seed(0)
    forget()
    yield PLACES[name]
    forget()


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture(params=[name for name, place in PLACES.items() if place.kernel == "triton"])
def triton_place(request, monkeypatch):
    yield from _enter(request.param, monkeypatch)


@pytest.fixture
def triton_device(triton_place):
    return triton_place.device


@pytest.fixture
def hopper(triton_device, monkeypatch):
    """A device on which the Hopper kernels run: a real one, or the interpreter posing as a small one."""
    from hwsel_kernels import tuning
    from hwsel_kernels.tuning import target

    if triton_device.type == "cpu":
        chip = target.Target("sm_90", 4, "interpreter", 227 << 10, has_tma=True)
        monkeypatch.setattr(target, "of", lambda device: chip)
        table = tuning.of(chip)  # the interpreter does not truncate
        table = dataclasses.replace(table, split=table.split._replace(truncation=0.0))
        monkeypatch.setitem(tuning.FOUND, chip, tuning.Found(table, "sm_90"))
    elif target.of(triton_device).arch != "sm_90":
        pytest.skip("needs a Hopper GPU")
    return triton_device


@pytest.fixture
def launches(request, monkeypatch):
    """Lists the name of each kernel that is launched. On a GPU, only Python's launches can be seen."""
    from triton.runtime.interpreter import GridExecutor

    from hwsel_kernels.runtime.executor import Executor

    names, interpret, run = [], GridExecutor.__call__, Executor._run

    def interpreted(self, *args, **kwargs):
        names.append(self.fn.__name__)
        return interpret(self, *args, **kwargs)

    def listed(self, values):
        names.extend(launch.kernel.__name__ for launch in self.plan.launches)
        return run(self, values)

    if HAS_GPU:
        request.getfixturevalue("in_python")
        monkeypatch.setattr(Executor, "_run", listed)
    else:
        monkeypatch.setattr(GridExecutor, "__call__", interpreted)
    return names


def pytest_collection_modifyitems(items):
    """These take minutes each. At the end of a parallel run, they would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name != "test_wgpu.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.version.cuda and torch.cuda.device_count()):
        pytest.skip("needs an NVIDIA GPU")


def pytest_addoption(parser):
    parser.addoption("--inductor", action="store_true", help="use Inductor in every CPU test of hw.compile")
    parser.addoption("--programs", type=int, default=8, help="how many random programs hw.compile is given")
