"""Everything that the bridge changes in torch, beyond adding a backend."""

from typing import Any

import torch

from .. import _torch_private as private
from . import _private, tensors


def apply(aten: torch.library.Library) -> None:
    _route_storage_allocation()
    with private.overriding_kernels():
        aten.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")  # uploads need no pinning
    # torch's formatter would compute in float64 on the device.
    _private.before_printing(lambda tensor: tensor.cpu() if tensor.device.type == "wgpu" else tensor)


def _route_storage_allocation() -> None:
    """`deepcopy` and `torch.load` ask for storage from a C++ allocator, which a Python backend lacks."""
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = (  # type: ignore[method-assign]
        lambda self: tensors.storage_like(self, self.device) if self.device.type == "wgpu" else clone(self)
    )

    def restore(storage: Any, location: str) -> Any:
        return tensors.storage_like(storage, torch.device(location)) if location.startswith("wgpu") else None

    torch.serialization.register_package(9, lambda storage: None, restore)
