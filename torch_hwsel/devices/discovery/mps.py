"""Apple's GPU."""

import dataclasses
import sys

from ..policy.backend import Backend
from ..policy.machine import DeviceInfo
from . import child

_answers: list[dict[str, object]] = []


def is_built() -> bool:
    if sys.platform != "darwin":
        return False
    import torch

    return bool(torch.backends.mps.is_built())


def discover(notes: list[str]) -> list[DeviceInfo]:
    if not is_built():
        return []
    import psutil

    _answers[:] = _answers or child.Probe("torch_devices", "mps", imports_torch=True).answer()
    free = psutil.virtual_memory().available  # Memory is unified.
    devices = [child.device(Backend.MPS, facts) for facts in _answers]
    return [dataclasses.replace(d, free_memory=d.total_memory and min(free, d.total_memory)) for d in devices]
