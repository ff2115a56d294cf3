"""How torch calls and copies a `torch.nn.Module`."""

from collections.abc import Callable
from typing import Any

import torch

from . import patching

CALL_ATTRIBUTE = "_compiled_call_impl"  # A module that has this attribute is called through it.


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its hooks and its `forward`, as if it had no `CALL_ATTRIBUTE`."""
    return module._call_impl(*args, **kwargs)


def after_replicating(finish: Callable[[torch.nn.Module], None]) -> None:
    """Pass `finish` each of the shallow copies that `DataParallel` makes of a module."""

    def replicating(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def replicate(self: Any) -> Any:
            finish(replica := original(self))
            return replica

        return replicate

    patching.replace("torch.nn:Module._replicate_for_data_parallel", replicating)


def has_global_module_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())
