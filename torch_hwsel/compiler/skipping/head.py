"""A linear layer whose logits go into cross entropy becomes `linear_cross_entropy`."""

import operator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from ... import _torch_private as private
from ..._dispatch.toolchain import covers, multiplies
from . import flat, moves
from .flat import example, shape

FEWEST_CLASSES = 1024  # With fewer, the logits are no larger than the layer's input, and scripts usually read them.
_LINEAR = ("input", "weight", "bias")
_LOSS = "input target weight size_average ignore_index reduce reduction label_smoothing".split()


class Loss(NamedTuple):
    """A call of cross entropy with classes for targets, or of `fused_loss`."""

    rows: Node
    axis: int  # of the classes or the features
    target: Node
    ignore_index: int


class Fused(NamedTuple):
    linear: Node
    loss: Node


def fused_loss(rows: torch.Tensor, axis: int, target: torch.Tensor, layer: Any, scale: float, **settings: Any) -> Any:
    rows, (weight, bias) = rows.movedim(axis, -1), layer
    bias = None if bias is None else bias.flatten()
    if scale != 1:
        rows, bias = rows * scale, None if bias is None else bias * scale
    return torch.ops.hwsel.linear_cross_entropy(rows, weight, target, linear_bias=bias, **settings)


private.PURE_FUNCTIONS.append(fused_loss)


def loss_of(node: Node) -> Loss | None:
    if node.target is fused_loss:
        return Loss(*node.args[:3], node.kwargs["ignore_index"])  # type: ignore[arg-type, call-arg]
    if node.target is not F.cross_entropy:
        return None
    given = flat.named(node, _LOSS)
    if example(given["input"]).dim() < 2 or example(given["target"]).dtype is not torch.int64:
        return None
    return Loss(given["input"], 1, given["target"], given.get("ignore_index", -100))


def _factor(node: Node) -> tuple[Node, float] | None:
    """If the node multiplies a tensor by a positive number."""
    if node.kwargs or len(node.args) != 2 or flat.name(node).lstrip("i").rstrip("_") not in ("mul", "truediv", "div"):
        return None
    first, second = node.args[::-1] if node.target is operator.mul and flat.is_tensor(node.args[1]) else node.args
    if not (isinstance(first, Node) and isinstance(second, int | float) and second > 0):
        return None
    return first, second if "mul" in flat.name(node) else 1 / second


class _Path(NamedTuple):
    """From a linear layer to a loss. The logits are scaled, and then capped."""

    linear: Node
    moves: list[Node]
    scale: float
    cap: float | None
    bias: Node | None  # if that is added by an op of its own, as in BART


def _added_bias(node: Node) -> Node | None:
    if flat.name(node) not in ("add", "iadd") or node.kwargs or not all(map(flat.is_tensor, node.args)):
        return None
    linear, bias = node.args
    assert isinstance(linear, Node) and isinstance(bias, Node)
    has_none = linear.target is F.linear and flat.named(linear, _LINEAR).get("bias") is None
    is_vector = shape(node) == shape(linear) and shape(bias) in (shape(node)[-1:], (1, *shape(node)[-1:]))
    return bias if has_none and is_vector else None


def _path_to(loss: Loss) -> _Path | None:
    node, axis, scale, cap, found = loss.rows, loss.axis, 1.0, None, list[Node]()
    while True:
        node, axis, more = moves.trace(node, axis, lambda node: False)
        found = more + found
        if factor := _factor(node):
            node, scale = factor[0], scale * factor[1]
        elif flat.name(node) == "tanh" and cap is None and node.args:
            node, cap = node.args[0], scale  # type: ignore[assignment]
        elif axis == example(node).dim() - 1 and ((bias := _added_bias(node)) or node.target is F.linear):
            linear: Any = node.args[0] if bias else node
            return _Path(linear, found, 1.0 if abs(scale - 1) < 1e-12 else scale, cap, bias)
        else:
            return None


def _suits(linear: Node, weight: Node, loss: Node) -> bool:
    logits = example(linear)
    if len(shape(weight)) != 2 or not isinstance(classes := shape(weight)[0], int) or classes < FEWEST_CLASSES:
        return False
    has_gradients = flat.settings(linear).has_gradients == flat.settings(loss).has_gradients
    return has_gradients and (logits.is_cpu or (covers(logits) and multiplies(logits.device)))


def fuse(graph: Graph) -> dict[Node, Fused]:
    """What each fused loss has replaced. That stays in the graph, unused."""
    fused: dict[Node, Fused] = {}
    for node in graph.find_nodes(op="call_function", target=F.cross_entropy):
        if not ((loss := loss_of(node)) and (path := _path_to(loss))):
            continue
        layer, given = flat.named(path.linear, _LINEAR), flat.named(node, _LOSS)
        is_current = given.get("size_average") is None and given.get("reduce") is None
        if not (is_current and _suits(path.linear, layer["weight"], node)) or flat.descendants(graph, fused) & {node}:
            continue
        settings: dict[str, Any] = {
            name: given[name] for name in ("weight", "reduction", "label_smoothing") if name in given
        }
        settings |= {"ignore_index": loss.ignore_index, "softcap": path.cap, "dtype": example(node).dtype}
        with graph.inserting_before(node):
            rows = _with_examples(graph, path.moves, layer["input"])
            args = rows, loss.axis, loss.target, (layer["weight"], path.bias or layer.get("bias")), path.scale
            new = flat.outside_checkpoints(flat.add(graph, path.linear, fused_loss, *args, **settings))
        new.meta["example_value"] = example(node)
        node.replace_all_uses_with(new)
        fused[new] = Fused(path.linear, node)
    return fused


def _with_examples(graph: Graph, steps: list[Node], rows: Node) -> Node:
    """The moves on the layer's input, in a form that `moves` knows again."""
    like, axis = example(rows), example(rows).dim() - 1
    for step in steps:
        if (moved := moves.repeat(graph, [step], rows)) is not rows:
            axis = next(each for each in range(example(step).dim()) if moves.axis_before(step, each) == axis)
            sizes = [like.shape[-1] if each == axis else size for each, size in enumerate(example(step).shape)]
            with private.in_mode_of(like):
                moved.meta["example_value"] = like.new_empty(sizes, requires_grad=like.requires_grad)
            rows = flat.outside_checkpoints(moved)
    return rows
