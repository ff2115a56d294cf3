"""Registration with torch."""

import torch

from .. import _torch_private as private
from .._torch_private import privateuse
from . import compiler
from .aten import dispatch
from .device import autocast, device_guard, module
from .driver import runtime
from .integrations import collectives, libraries, torch_patches

_KEY = "PrivateUse1"
# These only change a tensor's metadata, so the CPU's kernels serve.
_VIEWS = """as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to set_.source_Tensor
    set_.source_Storage set_.source_Storage_storage_offset"""
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def register(chosen_index: int) -> None:
    runtime.chosen_index = chosen_index
    privateuse.claim_slot(module.build(), device_guard.answering, device_guard.raising)
    device_guard.wrap_signal_handlers()
    library, catch_all = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((library, catch_all, collectives.register()))
    catch_all.fallback(dispatch.fallback, _KEY)
    for op in dispatch.KERNELS:
        library.impl(op, dispatch.entry(op), _KEY)
    for name in _VIEWS.split():
        library.impl(name, torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed, _KEY, with_keyset=True)
    for key in ("Conjugate", "Negative"):  # Resolving such a view is a copy, so the copy must see it as it is.
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    for key in (_KEY, f"Autograd{_KEY}"):
        for op, function in dispatch.COMPOSITES.items():
            library.impl(op, private.hidden_from_dynamo(function), key)
    autocast.register(library, catch_all)
    compiler.register()
    torch_patches.apply(library)
    libraries.apply()
