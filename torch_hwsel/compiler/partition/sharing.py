"""Runs a split graph on fake tensors, and groups the partitions that are alike, so that each group compiles once."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ... import _torch_private as private
from .. import values
from ..state.modes import Modes
from . import analysis
from .metadata import SMALL, GraphMetadata

# The bytes of an input that each call may copy, in case it has to be repeated. A weight or a buffer must be small.
_LARGEST_BACKUP = 64 << 20


class Analysed(NamedTuple):
    """What compiling a partition needs."""

    graph: GraphModule
    meta: GraphMetadata
    examples: list[Any]
    has_gradients: bool
    storages: dict[int, int]  # of its inputs


class Analyser(torch.fx.Interpreter):
    """Afterwards `env` has each node's fake value."""

    def __init__(self, whole: GraphModule, fake: Callable[[Any], Any]) -> None:
        super().__init__(whole, garbage_collect_values=False)
        self._fake = fake
        self.partitions: dict[str, Analysed] = {}
        self._repeatable: list[tuple[Any, GraphMetadata, Any]] = []

    def _analyse(self, graph: GraphModule, args: list[Any]) -> tuple[GraphMetadata, Any]:
        """A block that repeats is run once, if new tensors can stand for its outputs."""
        storages, modes = [*values.storages(args).values()], Modes.current()
        inputs = [
            (
                values.layout(each),
                type(each),
                isinstance(each, torch.nn.Parameter),
                getattr(each, "requires_grad", None),
            )
            for each in args
        ]
        key = modes, inputs, [*map(storages.index, storages)], _structure(graph)
        for known, meta, outputs in self._repeatable:
            if known == key:
                like = (each.new_empty_strided(each.shape, each.stride()) for each in outputs)
                return meta, tuple(
                    new.requires_grad_(old.requires_grad).clone() for new, old in zip(like, outputs, strict=True)
                )
        meta, outputs = analysis.analyse(graph, args)
        is_pure = not (meta.inputs.mutated or meta.inputs.unused or meta.not_compiled) and Modes.current() == modes
        if is_pure and all(
            meta.unaliased_outputs.get(i) and not each.storage_offset() for i, each in enumerate(outputs)
        ):
            self._repeatable.append((key, meta, outputs))
        return meta, outputs

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        graph, args, has_gradients = self.fetch_attr(target), [*map(self._fake, args)], torch.is_grad_enabled()
        examples = [value.detach() if isinstance(value, torch.Tensor) else value for value in args]
        wanted = [i for i, value in enumerate(args) if isinstance(value, torch.Tensor) and value.requires_grad]
        storages = values.storages(args)
        meta, outputs = self._analyse(graph, args)
        for i in meta.inputs.scattered:
            examples[i] = examples[i].clone()
        for i in set(wanted) - set(meta.inputs.unused):
            examples[i].requires_grad_()
        self.partitions[target] = Analysed(graph, meta, examples, has_gradients, storages)
        return outputs


def _structure(graph: GraphModule) -> list[Any]:
    """Its ops and their arguments, without names."""
    positions: Any = {node: (Node, position) for position, node in enumerate(graph.graph.nodes)}

    def target(node: Node) -> Any:
        if node.op == "get_attr":
            found = operator.attrgetter(str(node.target))(graph)
            return _structure(found) if isinstance(found, GraphModule) else id(found)
        return None if node.op == "placeholder" else node.target

    return [(target(n), repr(torch.fx.map_arg((n.args, n.kwargs), positions.get))) for n in graph.graph.nodes]


def _with_inputs(partition: Analysed, **changes: Any) -> Analysed:
    return partition._replace(meta=replace(partition.meta, inputs=replace(partition.meta.inputs, **changes)))


def groups(
    whole: GraphModule, partitions: Mapping[str, Analysed], fakes: Mapping[Node, Any], static: set[Node]
) -> list[tuple[list[str], Analysed]]:
    """Each group's names, and what serves them all. Only a tensor that the script can reach needs a backup."""
    ends = [*whole.graph.find_nodes(op="placeholder"), *whole.graph.output_node().all_input_nodes]
    limits = {
        private.storage_id(tensor): SMALL if node in static else _LARGEST_BACKUP
        for node in ends
        for tensor in values.tensors_in(fakes[node])
    }
    mutated = {each.storages[i] for each in partitions.values() for i in each.meta.inputs.mutated}
    found: list[tuple[Any, list[str], Analysed, set[int]]] = []
    for name, each in partitions.items():
        unsaved = each.meta.inputs.unsaved
        each = _with_inputs(each, overwritten=[i for i in unsaved if each.storages[i] in mutated])
        layouts = [(values.layout(value), getattr(value, "requires_grad", None)) for value in each.examples]
        key = (each.meta, layouts, each.has_gradients, _structure(each.graph))
        if not (group := next((group for group in found if group[0] == key), None)):
            found.append(group := (key, [], each, set()))
        _, names, _, backed_up = group
        names.append(name)
        backed_up.update(i for i in unsaved if values.nbytes(each.examples[i]) <= limits.get(each.storages[i], -1))
    return [(names, _with_inputs(first, backed_up=sorted(backed_up))) for _, names, first, backed_up in found]
