"""wgpu's adapters, each physical card once. The bridge numbers its devices by the same list.

Discovery runs `probe` in a child process, from this file alone, so it cannot use relative imports.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

_APIS = ("Vulkan", "Metal", "D3D12")  # in order of preference; OpenGL's compute support is too thin
_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "CPU": "software"}
_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel", 0x106B: "apple"}


def kind(adapter: Any) -> str:
    return _KINDS.get(adapter.info["adapter_type"], "integrated")


def _model(adapter: Any) -> tuple[int, int]:
    return adapter.info["vendor_id"], adapter.info["device_id"]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Mesa looks for a Wayland display, and complains on standard error unless it has a folder to look in."""
    with contextlib.ExitStack() as stack:
        if not os.environ.get("XDG_RUNTIME_DIR"):
            os.environ["XDG_RUNTIME_DIR"] = os.path.abspath(os.devnull)
            stack.callback(os.environ.pop, "XDG_RUNTIME_DIR")
        yield


def _load_triton_apart() -> None:
    """So that it finds its own LLVM before Mesa's."""
    if hasattr(os, "RTLD_DEEPBIND") and importlib.util.find_spec("triton"):
        flags = sys.getdlopenflags()
        try:
            sys.setdlopenflags(flags | os.RTLD_DEEPBIND)
            import triton  # noqa: F401
        finally:
            sys.setdlopenflags(flags)


def adapters() -> list[Any]:
    """Discrete cards first and software last. Of a model that several APIs reach, the best API's."""
    # Merely listing OpenGL's adapters makes Mesa's LLVM global, and a later `import triton` then crashes on it.
    with quietly():
        try:
            set_instance_extras(backends=["Primary"])
        except RuntimeError:  # The script has used wgpu already, with OpenGL.
            _load_triton_apart()
        found = [a for a in wgpu.gpu.enumerate_adapters_sync() if a.info["backend_type"] in _APIS]
    found.sort(key=lambda a: _APIS.index(a.info["backend_type"]))
    best_api = {_model(a): a.info["backend_type"] for a in reversed(found)}
    kept = [a for a in found if a.info["backend_type"] == best_api[_model(a)]]
    return sorted(kept, key=lambda a: list(_KINDS.values()).index(kind(a)))


def identities(found: list[Any]) -> list[str]:
    """WebGPU gives no UUID, so an adapter goes by its PCI ids and its place among those of its model."""
    models = [*map(_model, found)]
    return ["wgpu-{:04x}-{:04x}-{}".format(*model, models[:at].count(model)) for at, model in enumerate(models)]


def probe() -> list[dict[str, Any]]:
    found = adapters()
    return [
        {
            "index": index,
            "name": adapter.info["device"],
            "arch": adapter.info["backend_type"],
            "uuid": identity,
            "vendor": _VENDORS.get(adapter.info["vendor_id"]),
            "kind": kind(adapter),
            "dtypes": ["float32", *(["float16"] if "shader-f16" in adapter.features else [])],
            "threads_per_block": adapter.limits["max-compute-invocations-per-workgroup"],
        }
        for index, (adapter, identity) in enumerate(zip(found, identities(found), strict=True))
    ]
