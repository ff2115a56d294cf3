"""Changes to an ATen graph before it runs on wgpu."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils.checkpoint import CheckpointPolicy

from hwsel_kernels.runtime import layout

from ... import _torch_private as private
from ...compiler.runs import Refusal
from ..dispatch import aten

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
            raise Refusal("it calls as_strided on a view")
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


def _reaches_output(node: Node) -> bool:
    """Whether it is the output, or may be a view on the way there, which a later update would then change."""
    is_view = getattr(node.target, "is_view", True)  # Only ATen's ops say that they are none.
    return node.op == "output" or (is_view and any(map(_reaches_output, node.users)))


def prepared_joint(graph: GraphModule) -> GraphModule:
    for node in graph.graph.nodes:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            for each in (node, *(user for user in node.users if user.target is operator.getitem)):
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE  # torch cannot rewind this device's random state.
        elif node.target is aten.native_batch_norm_backward.default and node.args[7]:
            # In training it reads no running statistics. Unsaved, their updates merge into the copies back.
            node.args = (*node.args[:3], None, None, *node.args[5:])
    return graph


def adapted(graph: GraphModule) -> GraphModule:
    for node in [*graph.graph.nodes]:
        _assume_no_strides(node)
    for node in graph.graph.find_nodes(op="call_function", target=aten.copy_.default):
        _update_in_place(node)
    graph.recompile()
    return graph
