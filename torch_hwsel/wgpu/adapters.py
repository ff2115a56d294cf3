"""wgpu's adapters, each physical card once. The bridge numbers its devices by the same list.

Discovery runs `probe` in a child process, from this file alone, so it cannot use relative imports.
"""

import collections
import contextlib
import os
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

_APIS = ("Vulkan", "Metal", "D3D12")  # in order of preference; OpenGL's compute support is too thin
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel", 0x106B: "apple"}


def _kind(adapter: Any) -> str:
    return _KINDS.get(adapter.info["adapter_type"], "integrated")


def _model(adapter: Any) -> tuple[int, int]:
    return adapter.info["vendor_id"], adapter.info["device_id"]


def adapters() -> list[Any]:
    """Discrete cards first and software last. Of a model that several APIs reach, the best API's."""
    # Merely listing OpenGL's adapters makes Mesa's LLVM global, and a later `import triton` then crashes on it.
    with contextlib.ExitStack() as stack:
        if not os.environ.get("XDG_RUNTIME_DIR"):
            # Mesa looks for a Wayland display, and complains on standard error unless it has a folder to look in.
            os.environ["XDG_RUNTIME_DIR"] = os.path.abspath(os.devnull)
            stack.callback(os.environ.pop, "XDG_RUNTIME_DIR")
        with contextlib.suppress(RuntimeError):  # The instance exists already.
            set_instance_extras(backends=["Primary"])
        found = [a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["backend_type"] in _APIS]
    found.sort(key=lambda a: _APIS.index(a.info["backend_type"]))
    best_api = {_model(a): a.info["backend_type"] for a in reversed(found)}
    kept = [a for a in found if a.info["backend_type"] == best_api[_model(a)]]
    return sorted(kept, key=lambda a: list(_KINDS.values()).index(_kind(a)))


def probe() -> list[dict[str, Any]]:
    seen: collections.Counter[tuple[int, int]] = collections.Counter()
    devices = []
    for index, adapter in enumerate(adapters()):
        vendor, product = model = _model(adapter)
        devices.append(
            {
                "index": index,
                "name": adapter.info["device"],
                "arch": adapter.info["backend_type"],
                "uuid": f"wgpu-{vendor:04x}-{product:04x}-{seen[model]}",  # WebGPU gives no UUID.
                "vendor": _VENDORS.get(vendor),
                "kind": _kind(adapter),
                "dtypes": ["float32", *(["float16"] if "shader-f16" in adapter.features else [])],
                "threads_per_block": adapter.limits["max-compute-invocations-per-workgroup"],
            }
        )
        seen[model] += 1
    return devices
