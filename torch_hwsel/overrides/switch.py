"""Turn the overrides on and off."""

import threading
from contextlib import ContextDecorator
from typing import Any

import torch

from .. import _torch_private as private
from . import matmul

_lock = threading.Lock()
_library: torch.library.Library | None = None


class fast_fp32(ContextDecorator):
    """Run large float32 matrix products on tensor cores, at float32's accuracy.

    It acts on the whole process from the moment of the call. As a context manager it puts the
    earlier setting back on exit, so keep `backward()` inside the block.

    >>> with fast_fp32():
    ...     y = torch.ones(4, 4) @ torch.ones(4, 4)
    """

    def __init__(self, enabled: bool = True) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"fast_fp32 takes True or False, not {enabled!r}. As a decorator, write @fast_fp32()")
        self._enabled = enabled
        self._before = _switch(enabled)

    def __enter__(self) -> None:
        _switch(self._enabled)

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)

    def __call__(self, function: Any) -> Any:
        _switch(self._before)  # a decorator acts when the function runs, not where it is defined
        return super().__call__(function)

    def _recreate_cm(self) -> "fast_fp32":
        return fast_fp32(self._enabled)


def _switch(enabled: bool) -> bool:
    """Install or remove the overrides. Returns whether they were in place."""
    global _library
    with _lock:
        before = _library is not None
        if enabled and _library is None:
            _library = torch.library.Library("aten", "IMPL")
            with private.overriding_kernels():
                for backend in _backends():
                    matmul.install(_library, backend)
        elif not enabled and _library is not None:
            private.unregister(_library)
            _library = None
        return before


def _backends() -> list[str]:
    """The dispatch keys under which this build of torch may have a card that gains."""
    return ["CUDA"] if torch.version.cuda else []
