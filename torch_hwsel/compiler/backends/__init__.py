"""The compiler for each type of device, one file each. The wgpu bridge registers its own."""

from ..state import modes
from . import cpu, cuda, xpu
from .backend import Backend

BACKENDS: dict[str, Backend] = {}


def register(device_type: str, backend: Backend) -> None:
    BACKENDS[device_type] = backend
    modes.AUTOCAST_DEVICE_TYPES.append(device_type)


register("cpu", cpu.BACKEND)
register("cuda", cuda.BACKEND)
register("xpu", xpu.BACKEND)
