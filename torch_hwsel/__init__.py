"""Pick a PyTorch device that works, fits and is free, then run faster kernels on it.

The names in `__all__`, and `torch.ops.hwsel`, are the public API. Importing registers the ops, and
touches no device.
"""

import gc

# Importing makes objects and no garbage. Counting them can set off a full collection of all that
# torch has just made, which takes several times as long as this whole import.
_collecting = gc.isenabled()
gc.disable()
try:
    from . import _moved, eml, nn, wgpu  # noqa: F401
    from .devices.backend import Backend
    from .devices.distributed import init_distributed
    from .devices.inventory import available_backends, device_count, device_info, list_devices
    from .devices.machine import DeviceInfo, Machine
    from .devices.neutral import autocast, empty_cache, generator, grad_scaler, peak_memory, synchronize, timer
    from .devices.policy import Decision
    from .devices.router import best_device, best_devices, explain, release, resolve
    from .errors import HwselError, HwselWarning, NoDeviceError, UnknownBackendError
    from .ops import kernel_for
    from .overrides.report import acceleration
    from .overrides.switch import accelerate, fast_fp32
finally:
    if _collecting:
        gc.enable()

__all__ = [
    "Backend", "Decision", "DeviceInfo", "HwselError", "HwselWarning", "Machine", "NoDeviceError",
    "UnknownBackendError", "accelerate", "acceleration", "autocast", "available_backends", "best_device",
    "best_devices", "device_count", "device_info", "eml", "empty_cache", "explain", "fast_fp32", "generator",
    "grad_scaler", "init_distributed", "kernel_for", "list_devices", "nn", "peak_memory", "release", "resolve",
    "synchronize", "timer", "wgpu",
]  # fmt: skip
