"""`torch.Generator("wgpu")`. torch would ask a C++ backend for it. Random ops need only a CPU one, for seeds."""

from typing import Any

import torch

from . import module

_Original = torch.Generator


class DeviceGenerator(_Original):
    """A CPU generator that names a wgpu device, so that libraries make their random tensors there."""

    device = torch.device("cpu")  # This hides the base class's read-only field, and each instance has its own.

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (str(self.device), self.get_state())

    def clone_state(self) -> torch.Generator:
        return _restored(str(self.device), self.get_state())


def _restored(device: str, state: torch.Tensor) -> torch.Generator:
    generator = DeviceGenerator()
    generator.device = torch.device(device)
    generator.set_state(state)
    return generator


class _StandIn(type(_Original)):  # type: ignore[misc]
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:  # It is a program's own subclass.
            return super().__call__(*args, **kwargs)
        device = torch.device(args[0] if args else kwargs.get("device") or "cpu")
        if device.type != "wgpu":
            return _Original(*args, **kwargs)
        index = module.current_device() if device.index is None else device.index
        return _restored(f"wgpu:{index}", _Original().get_state())

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, _Original) if cls is Generator else super().__instancecheck__(value)


class Generator(_Original, metaclass=_StandIn):
    """It takes the place of `torch.Generator`."""
