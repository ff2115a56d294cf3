"""Google's TPUs, from the PCI bus alone: torch_xla would ask a metadata server."""

import importlib.util
import os

from ..policy.backend import Backend
from ..policy.machine import DeviceInfo
from . import installed_torch, sysfs

_VENDOR = 0x1AE0  # its network cards and disks have other product ids
_CHIPS = {0x27: "v2/v3", 0x5E: "v4", 0x62: "v5p", 0x63: "v5e", 0x6F: "v6e", 0x76: "7x", 0x7C: "8t", 0x83: "8i"}


def discover(notes: list[str]) -> list[DeviceInfo]:
    chips = [chip for chip in sysfs.pci_devices(_VENDOR) if chip.product in _CHIPS]
    mask = os.environ.get("TPU_VISIBLE_CHIPS")
    numbers = [str(i) for i in range(len(chips))]
    visible = numbers if mask is None else [n for n in numbers if n in mask.replace(" ", "").split(",")]
    return [
        DeviceInfo(
            Backend.TPU,
            f"TPU {_CHIPS[chip.product]}",
            visible.index(n) if n in visible else None,
            uuid=f"tpu-{chip.address}",
            vendor="google",
            arch=_CHIPS[chip.product],
        )
        for n, chip in zip(numbers, chips, strict=True)
    ]


def has_driver() -> bool:
    """Whether torch_xla is there, and is not for another torch: each release loads beside only its own."""
    if not importlib.util.find_spec("torch_xla"):
        return False
    from importlib import metadata

    versions = [found.version for found in metadata.distributions(name="torch_xla")]
    return not versions or versions[0].split(".")[:2] == (installed_torch.versions().torch or "").split(".")[:2]


def fails_to_load() -> str | None:
    import torch

    try:
        import torch_xla  # noqa: F401
    except (ImportError, OSError) as error:
        return f"torch_xla does not load beside torch {torch.__version__}: {error}"
    return None
