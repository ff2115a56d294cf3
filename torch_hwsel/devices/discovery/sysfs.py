"""Facts that Linux publishes as files. Elsewhere the files are absent, and the facts unknown."""

import glob
import os
import posixpath
from pathlib import Path
from typing import NamedTuple


class PciDevice(NamedTuple):
    address: str
    product: int
    is_gpu: bool

    @property
    def folder(self) -> str:
        return f"/sys/bus/pci/devices/{self.address}"

    def text(self, name: str) -> str | None:
        return text(f"{self.folder}/{name}")

    def number(self, name: str) -> int | None:
        return number(f"{self.folder}/{name}")


def text(path: str) -> str | None:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return None


def number(path: str) -> int | None:
    try:
        return int(text(path) or "", 0)
    except ValueError:
        return None


def names(pattern: str) -> list[str]:
    """The last part of each path that matches, in order."""
    return sorted(map(posixpath.basename, glob.glob(pattern)))


def link(path: str) -> str | None:
    """The last part of what a symbolic link points to."""
    try:
        return posixpath.basename(os.readlink(path))
    except OSError:
        return None


def may_open(path: str) -> bool | None:
    """Whether this process may read and write a device file. None if there is no such device."""
    return os.access(path, os.R_OK | os.W_OK) if Path(path).is_char_device() else None


def any_exists(*patterns: str) -> bool:
    return any(map(names, patterns))


def pci_devices(vendor: int) -> list[PciDevice]:
    """That vendor's devices, in bus order."""
    found = []
    for address in names("/sys/bus/pci/devices/*"):
        place = f"/sys/bus/pci/devices/{address}"
        if number(f"{place}/vendor") == vendor:
            display_or_accelerator = (number(f"{place}/class") or 0) >> 16 in (0x03, 0x12)
            found.append(PciDevice(address, number(f"{place}/device") or 0, display_or_accelerator))
    return found
