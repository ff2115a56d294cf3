"""NVIDIA GPUs. libcuda numbers them as torch will, NVML knows their load, and UUIDs join the two."""

import contextlib
import ctypes
import importlib
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from ..._platform import CUDA_DRIVER
from ..policy.backend import Backend
from ..policy.machine import DeviceInfo, identity
from . import child, installed_torch, sysfs
from .own_mask import OwnMask

_VENDOR = 0x10DE
# What libcuda said, for each setting of the variables that it reads. Only load changes between calls.
# Under None is torch's own numbering: once CUDA is initialised that holds, here and in forks, whatever the mask.
_numberings: dict[tuple[str | None, ...] | None, dict[str, Any]] = {}
_running: dict[str, list[tuple[int, int | None]]] = {}  # by UUID, from the latest reading
_MASK, _NOT_INITIALIZED = "CUDA_VISIBLE_DEVICES", 3


def discover(notes: list[str]) -> list[DeviceInfo]:
    cards = [card for card in sysfs.pci_devices(_VENDOR) if card.is_gpu]
    if not (cards or _driver_may_exist()):
        return []
    settings = tuple(map(os.environ.get, ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH")))
    if installed_torch.versions().cuda and installed_torch.is_initialized("cuda"):
        _numberings[None] = _numbered_by_torch()
    known = _numberings.get(None) or _numberings.get(settings)
    numbering = None if known else child.Probe("libcuda")
    monitor = child.ask("nvml", str(os.getpid()))
    _prepare_meanwhile()
    try:
        watched = monitor.answer()
    except child.ProbeError as error:
        watched = {"devices": [], "error": str(error)}
        notes.append(f"the load on NVIDIA GPUs is unknown: {error}")
    try:
        driver: Any = numbering.answer() if numbering else known
    except child.ProbeError as error:
        driver = {"devices": [], "fault": str(error)}
    if numbering and driver["devices"]:
        _numberings[settings] = driver

    unlisted = {_bare(facts["uuid"]): facts for facts in watched["devices"] if facts.get("uuid")}
    _running.clear()
    _running.update({facts["uuid"]: facts["running"] for facts in unlisted.values()})
    joined = [
        facts | _known(unlisted.pop(_bare(facts["uuid"]), _unwatched(facts, watched))) for facts in driver["devices"]
    ]
    if joined and not _has_started():
        slices = [facts for facts in unlisted.values() if _is_allowed_slice(facts["uuid"])]
        joined += [
            unlisted.pop(_bare(facts["uuid"])) | {"index": at, "needs_mask": True}
            for at, facts in enumerate(slices, len(joined))
        ]
    fault = driver.get("fault")
    masked = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not joined and not fault and masked is None:
        fault = "the driver finds no device that it can open"
    others = list(unlisted.values())
    if not joined and not others:
        others = [{"name": f"NVIDIA GPU {card.product:04x}"} for card in cards]
        if not others and fault and not driver.get("absent") and "fault" in driver:
            others = [{"name": "NVIDIA driver"}]
    hidden = not fault or (masked is not None and masked.strip() in ("", "-1"))
    joined += [facts | ({"index": None} if hidden else {"index": i, "fault": fault}) for i, facts in enumerate(others)]
    version = driver.get("version") or watched.get("version")
    return [child.device(Backend.CUDA, _finished(facts, version)) for facts in joined]


def _unwatched(facts: dict[str, Any], watched: dict[str, Any]) -> dict[str, Any]:
    """Of a card that NVML does not list. Only on a Jetson is that as it should be."""
    error = None if facts.get("kind") == "integrated" else watched.get("error") or "NVML does not list it"
    return {"fault": watched.get("unnamed_fault"), "load_error": error}


def _is_allowed_slice(uuid: str) -> bool:
    """CUDA may show a process only one MIG slice, even of several that its mask lists."""
    entries = [entry.strip().lower() for entry in os.environ.get(_MASK, "MIG-").split(",")]
    return any(entry.startswith("mig-") and uuid.lower().startswith(entry) for entry in entries)


def _has_started() -> bool:
    """Whether CUDA has read the mask in this process. Even `torch.cuda.is_available()` makes it do so."""
    if installed_torch.is_initialized("cuda") or not hasattr(os, "RTLD_NOLOAD"):
        return True
    try:
        driver = ctypes.CDLL(CUDA_DRIVER, os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)


mask = OwnMask(_MASK, lambda: _has_started(), "CUDA has started in this process, and shows it another MIG slice")


def _prepare_meanwhile() -> None:
    """Work that the rest of selection needs in any case, and that is free while the probes run."""
    if installed_torch.versions().cuda:
        with contextlib.suppress(child.ProbeError):
            child.compiled_architectures()
    for module in ("filelock", "psutil"):
        importlib.import_module(module)


def _driver_may_exist() -> bool:
    """Spares a machine without NVIDIA hardware two child processes."""
    if sys.platform != "linux":
        return sys.platform == "win32"
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return sysfs.any_exists("/dev/nvidiactl", "/dev/dxg", "/dev/nvgpu", "/dev/nvhost-gpu") or any(
        os.path.exists(os.path.join(folder, CUDA_DRIVER)) for folder in folders
    )


def _numbered_by_torch() -> dict[str, Any]:
    from ... import _torch_private as private

    cards = private.initialised_cuda_devices()
    # torch gives every card the current device's clock rate.
    clocks = {_bare(facts["uuid"]): facts["kilohertz"] for facts in _in_bus_order()} if len(cards) > 1 else None
    return {
        "devices": [
            {
                "index": index,
                "name": card.name,
                "uuid": f"GPU-{card.uuid}",
                "arch": f"sm_{card.major}{card.minor}",
                "total_memory": card.total_memory,
                "multiprocessors": card.multi_processor_count,
                "kind": "integrated" if card.is_integrated else "discrete",
                "kilohertz": card.clock_rate if clocks is None else clocks.get(str(card.uuid)),
                "threads_per_block": card.max_threads_per_block,
                "in_use_here": private.cuda_has_context(index),
            }
            for index, card in enumerate(cards)
        ]
    }


def _in_bus_order() -> list[dict[str, Any]]:
    """Every card, whatever the mask. Empty if the driver will not say."""
    if ("all",) not in _numberings and (child.interpreter() or sys.platform == "linux"):
        with contextlib.suppress(child.ProbeError):
            _numberings["all",] = child.Probe("libcuda", "all").answer()
    return list(_numberings.get(("all",), {}).get("devices", ()))


def bus_indices(devices: Sequence[DeviceInfo]) -> list[int] | None:
    """The numbers that select `devices` under CUDA_DEVICE_ORDER=PCI_BUS_ID. None if only UUIDs will."""
    known = {facts["uuid"]: facts["index"] for facts in _in_bus_order()}
    return [known[device.uuid] for device in devices] if all(device.uuid in known for device in devices) else None


def running(device: DeviceInfo) -> list[tuple[int, int | None]]:
    """Each process that computed on the card when it was last discovered, with the bytes that it had there."""
    return _running.get(identity(device), [])


def _bare(uuid: str) -> str:
    return uuid[4:].lower()  # libcuda does not say whether a UUID is a GPU's or a MIG slice's.


def _known(facts: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in facts.items() if value is not None}


def _page_cache(node: int | None) -> int:
    """On a GH200 or GB200 the card's memory is a NUMA node, which Linux fills with files and empties on demand."""
    text = None if node is None else sysfs.text(f"/sys/devices/system/node/node{node}/meminfo")
    return sum(int(kibibytes) << 10 for kibibytes in re.findall(r"ctive\(file\):\s+(\d+)", text or ""))


def _finished(facts: dict[str, Any], version: str | None) -> dict[str, Any]:
    facts = facts | {"vendor": "nvidia", "driver": version}
    cached = _page_cache(facts.get("numa_node"))
    if cached and facts.get("free_memory") is not None:
        facts["free_memory"] = min(facts["free_memory"] + cached, facts["total_memory"])
    if facts.get("unexplained_memory", 0) > cached:
        facts["processes"] = 1
    if facts.get("in_use_here") and facts.get("processes") and not facts.get("lists_asker"):
        facts["processes"] -= 1  # In a container, NVML lists this process under another number.
    if facts.get("multiprocessors") and facts.get("kilohertz"):
        lanes = 64 if facts["arch"] in ("sm_60", "sm_70", "sm_72", "sm_75", "sm_80") else 128
        facts["peak_flops"] = 2e3 * lanes * facts["multiprocessors"] * facts["kilohertz"]
    return facts
