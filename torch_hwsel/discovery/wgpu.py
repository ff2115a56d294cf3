"""Vulkan, Metal and DirectX 12 adapters. A Vulkan one is listed under both `vulkan` and `wgpu`."""

import functools
from typing import Any

from ..backend import Backend
from ..machine import DeviceInfo
from . import child


@functools.cache
def _adapters() -> list[dict[str, Any]]:
    return child.Probe("adapters", imports_torch=True).answer()


def discover(notes: list[str]) -> list[DeviceInfo]:
    from ..wgpu import obstacle

    fault = obstacle()
    return [
        child.device(backend, facts | {"fault": fault})
        for backend in (Backend.VULKAN, Backend.WGPU)
        for facts in _adapters()
        if backend is Backend.WGPU or facts["arch"] == "Vulkan"
    ]
