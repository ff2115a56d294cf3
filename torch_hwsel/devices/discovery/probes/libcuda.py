"""The devices that CUDA will show, in its order. It creates no context."""

import ctypes
import os

_NO_DEVICE, _INVALID_DEVICE, _STUB_LIBRARY = 100, 101, 34
_THREADS, _KILOHERTZ, _MULTIPROCESSORS, _INTEGRATED, _MODE, _MAJOR, _MINOR = 1, 13, 16, 18, 20, 75, 76
_PROHIBITED, _EXCLUSIVE = 2, 3


def probe(which: str = "visible") -> dict[str, object]:
    """With "all", every card in bus order, whatever the mask."""
    if which == "all":
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    try:
        cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        fault = "NVIDIA's driver is not installed, or this container was started without it"
        return {"devices": [], "fault": fault, "absent": True}

    def describe(status: int) -> str:
        words = ctypes.c_char_p()
        cuda.cuGetErrorString(status, ctypes.byref(words))
        return f"{(words.value or b'unknown error').decode(errors='replace')} (CUDA error {status})"

    def call(name: str, *args: object) -> None:
        if status := getattr(cuda, name)(*args):
            raise RuntimeError(f"{name} failed: {describe(status)}")

    def integer(name: str, *args: object) -> int:
        value = ctypes.c_int()
        call(name, ctypes.byref(value), *args)
        return value.value

    def facts(index: int) -> dict[str, object]:
        device = integer("cuDeviceGet", index)
        name, uuid, memory = (ctypes.create_string_buffer(256), ctypes.create_string_buffer(16), ctypes.c_size_t())
        call("cuDeviceGetName", name, len(name), device)
        call("cuDeviceGetUuid_v2", uuid, device)  # Under MIG, this is the slice's own.
        call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
        digits = uuid.raw.hex()
        value = {
            key: integer("cuDeviceGetAttribute", key, device)
            for key in (_THREADS, _KILOHERTZ, _MULTIPROCESSORS, _INTEGRATED, _MODE, _MAJOR, _MINOR)
        }
        return {
            "index": index,
            "name": name.value.decode(errors="replace"),
            "uuid": "GPU-" + "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:])),
            "arch": f"sm_{value[_MAJOR]}{value[_MINOR]}",
            "kind": "integrated" if value[_INTEGRATED] else "discrete",
            "total_memory": memory.value,
            "exclusive": value[_MODE] == _EXCLUSIVE,
            "fault": "its compute mode is Prohibited" if value[_MODE] == _PROHIBITED else None,
            "threads_per_block": value[_THREADS],
            "multiprocessors": value[_MULTIPROCESSORS],
            "kilohertz": value[_KILOHERTZ],
        }

    status = cuda.cuInit(0)
    if status == _NO_DEVICE:
        return {"devices": []}
    if status:
        hint = ": check CUDA_VISIBLE_DEVICES for a repeated entry" if status == _INVALID_DEVICE else ""
        return {"devices": [], "fault": f"cuInit failed: {describe(status)}{hint}", "absent": status == _STUB_LIBRARY}
    version = integer("cuDriverGetVersion")
    return {
        "version": f"{version // 1000}.{version % 1000 // 10}",
        "devices": [facts(index) for index in range(integer("cuDeviceGetCount"))],
    }
