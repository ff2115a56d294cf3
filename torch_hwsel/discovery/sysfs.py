"""Facts that Linux publishes as files. Elsewhere the files are absent, and the facts unknown."""

import os
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")


class PciDevice(NamedTuple):
    address: str
    product: int
    is_gpu: bool

    def text(self, name: str) -> str | None:
        return text(f"sys/bus/pci/devices/{self.address}/{name}")

    def number(self, name: str) -> int | None:
        return number(f"sys/bus/pci/devices/{self.address}/{name}")


def text(path: str) -> str | None:
    try:
        with open(os.path.join(ROOT, path), errors="replace") as file:
            return file.read().strip()
    except OSError:
        return None


def number(path: str) -> int | None:
    try:
        return int(text(path) or "", 0)
    except ValueError:
        return None


def any_exists(*patterns: str) -> bool:
    return any(next(ROOT.glob(pattern), None) for pattern in patterns)


def pci_devices(vendor: int) -> list[PciDevice]:
    """That vendor's devices, in bus order."""
    folder = ROOT / "sys/bus/pci/devices"
    found = []
    for address in sorted(os.listdir(folder)) if folder.is_dir() else ():
        place = f"sys/bus/pci/devices/{address}"
        if number(f"{place}/vendor") == vendor:
            display_or_accelerator = (number(f"{place}/class") or 0) >> 16 in (0x03, 0x12)
            found.append(PciDevice(address, number(f"{place}/device") or 0, display_or_accelerator))
    return found
