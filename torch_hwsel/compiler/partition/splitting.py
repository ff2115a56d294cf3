"""Where a graph is split into partitions.

A compiled partition is one node of the autograd graph. If it had two differentiable results, no gradient could flow
from one to the other, where hooks, `retain_grad` and `autograd.grad` expect it. A result that the loss ignores would
also give its weights zeros in place of none. So each differentiable value that is used outside its partition ends it.

Repeated blocks may be split apart too, so that they compile only once.
"""

import collections
import inspect
import itertools
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes.split_module import split_module

from ... import _torch_private as private
from .analysis import KNOWN

CHANNELS_LAST = "hwsel_channels_last"  # in the `meta` of a convolution whose example still has the old layout
_FEWEST_BLOCKS = 3
_FEWEST_NODES = 8  # in a block
_AUGMENTED = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()
_IN_PLACE = (operator.setitem, *(getattr(operator, f"i{name}") for name in _AUGMENTED))


def _values(node: Node) -> list[Any]:
    return private.leaves(node.meta.get("example_value"))


def is_differentiable(node: Node) -> bool:
    return any(isinstance(value, torch.Tensor) and value.requires_grad for value in _values(node))


def _has_changing_float(node: Node) -> bool:
    return any(isinstance(value, torch.SymFloat) for each in (node, *node.all_input_nodes) for value in _values(each))


def argument(node: Node, name: str) -> Any:
    """torch's functions that are mutated in Python also take their options by position."""
    target: Any = node.target
    names = target.__code__.co_varnames if inspect.isfunction(target) else ()
    return (dict(zip(names, node.args, strict=False)) | node.kwargs).get(name)


def _has_sparse_gradient(node: Node) -> bool:
    return bool(argument(node, "sparse") or argument(node, "sparse_grad")) and is_differentiable(node)


def is_foreign(node: Node) -> bool:
    """Another package's op may do anything, so it runs once for each call, and in no check."""
    namespace = private.namespace_of(node.target)
    return namespace is not None and namespace not in KNOWN


def _changes_device(node: Node) -> bool:
    """No graph can replay such a copy, as of a diffusion model's timestep."""
    is_copy = node.op == "call_method" and node.target in ("to", "cuda", "cpu")
    return is_copy and len({value.device for each in (node, node.all_input_nodes[0]) for value in _values(each)}) > 1


def passes_on_a_sparse_gradient(node: Node) -> bool:
    """To the op that has computed its table, and not straight to a weight."""
    sources = filter(is_differentiable, node.all_input_nodes)
    return _has_sparse_gradient(node) and any(source.op != "placeholder" for source in sources)


