"""What our ops and the overrides of torch's have in common: a call, its key and its plan."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch

from hwsel_kernels.runtime.builder import Builder
from hwsel_kernels.runtime.plan import DynamicInt

from .. import _torch_private as private


class Call:
    """One call. A subclass is a dataclass whose fields are the arguments, in the schema's order.

    `unsupported` and `plan` run once for each `cache_key`, so they may depend on nothing else.
    """

    def arguments(self) -> Iterable[Any]:
        return vars(self).values()

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    def cache_key(self) -> tuple[Any, ...]:
        """torch's precision switches, each tensor's layout, the range of each float, and all else by value.

        dispatch.cpp's key has the same parts.
        """
        return type(self), private.precision_switches(), *map(_key_part, self.arguments())

    def unsupported(self) -> str | None:
        """Why no kernel of ours should take the call."""
        return None

    def plan(self, builder: Builder) -> Any:
        """Tell the builder what to allocate and launch, and return the outputs. The tensors are placeholders here.

        It returns `NotImplemented` if the call needs more than a plan can hold. `run` then makes every such call.
        """
        return NotImplemented

    def run(self) -> Any:
        raise NotImplementedError


class Planned(Call):
    """A call of a plan function, for the part of a `run` that a plan can hold."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function, self.args = function, args

    def arguments(self) -> Iterable[Any]:
        return self.function, *self.args

    def plan(self, builder: Builder) -> Any:
        return self.function(builder, *self.args)


def _key_part(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        # A process has one kind of GPU, so the index serves, and is cheaper than the device.
        return value.shape, value.stride(), value.dtype, value.get_device(), value.data_ptr() % 16 == 0
    if isinstance(value, float):
        return value < 0, value > 0, value < 1, value > 1
    if isinstance(value, list | tuple):
        return tuple(value)
    return DynamicInt if isinstance(value, DynamicInt) else (type(value), value)
