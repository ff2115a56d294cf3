"""AMD GPUs. torch numbers them, and the PCI address joins that with the kernel driver's figures."""

import os
import re
from typing import Any

from ..policy.backend import MASKS, Backend
from ..policy.machine import DeviceInfo
from . import child, installed_torch, sysfs
from .probes import torch_devices

_VENDOR = 0x1002
_numberings: dict[tuple[str | None, ...], list[dict[str, Any]]] = {}  # asking imports torch, and only load changes


def discover(notes: list[str]) -> list[DeviceInfo]:
    has_runtime = installed_torch.versions().hip
    cards = {card.address: card for card in sysfs.pci_devices(_VENDOR) if card.is_gpu}
    listed: list[dict[str, Any]] = []
    if has_runtime and (cards or sysfs.any_exists("/dev/kfd", "/dev/dxg") or os.name == "nt"):
        masks = tuple(map(os.environ.get, MASKS[Backend.ROCM]))
        if installed_torch.is_initialized("cuda"):
            listed = torch_devices.probe("rocm")
        else:
            listed = _numberings.get(masks) or child.Probe("torch_devices", "rocm", imports_torch=True).answer()
            _numberings[masks] = listed
    addresses = [facts["address"] for facts in listed]
    # The partitions of one card share its address, so its totals say nothing about any one of them.
    devices = [
        (_load(cards[a]) if (a := facts["address"]) in cards and addresses.count(a) == 1 else {}) | facts
        for facts in listed
    ]
    for facts in devices:
        # torch gives every card the current device's clock rate, so the kernel driver's top level comes first.
        levels = facts["address"] in cards and cards[facts["address"]].text("pp_dpm_sclk")
        kilohertz = max((1000 * int(n) for n in re.findall(r"(?i)(\d+)mhz", levels or "")), default=facts["kilohertz"])
        facts["peak_flops"] = 2e3 * facts["lanes"] * kilohertz
    masked = any(name in os.environ for name in MASKS[Backend.ROCM])
    for address, card in cards.items():
        if address not in addresses:
            facts = {"name": card.text("product_name") or f"AMD GPU {card.product:04x}", **_load(card)}
            facts["index"] = None if masked else len(devices)
            if has_runtime:
                facts["fault"] = "ROCm does not list it: check access to /dev/kfd, and ROCm's support for this card"
            devices.append(facts)
    return [child.device(Backend.ROCM, facts | {"vendor": "amd"}) for facts in devices]


def _load(card: sysfs.PciDevice) -> dict[str, Any]:
    total, used = card.number("mem_info_vram_total"), card.number("mem_info_vram_used")
    free = None if total is None or used is None else max(0, total - used)
    busy, sensors = card.number("gpu_busy_percent"), sysfs.names(f"{card.folder}/hwmon/hwmon*")

    def sensor(per_unit: float, *names: str) -> float | None:
        readings = (card.number(f"hwmon/{folder}/{name}") for folder in sensors for name in names)
        return next((max(reading, 0) / per_unit for reading in readings if reading is not None), None)

    # A card that never reports its load has no such file.
    is_silent = busy is None and sysfs.any_exists(f"{card.folder}/gpu_busy_percent")
    return {
        "total_memory": total,
        "free_memory": free,
        "utilization": busy,
        "load_error": "the driver's gpu_busy_percent cannot be read" if is_silent else None,
        "temperature": sensor(1e3, "temp1_input", "temp2_input"),
        "power": sensor(1e6, "power1_average", "power1_input"),
        "power_limit": sensor(1e6, "power1_cap"),
    }
