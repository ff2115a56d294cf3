"""Vulkan, Metal and DirectX 12 adapters: the one place where devices reach the bridge.

A Vulkan adapter is listed under both `vulkan` and `wgpu`.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import sys
from typing import TYPE_CHECKING, Any

from hwsel_kernels import cache_directory

from ... import wgpu as bridge
from ...wgpu import driver
from ..policy.backend import Backend
from ..policy.machine import DeviceInfo
from . import child, installed_torch, sysfs

if TYPE_CHECKING:  # so that the tools that freeze a program find it
    from ...wgpu.driver import vulkan  # noqa: F401

activate, is_active, obstacle = bridge.activate, bridge.is_active, bridge.obstacle

_VARIABLES = ("VK_", "WGPU_", "MESA_", "DRI_", "__NV_", "LD_LIBRARY_PATH")
_FILES = ("/dev/dri/*", "/dev/nvidia*", "/etc/vulkan/icd.d/*", "/usr/share/vulkan/icd.d/*")


@functools.cache
def _adapters() -> list[dict[str, Any]]:
    adapters = child.Probe("adapters", package=driver, imports_torch=True).answer()
    nvidias = [facts for facts in adapters if (facts["vendor"], facts["arch"]) == ("nvidia", "Vulkan")]
    if len(nvidias) > 1:  # Only their UUIDs tell which of CUDA's cards each one is.
        known = _from_vulkan()
        for facts in nvidias:
            if facts["uuid"] in known:
                facts["uuid"] = f"GPU-{known[facts['uuid']]['uuid']}"
    return adapters


def _from_vulkan() -> dict[str, dict[str, Any]]:
    with contextlib.suppress(child.ProbeError):
        return dict(child.Probe("vulkan", package=driver).answer())
    return {}


def with_memory(devices: tuple[DeviceInfo, ...]) -> tuple[DeviceInfo, ...]:
    """Vulkan's figures, for the adapters that have none from their maker's library."""
    lacking = [device for device in devices if device.arch == "Vulkan" and device.total_memory is None]
    known = _from_vulkan() if lacking else {}
    known |= {f"GPU-{facts['uuid']}": facts for facts in known.values()}

    def filled(device: DeviceInfo) -> DeviceInfo:
        if device not in lacking or not (facts := known.get(device.uuid or "")):
            return device
        return dataclasses.replace(device, total_memory=facts["total_memory"], free_memory=facts["free_memory"])

    return tuple(map(filled, devices))


def _remembered_adapters() -> list[dict[str, Any]]:
    """Listing them takes a second. So the list is kept until a reboot, or a change of driver, wgpu or its variables."""
    import psutil

    spec, variables = importlib.util.find_spec("wgpu"), sorted(os.environ.items())
    stamp = [
        [round(psutil.boot_time()), sys.executable, spec and spec.origin and os.path.getmtime(spec.origin)],
        [f"{name}={value}" for name, value in variables if name.startswith(_VARIABLES)],
        *map(sysfs.names, _FILES),
    ]
    file = cache_directory.path() / "adapters.json"
    with contextlib.suppress(OSError, ValueError, TypeError, child.ProbeError):
        kept_stamp, kept = json.loads(file.read_bytes())
        if kept_stamp == stamp and all(child.device(Backend.WGPU, facts).arch for facts in kept):
            return kept
    adapters = _adapters()
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps([stamp, adapters]))
    return adapters


def discover(notes: list[str], may_be_remembered: bool = False) -> list[DeviceInfo]:
    fault = bridge.obstacle() if installed_torch.imported() else None
    adapters = _remembered_adapters() if may_be_remembered else _adapters()
    return [
        child.device(backend, facts | {"fault": fault})
        for backend in (Backend.VULKAN, Backend.WGPU)
        for facts in adapters
        if backend is Backend.WGPU or facts["arch"] == "Vulkan"
    ]
