"""Our kernels in a graph, in place of torch's ops, wherever `accelerate()` would take the call. No switch is moved.

Inductor fuses norms and losses by itself. That leaves matmuls and depthwise convolutions, and what `attention` does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from ... import _torch_private as private
from ..._dispatch import toolchain
from ...overrides import conv, matmul

_aten, _ours = torch.ops.aten, torch.ops.hwsel
DEVICE_TYPES = ["cuda"]
_MATMULS = {
    getattr(_aten, call.overload).default: call for call in matmul.overrides(True, True) if "." not in call.overload
}


def _winning(override: Callable[..., Any], node: Node) -> Any:
    """The node's call, on tensors that have the present sizes and no memory. None if ours would not win it."""
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda source: private.concrete(source.meta["val"]))
    call = override(*args, **kwargs)
    return call if node.all_input_nodes[0].meta["val"].device.type in DEVICE_TYPES and not call.unsupported() else None


def _new(node: Node, op: Any, *args: Any) -> Node:
    """It goes before `node`, and is recomputed in a checkpoint if that is."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(op, args)
    values = torch.fx.map_arg(args, lambda source: source.meta["val"])
    with private.in_mode_of(values[0]):
        new.meta = node.meta | {"val": op(*values)}
    new.meta.pop("tensor_meta", None)
    return new


def _matmul(node: Node) -> Node | None:
    """In a half type, that leaves a result with odd rows. Inductor pads an odd operand, once for all of its uses."""
    if node.kwargs or not (call := _winning(_MATMULS[node.target], node)):
        return None
    if call.a.itemsize == 2 and any(max(operand.stride()) % 8 for operand in (call.a, call.b)):
        return None
    if len(node.args) == 2:
        return _new(node, _ours.matmul.default, *node.args)
    if call.a.dim() != 2 or call.bias.shape != call.b.shape[1:]:
        return None
    bias, a, b = node.args
    return _new(node, _ours.linear.default, a, _new(node, _aten.permute.default, b, [1, 0]), bias)


def _convolution(node: Node) -> Node | None:
    """Inductor turns a net to channels-last, where cuDNN is quick. So only one that is in that layout can gain."""
    if not (call := _winning(conv.Convolution, node)) or call.x.is_contiguous():
        return None
    return _new(node, _ours.conv2d.default, *node.args[:6], call.groups)


def _convolution_backward(node: Node) -> None:
    if not (call := _winning(conv.ConvolutionBackward, node)) or call.x.is_contiguous():
        return
    for user in [*node.users]:
        if (position := user.args[1]) == 2:
            new = _new(node, _aten.sum.dim_IntList, node.args[0], [0, 2, 3])
        else:
            new = _new(node, _ours._depthwise_backward.default, *node.args[:3], call.padding, position == 1)
        _replace(user, new)


def _replace(old: Node, new: Node | None) -> None:
    """Later views depend on the strides."""

    def strides(node: Node) -> list[int]:
        value = private.concrete(node.meta["val"])
        return [stride for size, stride in zip(value.shape, value.stride(), strict=True) if size > 1]

    if new and strides(new) == strides(old):
        old.replace_all_uses_with(new)


_SWAPS: dict[Any, Callable[[Node], Node | None]] = {
    **dict.fromkeys(_MATMULS, _matmul),
    _aten.convolution.default: _convolution,
    _aten.convolution_backward.default: _convolution_backward,
}


def rewrite(graph: Graph) -> None:
    """In the graph of a forward and its backward, before Inductor pads any matmul for cuBLAS."""
    for node in [*graph.nodes]:
        if node.op == "call_function" and node.target in _SWAPS:
            _replace(node, _SWAPS[node.target](node))
    graph.eliminate_dead_code()


def cache_key(device: torch.device) -> str:
    """What the swaps depend on besides the graph."""
    if device.type not in DEVICE_TYPES or not toolchain.covers(torch.empty(0, device=device)):
        return "no kernels"
    return repr((toolchain.tuning_of(device).tuning, toolchain.limits_of(device), private.precision_switches()))
