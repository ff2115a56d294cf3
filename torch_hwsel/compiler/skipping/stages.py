"""A variant runs in a few stages. The large ones are compiled, and the others run op by op."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ... import _torch_private as private
from .. import values
from ..passes import dropout
from . import flat
from .flat import example

VARYING = "hwsel_varying"  # in a placeholder's `meta`: the axes whose sizes vary, where its example does not show them
FEWEST_NODES = 150  # Fewer, before or after a model's blocks, would never repay their compiling.
_LARGE = 32 << 20  # bytes of a result, from which even a few ops do


class Stage(NamedTuple):
    module: GraphModule
    inputs: list[Node]
    outputs: list[Node]
    settings: flat.Settings
    is_large: bool = False
    is_packed: bool = False


def run(stages: Sequence[Stage], functions: Sequence[Callable[..., Any]], known: dict[Node, Any]) -> None:
    """It adds their outputs to what is known."""
    for stage, function in zip(stages, functions, strict=True):
        with stage.settings.entered():
            known.update(zip(stage.outputs, function(*map(known.__getitem__, stage.inputs)), strict=True))


def is_heavy(nodes: Sequence[Node]) -> bool:
    return len(nodes) >= FEWEST_NODES or any(values.nbytes(example(node)) >= _LARGE for node in nodes)


def of(nodes: Sequence[Node], outputs: Sequence[Node], **kind: bool) -> Stage:
    inputs, settings = flat.entering(nodes), flat.common_settings(nodes)
    if not kind.get("is_packed"):  # A compiler wants the symbols that its inputs' sizes are made of.
        sizes = [
            each for each in nodes[0].graph.find_nodes(op="placeholder") if isinstance(example(each), torch.SymInt)
        ]
        inputs = [*dict.fromkeys([*sizes, *inputs])]
    return Stage(flat.emit(nodes, inputs, outputs, settings), inputs, [*outputs], settings, **kind)


def weights_alone(nodes: Sequence[Node], static: Collection[Node]) -> set[Node]:
    """The nodes that are the same for every batch, such as a weight's transpose."""
    found = set(static)
    for node in nodes:
        is_fixed = not (dropout.may_draw(node) or any(map(values.varies, private.leaves(example(node)))))
        if is_fixed and found.issuperset(node.all_input_nodes):
            found.add(node)
    return found - set(static)


def with_their_own(nodes: Sequence[Node], shared: Collection[Node]) -> list[Node]:
    """Each of the `shared` nodes comes just before the first that uses it, so that it is part of that block."""
    found: dict[Node, None] = {}

    def add(node: Node) -> None:
        for source in node.all_input_nodes:
            if source in shared and source not in found:
                add(source)
        found[node] = None

    for node in nodes:
        add(node)
    return [*found]


def cut(groups: list[tuple[list[Node], Any]], results: Sequence[Node], shared: Collection[Node]) -> list[Stage]:
    """Each stage has the nodes of its group that a later one needs. Only the first hands on any that are `shared`."""
    needed, stages = dict.fromkeys(results), list[Stage]()
    for number, (group, kind) in reversed([*enumerate(groups)]):
        inside = set(group)
        if outputs := [node for node in group if node in needed and not (number and node in shared)]:
            used = flat.ancestors(outputs, ends={*flat.entering(group)}) & inside
            stages.insert(0, of([node for node in group if node in used], outputs, **kind))
            needed |= dict.fromkeys(stages[0].inputs)
    return stages
