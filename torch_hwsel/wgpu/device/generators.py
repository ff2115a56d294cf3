"""`torch.Generator("wgpu")`. torch would ask a C++ backend for it. Random ops need only a CPU one, for seeds."""

import copy
from typing import Any

import torch

from . import module

_Original = torch.Generator


class DeviceGenerator(_Original):
    """A CPU generator that names a wgpu device, so that libraries make their random tensors there."""

    device = torch.device("cpu")  # This hides the base class's read-only field, and each instance has its own.

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), *super().__reduce__()[2:]

    def clone_state(self) -> torch.Generator:
        return copy.copy(self)


class _StandIn(type(_Original)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:  # It is a program's own subclass.
            return super().__call__(*args, **kwargs)
        device = torch.device(args[0] if args else kwargs.get("device") or "cpu")
        if device.type != "wgpu":
            return _Original(*args, **kwargs)
        generator = DeviceGenerator()
        generator.device = torch.device("wgpu", module.current_device() if device.index is None else device.index)
        return generator

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _Original) if cls is Generator else super().__instancecheck__(value)


class Generator(_Original, metaclass=_StandIn):
    """It takes the place of `torch.Generator`."""

    __module__ = "torch"  # So a pickle names nothing of ours.
