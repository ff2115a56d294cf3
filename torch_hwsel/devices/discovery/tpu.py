"""Google's TPUs, as torch-tpu counts them: on the PCI bus. Its runtime is never started, since it may use the network.

A process drives one device, which torch calls `tpu:0`. The runtime takes the one that TPU_VISIBLE_DEVICES names. If
that is a list, or is not set, it takes device 0 or the local rank's, even when the list leaves that one out.
"""

import importlib.util
import os
import re
import warnings
from typing import NamedTuple

from ..policy import ranks
from ..policy.backend import MASKS, Backend
from ..policy.machine import DeviceInfo
from . import installed_torch, sysfs
from .own_mask import OwnMask


class _Model(NamedTuple):
    name: str
    gibibytes: int | None = None  # for each device, by Google Cloud's documentation
    is_supported: bool = True


_VENDOR = 0x1AE0  # its network cards and disks have other product ids
_MODELS = {
    0x27: _Model("v2/v3", is_supported=False),
    0x5E: _Model("v4", is_supported=False),
    0x62: _Model("v5p", 95),
    0x63: _Model("v5e", 16),
    0x6F: _Model("v6e", 32),
    0x76: _Model("v7", 96),  # Each of a chip's two cores is a device.
    0x7C: _Model("v8t"),
    0x83: _Model("v8i"),
}
(_MASK,) = MASKS[Backend.TPU]


def discover(notes: list[str]) -> list[DeviceInfo]:
    faults = _faults()
    usable = [chip for chip, fault in faults.items() if not fault]
    shown = [usable[number] for number in _shown_numbers(len(usable))]
    # One that cannot be opened has no number. It is listed last, unless a mask shows that the user wants others.
    shown += [chip for chip in faults if chip not in usable and not (usable and _MASK in os.environ)]
    return [
        DeviceInfo(
            Backend.TPU,
            f"TPU {model.name}",
            shown.index(chip) if chip in shown else None,
            uuid=_uuid(chip),
            vendor="google",
            arch=model.name,
            total_memory=model.gibibytes and model.gibibytes << 30,
            exclusive=True,
            fault=fault,
            needs_mask=(chip in shown[1:] and not fault) or None,
        )
        for chip, fault in faults.items()
        for model in [_MODELS[chip.product]]
    ]


def _faults() -> dict[sysfs.PciDevice, str | None]:
    """Each device on the bus, and why this process cannot open it."""
    return {chip: _fault(chip) for chip in sysfs.pci_devices(_VENDOR) if chip.product in _MODELS}


def _fault(chip: sysfs.PciDevice) -> str | None:
    if not _MODELS[chip.product].is_supported:
        return "torch-tpu supports TPU v5e and later"
    if not (group := sysfs.link(f"{chip.folder}/iommu_group")):
        return "it has no IOMMU group, so VFIO cannot open it. Fix: use a TPU VM image, or bind it to vfio-pci"
    node = f"/dev/vfio/{group}"
    if (is_allowed := sysfs.may_open(node)) is None:
        return f"there is no device file {node}. Fix: pass it to this container, or bind the chip to vfio-pci"
    return None if is_allowed else f"this user may not open {node}. Fix: get permission to read and write it"


def _uuid(chip: sysfs.PciDevice) -> str:
    return f"tpu-{chip.address}"


def _shown_numbers(count: int) -> list[int]:
    mask = os.environ.get(_MASK, "").strip()
    numbers = [*dict.fromkeys(map(int, re.findall(r"-?\d{1,9}", mask)))] if mask else [*range(count)]
    if has_started() and not mask.isdigit():
        place = ranks.place(os.environ)
        numbers = [place.local_rank if place and place.world_size > 1 else 0]
    return [number for number in numbers if 0 <= number < count]


def _numbered() -> list[str]:
    """The UUIDs of the devices that can be opened, in the runtime's order."""
    return [_uuid(chip) for chip, fault in _faults().items() if not fault]


def number(device: DeviceInfo) -> int:
    """What TPU_VISIBLE_DEVICES calls it."""
    return _numbered().index(device.uuid or "")


def has_started() -> bool:
    if not (module := getattr(installed_torch.imported(), "tpu", None)):
        return False
    with warnings.catch_warnings(action="ignore"):  # It warns that it is experimental.
        return bool(module.is_initialized())


mask = OwnMask(_MASK, has_started, "this process already drives another TPU device")


def show_only(device: DeviceInfo) -> None:
    """Make it the device that the runtime will take."""
    if device.uuid not in (uuids := _numbered()):  # It comes from another machine's snapshot.
        return
    wanted = uuids.index(device.uuid)
    if not (has_started() and _shown_numbers(len(uuids)) == [wanted]):
        mask.set(str(wanted), device)


def has_driver() -> bool:
    return hasattr(installed_torch.imported(), "tpu") or bool(importlib.util.find_spec("torch_tpu"))


def fails_to_load() -> str | None:
    import torch  # This loads torch-tpu.

    if hasattr(torch, "tpu"):
        return None
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return "torch has not loaded torch-tpu. Fix: unset TORCH_DEVICE_BACKEND_AUTOLOAD"
    return "torch-tpu found no TPU when torch was imported. Fix: upgrade torch-tpu"
