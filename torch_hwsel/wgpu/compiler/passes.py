"""Changes to a graph before it runs on wgpu."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from hwsel_kernels.runtime import layout

from ... import _torch_private as private
from ...compiler.reasons import Cause, Unsupported
from ..aten.dispatch import aten

_PADS = (torch.nn.functional.pad, private.PAD)
_IN_PLACE = {
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_put.default: aten.index_put_.default,
    aten.scatter.src: aten.scatter_.src,
}


def _in_order(x: torch.Tensor, fastest_first: list[int]) -> torch.Tensor:
    strides = layout.dense_strides(x.shape, fastest_first)
    return x if x.stride() == strides and not x.storage_offset() else x.new_empty_strided(x.shape, strides).copy_(x)


def _assume_no_strides(node: Node) -> None:
    """The graph was traced with the strides of torch's meta kernels, and ours may give others."""
    if node.target in (aten.view.default, aten._unsafe_view.default):
        node.target = aten.reshape.default
    elif node.target in (aten.as_strided.default, aten.as_strided_scatter.default):
        source: Any = node.args[0]
        traced = source.meta["val"]
        order = [*reversed(traced.dim_order())]
        pairs = zip(traced.shape, traced.stride(), layout.dense_strides(traced.shape, order), strict=True)
        if not statically_known_true(traced.storage_offset() == 0) or not all(
            statically_known_true(size == 1) or statically_known_true(stride == dense) for size, stride, dense in pairs
        ):
            raise Unsupported(Cause.UNSUPPORTED_OP, "it calls as_strided on a view")
        with node.graph.inserting_before(node):
            node.update_arg(0, node.graph.call_function(_in_order, (source, order)))


def _update_in_place(copy: Node) -> None:
    """A write to a few rows of an input, as to a static cache, was traced as a copy of all of it, and a copy back."""
    target: Any = copy.args[0]
    update: Any = copy.args[1]
    if target.op == "placeholder" and update.target in _IN_PLACE and set(target.users) == {copy, update}:
        is_only_source = update.args[0] is target and target not in private.leaves(update.args[1:])
        if is_only_source and not copy.users and not any(map(_reaches_output, update.users)):
            update.target = _IN_PLACE[update.target]
            copy.graph.erase_node(copy)


def _update_statistics_in_place(norm: Node) -> None:
    """Batch norm was traced as if it made new running statistics, which are then copied back."""
    new = {user.args[1]: user for user in norm.users if user.args[1] in (3, 4)}
    copies = [copy for item in new.values() for copy in item.users]
    for position in (3, 4):
        old: Any = norm.args[position]
        copy = next((each for each in copies if each.args == (old, new.get(position))), None)
        if not (copy and copy.target is aten.copy_.default and set(old.users) == {norm, copy} and not copy.users):
            return
    if len(copies) == 2:
        norm.target = aten._native_batch_norm_legit.default
        for node in (*copies, *new.values()):
            node.graph.erase_node(node)


def _reaches_output(node: Node) -> bool:
    """Whether it is the output, or may be a view on the way there, which a later update would then change."""
    is_view = getattr(node.target, "is_view", True)  # Only ATen's ops say that they are none.
    return node.op == "output" or (is_view and any(map(_reaches_output, node.users)))


def pad_in_convolutions(graph: Graph) -> None:
    """Zeros that are added evenly, just before a convolution, become its own padding."""
    for conv in graph.find_nodes(op="call_function", target=torch.conv2d):
        pad = conv.prev
        if (
            len(conv.args) != 7
            or conv.args[0] is not pad
            or pad.target not in _PADS
            or len(pad.users) > 1
            or pad.kwargs
        ):
            continue
        (source, sides, *filling), own = pad.args, conv.args[4]
        if filling not in ([], ["constant"], ["constant", 0], ["constant", None]) or not isinstance(own, tuple | list):
            continue
        is_plain = (len(sides), len(own)) == (4, 2) and all(type(n) is int and n >= 0 for n in (*sides, *own))
        if is_plain and sides[0] == sides[1] and sides[2] == sides[3]:
            conv.args = (source, *conv.args[1:4], (own[0] + sides[2], own[1] + sides[0]), *conv.args[5:])
            graph.erase_node(pad)


def choose_what_is_saved(graph: Graph) -> None:
    for node in graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for each in (node, *(user for user in node.users if user.target is operator.getitem)):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # torch cannot rewind this device's random state.
        elif node.target is aten.native_batch_norm_backward.default and node.args[7]:
            # In training it reads no running statistics. Unsaved, their updates merge into the copies back.
            node.args = (*node.args[:3], None, None, *node.args[5:])


def assume_no_strides(graph: Graph) -> None:
    for node in [*graph.nodes]:
        _assume_no_strides(node)


def update_in_place(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
        _update_in_place(node)
    for node in graph.find_nodes(op="call_function", target=aten._native_batch_norm_legit_functional.default):
        _update_statistics_in_place(node)
