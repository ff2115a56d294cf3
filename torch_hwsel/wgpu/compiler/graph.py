"""Runs an ATen graph: op by op at first, and then by sending its recorded launches again.

A replay takes its buffers from the device's pools, as ops do. So every call has outputs and saved tensors of its own,
and a plan holds no memory between calls. The pools hand out the same buffers each step, so bind groups are made once.
"""

import collections
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..._torch_private import privateuse
from ...compiler.partition import splitting
from ...compiler.values import tensors_in
from ..device import tensors
from ..driver import launch_record
from ..driver.buffers import Block
from ..driver.launch_record import Launch, LaunchRecord
from ..replay import plans
from . import fusion

_MOST_PLANS = 16  # of a graph, in each of its cache's two generations
_MOST_SEEN = 256


def optimized(record: LaunchRecord, kept: set[int]) -> list[tuple[Launch, list[int]]]:
    """Fused. A temporary also takes over the block of one that is finished, so that a replay asks for fewer."""
    launches, sizes = fusion.fuse(record, kept), record.sizes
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


class _Replayed:
    """A graph whose every op can be replayed. Like `Graph`, it takes a list of inputs and empties it."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        attributes = (operator.attrgetter(str(node.target))(graph) for node in graph.graph.find_nodes(op="get_attr"))
        self._constants = [value for value in attributes if isinstance(value, torch.Tensor)]
        self._plans = plans.PlanCache(_MOST_PLANS)
        self._seen: collections.deque[int] = collections.deque(maxlen=_MOST_SEEN)

    def __call__(self, args: list[Any]) -> Any:
        inputs: list[torch.Tensor] = []
        slots: dict[Block, int] = {}
        key = plans.signature((*args, *self._constants), inputs, slots)
        if plan := key and self._plans[key]:
            args.clear()
            return plan.replay(inputs, slots)
        if plan is False and self._plans and hash(key) not in self._seen:  # Sizes that come once are not worth a plan.
            self._seen.append(hash(key))
        elif plan is False and not launch_record.thread.record:
            results, plan = plans.record(lambda: self._op_by_op(args), inputs, slots, optimized)
            self._plans.keep(key, plan)
            return results
        del inputs, slots
        return self._op_by_op(args)

    def unboxed(self, *args: Any) -> Any:
        return self([*args])

    def _op_by_op(self, args: list[Any]) -> Sequence[Any]:
        interpreter = torch.fx.Interpreter(self._graph)
        interpreter.extra_traceback = False  # An op's error keeps its own words.
        results: Sequence[Any] = interpreter.boxed_run(args)
        return results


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
    whole = splitting.split(graph, {node: number for number, (_, run) in enumerate(runs) for node in run})
    for name in [f"submod_{number}" for number, (is_on_host, _) in enumerate(runs) if not is_on_host]:
        splitting.replace_part(whole, name, _Replayed(getattr(whole, name)).unboxed)
    return lambda args: whole.forward(*args)


class Graph:
    """AOTAutograd calls this with a list of inputs."""

    def __init__(self, graph: GraphModule) -> None:
        self._graph = graph
        self._run: Callable[[list[Any]], Any] | None = None

    def __call__(self, args: list[Any]) -> Any:
        with privateuse.below_autograd():
            if self._run:
                return self._run(args)
            results = (first := _FirstRun(self._graph)).boxed_run(args)
        self._run = _around(self._graph, first.on_host) if first.on_host else _Replayed(self._graph)
        return results
