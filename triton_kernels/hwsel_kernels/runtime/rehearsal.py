"""Compile kernels side by side, before they are needed.

A rehearsal runs a plan on meta tensors, and each of its launches starts a compile in a thread. A real launch
waits for its own kernel, so what runs never depends on how far those have got.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any

import torch
import triton

from . import _private

META = torch.device("meta")

_started: dict[Any, list[futures.Future[Any]]] = collections.defaultdict(list)  # by kernel


@functools.cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(thread_name_prefix="hwsel compile")


def helps(device: torch.device) -> bool:
    return device.type == "cuda" and not triton.knobs.runtime.interpret


def like(tensor: Any) -> Any:
    """A meta tensor with this one's layout. Anything else stays as it is."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


@contextlib.contextmanager
def on(device: torch.device, waits: bool = False) -> Iterator[None]:
    """Plans that run on the meta device in this block compile for `device`."""
    with torch.cuda.device(device):
        yield
    if waits:
        wait(*_started)


def start(kernel: Any, compile: Callable[[], Any]) -> None:
    """An error is dropped here, since the real launch meets it again."""
    _private.make_cache(kernel, index := torch.cuda.current_device())
    _started[kernel].append(_pool().submit(_compile_on, index, compile))


def _compile_on(index: int, compile: Callable[[], Any]) -> None:
    with torch.cuda.device(index):
        compile()


def wait(*kernels: Any) -> None:
    futures.wait([future for kernel in kernels for future in _started.get(kernel, ())])
