"""The tensors of a graph that depend on none of its inputs, such as a mask that is made from `arange`."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ... import _torch_private as private
from ..values import tensors_in

Known = dict[Node, torch.Tensor | None]


class _NotConstant(Exception):
    pass


class _OnlyPure(private.DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace not in ("aten", "prim") or torch.Tag.nondeterministic_seeded in op.tags or "empty" in op.name():
            raise _NotConstant
        return op(*args, **(kwargs or {}))


def _ancestors(node: Node) -> list[Node]:
    """With the node itself, in the order of the program."""
    found, pending = set(), [node]
    while pending:
        if (current := pending.pop()) not in found:
            found.add(current)
            pending += current.all_input_nodes
    return sorted(found)


def recipe(last: Node) -> Callable[[], Any]:
    """What computes a constant anew, even once its nodes have been erased."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in _ancestors(last):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(copies[last])
    return GraphModule({}, graph).forward


def _evaluate(last: Node) -> Any:
    nodes = _ancestors(last)
    # An op that changed one of them in place would be no ancestor, but it has left its mark on Dynamo's fake tensor.
    versions = private.versions(tensors_in([node.meta.get("example_value") for node in nodes]))
    if any(versions) or any(node.op not in ("call_function", "call_method") for node in nodes):
        raise _NotConstant
    compute = recipe(last)
    with _OnlyPure():
        return compute()


def value(node: Node, known: Known) -> torch.Tensor | None:
    """None if it may differ between calls."""
    if node not in known:
        try:
            known[node] = _evaluate(node)
        except _NotConstant:
            known[node] = None
    return known[node]


def erase_unused(node: Node | None) -> None:
    """For a node that has a `value`. What only it has used goes with it."""
    if node and not node.users and node.op != "placeholder":
        for each in reversed(_ancestors(node)):
            if not each.users:
                each.graph.erase_node(each)
