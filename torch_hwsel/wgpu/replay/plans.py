"""A function's Python runs once for each signature. Later calls replay its plan: its allocations and launches.

The function is one op's kernel, or a whole graph. A signature is all that it can see without reading the device: its
tensors' layouts, which of them share a storage, and its other arguments. A function that sees more has no plan, and
runs in Python every time.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from ..._torch_private import privateuse
from ..device import tensors
from ..driver import launch_record
from ..driver.buffers import Block
from ..driver.launch_record import Launch, LaunchRecord
from .schedule import Schedule

_MOST_OF_OPS = 8192
_PLAIN = {int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
# It takes a record and the slots of the results, and gives the launches to replay.
Optimizer = Callable[[LaunchRecord, set[int]], list[tuple[Launch, list[int]]]]


class _Unplannable(Exception):
    pass


class _New(NamedTuple):
    """A result in a block that the function has allocated."""

    slot: int
    description: privateuse.Description  # of the tensor or, if it has a `view`, of its whole storage
    view: tuple[Any, ...] | None  # a shape, strides and an offset


class _Given(NamedTuple):
    """A result that is one of the function's tensors, or a view of one."""

    number: int
    view: tuple[Any, ...] | None


class Plan(NamedTuple):
    schedule: Schedule
    results: list[Any]  # each described once
    order: list[int] | None  # which of them stands at each place. None if they are in order, and none is a view.
    container: Any  # `tuple`, `list`, or None for a single result

    def replay(self, inputs: list[torch.Tensor], slots: dict[Block, int]) -> Any:
        """It empties its arguments, so that a backward can free each saved tensor after its last use."""
        schedule, described, order, container = self
        blocks = [*slots]
        if not (container or order):  # Most ops take this short cut.
            schedule.replay(blocks)
            only = described[0]
            return tensors.over(blocks[only[0]], only[1]) if type(only) is _New else inputs[only[0]]
        results = [_viewed(inputs[each[0]], each[1]) if type(each) is _Given else each for each in described]
        inputs.clear()
        slots.clear()
        schedule.replay(blocks)
        if not order:
            return container(
                [tensors.over(blocks[each[0]], each[1]) if type(each) is _New else each for each in results]
            )
        storages: dict[Hashable, torch.Tensor] = {}
        for place, each in enumerate(described):
            if type(each) is _New:
                if (key := each[:2] if each.view else place) not in storages:
                    storages[key] = tensors.over(blocks[each.slot], each.description)
                results[place] = _viewed(storages[key], each.view)
        return container([results[place] for place in order]) if container else results[0]


def _viewed(tensor: torch.Tensor, view: tuple[Any, ...] | None) -> torch.Tensor:
    return tensor.as_strided(*view) if view else tensor


