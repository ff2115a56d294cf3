"""Runs an ATen graph: op by op at first, and then by sending its recorded launches again.

A replay takes its buffers from the device's pools, as ops do. So every call has outputs and saved tensors of its own,
and a plan holds no memory between calls. The pools hand out the same buffers each step, so bind groups are made once.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ... import _torch_private as private
from ...compiler import cuts
from ...compiler.analysis import tensors_in
from .. import _private, launch_record, plans, tensors
from ..buffers import Block
from ..launch_record import Launch, LaunchRecord
from ..schedule import Schedule
from . import fusion

_MOST_PLANS = 32  # for a graph. The one that was used longest ago goes first.
_MOST_SEEN = 256


class _Tensor(NamedTuple):
    slot: int
    description: _private.Description  # of the tensor or, if it has a `view`, of its whole storage
    view: tuple[Any, ...] | None  # a shape, strides and an offset


class _Input(NamedTuple):
    number: int  # among the tensors that the graph takes
    view: tuple[Any, ...] | None

    def of(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        return inputs[self.number].as_strided(*self.view) if self.view else inputs[self.number]


class _Plan(NamedTuple):
    schedule: Schedule
    distinct: list[Any]  # the results, each described once
    order: list[int]  # which of them stands at each place


def _sharing_blocks(
    launches: Sequence[tuple[Launch, list[int]]], sizes: dict[int, int], kept: set[int]
) -> list[tuple[Launch, list[int]]]:
    """A temporary takes over the block of one that is finished, so that a replay asks the pools for fewer."""
    last_uses = {slot: number for number, (_, slots) in enumerate(launches) for slot in slots}
    idle: dict[int, list[int]] = collections.defaultdict(list)
    names: dict[int, int] = {}
    renamed = []
    for number, (launch, slots) in enumerate(launches):
        temporaries = [slot for slot in dict.fromkeys(slots) if slot in sizes and slot not in kept]
        for slot in temporaries:
            if slot not in names:
                names[slot] = idle[sizes[slot]].pop() if idle[sizes[slot]] else slot
        renamed.append((launch, [names.get(slot, slot) for slot in slots]))
        for slot in temporaries:
            if last_uses[slot] == number:
                idle[sizes[slot]].append(names[slot])
    return renamed


def _describe(value: Any, record: LaunchRecord, inputs: list[torch.Tensor], sharers: collections.Counter[int]) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if (number := next((n for n, t in enumerate(inputs) if t is value), None)) is not None:
        return _Input(number, None)
    if value.is_cpu or value.is_neg() or value.is_conj():
        raise plans.Unplannable
    block, view = tensors.block_of(value), (value.shape, value.stride(), value.storage_offset())
    if (slot := record.slots.get(id(block), -1)) < record.first_new:
        bases = (n for n, t in enumerate(inputs) if t.dtype == value.dtype and tensors.block_of(t) is block)
        if (number := next(bases, None)) is None:
            raise plans.Unplannable
        return _Input(number, view)
    if sharers[private.storage_id(value)] == 1 and not value.storage_offset():
        return _Tensor(slot, _private.describe(block.runtime.index, value.shape, value.stride(), value.dtype), None)
    count = value.untyped_storage().nbytes() // value.itemsize
    return _Tensor(slot, _private.describe(block.runtime.index, (count,), (1,), value.dtype), view)


def _plan(record: LaunchRecord, results: Sequence[Any], inputs: list[torch.Tensor]) -> _Plan:
    if not record.is_cacheable or record.runtime is None:
        raise plans.Unplannable
    distinct = {id(value): value for value in results}
    sharers = collections.Counter(private.storage_id(t) for t in distinct.values() if isinstance(t, torch.Tensor))
    described = [_describe(value, record, inputs, sharers) for value in distinct.values()]
    kept = {each.slot for each in described if isinstance(each, _Tensor)}
    launches = _sharing_blocks(fusion.fuse(record, kept), record.sizes, kept)
    places = {key: place for place, key in enumerate(distinct)}
    return _Plan(Schedule(record.runtime, launches, record.sizes, kept), described, [places[id(v)] for v in results])


class _Replayed:
    """A graph whose every op can be replayed. Like `Graph`, it takes a list of inputs and empties it."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        attributes = (operator.attrgetter(str(node.target))(graph) for node in graph.graph.find_nodes(op="get_attr"))
        self._constants = [value for value in attributes if isinstance(value, torch.Tensor)]
        self._plans: dict[Hashable, _Plan | None] = {}
        self._seen: collections.deque[int] = collections.deque(maxlen=_MOST_SEEN)

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        inputs: list[torch.Tensor] = []
        blocks: dict[Block, int] = {}
        try:
            kind = plans.kind_of((*args, *self._constants), inputs, blocks)
        except plans.Unplannable:
            return self._op_by_op(args)
        key = (kind, torch.get_default_dtype(), _private.is_deterministic())
        if key in self._plans:
            self._plans[key] = plan = self._plans.pop(key, None)
            if plan:
                return _replay(plan, args, inputs, blocks)
        elif self._plans and hash(key) not in self._seen:  # Sizes that come only once are not worth a plan.
            self._seen.append(hash(key))
        elif not launch_record.thread.record:
            return self._record(key, args, inputs, LaunchRecord(blocks))
        del inputs, blocks
        return self._op_by_op(args)

    def unboxed(self, *args: Any) -> Sequence[Any]:
        return self([*args])

    def _op_by_op(self, args: list[Any]) -> Sequence[Any]:
        interpreter = torch.fx.Interpreter(self._graph)
        interpreter.extra_traceback = False  # An op's error keeps its own words.
        results: Sequence[Any] = interpreter.boxed_run(args)
        return results

    def _record(self, key: Hashable, args: list[Any], inputs: list[torch.Tensor], record: LaunchRecord) -> Any:
        results = launch_record.recorded(record, self._op_by_op, args)
        if len(self._plans) >= _MOST_PLANS:
            self._plans.pop(next(iter(self._plans)), None)
        try:
            self._plans[key] = _plan(record, results, inputs)
        except plans.Unplannable:
            self._plans[key] = None
        return results


