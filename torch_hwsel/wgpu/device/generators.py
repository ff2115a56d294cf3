"""`torch.Generator("wgpu")`. torch would ask a C++ backend for it. Random ops need only a CPU one, for seeds."""

import copy
from typing import Any

import torch

from .stand_ins import stand_in


class DeviceGenerator(torch.Generator):
    """A CPU generator that names a wgpu device, so that libraries make their random tensors there."""

    device = torch.device("cpu")  # This hides the base class's read-only field, and each instance has its own.

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.device,), *super().__reduce__()[2:]

    def clone_state(self) -> torch.Generator:
        return copy.copy(self)


def _create(device: torch.device) -> torch.Generator:
    generator = DeviceGenerator()
    generator.device = device
    return generator


Generator = stand_in(torch.Generator, _create, default_device="cpu")
