"""In a decode step, linear layers that share an input become one kernel, with their norm and their gate or residual."""

import collections
import itertools
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from ... import _torch_private as private
from ...ops.few_rows import FewRows
from ..partition import splitting
from . import attention

_NAMES = ("first", "second", "third")
_CASTS = ("to", "float", "type_as")
# An adapter's matmul takes longer to launch than to run. Its weight has one side this short, and one that much longer.
_NARROW, _ELONGATED = 64, 8


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _is_like(a: Any, b: Any) -> bool:
    def layout(t: Any) -> Any:
        return isinstance(t, torch.Tensor) and (t.dtype, t.device, *map(private.expression, t.shape))

    return bool(layout(_example(a)) == layout(_example(b)))


def _norm(result: Node) -> dict[str, Any]:
    """The op's arguments, if that is `x * rsqrt(mean(x ** 2) + eps) * (offset + gain)`, with any casts."""

    def uncast(node: Any) -> Any:
        is_cast = isinstance(node, Node) and node.target in _CASTS and _example(node).device == _example(result).device
        return uncast(node.args[0]) if is_cast and _example(node).dtype in (torch.float32, dtype) else node

    def operands(node: Any, name: str, count: int = 2) -> list[Any]:
        is_it = isinstance(node, Node) and getattr(node.target, "__name__", node.target) == name
        fits = is_it and len(node.args) == count and node.kwargs == ({"keepdim": True} if name == "mean" else {})
        return [*map(uncast, node.args)] if fits else [None] * count

    dtype = _example(result).dtype
    for normed, scale in itertools.permutations(operands(uncast(result), "mul")):
        x, root = operands(normed, "mul")
        mean, eps = operands(operands(root, "rsqrt", 1)[0], "add")
        squares, axis = operands(mean, "mean")
        offset, gain = operands(scale, "add")
        offset, gain = (offset, gain) if type(offset) is float else (0.0, scale)
        is_norm = operands(squares, "pow") == [x, 2] and axis == -1 and type(eps) is float and _is_like(x, result)
        if is_norm and getattr(_example(gain), "shape", None) == _example(x).shape[-1:]:
            return {"x": x, "gain": gain, "offset": offset, "eps": eps}
    return {}


def _only_user(node: Node, *targets: Any) -> Any:
    user, *others = [*node.users] or [node]
    return user if not others and user.target in targets else None


def _gate(layers: list[Node]) -> tuple[Node, list[Node], str] | None:
    """The product of a gated pair of layers, the two in order, and the activation's name."""
    for opening, passing in itertools.permutations(layers) if len(layers) == 2 else ():
        activation = _only_user(opening, F.silu, F.gelu)
        product = activation and _only_user(activation, operator.mul)
        if product and product is _only_user(passing, operator.mul) and _is_like(opening, passing):
            is_tanh = activation.kwargs.get("approximate") == "tanh"
            return product, [opening, passing], activation.target.__name__ + "_tanh" * is_tanh
    return None


def _linear(x: torch.Tensor, **arguments: Any) -> torch.Tensor:
    return FewRows(x, **arguments).call()


def _summed(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """A linear layer as a reduction, which Inductor fuses with its neighbours and with others that read `x`."""
    total = (x[..., None, :].float() * weight.float()).sum(-1)
    return (total if bias is None else total + bias).to(x.dtype)


private.PURE_FUNCTIONS.extend([_linear, _summed])


def _has_one_row(x: Any) -> bool:
    return all(private.expression(size) == 1 for size in _example(x).shape[:-1])


def _is_narrow(layer: Node) -> bool:
    short, long = sorted((weight := _example(layer.args[1])).shape)
    return _has_one_row(layer) and weight.itemsize <= 4 and short <= _NARROW and long >= _ELONGATED * short


def _fuse(x: Node, layers: list[Node], written: set[int]) -> None:
    """cuBLAS keeps a single layer of several rows, and Inductor keeps their norm."""
    has_one_row = _has_one_row(x)
    arguments: dict[str, Any] = {"x": x} | (_norm(x) if has_one_row and {*x.users} == {*layers} else {})
    replaced = layers
    if gated := _gate(layers):
        replaced, layers, arguments["gate"] = [gated[0]], *gated[1:]
    elif len(layers) == 1 and (total := _only_user(layers[0], operator.add)) and _is_like(*total.args):
        replaced, arguments["residual"] = [total], total.args[total.args[0] is layers[0]]
    for name, layer in zip(_NAMES, layers, strict=False):
        arguments |= dict(zip((name, f"{name}_bias"), layer.args[1:], strict=False))
    call = FewRows(**torch.fx.map_arg(arguments, lambda node: private.concrete(_example(node))))
    read = [_example(each) for each in arguments.values() if isinstance(each, Node)]
    if not written.isdisjoint(map(private.storage_id, read)):  # It would be read earlier or later than before.
        return
    if call.unsupported() or not (has_one_row or len(layers) > 1):
        return
    graph, start = x.graph, 0
    with graph.inserting_before(replaced[0]):
        whole = graph.call_function(_linear, (), arguments)
        for old in replaced:
            width = int(_example(old).shape[-1])
            new = graph.call_method("contiguous", (graph.call_method("narrow", (whole, -1, start, width)),))
            new.meta, start = old.meta, start + width
            old.replace_all_uses_with(new)


def _is_plain(layer: Any) -> bool:
    """Its weights are the model's own, with fixed sizes, and autocast has changed no type."""
    given, result = [each for each in layer.args if each is not None], _example(layer)
    if layer.kwargs or result.requires_grad or any(each.op != "placeholder" for each in given[1:]):
        return False
    _, weight, *bias = tensors = [*map(_example, given)]
    is_matrix = weight.dim() == 2 and all(type(size) is int for size in weight.shape) and weight.is_contiguous()
    has_one_type = all(each.dtype == result.dtype for each in tensors)
    return is_matrix and has_one_type and all(each.shape == weight.shape[:1] for each in bias)


def rewrite(graph: Graph) -> None:
    if not graph.find_nodes(op="call_function", target=attention.decode):
        return
    written = {private.storage_id(_example(each)) for node in graph.nodes for each in splitting.mutated(node)}
    # By the input, and by whether there is a bias.
    groups: dict[tuple[Any, int], list[Node]] = collections.defaultdict(list)
    for layer in filter(_is_plain, graph.find_nodes(op="call_function", target=F.linear)):
        if _is_narrow(layer):
            layer.target = _summed
        else:
            groups[layer.args[0], len(layer.all_input_nodes)].append(layer)
    for layers in reversed(groups.values()):
        for start in range(0, len(layers), len(_NAMES)):
            _fuse(layers[0].args[0], layers[start : start + len(_NAMES)], written)  # type: ignore[arg-type]
