"""Partitions that follow each other are joined into regions, and a region is what a graph replays.

Like a partition, a region is one autograd node with one differentiable result. Blocks were split apart only to
compile once, so a whole model is usually one region.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Graph, GraphModule, Node

from .. import values
from ..partition.analysis import input_names
from ..partition.metadata import GraphMetadata, Inputs
from ..reasons import Cause, Reason
from ..runtime.partition import Partition
from ..values import nbytes
from . import replay
from .capture import Region
from .graph_pool import GraphPool

# Copying a tensor of this many bytes, and then its gradient, takes longer than a partition's launches.
_LARGEST_COPY = 64 << 20
# A region's gradients all arrive at its end, and its graph has a second copy of them. DDP reduces a bucket at a time.
# A script that checkpoints would rather have the memory than the launches.
_MOST_GRADIENTS, _WITH_CHECKPOINTS, _BUCKET = 512 << 20, 128 << 20, 25 << 20
_LARGE = Reason(Cause.LARGE_TENSORS, "its inputs or results are large, or it has several results")


def has_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _outputs(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def _inputs(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return [*dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)]


class _Joiner:
    def __init__(self, whole: GraphModule, fakes: Mapping[Node, Any], static: set[Node]) -> None:
        self._whole, self._fakes, self._static = whole, fakes, static

    def _partition(self, call: Node) -> Partition:
        partition: Partition = getattr(self._whole, str(call.target))
        return partition

    def _is_differentiable(self, node: Node) -> bool:
        return bool(getattr(self._fakes[node], "requires_grad", False))

    def runs_of_partitions(self, device_type: str, has_checkpoints: bool) -> list[list[Node]]:
        """Each region's calls, with the nodes that unpack their results, from the last one backwards."""
        regions: list[list[Node]] = [[]]
        gradients, device = 0, None
        most = _BUCKET if has_ranks() else _WITH_CHECKPOINTS if has_checkpoints else _MOST_GRADIENTS
        for call in reversed(self._whole.graph.find_nodes(op="call_module")):
            meta, nodes = self._partition(call).meta, [call, *call.users]
            results = [node for node in call.users if node.users and self._is_differentiable(node)]
            inside = set(regions[-1])
            if gradients >= most or device != meta.device or any(not inside.issuperset(n.users) for n in results):
                regions.append([])
            if meta.device.type != device_type:
                device = None
                continue
            leaving = [self._fakes[node] for node in _outputs(nodes + regions[-1]) if node in call.users]
            if meta.not_captured or (not regions[-1] and len(results) > 1) or nbytes(leaving) > _LARGEST_COPY:
                self._partition(call).not_replayed_because(meta.not_captured or _LARGE)
                regions.append([])
                continue
            weights = [self._fakes[n] for n in call.all_input_nodes if n in self._static and self._is_differentiable(n)]
            own = 0 if meta.result is None else nbytes(weights)
            gradients, device = (gradients if regions[-1] else 0) + own, meta.device
            regions[-1][:0] = nodes
        return [nodes for nodes in regions if nodes]

    def region(self, nodes: list[Node], pool_type: type[GraphPool]) -> Region | None:
        inputs, outputs = _inputs(nodes), _outputs(nodes)
        calls = [node for node in nodes if node.op == "call_module"]
        meta = self._joined_metadata(calls, inputs, outputs)
        tensors, mutated, overwritten = meta.inputs.tensors, meta.inputs.mutated, meta.inputs.overwritten
        static = [i for i in tensors if (inputs[i] in self._static and i not in overwritten) or i in mutated]
        copied, numbers = [i for i in tensors if i not in static], [i for i in range(len(inputs)) if i not in tensors]
        if meta.is_trivial or not tensors:
            return None
        if nbytes([self._fakes[inputs[i]] for i in copied]) > _LARGEST_COPY * len(calls):
            for call in calls:
                self._partition(call).not_replayed_because(_LARGE)
            return None
        graph = Graph()
        new = {node: graph.placeholder(node.name) for node in inputs}
        for node in nodes:
            new[node] = graph.node_copy(node, new.__getitem__)
        graph.output(tuple(new[node] for node in outputs))
        parts = {str(call.target): self._partition(call) for call in calls}
        function = GraphModule(parts, graph).forward
        for_capture = GraphModule({name: part.for_capture for name, part in parts.items()}, graph).forward
        place = self._partition(calls[0]).place
        every = sorted(self._whole.graph.find_nodes(op="call_module"))
        is_first, is_whole = calls[0] is every[0], calls == every
        return Region(function, for_capture, meta, static, copied, numbers, place, pool_type, is_first, is_whole)

    def _joined_metadata(self, calls: list[Node], inputs: list[Node], outputs: list[Node]) -> GraphMetadata:
        metas = [self._partition(call).meta for call in calls]
        given = [values.storages(torch.fx.map_arg(call.args, self._fakes.get)) for call in calls]
        storages = values.storages(self._fakes[node] for node in inputs)

        def among(positions: Callable[[GraphMetadata], Any]) -> list[int]:
            """The region's inputs that some partition has at these positions."""
            found = {own[i] for meta, own in zip(metas, given, strict=True) for i in positions(meta)}
            return [i for i in storages if storages[i] in found]

        mutated, counted = among(lambda meta: meta.inputs.mutated), among(lambda meta: meta.inputs.counted)
        read = among(lambda meta: {*meta.inputs.tensors} - {*meta.inputs.bookkeeping})
        as_they_are = among(lambda meta: {*meta.inputs.tensors} - {*meta.inputs.scattered})
        saved = among(lambda meta: () if meta.result is None else {*meta.inputs.tensors} - {*meta.inputs.unsaved})
        joined = Inputs(
            input_names(inputs),
            tensors=[*storages],
            variables=among(lambda meta: meta.inputs.variables),
            varying=[i for i in storages if values.varies(self._fakes[inputs[i]])],
            scattered=[i for i in storages if i not in as_they_are],
            mutated=mutated,
            statistics=[i for i in mutated if i not in counted],
            bookkeeping=[i for i in mutated if i not in read],
            unsaved=[i for i in storages if i not in saved and i not in mutated],
            overwritten=[i for i in among(lambda meta: meta.inputs.overwritten) if i not in mutated],
            backed_up=[i for i in among(lambda meta: meta.inputs.backed_up) if i not in mutated],
        )
        return GraphMetadata(
            metas[0].devices,
            joined,
            result=next((i for i, node in enumerate(outputs) if self._is_differentiable(node)), None),
            ops=sum(meta.ops for meta in metas if not meta.is_trivial),
            is_trivial=all(meta.is_trivial for meta in metas),
            is_random=any(meta.is_random for meta in metas),
            may_assert=any(meta.may_assert for meta in metas),
            saves_tensors=any(meta.saves_tensors and meta.result is not None for meta in metas),
        )


def join(
    whole: GraphModule,
    fakes: Mapping[Node, Any],
    static: set[Node],
    device_type: str,
    pool_type: type[GraphPool],
    has_checkpoints: bool,
) -> None:
    """`whole` calls partitions, and afterwards regions wherever it can. `static` inputs seldom change their address."""
    joiner, graph = _Joiner(whole, fakes, static), whole.graph
    found = [
        (nodes, joiner.region(nodes, pool_type)) for nodes in joiner.runs_of_partitions(device_type, has_checkpoints)
    ]
    for number, (nodes, region) in enumerate(found):  # The last comes first, so each one's inputs are as they were.
        if region:
            setattr(whole, name := f"region_{number}", functools.partial(replay.call_region, region))
            with graph.inserting_before(nodes[0]):
                call = graph.create_node("call_module", name, tuple(_inputs(nodes)))
                for position, output in enumerate(_outputs(nodes)):
                    item = graph.call_function(operator.getitem, (call, position))
                    output.replace_all_uses_with(item, lambda user, nodes=nodes: user not in nodes)  # type: ignore[misc]
            for node in reversed(nodes):
                graph.erase_node(node)
    whole.recompile()
