"""An accelerator that another package has registered with torch, such as Ascend's `npu` or Gaudi's `hpu`."""

import contextlib
import functools
import glob
import sys
from pathlib import Path
from typing import Any

from ..policy.backend import Backend
from ..policy.machine import DeviceInfo
from . import child, installed_torch
from .probes import torch_devices


@functools.cache
def _has_plugin() -> bool:
    """Whether importing torch loads a backend other than the TPU's. importlib.metadata would slow every command."""
    for folder in sys.path:
        for name in glob.glob("*-info/entry_points.txt", root_dir=folder or "."):
            with contextlib.suppress(OSError):
                if not name.startswith("torch_tpu-") and b"[torch.backends]" in Path(folder, name).read_bytes():
                    return True
    return False


def _ask() -> list[dict[str, Any]]:
    """Asking for a device's free memory opens it, so a child asks, if it can load the backend and ours is unstarted."""
    torch = installed_torch.imported()
    name = torch and torch_devices.external_type()
    if torch and not name:
        return []
    has_started = name and getattr(getattr(torch, name), "is_initialized", bool)()
    devices: list[dict[str, Any]] = []
    if not has_started and _has_plugin():
        devices = child.Probe("torch_devices", "external", imports_torch=True).answer()
    return devices or (torch_devices.probe("external") if torch else [])


def discover(notes: list[str]) -> list[DeviceInfo]:
    try:
        found = _ask()
    except (RuntimeError, OSError) as error:
        raise child.ProbeError(error) from None
    return [child.device(Backend.EXTERNAL, facts) for facts in found]


def device_type() -> str | None:
    """What torch calls such a device here, if there is one."""
    if installed_torch.imported():
        return torch_devices.external_type()
    with contextlib.suppress(child.ProbeError):
        return next((device.device_type for device in discover([])), None)
    return None
