"""Classes of torch's that ask a C++ backend, which a Python one lacks. Each gets a stand-in that knows wgpu."""

from collections.abc import Callable
from typing import Any

import torch

from ..driver import runtime


def stand_in(original: type, create: Callable[..., Any], default_device: str) -> Any:
    """A class for `original`'s place. On wgpu it gives `create(device, ...)`, and on other devices the original."""

    class Meta(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not result:  # It is a program's own subclass.
                return super().__call__(*args, **kwargs)
            given = args[0] if args else kwargs.get("device")
            device = torch.device(default_device if given is None else given)
            if device.type != "wgpu" or "stream_id" in kwargs:
                return original(*args, **kwargs)
            kwargs.pop("device", None)
            return create(torch.device("wgpu", runtime.of(device.index).index), *args[1:], **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, original) if cls is result else super().__instancecheck__(value)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is result else super().__subclasscheck__(other)

    result = Meta(original.__name__, (original,), {"__module__": "torch"})  # So a pickle names nothing of ours.
    return result
