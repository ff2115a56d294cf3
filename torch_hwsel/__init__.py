"""Pick a PyTorch device that works, fits and is free, then run faster kernels on it.

The names in `__all__`, and `torch.ops.hwsel`, are the public API. Importing it imports no torch, and touches no device.
The ops are registered as soon as torch is imported too, before or after. The rest is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

import wrapt

from . import _moved, wgpu  # noqa: F401
from ._version import __version__  # noqa: F401
from .devices.policy import Decision
from .devices.policy import host as _host
from .devices.policy.backend import Backend
from .devices.policy.machine import DeviceInfo, Machine
from .errors import HwselError, HwselWarning, NoDeviceError, UnknownBackendError

_LAZY = {
    "compiler.api": ("compile",),
    "devices.launch.distributed": ("init_distributed",),
    "devices.selection.inventory": ("available_backends", "device_count", "device_info", "list_devices"),
    "devices.selection.neutral": (
        "autocast",
        "empty_cache",
        "generator",
        "grad_scaler",
        "peak_memory",
        "synchronize",
        "timer",
    ),
    "devices.selection.router": ("best_device", "best_devices", "explain", "release", "resolve"),
    "ops": ("kernel_for",),
    "overrides.switch": ("accelerate", "fast_fp32"),
    "report": ("acceleration",),
}

if TYPE_CHECKING:  # the same names, for mypy, editors and the tools that freeze a program
    from . import eml, nn
    from .compiler.api import compile
    from .devices.launch.distributed import init_distributed
    from .devices.selection.inventory import available_backends, device_count, device_info, list_devices
    from .devices.selection.neutral import (
        autocast,
        empty_cache,
        generator,
        grad_scaler,
        peak_memory,
        synchronize,
        timer,
    )
    from .devices.selection.router import best_device, best_devices, explain, release, resolve
    from .ops import kernel_for
    from .overrides.switch import accelerate, fast_fp32
    from .report import acceleration
else:

    def __getattr__(name: str) -> object:
        if name in ("eml", "nn"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _LAZY.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Backend",
    "Decision",
    "DeviceInfo",
    "HwselError",
    "HwselWarning",
    "Machine",
    "NoDeviceError",
    "UnknownBackendError",
    "accelerate",
    "acceleration",
    "autocast",
    "available_backends",
    "best_device",
    "best_devices",
    "compile",
    "device_count",
    "device_info",
    "eml",
    "empty_cache",
    "explain",
    "fast_fp32",
    "generator",
    "grad_scaler",
    "init_distributed",
    "kernel_for",
    "list_devices",
    "nn",
    "peak_memory",
    "release",
    "resolve",
    "synchronize",
    "timer",
    "wgpu",
]


def _this_machine() -> _host.Host:
    from .devices.selection import inventory

    return inventory


def _register_ops(torch: object) -> None:
    for name in ("ops", "eml"):
        importlib.import_module(f"{__name__}.{name}")


_host.find = _this_machine
wrapt.register_post_import_hook(_register_ops, "torch")
