"""What Vulkan knows of each adapter, and WebGPU does not tell: its UUID and its memory.

Discovery runs `probe` in a child process, from this file alone, so it cannot use relative imports.
"""

import collections
import ctypes
import functools
import os
import struct
import uuid
from typing import Any

_APPLICATION_INFO, _INSTANCE_CREATE_INFO, _PROPERTIES_2, _ID_PROPERTIES = 0, 1, 1000059001, 1000071004
_MEMORY_PROPERTIES_2, _MEMORY_BUDGET = 1000059006, 1000237000
_VULKAN_1_1, _DEVICE_LOCAL = 1 << 22 | 1 << 12, 1
_MOST_DEVICES, _MOST_HEAPS, _MOST_MEMORY_TYPES = 64, 16, 32
_HEADER = struct.calcsize("IP")  # a structure's type, and the address of the next one


def _structure(layout: str, *fields: int) -> "ctypes.Array[ctypes.c_char]":
    """These fields, and then more zeros than any of the structures needs."""
    return ctypes.create_string_buffer(struct.pack(layout, *fields), 2048)


@functools.cache
def _devices() -> tuple[Any, list[ctypes.c_void_p]]:
    vulkan, instance = ctypes.CDLL("vulkan-1.dll" if os.name == "nt" else "libvulkan.so.1"), ctypes.c_void_p()
    application = _structure("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VULKAN_1_1)
    settings = _structure("IPIP", _INSTANCE_CREATE_INFO, 0, 0, ctypes.addressof(application))
    if status := vulkan.vkCreateInstance(settings, None, ctypes.byref(instance)):
        raise OSError(f"vkCreateInstance failed with {status}")
    count, devices = ctypes.c_uint32(_MOST_DEVICES), (ctypes.c_void_p * _MOST_DEVICES)()
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices)
    return vulkan, [*map(ctypes.c_void_p, devices[: count.value])]


def _memory(vulkan: Any, device: ctypes.c_void_p) -> dict[str, int | None]:
    """Of its largest heap of its own. A driver that keeps no budget leaves that structure as zeros."""
    budgets = _structure("IP", _MEMORY_BUDGET, 0)
    properties = _structure("IP", _MEMORY_PROPERTIES_2, ctypes.addressof(budgets))
    vulkan.vkGetPhysicalDeviceMemoryProperties2(device, properties)
    count, *heaps = struct.unpack_from(f"4x{8 * _MOST_MEMORY_TYPES}xI{'QI' * _MOST_HEAPS}", properties, _HEADER)
    total, heap = max((heaps[2 * heap], heap) for heap in range(count) if heaps[2 * heap + 1] & _DEVICE_LOCAL)
    budget, usage = struct.unpack_from(f"{2 * _MOST_HEAPS}Q", budgets, _HEADER)[heap::_MOST_HEAPS]
    return {"total_memory": total, "free_memory": max(0, budget - usage) if budget else None}


def probe() -> dict[str, dict[str, Any]]:
    """By the id that `adapters.identities` gives. NVIDIA's UUID is the one that NVML and CUDA give."""
    (vulkan, devices), found = _devices(), {}
    seen: collections.Counter[str] = collections.Counter()
    for device in devices:
        ids = _structure("IP", _ID_PROPERTIES, 0)
        properties = _structure("IP", _PROPERTIES_2, ctypes.addressof(ids))
        vulkan.vkGetPhysicalDeviceProperties2(device, properties)
        model = "wgpu-{2:04x}-{3:04x}".format(*struct.unpack_from("4I", properties, _HEADER))
        unique = str(uuid.UUID(bytes=ids.raw[_HEADER : _HEADER + 16]))
        found[f"{model}-{seen[model]}"] = {"uuid": unique, **_memory(vulkan, device)}
        seen[model] += 1
    return found
