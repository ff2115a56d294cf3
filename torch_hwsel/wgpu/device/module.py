"""The functions of `torch.wgpu`. Without a device, each means the first one that was used."""

import contextlib
import types
from typing import Any

import torch

from ... import _torch_private as private
from ..driver import runtime
from . import autocast, streams

Device = torch.device | str | int | None


def _runtime(device: Device = None) -> runtime.Runtime:
    if isinstance(device, str | torch.device):
        if (device := torch.device(device)).type != "wgpu":
            raise ValueError(f"a wgpu device is needed, not {device}")
        device = device.index
    return runtime.of(device)


def current_device() -> int:
    return _runtime().index


def synchronize(device: Device = None) -> None:
    _runtime(device).synchronize()


def empty_cache() -> None:
    for each in runtime.OPEN.values():
        each.empty_cache()


def reset_peak_memory_stats(device: Device = None) -> None:
    _runtime(device).pools.reset_peaks()


def statistics(device: Device = None) -> dict[str, Any]:
    pools = _runtime(device).pools
    return {
        "allocated_bytes": {"all": {"current": pools.in_use, "peak": pools.peak_in_use}},
        "reserved_bytes": {"all": {"current": pools.reserved, "peak": pools.peak_reserved}},
    }


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """Libraries spread a model over every device that has room, so a software adapter has some only if it is in use."""
    free, total = (asked := _runtime(device)).memory_info()
    return 0 if asked.is_software and asked is not _runtime() else free, total


def manual_seed(seed: int) -> None:
    """Each random op draws its seed from the CPU's generator, which is thus the whole state."""
    torch.default_generator.manual_seed(int(seed))


def build() -> types.ModuleType:
    module = types.ModuleType("torch.wgpu")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=runtime.adapter_count,
        current_device=current_device,
        device=lambda device: contextlib.nullcontext(),
        current_stream=lambda device=None: streams.current_stream(_runtime(device).index),
        Event=streams.Event,
        Stream=streams.Stream,
        stream=lambda stream: contextlib.nullcontext(),
        get_device_name=lambda device=None: _runtime(device).name,
        synchronize=synchronize,
        empty_cache=empty_cache,
        mem_get_info=mem_get_info,
        memory_allocated=lambda device=None: _runtime(device).pools.in_use,
        memory_reserved=lambda device=None: _runtime(device).pools.reserved,
        max_memory_allocated=lambda device=None: _runtime(device).pools.peak_in_use,
        max_memory_reserved=lambda device=None: _runtime(device).pools.peak_reserved,
        reset_peak_memory_stats=reset_peak_memory_stats,
        get_amp_supported_dtype=autocast.DTYPES.copy,
        manual_seed=manual_seed,
        manual_seed_all=manual_seed,
        seed=torch.default_generator.seed,
        initial_seed=torch.initial_seed,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,  # Seeding works even there.
    )
    for function in vars(module).values():
        if isinstance(function, types.FunctionType) and function.__module__ == __name__:
            private.hidden_from_dynamo(function)
    return module
