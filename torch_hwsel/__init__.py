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
    from . import eml, nn, wgpu
    from .backend import Backend
    from .distributed import init_distributed
    from .errors import HwselError, HwselWarning, NoDeviceError, UnknownBackendError
    from .fp32 import fast_fp32
    from .inventory import available_backends, device_count, device_info, list_devices
    from .machine import DeviceInfo, Machine
    from .ops import kernel_for
    from .policy import Decision
    from .router import best_device, best_devices, explain, release, resolve
finally:
    if _collecting:
        gc.enable()

__all__ = [
    "Backend", "Decision", "DeviceInfo", "HwselError", "HwselWarning", "Machine", "NoDeviceError",
    "UnknownBackendError", "available_backends", "best_device", "best_devices", "device_count", "device_info",
    "eml", "explain", "fast_fp32", "init_distributed", "kernel_for", "list_devices", "nn", "release", "resolve", "wgpu",
]  # fmt: skip
