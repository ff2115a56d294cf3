"""Turns a plain convolutional net to channels-last, so that its blocks can be split apart and compile once.

Inductor would turn it too, but only within each partition: every split would then cost two transposes. Here the first
convolution gets a copy of its input, and each value that any other kind of op sees gets its own strides back.
"""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from ... import _torch_private as private
from ..partition import eager_graphs, splitting

DEVICE_TYPES = ["cuda"]
_FEWEST_CONVOLUTIONS = 8  # Fewer compile quickly as they are.
# These keep their input's layout, and give the same values in any. None returns a view.
_ANY_LAYOUT = {
    *(torch.conv2d, F.batch_norm, F.pad, private.PAD, F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d),
    *(torch.relu, F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardswish, F.hardsigmoid, F.silu, F.gelu, torch.sigmoid),
    *(operator.add, operator.iadd, operator.mul),
}


def _example(node: Any) -> Any:
    return private.concrete(node.meta["example_value"])


def _is_row_major(node: Node) -> bool:
    """An image whose strides a contiguous copy would have too, even on axes of size 1."""
    value = _example(node)
    is_image = isinstance(value, torch.Tensor) and value.dim() == 4
    return is_image and value.stride() == torch.empty(value.shape, device="meta").stride()


def _gains(convolution: Node) -> bool:
    """As in Inductor's own choice of layout, a grouped one does not, unless it is depthwise."""
    x, weight = map(_example, convolution.args[:2])
    return x.device.type in DEVICE_TYPES and weight.shape[1] in (1, x.shape[1])


def _hides_its_layout(node: Node) -> bool:
    """An op that writes to it must be its only user, since that op's result may be swapped for a copy."""
    users = node.users
    return all(
        user.target in _ANY_LAYOUT and (len(users) == 1 or node not in splitting.mutated(user)) for user in users
    )


def _copy(node: Node, memory_format: torch.memory_format, place: Node) -> Node:
    with node.graph.inserting_before(place):
        copy = node.graph.call_method("clone", (node,), {"memory_format": memory_format})
    copy.meta = node.meta.copy()
    return copy


def _as_it_is(x: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    return x


def rewrite(graph: Graph) -> None:
    """It leaves the graph alone unless every convolution follows from the first through such ops."""
    convolutions = graph.find_nodes(op="call_function", target=torch.conv2d)
    if len(convolutions) < _FEWEST_CONVOLUTIONS or any(len(node.args) < 2 for node in convolutions):
        return
    first = convolutions[0]
    if not (_is_row_major(first) and all(map(_gains, convolutions))):
        return
    turned: set[Node] = set()
    exits: list[Node] = []  # Each is turned back for all of its users.
    for node in graph.nodes:
        follows = not turned.isdisjoint(node.all_input_nodes) and turned.issuperset(splitting.mutated(node))
        if node is first or follows:
            (turned.add if _hides_its_layout(node) else exits.append)(node)
    if not (all(node.args[0] in turned for node in convolutions[1:]) and all(map(_is_row_major, exits))):
        return
    first.update_arg(0, entry := _copy(first.args[0], torch.channels_last, first))
    entry.meta[eager_graphs.ORIGINAL] = _as_it_is
    for node in exits:
        users, copy = [*node.users], _copy(node, torch.contiguous_format, node.next)
        for user in users:
            user.replace_input_with(node, copy)
    for node in convolutions:
        node.meta[splitting.CHANNELS_LAST] = True
