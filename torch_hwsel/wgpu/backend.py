"""Registration with torch, and the `torch.wgpu` module."""

import contextlib
import types
from typing import Any

import torch

from . import _private, dispatch, patches, runtime

_KEY = "PrivateUse1"
# These only change a tensor's metadata, so the CPU's kernels serve.
_VIEWS = (
    "as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to",
    "set_.source_Tensor", "set_.source_Storage", "set_.source_Storage_storage_offset",
)  # fmt: skip
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def _runtime(device: Any = None) -> runtime.Runtime:
    return runtime.of(device if device is None or isinstance(device, int) else torch.device(device).index)


def _module() -> types.ModuleType:
    module = types.ModuleType("torch.wgpu")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=runtime.adapter_count,
        current_device=lambda: _runtime().index,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: _runtime(device).synchronize(),
        empty_cache=lambda: _runtime().empty_cache(),
        memory_allocated=lambda device=None: _runtime(device).in_use,
        memory_reserved=lambda device=None: _runtime(device).reserved,
        get_amp_supported_dtype=list,
        # Each random op draws its seed from the CPU's generator, which is thus the whole state.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,
    )
    return module


def register() -> None:
    from . import aten  # noqa: F401  fills dispatch.KERNELS

    _private.claim_slot(_module())
    library, catch_all = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((library, catch_all))
    catch_all.fallback(dispatch.fallback, _KEY)
    for op in dispatch.KERNELS:
        library.impl(op, dispatch.entry(op), _KEY)
    for name in _VIEWS:
        library.impl(name, torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed, _KEY, with_keyset=True)
    for key in ("Conjugate", "Negative"):  # resolving such a view is a copy, so the copy must see it as it is
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    for key in (_KEY, f"Autograd{_KEY}"):
        for op, function in dispatch.COMPOSITES.items():
            library.impl(op, function, key)
    patches.apply(library)
