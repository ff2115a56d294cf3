"""Pack a plan's launches for launcher.c. Triton's own launcher costs more a call, and needs Python."""

import array
import ctypes
import functools
import sys
from collections.abc import Iterator
from importlib import resources
from typing import Any

import torch

from . import _private, compiler
from .plan import Descriptor, Launch, Plan, Pointer, Scalar, leaves

_MOST_PARAMETERS, _MOST_MAPS = 256, 8  # as in launcher.c


def pack(value: Any) -> bytes:
    """As 64-bit words. A tuple is its items, and a list or bytes is its length and then its items."""

    def words(value: Any) -> Iterator[int]:
        if isinstance(value, int):
            yield value
            return
        if not isinstance(value, tuple):
            yield len(value)
        for item in value:
            yield from words(item)

    return array.array("q", words(value)).tobytes()


def is_usable() -> bool:
    """launcher.c opens NVIDIA's driver as Linux does. Elsewhere Triton launches."""
    return sys.platform == "linux" and not torch.version.hip


@functools.cache
def launcher() -> Any:
    return _private.build_module((resources.files(__package__) / "launcher.c").read_text("utf-8"), "hwsel_launcher")


@functools.cache
def _load_once(compiled: Any, index: int) -> _private.Loaded | None:
    return _private.load(compiled, functools.partial(launcher().load, index))


def load(launch: Launch, device: torch.device) -> _private.Loaded | None:
    """None if the kernel needs Triton's own launcher, or its interpreter."""
    if not is_usable() or not compiler.can_precompile(device):
        return None
    with compiler.on(device):
        return _load_once(compiler.compile(launch, device), device.index)


def pack_launches(plan: Plan) -> bytes | None:
    """It compiles the kernels. None if launcher.c cannot run them all."""
    launches = []
    for launch in plan.launches:
        if (loaded := load(launch, plan.device)) is None or (fields := _fields(launch, loaded)) is None:
            return None
        launches.append(fields)
    return pack(launches) if launches else None


def _fields(launch: Launch, loaded: _private.Loaded) -> tuple[Any, ...] | None:
    """In the order that launcher.c's `play` reads them."""
    parameters: list[int] = []
    from_slots: list[int] = []  # the parameters that hold a slot's number, and take its value
    maps: list[tuple[Any, ...]] = []
    for kind, value in zip(loaded.types, leaves(launch.args + launch.constants), strict=True):
        if isinstance(value, Pointer | Scalar):
            from_slots.append(len(parameters))
            parameters.append(value.slot)
        elif isinstance(value, Descriptor):  # It becomes a tensor map, followed by its shape and strides.
            maps.append((len(parameters), *loaded.maps[len(maps)]))
            parameters += [value.base.slot, *value.shape, *value.strides]
        elif kind == "fp32":
            parameters.append(ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value)
        elif kind != "constexpr":
            parameters.append(value)
    parameters += [0, 0]  # Every kernel ends with two pointers to scratch memory, which ours do not use.
    if len(parameters) > _MOST_PARAMETERS or len(maps) > _MOST_MAPS:
        return None
    return loaded.function, loaded.threads, loaded.shared, launch.programs, parameters, from_slots, maps
