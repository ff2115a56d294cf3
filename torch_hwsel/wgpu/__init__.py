"""The bridge that makes `wgpu:N` a torch device. It registers itself only once such a device is chosen."""

import threading

from ..errors import NoDeviceError
from .fallbacks import fallback_counts

__all__ = ["fallback_counts"]

_lock = threading.Lock()
_active = False


def is_active() -> bool:
    return _active


def obstacle() -> str | None:
    """Why the bridge cannot be registered in this process, if it cannot."""
    import torch

    from .._torch_private import privateuse

    if _active:
        return None
    if owner := privateuse.slot_owner():
        return f"torch has one slot for an outside backend, and {owner!r} has taken it"
    if torch.cuda.is_initialized() or torch.xpu.is_initialized():
        return "this process already uses CUDA or XPU, whose backward the wgpu bridge would break: use another process"
    return None


def activate(index: int = 0) -> None:
    global _active
    with _lock:
        if _active:
            return
        if problem := obstacle():
            raise NoDeviceError(f"cannot use wgpu: {problem}")
        from . import registration

        registration.register(index)
        _active = True