def _replay(plan: _Plan, args: list[Any], inputs: list[torch.Tensor], slots: dict[Block, int]) -> list[Any]:
    results = [each.of(inputs) if type(each) is _Input else each for each in plan.distinct]
    blocks: list[Any] = [*slots]
    for holder in (args, inputs, slots):  # A backward can then free each saved tensor after its last use.
        holder.clear()
    plan.schedule.replay(blocks)
    storages: dict[tuple[int, _private.Description], torch.Tensor] = {}
    for place, each in enumerate(results):
        if type(each) is _Tensor and not each.view:
            results[place] = tensors.over(blocks[each.slot], each.description)
        elif type(each) is _Tensor and each.view:
            if (key := (each.slot, each.description)) not in storages:
                storages[key] = tensors.over(blocks[each.slot], each.description)
            results[place] = storages[key].as_strided(*each.view)
    return [results[place] for place in plan.order]


class _FirstRun(torch.fx.Interpreter):
    """It finds the ops that cannot be replayed: those that run on the CPU, or copy to or from it."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self.on_host: set[Node] = set()

    def run_node(self, node: Node) -> Any:
        if node.op != "call_function":
            return super().run_node(node)
        given = tensors_in([self.env[each] for each in node.all_input_nodes])
        record = LaunchRecord({tensors.block_of(t): None for t in given if not t.is_cpu})
        result = launch_record.recorded(record, super().run_node, node)
        unpacks = node.target is operator.getitem
        if (unpacks and node.args[0] in self.on_host) or not record.is_cacheable:
            self.on_host.add(node)
        elif any(t.is_cpu for t in tensors_in(result)) or any(t.is_cpu and t.dim() for t in given):
            self.on_host.add(node)
        return result


def _around(graph: GraphModule, on_host: set[Node]) -> Callable[[list[Any]], Any]:
    """Each run of ops between those on the host is replayed by itself."""
    nodes = [node for node in graph.graph.nodes if node.op == "call_function"]
    runs = [(is_on_host, [*run]) for is_on_host, run in itertools.groupby(nodes, on_host.__contains__)]
    whole = cuts.split(graph, {node: number for number, (_, run) in enumerate(runs) for node in run})
    for name in [f"submod_{number}" for number, (is_on_host, _) in enumerate(runs) if not is_on_host]:
        cuts.replace_part(whole, name, _Replayed(getattr(whole, name)).unboxed)
    return lambda args: whole.forward(*args)


class Graph:
    """AOTAutograd calls this with a list of inputs."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        self._run: Callable[[list[Any]], Any] | None = None

    def __call__(self, args: list[Any]) -> Any:
        with _private.below_autograd():
            if self._run:
                return self._run(args)
            results = (first := _FirstRun(self._graph)).boxed_run(args)
        self._run = _around(self._graph, first.on_host) if first.on_host else _Replayed(self._graph)
        return results
