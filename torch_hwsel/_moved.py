"""A pickle names a class or function by its module, so the modules that released pickles name still answer."""

import importlib
import sys
import types
from typing import Any

from .devices.policy import backend, decision, machine

_MODULES = {
    "backend": "devices.policy.backend",
    "machine": "devices.policy.machine",
    "policy": "devices.policy.decision",
    "distributed": "devices.launch.distributed",
    "inventory": "devices.selection.inventory",
    "router": "devices.selection.router",
    "fp32": "overrides.switch",
    "devices.distributed": "devices.launch.distributed",
    "devices.inventory": "devices.selection.inventory",
    "devices.neutral": "devices.selection.neutral",
    "devices.router": "devices.selection.router",
}
# `torch.serialization.safe_globals` matches a file's names against the class's own, so these keep theirs too.
_STORED: dict[str, list[type]] = {
    "backend": [backend.Backend],
    "machine": [machine.DeviceInfo, machine.Machine, machine.TorchBuild],
    "policy": [decision.Decision],
}


class _Alias(types.ModuleType):
    """Stands for a module that has not been imported yet."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # Tools that walk sys.modules must not set off the import.
            raise AttributeError(name)
        today = _MODULES[self.__name__.removeprefix(f"{__package__}.")]
        return getattr(importlib.import_module(f"{__package__}.{today}"), name)


for _name, _today in _MODULES.items():
    sys.modules[f"{__package__}.{_name}"] = sys.modules.get(f"{__package__}.{_today}") or _Alias(
        f"{__package__}.{_name}"
    )
    for _class in _STORED.get(_name, ()):
        _class.__module__ = f"{__package__}.{_name}"
