"""A pickle names a class or function by its module, so released modules keep answering to their names."""

import sys

from .devices import backend, distributed, inventory, machine, policy, router
from .overrides import switch

_MODULES = {
    "backend": backend, "distributed": distributed, "fp32": switch, "inventory": inventory, "machine": machine,
    "policy": policy, "router": router,
}  # fmt: skip
# `torch.serialization.safe_globals` matches a file's names against the class's own, so these keep theirs too.
_STORED: dict[str, list[type]] = {
    "backend": [backend.Backend],
    "machine": [machine.DeviceInfo, machine.Machine, machine.TorchBuild],
    "policy": [policy.Decision],
}

for _name, _module in _MODULES.items():
    sys.modules[f"torch_hwsel.{_name}"] = _module
    setattr(sys.modules["torch_hwsel"], _name, _module)
    for _class in _STORED.get(_name, ()):
        _class.__module__ = f"torch_hwsel.{_name}"
