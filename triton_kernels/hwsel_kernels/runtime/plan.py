"""A plan is all that one call allocates, launches and returns, as plain data.

Its values are numbered by *slot*: first the call's arguments, then the allocations, then the results of its ATen call.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class DynamicInt(int):
    """An integer argument, such as a seed, that a plan reads from each call. Other integers are built into the plan."""


@dataclass(frozen=True, eq=False)
class Scalar:
    """A float or `DynamicInt` argument. A plan serves many values of it, so it cannot be computed with."""

    slot: int
    example: float

    def __eq__(self, other: object) -> bool:
        if type(self.example) is not float or other not in (0, 1):
            raise TypeError("a plan may only ask of a float whether it is 0 or 1")
        return self.example == other

    def __bool__(self) -> bool:
        raise TypeError("compare it with 0")


@dataclass(frozen=True)
class Pointer:
    slot: int
    dtype: torch.dtype
    is_aligned: bool  # to 16 bytes
    is_huge: bool  # whether it spans 2 GiB, from which AMD's kernels need other load instructions


@dataclass(frozen=True)
class Descriptor:
    """A tensor as the Tensor Memory Accelerator (TMA) of newer NVIDIA cards reads it, a block at a time."""

    base: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]


class Allocation(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    copy_of: int | None = None  # the argument that it is a contiguous copy of


class Launch(NamedTuple):
    """Triton compiles for the types of `args`, and for the values of the `constants` that follow them."""

    kernel: Any
    programs: int  # The grid has one axis, since the other two stop at 65535.
    args: tuple[Any, ...]  # pointers, descriptors, scalars, numbers, None and tuples of integers
    constants: tuple[Any, ...]
    warps: int
    stages: int


class AtenCall(NamedTuple):
    """One of torch's ops, which runs after the launches."""

    op: Any
    args: tuple[Any, ...]  # with a `Pointer` for each tensor


class Plan(NamedTuple):
    device: torch.device
    arguments: int  # how many the call has
    allocations: tuple[Allocation, ...]
    nbytes: int  # of those together
    launches: tuple[Launch, ...]
    aten_call: AtenCall | None
    outputs: int | tuple[int | None, ...]  # slots
    lean: "Plan | None" = None  # a slower plan that allocates less, and gives the same bits
    when_compiling: Callable[[], None] | None = None  # starts on the kernels that later calls are likely to need


def leaves(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from leaves(value)
        else:
            yield value
