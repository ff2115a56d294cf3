"""What is known of a partition, or of a captured region, before it runs. Inputs and outputs go by their positions."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..reasons import Reason
from ..values import main_device

SMALL = 256 << 10  # bytes, which take no longer to copy than a launch does


class Layout(NamedTuple):
    """That of a dense output in eager mode."""

    order: tuple[int, ...]  # its axes that are longer than 1, the innermost first
    strides: tuple[int, ...] | None  # None if its sizes vary

    def strides_for(self, tensor: torch.Tensor) -> tuple[int, ...]:
        if self.strides is not None:
            return self.strides
        strides, shape, step = [*tensor.stride()], tensor.shape, 1
        for axis in self.order:
            strides[axis], step = step, step * shape[axis]
        return tuple(strides)


@dataclass(frozen=True)
class Inputs:
    names: Sequence[str] = field(compare=False)  # for the report
    tensors: Sequence[int]
    variables: Sequence[int]  # the tensors that are no parameters
    varying: Sequence[int]  # those whose sizes or values may differ between calls, as symbols
    scattered: Sequence[int]  # those that are mostly gaps, such as a column. Compiled code gets dense copies.
    mutated: Sequence[int]
    statistics: Sequence[int]  # the mutated ones that a norm updates, which autograd does not count as a change
    bookkeeping: Sequence[int]  # the mutated ones that the result does not depend on: statistics and counters
    unsaved: Sequence[int]  # Eager mode saves none of these for its backward, so the script is free to change them.
    overwritten: Sequence[int] = ()  # the unsaved ones that another partition of the graph does change
    backed_up: Sequence[int] = ()  # the unsaved ones that each call copies, in case its backward must repeat it
    unused: Sequence[int] = ()  # They require a gradient, and get none from the result.
    detached: Sequence[int] = ()  # the unused ones that an output would otherwise lead autograd back to

    @functools.cached_property
    def counted(self) -> list[int]:
        """The mutated ones whose change autograd counts."""
        return [i for i in self.mutated if i not in self.statistics]


@dataclass(frozen=True)
class GraphMetadata:
    devices: set[torch.device]
    inputs: Inputs
    result: int | None  # the one differentiable output
    ops: int  # its weight in the report
    is_trivial: bool  # It has too few ops to gain from a compiler.
    is_random: bool
    saves_tensors: bool  # whether eager mode saves any for its backward
    has_hidden_effects: bool = False  # Running it twice would show, in more than its random numbers and its inputs.
    may_assert: bool = True  # A kernel may end the process for some values, such as an index that is out of range.
    unsaved_outputs: Sequence[int] = ()
    # The outputs that share their memory with nothing else, and the layouts of those that are dense.
    unaliased_outputs: Mapping[int, Layout | None] = field(default_factory=dict)
    not_compiled: Reason | None = None
    not_captured: Reason | None = None

    @functools.cached_property
    def read_and_mutated(self) -> list[int]:
        """The inputs whose old values a recomputation would need."""
        return [] if self.result is None else [i for i in self.inputs.mutated if i not in self.inputs.bookkeeping]

    @functools.cached_property
    def device(self) -> torch.device:
        return main_device(self.devices)