class PlanCache(dict[Hashable, Plan | None]):
    """None stands for a signature that can have no plan, and False for a new one.

    It keeps two generations of at most `size` entries. One that goes unused for a whole generation is dropped.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._older: dict[Hashable, Plan | None] = {}

    def __missing__(self, key: Hashable) -> Any:
        if (plan := self._older.get(key, False)) is not False:
            self.keep(key, plan)
        return plan

    def keep(self, key: Hashable, plan: Any) -> None:
        if len(self) >= self._size:
            self._older = self.copy()
            self.clear()
        self[key] = plan


def _layouts(values: Iterable[Any], inputs: list[torch.Tensor], slots: dict[Block, int]) -> tuple[Any, ...]:
    found: list[Any] = []
    for value in values:
        if (class_ := type(value)) in _PLAIN:
            found += (class_, value)
        elif class_ is float:
            found.append(value.hex())  # This tells the zeros apart, and makes NaN equal to itself.
        elif class_ is list or class_ is tuple:
            found.append(_layouts(value, inputs, slots))
        elif not isinstance(value, torch.Tensor):
            raise _Unplannable
        elif block := getattr(storage := value.untyped_storage(), "block", None):
            if (dtype := value.dtype).is_complex and value.is_conj():
                raise _Unplannable
            inputs.append(value)
            slot, offset = slots.setdefault(block, len(slots)), value.storage_offset()
            found += (block.runtime, slot, value.shape, value.stride(), dtype, offset, storage.nbytes(), value.is_neg())
        elif value.is_cpu and not value.dim():
            found += (torch.Tensor, value.dtype, _layouts([value.item()], inputs, slots))
        else:
            raise _Unplannable
    return tuple(found)


def signature(values: Iterable[Any], inputs: list[torch.Tensor], slots: dict[Block, int]) -> Any:
    """None if the values can have none. Their tensors on wgpu go into `inputs`, and the blocks into `slots`."""
    try:
        return _layouts(values, inputs, slots), torch.get_default_dtype(), privateuse.is_deterministic()
    except _Unplannable:
        return None


def _describe(value: Any, record: LaunchRecord, inputs: list[torch.Tensor], sharers: collections.Counter[int]) -> Any:
    if value is None or type(value) in (bool, int, float):
        return value
    if (number := next((n for n, t in enumerate(inputs) if t is value), None)) is not None:
        return _Given(number, None)
    if not isinstance(value, torch.Tensor) or value.device.type != "wgpu" or value.is_neg() or value.is_conj():
        raise _Unplannable
    block, view = tensors.block_of(value), (value.shape, value.stride(), value.storage_offset())
    if (slot := record.slots.get(id(block), -1)) < record.first_new:
        bases = (n for n, t in enumerate(inputs) if t.dtype == value.dtype and tensors.block_of(t) is block)
        if (number := next(bases, None)) is None:
            raise _Unplannable
        return _Given(number, view)
    if sharers[private.storage_id(value)] == 1 and not value.storage_offset():
        return _New(slot, privateuse.describe(block.runtime.index, value.shape, value.stride(), value.dtype), None)
    count = value.untyped_storage().nbytes() // value.itemsize
    return _New(slot, privateuse.describe(block.runtime.index, (count,), (1,), value.dtype), view)


def record(
    call: Callable[[], Any], inputs: list[torch.Tensor], slots: dict[Block, int], optimize: Optimizer | None = None
) -> tuple[Any, Plan | None]:
    """The results of `call()`, and its plan if it can have one."""
    before, made = _layouts(inputs, [], slots), LaunchRecord(slots)
    results = launch_record.recorded(made, call)
    container = next((class_ for class_ in (tuple, list) if isinstance(results, class_)), None)
    listed = results if container else [results]
    distinct = {id(value): value for value in listed}
    sharers = collections.Counter(private.storage_id(t) for t in distinct.values() if isinstance(t, torch.Tensor))
    try:
        # An op may have resized an input, which would then have another layout or block.
        if not made.is_cacheable or made.runtime is None or _layouts(inputs, [], slots.copy()) != before:
            raise _Unplannable
        described = [_describe(value, made, inputs, sharers) for value in distinct.values()]
    except _Unplannable:
        return results, None
    kept, places = {each.slot for each in described if type(each) is _New}, {key: n for n, key in enumerate(distinct)}
    schedule = Schedule(made.runtime, optimize(made, kept) if optimize else made.launches, made.sizes, kept)
    has_views = any(getattr(each, "view", None) for each in described)
    is_plain = not has_views and len(described) == len(listed) and (container or isinstance(results, torch.Tensor))
    return results, Plan(schedule, described, None if is_plain else [places[id(value)] for value in listed], container)


_of_ops = PlanCache(_MOST_OF_OPS)


def planned(function: Callable[..., Any]) -> Callable[..., Any]:
    """An op's kernel, through the plans."""

    def directly(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with privateuse.without_autocast():
            return function(*args, **kwargs)

    @private.hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        inputs: list[torch.Tensor] = []
        slots: dict[Block, int] = {}
        found = signature((*args, *kwargs.values()) if kwargs else args, inputs, slots)
        if plan := found and _of_ops[key := (function, found, *kwargs)]:
            return plan.replay(inputs, slots)
        if plan is None or launch_record.thread.record:
            return directly(args, kwargs)
        results, plan = record(functools.partial(directly, args, kwargs), inputs, slots)
        _of_ops.keep(key, plan)
        return results

    return run
