"""Calls that mean the same on every backend, the CPU included. Each takes a device or its name."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

from ..policy import dtypes, request
from ..policy.backend import Backend
from ..policy.machine import DeviceInfo
from . import inventory, router

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "torch.device | str | int | DeviceInfo"
_HALVES = ("bfloat16", "float16")  # best first


def _device(device: Device) -> torch.device:
    """A backend alone means its current device. Only "auto" and "gpu" set off a choice."""
    import torch

    if isinstance(device, torch.device):
        return device
    selectors = request.parse_selectors(device)
    if len(selectors) > 1 or device is None:
        raise ValueError(f"one device is needed, such as 'cuda:0', not {device!r:.80}")
    if not selectors or selectors[0].backend is None:
        return router.resolve(device)
    backend, index = selectors[0]
    assert backend
    device_type = inventory.external_type() if backend is Backend.EXTERNAL else None
    named = DeviceInfo(backend, "", index or 0, device_type=device_type).torch_device
    return torch.device(named.type) if index is None else named


def _function(name: str, device: torch.device) -> Any:
    """`torch.<backend>.name`, or None. torch-tpu refuses such calls, and sends its users to torch.accelerator."""
    import torch

    return getattr(getattr(torch, "accelerator" if device.type == "tpu" else device.type, None), name, None)


def _call(name: str, device: torch.device) -> Any:
    """That function's result for `device`, or None for a backend that has no such function."""
    if not (function := _function(name, device)):
        return None
    if device.type in ("tpu", inventory.external_type()):  # Some take an index, and some take nothing.
        return function(device.index) if inspect.signature(function).parameters else function()
    return function() if device.type == "mps" else function(device)


def synchronize(device: Device) -> None:
    """Wait until `device` has finished all of its work.

    >>> synchronize("cpu")
    """
    _call("synchronize", _device(device))


def empty_cache(device: Device) -> None:
    """Give back the memory that torch keeps for reuse on `device`'s backend.

    >>> empty_cache("cpu")
    """
    if function := _function("empty_cache", _device(device)):
        function()


def peak_memory(device: Device, reset: bool = False) -> int | None:
    """The most bytes that tensors have held on `device`, or None if torch does not count. `reset` then starts anew.

    >>> peak_memory("cpu") is None
    True
    """
    peak: int | None = _call("max_memory_allocated", device := _device(device))
    if reset and peak:  # Before a backend's first use there is nothing to reset, and CUDA would raise.
        _call("reset_peak_memory_stats", device)
    return peak


def generator(device: Device, seed: int) -> torch.Generator:
    """A seeded generator that random ops on `device` accept.

    >>> torch.rand(1, generator=generator("cpu", 0))
    tensor([0.4963])
    """
    import torch

    device = _device(device)
    return torch.Generator("cpu" if device.type == "meta" else device).manual_seed(seed)


@functools.cache
def _native_half(device: torch.device) -> torch.dtype | None:
    import torch

    natives = () if device.type == "meta" else inventory.device_info(device).dtypes
    return next((getattr(torch, name) for name in _HALVES if name in natives), None)


def _half(device: torch.device, dtype: torch.dtype | str | None) -> torch.dtype | None:
    import torch

    if dtype is None:
        return _native_half(device)
    if (name := dtypes.parse(dtype)) not in (*_HALVES, "float32"):
        raise ValueError(f"mixed precision takes bfloat16 or float16, or float32 for none, not {name}")
    return getattr(torch, name) if name in _HALVES else None


def autocast(device: Device, dtype: torch.dtype | str | None = None) -> contextlib.AbstractContextManager[Any]:
    """Mixed precision in `dtype`. By default that is native bfloat16, else native float16, else it is off.

    >>> with autocast("cpu", "bf16"):
    ...     (torch.eye(2) @ torch.eye(2)).dtype
    torch.bfloat16
    """
    import torch

    half = _half(device := _device(device), dtype)
    return torch.autocast("cpu" if device.type == "meta" else device.type, half, enabled=half is not None)


def grad_scaler(device: Device, dtype: torch.dtype | str | None = None) -> torch.amp.GradScaler:
    """The scaler that goes with `autocast(device, dtype)`: it is on exactly when that is float16.

    >>> grad_scaler("cpu", torch.float16).is_enabled(), grad_scaler("cpu", torch.bfloat16).is_enabled()
    (True, False)
    """
    import torch

    half = _half(device := _device(device), dtype)
    return torch.amp.GradScaler(device.type, enabled=half is torch.float16)


@dataclasses.dataclass
class _Timing:
    seconds: float = float("nan")  # until the block ends


@contextlib.contextmanager
def timer(device: Device) -> Iterator[_Timing]:
    """The wall time of a block, with `device`'s work finished at both ends.

    >>> with timer("cpu") as timing:
    ...     _ = torch.ones(8).sum()
    >>> timing.seconds > 0
    True
    """
    synchronize(device := _device(device))
    timing, start = _Timing(), time.perf_counter()
    yield timing
    synchronize(device)
    timing.seconds = time.perf_counter() - start
