"""An op's Python runs once for each kind of call. Later calls replay its allocations and launches.

A call's kind is all that the op can see without reading the device: its tensors' layouts, which of them share a
storage, and its other arguments. An op that sees more is not cacheable, and runs in Python every time.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch

from .. import _torch_private as private
from . import _private, launch_record, tensors
from .buffers import Block
from .launch_record import LaunchRecord
from .schedule import Schedule

_MOST = 8192  # plans in a generation. One that goes unused for a whole generation is dropped
_PLAIN = {int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class Unplannable(Exception):
    pass


class _Plan(NamedTuple):
    schedule: Schedule
    results: list[Any]  # each None, an argument's number, or a new tensor's block and description
    container: type | None


_recent: dict[Hashable, _Plan | None] = {}
_older: dict[Hashable, _Plan | None] = {}


def kind_of(values: Iterable[Any], found: list[torch.Tensor], blocks: dict[Block, int]) -> tuple[Any, ...]:
    kind: list[Any] = []
    for value in values:
        if (class_ := type(value)) in _PLAIN:
            kind += (class_, value)
        elif class_ is float:
            kind.append(value.hex())  # This tells the zeros apart, and makes NaN equal to itself.
        elif class_ is list or class_ is tuple:
            kind.append(kind_of(value, found, blocks))
        elif not isinstance(value, torch.Tensor):
            raise Unplannable
        elif block := getattr(storage := value.untyped_storage(), "block", None):
            if (dtype := value.dtype).is_complex and value.is_conj():
                raise Unplannable
            found.append(value)
            kind += (
                block.runtime,
                blocks.setdefault(block, len(blocks)),
                value.shape,
                value.stride(),
                dtype,
                value.storage_offset(),
                storage.nbytes(),
                value.is_neg(),
            )
        elif value.is_cpu and not value.dim():
            kind += (torch.Tensor, value.dtype, kind_of([value.item()], found, blocks))
        else:
            raise Unplannable
    return tuple(kind)


def planned(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, through the plans."""

    def directly(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _private.without_autocast():
            return function(*args, **kwargs)

    @private.hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        found: list[torch.Tensor] = []
        blocks: dict[Block, int] = {}
        values = (*args, *kwargs.values()) if kwargs else args
        try:
            kind = kind_of(values, found, blocks)
            key = (function, kind, torch.get_default_dtype(), _private.is_deterministic(), *kwargs)
        except Unplannable:
            key = None
        if plan := _recent.get(key):
            return _replay(plan, found, blocks)
        if key not in _recent and key in _older:
            _keep(key, _older.get(key))
            return run(*args, **kwargs)
        if key is None or key in _recent or launch_record.thread.record:
            return directly(args, kwargs)
        written = LaunchRecord(blocks)
        results = launch_record.recorded(written, directly, args, kwargs)
        try:
            after: dict[Block, int] = {}
            if not written.is_cacheable or kind_of(values, [], after) != kind or after != blocks:
                raise Unplannable
            _keep(key, _plan(written, results, found))
        except Unplannable:
            _keep(key, None)
        return results

    return run


def _keep(key: Hashable, plan: _Plan | None) -> None:
    global _recent, _older
    if len(_recent) >= _MOST:
        _recent, _older = {}, _recent
    _recent[key] = plan


def _plan(written: LaunchRecord, results: Any, found: list[torch.Tensor]) -> _Plan:
    container = type(results) if type(results) in (tuple, list) else None
    described = [_result(written, result, found) for result in (results if container else [results])]
    kept = [result[0] for result in described if isinstance(result, tuple)]
    if written.runtime is None or len(set(kept)) < len(kept):
        raise Unplannable
    return _Plan(Schedule(written.runtime, written.launches, written.sizes, kept), described, container)


def _result(written: LaunchRecord, result: Any, found: list[torch.Tensor]) -> Any:
    if result is None:
        return None
    if (number := next((n for n, tensor in enumerate(found) if tensor is result), None)) is not None:
        return number
    if not isinstance(result, torch.Tensor) or result.device.type != "wgpu" or result.storage_offset():
        raise Unplannable
    slot = written.slots.get(id(tensors.block_of(result)), -1)
    if slot < written.first_new or result.is_neg() or result.is_conj():
        raise Unplannable
    return slot, _private.describe(written.runtime.index, result.shape, result.stride(), result.dtype)


def _replay(plan: _Plan, found: list[torch.Tensor], inputs: Iterable[Block]) -> Any:
    schedule, described, container = plan
    schedule.replay(blocks := [*inputs])
    if not container and type(only := described[0]) is tuple:
        return tensors.over(blocks[only[0]], only[1])
    results = [
        tensors.over(blocks[each[0]], each[1]) if type(each) is tuple else None if each is None else found[each]
        for each in described
    ]
    return container(results) if container else results[0]
