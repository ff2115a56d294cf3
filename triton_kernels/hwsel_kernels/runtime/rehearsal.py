"""Compile kernels side by side, before they are needed.

A rehearsal runs a plan on meta tensors, and each of its launches starts a compile in a thread. A real launch
waits for its own kernel, so what runs never depends on how far those have got.
"""

import collections
import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import torch
import triton

from . import _private

META = torch.device("meta")

_started: dict[Any, dict[Hashable, Future[None]]] = collections.defaultdict(dict)  # by kernel, then by variant
_asked: set[Hashable] = set()
_now = ThreadPoolExecutor(thread_name_prefix="hwsel compile")
# Part of each compile holds the interpreter's lock, so those that are not needed yet go two at a time.
_later = ThreadPoolExecutor(2, thread_name_prefix="hwsel compile")
_pool = contextvars.ContextVar("pool", default=_now)


def is_due(device: torch.device, what: Hashable) -> bool:
    """True the first time that it is asked about `what`, on a device where rehearsing helps."""
    if device.type != "cuda" or triton.knobs.runtime.interpret or (device, what) in _asked:
        return False
    _asked.add((device, what))
    return True


def like(tensor: Any) -> Any:
    """A meta tensor with this one's layout. Anything else stays as it is."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


@contextlib.contextmanager
def on(device: torch.device, when: Literal["now", "now, and wait", "later"] = "now") -> Iterator[None]:
    """Plans that run on the meta device in this block compile for `device`."""
    token = _pool.set(_later if when == "later" else _now)
    try:
        with torch.cuda.device(device):
            yield
    finally:
        _pool.reset(token)
    if when == "now, and wait":
        futures.wait(_all())


def _all() -> list[Future[None]]:
    return [future for variants in list(_started.values()) for future in list(variants.values())]


def start(kernel: Any, variant: Hashable, compile: Callable[[], Any]) -> None:
    """An error is dropped here, since the real launch meets it again."""
    _private.make_cache(kernel, index := torch.cuda.current_device())
    if (variant, index) not in _started[kernel]:
        _started[kernel][variant, index] = _pool.get().submit(_compile_on, index, compile)


def _compile_on(index: int, compile: Callable[[], Any]) -> None:
    with torch.cuda.device(index):
        compile()


def wait(kernel: Any, variant: Hashable, index: int) -> None:
    """For this variant. If that was not rehearsed, any other may still turn out to be the same kernel."""
    variants = _started.get(kernel, {}).copy()
    futures.wait([variants[variant, index]] if (variant, index) in variants else variants.values())
