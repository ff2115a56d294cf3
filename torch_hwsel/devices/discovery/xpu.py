"""Intel GPUs."""

import os
import sys
from typing import Any

from ..policy.backend import MASKS, Backend
from ..policy.machine import DeviceInfo
from . import child, installed_torch, sysfs
from .probes import torch_devices

_VENDOR = 0x8086
_INTEGRATED_ADDRESS = "0000:00:02.0"
# High bytes of the PCI ids of the families that torch's XPU builds support: Max, Arc A, Lunar Lake,
# Meteor and Arrow Lake, Panther Lake, Arc B. Older integrated graphics are for the wgpu bridge.
_FAMILIES = (0x0B, 0x56, 0x64, 0x7D, 0xB0, 0xE2)


def discover(notes: list[str]) -> list[DeviceInfo]:
    has_runtime = installed_torch.versions().xpu
    cards = [card for card in sysfs.pci_devices(_VENDOR) if card.is_gpu and card.product >> 8 in _FAMILIES]
    devices: list[dict[str, Any]] = []
    if has_runtime and (cards or sys.platform != "linux" or sysfs.any_exists("/dev/dri/renderD*", "/dev/dxg")):
        in_process = installed_torch.is_initialized("xpu")
        devices = (
            torch_devices.probe("xpu")
            if in_process
            else child.Probe("torch_devices", "xpu", imports_torch=True).answer()
        )
    if not devices:
        masked = any(name in os.environ for name in MASKS[Backend.XPU])
        fault = "Level Zero does not list it: install Intel's compute runtime" if has_runtime else None
        devices = [
            {"name": f"Intel GPU {c.product:04x}", "index": None if masked else i, "product": c.product, "fault": fault}
            for i, c in enumerate(cards)
        ]
    integrated = {card.product for card in cards if card.address == _INTEGRATED_ADDRESS}
    for facts in devices:
        facts |= {"vendor": "intel"} | ({"kind": "integrated"} if facts["product"] in integrated else {})
    return [child.device(Backend.XPU, facts) for facts in devices]