def mutated(node: Node) -> list[Node]:
    """The tensors that an op changes in place, apart from a norm's statistics."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    has_suffix = name.endswith("_") and name[0] != "_" and node.target is not getattr(operator, name, None)  # as `and_`
    is_in_place = node.target in _IN_PLACE or argument(node, "inplace") or has_suffix
    targets = private.leaves(
        [(node.args or [*node.kwargs.values()])[:1] if is_in_place else (), node.kwargs.get("out")]
    )
    return [t for t in targets if isinstance(t, Node) and isinstance(t.meta.get("example_value"), torch.Tensor)]


def _groups(graph: Graph) -> list[list[Node]]:
    """Each op, with the nodes that unpack its results. A partition takes and gives no tuples."""
    groups: list[list[Node]] = []
    group_of: dict[Node, list[Node]] = {}
    for node in [*graph.nodes]:
        if not node.op.startswith("call"):
            continue
        source = node.args[0] if node.target is operator.getitem and len(node.all_input_nodes) == 1 else None
        if source in group_of and isinstance(source.meta.get("example_value"), tuple | list):
            group_of[node] = group_of[source]
            if node.prev is not group_of[node][-1]:
                group_of[node][-1].append(node)
        else:
            group_of[node] = []
            groups.append(group_of[node])
        group_of[node].append(node)
    return groups


def _changes_layout(node: Node) -> bool:
    """On a GPU, Inductor runs convolutions in channels-last. Each split would cost two transposes."""
    is_as_traced = node.target is torch.conv2d and CHANNELS_LAST not in node.meta
    return is_as_traced and private.concrete(node.meta["example_value"]).is_contiguous()


def _blocks(groups: list[list[Node]]) -> list[str | None]:
    """For each op, the innermost member of a list of modules that it is in, among the classes that repeat.

    A checkpoint is a block too.
    """

    def members(node: Node) -> list[tuple[str, Any]]:
        stack = node.meta.get("nn_module_stack", {})
        return [(key, class_) for key, (path, class_) in stack.items() if re.search(r"(\.\d+|\['?\d+'?\])$", path)]

    stacks = [members(group[0]) for group in groups]
    sizes = collections.Counter(member for stack in stacks for member in stack)
    repeats = collections.Counter(class_ for (_, class_), size in sizes.items() if size >= _FEWEST_NODES)
    whole = {m for group, stack in zip(groups, stacks, strict=True) if _changes_layout(group[0]) for m in stack}
    blocks = {m for m, size in sizes.items() if size >= _FEWEST_NODES and repeats[m[1]] >= _FEWEST_BLOCKS} - whole
    # Splitting a block out of a member that stays whole would cost the same transposes.
    outer = ([*itertools.takewhile(lambda member: member not in whole, stack)] for stack in stacks)
    found = [next((member[0] for member in reversed(stack) if member in blocks), None) for stack in outer]
    checkpoints = [i for i, group in enumerate(groups) if private.is_checkpoint(group[0].target)]
    for i in checkpoints if len(checkpoints) >= _FEWEST_BLOCKS else ():
        found[i] = found[i] or groups[i][0].name
    return found


def blocks_of(graph: Graph) -> dict[Node, str | None]:
    groups = _groups(graph)
    return {node: block for group, block in zip(groups, _blocks(groups), strict=True) for node in group}


def _number(groups: list[list[Node]], blocks: list[str | None], alone: set[Node]) -> dict[Node, int]:
    """Each node's partition, counted from the last."""
    numbers: dict[Node, int] = {}
    number, later = 0, None
    for group, block in zip(reversed(groups), reversed(blocks), strict=True):
        results = [node for node in group if is_differentiable(node) and set(node.users) - set(group)]
        label: Any = group[0] if group[0] in alone else block
        leaves = any(numbers.get(user) != number for node in results for user in node.users if user not in group)
        if len(results) > 1 and (leaves or label != later):
            label = group[0]  # It has several results, so it runs alone and eagerly.
        number += leaves or label != later
        later = label
        numbers |= dict.fromkeys(group, number)
    return numbers


def partition_numbers(graph: GraphModule, shares_blocks: bool) -> dict[Node, int]:
    """They rise in the order of the program."""
    groups = _groups(graph.graph)
    blocks: list[str | None] = _blocks(groups) if shares_blocks else [None] * len(groups)
    nodes = [*itertools.chain(*groups)]
    # These run eagerly, so each gets a partition to itself.
    alone = {node for node in nodes if _has_changing_float(node) or _has_sparse_gradient(node) or is_foreign(node)}
    alone.update(filter(_changes_device, nodes), graph.graph.find_nodes(op="call_function", target=private.as_leaf))
    while True:
        numbers = _number(groups, blocks, alone)
        writers = {
            node
            for node in nodes
            for target in mutated(node)
            if is_differentiable(target) and numbers.get(target) != numbers[node]
        }
        if writers <= alone:
            last = max(numbers.values(), default=0)
            return {node: last - number for node, number in numbers.items()}
        alone |= writers


def split(graph: GraphModule, numbers: dict[Node, int]) -> GraphModule:
    """A graph that calls `submod_0`, `submod_1` and so on. Each of them returns a tuple, as AOTAutograd demands."""
    whole = split_module(graph, graph, numbers.__getitem__, keep_original_order=True)
    private.forget_inputs(whole.graph)
    for node in whole.graph.find_nodes(op="call_module"):
        part = getattr(whole, node.target)
        output = part.graph.output_node()
        if isinstance(output.args[0], Node):
            output.args = ((output.args[0],),)
            part.recompile()
            users = [*node.users]
            with whole.graph.inserting_after(node):
                only = whole.graph.call_function(operator.getitem, (node, 0))
            for user in users:
                user.replace_input_with(node, only)
    whole.recompile()
    return whole


def replace_part(whole: GraphModule, name: str, function: Callable[..., Any]) -> None:
    delattr(whole, name)  # A module refuses to have a child replaced by something that is no module.
    setattr(whole, name, function)
