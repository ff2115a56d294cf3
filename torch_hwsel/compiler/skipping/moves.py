"""Ops that only pick and arrange the rows of a tensor, such as those between a model's logits and its loss.

A row is a vector along the last axis at first. The same ops can be applied to rows of any other width.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ... import _torch_private as private
from . import flat
from .flat import example, shape

RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "_reshaped")
_CONVERSIONS = ("contiguous", "clone", "float", "to", "type_as")


def _keeps_last_axis(index: Any, rank: int) -> bool:
    parts = [*index] if isinstance(index, tuple) else [index]
    if any(flat.is_tensor(part) and example(part).dtype is not torch.int64 for part in parts) or parts[-1] is None:
        return False
    reaches_it = any(part is ... for part in parts[:-1]) or sum(part is not None for part in parts) >= rank
    return not reaches_it or parts[-1] is ... or parts[-1] == slice(None)


def _order(node: Node) -> list[int] | None:
    """Where each axis of a transpose or a permutation comes from."""
    order, given = [*range(example(node).dim())], [*node.args[1:], *node.kwargs.values()]
    if flat.name(node) == "permute":
        return [order[axis] for axis in (given[0] if isinstance(given[0], tuple | list) else given)]  # type: ignore[index]
    if flat.name(node) != "transpose":
        return None
    first, second = given
    order[first], order[second] = order[second], order[first]  # type: ignore[index]
    return order


def axis_before(node: Node, axis: int) -> int | None:
    """If the node is a move whose result has its rows along this axis, that of its input."""
    if not (
        node.op.startswith("call") and node.args and flat.is_tensor(source := node.args[0]) and flat.is_tensor(node)
    ):
        return None
    assert isinstance(source, Node)
    before, after, name = example(source), example(node), flat.name(node)
    if name in _CONVERSIONS:
        widens = before.is_floating_point() and torch.promote_types(before.dtype, after.dtype) is after.dtype
        return axis if widens and before.device == after.device else None
    if order := _order(node):
        return order[axis]
    if axis != after.dim() - 1 or shape(source)[-1:] != shape(node)[-1:] or before.dtype is not after.dtype:
        return None
    is_move = name in RESHAPES or (node.target is operator.getitem and _keeps_last_axis(node.args[1], before.dim()))
    return before.dim() - 1 if is_move else None


def may_repeat_rows(move: Node) -> bool:
    """An index can, unless it has only numbers and slices."""
    if move.target is not operator.getitem:
        return False
    parts = index if isinstance(index := move.args[1], tuple) else (index,)
    return any(isinstance(part, Sequence) or flat.is_tensor(part) for part in parts)


def _reshaped(rows: torch.Tensor, sizes: Sequence[int]) -> torch.Tensor:
    return rows.reshape(*sizes, rows.shape[-1])


private.PURE_FUNCTIONS.append(_reshaped)


def repeat(graph: Graph, moves: Sequence[Node], rows: Node, new: Callable[[Node], Any] = lambda node: node) -> Node:
    """The moves, on other rows, with no conversion. `new` gives what stands for each of their other arguments."""
    for node in moves:
        if order := _order(node):
            rows = flat.add(graph, node, "permute", rows, order)
        elif node.target is operator.getitem:
            rows = flat.add(graph, node, operator.getitem, rows, torch.fx.map_arg(node.args[1], new))
        elif flat.name(node) in RESHAPES:
            rows = flat.add(graph, node, _reshaped, rows, _sizes(node))
    return rows


def _sizes(node: Node) -> list[int]:
    """Those of a reshape, without the last. One may vary."""
    return [size if isinstance(size, int) else -1 for size in shape(node)[:-1]]


def trace(last: Node, axis: int, stops_at: Callable[[Node], bool]) -> tuple[Node, int, list[Node]]:
    """Where the moves that lead to a node begin, the axis of the rows there, and those moves."""
    moves: list[Node] = []
    while not stops_at(last) and (before := axis_before(last, axis)) is not None:
        if flat.name(last) in RESHAPES and _sizes(last).count(-1) > 1:
            break
        moves.insert(0, last)
        last, axis = last.args[0], before  # type: ignore[assignment]
    return last, axis, moves
