"""Each Vulkan device's UUID, in the order that wgpu lists them. NVIDIA's is the one that NVML and CUDA give."""

import ctypes
import os
import struct
import uuid

_APPLICATION_INFO, _INSTANCE_CREATE_INFO, _PROPERTIES_2, _ID_PROPERTIES = 0, 1, 1000059001, 1000071004
_VULKAN_1_1 = 1 << 22 | 1 << 12
_MOST_DEVICES = 64


def _structure(layout: str, *fields: int) -> "ctypes.Array[ctypes.c_char]":
    """These fields, and then more zeros than any of the structures needs."""
    return ctypes.create_string_buffer(struct.pack(layout, *fields), 2048)


def probe() -> list[tuple[int, int, str]]:
    """The vendor's PCI id, the device's, and the UUID."""
    vulkan, instance = ctypes.CDLL("vulkan-1.dll" if os.name == "nt" else "libvulkan.so.1"), ctypes.c_void_p()
    application = _structure("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VULKAN_1_1)
    settings = _structure("IPIP", _INSTANCE_CREATE_INFO, 0, 0, ctypes.addressof(application))
    if status := vulkan.vkCreateInstance(settings, None, ctypes.byref(instance)):
        raise RuntimeError(f"vkCreateInstance failed with {status}")
    count, devices, found = ctypes.c_uint32(_MOST_DEVICES), (ctypes.c_void_p * _MOST_DEVICES)(), []
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices)
    header = struct.calcsize("IP")
    for device in devices[: count.value]:
        ids = _structure("IP", _ID_PROPERTIES, 0)
        properties = _structure("IP", _PROPERTIES_2, ctypes.addressof(ids))
        vulkan.vkGetPhysicalDeviceProperties2(ctypes.c_void_p(device), properties)
        _, _, vendor, product = struct.unpack_from("4I", properties, header)
        found.append((vendor, product, str(uuid.UUID(bytes=ids.raw[header : header + 16]))))
    return found
