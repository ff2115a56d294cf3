"""Let the overrides act on the interpreter, and on small tensors."""

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel._dispatch import cache
from torch_hwsel.overrides import cards, conv, fused_attention, matmul, norm, override, switch

from . import efficient_on_cpu


@pytest.fixture
def overridden(hopper, monkeypatch):
    """A device on which accelerate() acts, with an empty report. The size limits hold."""
    for counts in override.COUNTS.values():
        for count in counts.values():
            count.value = 0
    if hopper.type == "cpu":
        efficient_on_cpu.register()
        monkeypatch.setattr(switch, "_backends", lambda: ["CPU"])
        monkeypatch.setitem(switch._TABLES, "norm", [o for o in norm.OVERRIDES if "cudnn" not in o.overload])
        monkeypatch.setattr(fused_attention, "_generator", lambda device: efficient_on_cpu.Generator())
        monkeypatch.setattr(fused_attention, "_draws_as_torch", lambda device: True)
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # the default, which export insists on
    yield hopper
    hw.accelerate(False)


@pytest.fixture
def lift_limits(overridden, monkeypatch):
    def lift(matmuls=False):
        from hwsel_kernels.matmul import split

        monkeypatch.setattr(cards, "smallest", lambda tensor, work: 1)
        monkeypatch.setattr(norm, "_SMALLEST_PLANE", 1)
        monkeypatch.setattr(conv, "_SMALLEST_TAPS", 1)
        cache.clear()
        if matmuls:
            monkeypatch.setattr(split, "wins", lambda *sizes: True)
            monkeypatch.setattr(matmul, "_SMALLEST_OPERANDS", 1)
            monkeypatch.setattr(matmul, "_SMALLEST_MATMUL", 1)
            monkeypatch.setattr(matmul, "_SMALLEST_ODD_SIDE", 1)

    return lift


@pytest.fixture
def device(overridden, lift_limits):
    """On a GPU, tests use sizes that accelerate() takes. The interpreter is too slow for those, so its limits go."""
    if overridden.type == "cpu":
        lift_limits(matmuls=True)
    return overridden


@pytest.fixture
def taken(overridden):
    """Returns a function that gives the calls taken so far, with one name for torch's two batch norms."""
    return lambda: {
        name.removeprefix("native_").removeprefix("cudnn_"): calls.taken
        for name, calls in hw.acceleration().ops.items()
        if calls.taken
    }
