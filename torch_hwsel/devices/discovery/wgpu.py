"""Vulkan, Metal and DirectX 12 adapters: the one place where devices meet the bridge.

A Vulkan adapter is listed under both `vulkan` and `wgpu`.
"""

import functools
from typing import Any

from ... import wgpu as bridge
from ..policy.backend import Backend
from ..policy.machine import DeviceInfo
from . import child

activate, is_active = bridge.activate, bridge.is_active


@functools.cache
def _adapters() -> list[dict[str, Any]]:
    return child.Probe("adapters", package=bridge, imports_torch=True).answer()


def discover(notes: list[str]) -> list[DeviceInfo]:
    fault = bridge.obstacle()
    return [
        child.device(backend, facts | {"fault": fault})
        for backend in (Backend.VULKAN, Backend.WGPU)
        for facts in _adapters()
        if backend is Backend.WGPU or facts["arch"] == "Vulkan"
    ]
