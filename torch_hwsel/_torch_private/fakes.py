"""Fake tensors and symbolic sizes. They take seconds to import, so each function imports its own part."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


def size_hint(size: Any) -> int:
    """A symbolic size's value in the call that is being compiled. Asking adds no guard."""
    return int((size.node.hint or 0) if isinstance(size, torch.SymInt) else size)


def is_constant(size: torch.SymInt) -> bool:
    """A guard has fixed it."""
    return bool(size.node.expr.is_number)


def concrete(value: Any) -> Any:
    """A fake tensor or a size, with the present values for its symbols."""
    if not isinstance(value, torch.Tensor):
        return size_hint(value) if isinstance(value, torch.SymInt) else value
    shape, strides = ([*map(size_hint, numbers)] for numbers in (value.shape, value.stride()))
    with in_mode_of(value):
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


@contextlib.contextmanager
def in_mode_of(fake: Any) -> Iterator[None]:
    from torch._dispatch.python import enable_python_dispatcher

    with enable_python_dispatcher(), fake.fake_mode:
        yield


@contextlib.contextmanager
def without_fakes() -> Iterator[None]:
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with unset_fake_temporarily():
        yield


@contextlib.contextmanager
def on_fakes() -> Iterator[Callable[[Any], Any]]:
    """Inside a backend of Dynamo's: run ops on fake tensors. It gives the function that makes an input fake."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import to_fake_tensor

    mode = torch._guards.TracingContext.get().fake_mode
    assert mode

    def fake(value: Any) -> Any:
        is_real = isinstance(value, torch.Tensor) and not isinstance(value, torch._subclasses.FakeTensor)
        return to_fake_tensor(value, mode) if is_real else value

    with enable_python_dispatcher(), mode:
        yield fake
