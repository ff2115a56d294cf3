"""Pick a PyTorch device that works, fits and is free, then run faster kernels on it.

The names in `__all__`, and `torch.ops.hwsel`, are the public API. Importing registers the ops, and
touches no device.
"""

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

__all__ = [
    "Backend", "Decision", "DeviceInfo", "HwselError", "HwselWarning", "Machine", "NoDeviceError",
    "UnknownBackendError", "available_backends", "best_device", "best_devices", "device_count", "device_info",
    "eml", "explain", "fast_fp32", "init_distributed", "kernel_for", "list_devices", "nn", "release", "resolve", "wgpu",
]  # fmt: skip
