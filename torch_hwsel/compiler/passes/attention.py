"""Faster ways to make a graph's calls of `scaled_dot_product_attention`.

These change Dynamo's graph, before tracing has chosen a backend. So it draws the same numbers for dropout when it is
run op by op.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from ... import _torch_private as private
from ...ops.decode_attention import DecodeAttention
from ...overrides.attention import ScaledDotProductAttention
from ..partition import eager_graphs
from ..state.modes import has_backends_besides_cudnn, without_cudnn
from . import constants, kernels, repeats

_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
# Up to this many scores, cuDNN saves less over a model's layers than the 100 ms that it takes to plan for a shape.
_FEW_SCORES = 2**30


def arguments(node: Node) -> dict[str, Any]:
    return dict(zip(_ARGUMENTS, node.args, strict=False)) | node.kwargs


def rewrite(graph: Graph, outer: dict[Node, Any] | None = None, known: constants.Known | None = None) -> None:
    """`outer` has the nodes that a checkpoint's body gets for its placeholders."""
    outer, known = outer or {}, {} if known is None else known
    for node in [*graph.nodes]:
        if private.is_checkpoint(node.target):
            body = getattr(graph.owning_module, node.args[0].target).graph
            inner = zip(body.find_nodes(op="placeholder"), node.args[1:], strict=True)
            rewrite(body, {placeholder: outer.get(source, source) for placeholder, source in inner}, known)
        elif node.target is F.scaled_dot_product_attention:
            before = node.target, arguments(node)
            unmasked = _without_mask(before[1], outer, known)
            after = _for_decoding(unmasked, node) or _with_target(unmasked, node)
            if after != before:
                node.target, node.args, node.kwargs = after[0], (), after[1]
                _keep_layout(node)
                if node.target is torch.ops.hwsel.attention.default:
                    _interleave_query(node)
                mask: Any = before[1].get("attn_mask")
                is_dropped = mask is not after[1].get("attn_mask")
                # Leaving out cuDNN alone is still one of torch's own backends.
                if is_dropped or node.target is not _attend_without_cudnn:
                    dropped = constants.recipe(outer.get(mask, mask)) if is_dropped else None
                    node.meta[eager_graphs.ORIGINAL] = _original(dropped)
                constants.erase_unused(mask)


def _original(dropped_mask: Callable[[], torch.Tensor] | None) -> Callable[..., torch.Tensor]:
    def attend(**arguments: Any) -> torch.Tensor:
        # With an expanded mask, torch would store every score.
        masking: dict[str, Any] = {"attn_mask": dropped_mask().contiguous(), "is_causal": False} if dropped_mask else {}
        return _attend_without_cudnn(**arguments | masking)

    return attend


def _example(node: Node) -> Any:
    return node.meta["example_value"]


def _without_mask(arguments: dict[str, Any], outer: dict[Node, Any], known: constants.Known) -> dict[str, Any]:
    """transformers tells torch that attention is causal, but under a tracer it builds the mask: twice the work."""
    mask = arguments.get("attn_mask")
    if not isinstance(mask, Node) or arguments.get("is_causal"):
        return arguments
    lengths = tuple(_example(arguments[name]).shape[-2] for name in ("query", "key"))
    if (
        any(isinstance(n, torch.SymInt) for n in lengths)
        or (value := constants.value(outer.get(mask, mask), known)) is None
    ):
        return arguments
    seen, hidden = (value, ~value) if value.dtype == torch.bool else (value == 0, value <= torch.finfo(value.dtype).min)
    causal = torch.ones(lengths, dtype=torch.bool, device=value.device).tril()
    if seen.all():
        return arguments | {"attn_mask": None}
    if torch.where(causal, seen, hidden).all():
        return arguments | {"attn_mask": None, "is_causal": True}
    return arguments


def _for_decoding(arguments: dict[str, Any], node: Node) -> tuple[Any, dict[str, Any]] | None:
    """For one query over a cache of fixed size: an input of the graph, of which a mask hides a part."""
    query, mask = _example(arguments["query"]), arguments.get("attn_mask")
    is_plain = isinstance(mask, Node) and not (arguments.get("dropout_p") or arguments.get("is_causal"))
    if not (is_plain and query.dim() == 4 and private.expression(query.shape[2]) == 1) or _example(node).requires_grad:
        return None
    caches = {name: repeats.before_repeats(arguments[name]) for name in ("key", "value")}
    if any(each.op != "placeholder" for each in caches.values()):
        return None
    tensors = [
        private.concrete(_example(each)) for each in (arguments["query"], *caches.values(), arguments["attn_mask"])
    ]
    call = DecodeAttention(tensors[0], tensors[1], tensors[2], None, tensors[3])
    try:
        has_kernel = not call.unsupported() and query.device.type in kernels.DEVICE_TYPES
    except RuntimeError:  # torch broadcasts more, and under autocast takes several types.
        return None
    arguments = arguments | caches | {"enable_gqa": True}
    return (decode, arguments) if has_kernel else (node.target, arguments) if query.is_cpu else None


def decode(query: Any, key: Any, value: Any, attn_mask: Any, scale: float | None = None, **others: Any) -> Any:
    return DecodeAttention.overload(query, key, value, None, attn_mask, scale=scale)


def _with_target(arguments: dict[str, Any], node: Node) -> tuple[Any, dict[str, Any]]:
    query, key, dtype = _example(arguments["query"]), _example(arguments["key"]), _example(node).dtype
    if query.device.type in kernels.DEVICE_TYPES and dtype is torch.float32:
        call = ScaledDotProductAttention(**torch.fx.map_arg(arguments, lambda n: private.concrete(_example(n))))
        if not (call.unsupported() or call.unsupported_in_a_graph()):
            # Its seed is a tensor, so each replay has a new one. It also takes grouped heads.
            return torch.ops.hwsel.attention.default, arguments
    mask = arguments.get("attn_mask")
    if query.is_cuda and dtype.itemsize == 2 and isinstance(mask, Node) and has_backends_besides_cudnn():
        if private.size_hint(_example(mask).stride(-1)) > 1:
            return _attend_with_dense_mask, arguments
    scores = [*query.shape[:-1], key.shape[-2]]
    is_small = math.prod(map(private.size_hint, scores)) <= _FEW_SCORES
    varies = any(isinstance(size, torch.SymInt) and not private.is_constant(size) for size in scores)
    if query.is_cuda and dtype.itemsize == 2 and varies and is_small and has_backends_besides_cudnn():
        return _attend_without_cudnn, arguments
    return node.target, arguments


def _attend_without_cudnn(**arguments: Any) -> torch.Tensor:
    with without_cudnn():
        return F.scaled_dot_product_attention(**arguments)


def _attend_with_dense_mask(attn_mask: torch.Tensor, **arguments: Any) -> torch.Tensor:
    """A transposed one, such as T5's bias, would send torch to its math backend, which stores every score."""
    return _attend_without_cudnn(attn_mask=attn_mask.contiguous(), **arguments)


private.PURE_FUNCTIONS.extend([_attend_without_cudnn, _attend_with_dense_mask, decode])


def _ordered(source: Node, attention: Node, place: Node) -> Node:
    """A tensor, with its axes in the order of the attention's traced result. The new nodes go before `place`."""
    strides, last = _example(attention).stride(), source
    order = sorted(range(len(strides)), key=lambda axis: -private.size_hint(strides[axis]))
    back = [order.index(axis) for axis in range(len(order))]
    for method, args in (("permute", order), ("contiguous", ()), ("permute", back)):
        with place.graph.inserting_before(place):
            last = place.graph.call_method(method, (last, *args))
        last.meta = attention.meta | {"example_value": _example(source)}
    return last


def _keep_layout(node: Node) -> None:
    """Backends order their results' axes differently, and later views were traced for the first one's order."""
    users, result = [*node.users], _ordered(node, node, node.next)
    for user in users:
        user.replace_input_with(node, result)


def _interleave_query(node: Node) -> None:
    """Our result is laid out as its query is. If that differed from torch's, the backward would save it twice."""

    def is_interleaved(x: torch.Tensor) -> bool:
        return x.dim() == 4 and private.size_hint(x.stride(1)) < private.size_hint(x.stride(2))

    query: Any = node.kwargs["query"]
    if is_interleaved(_example(node)) and _example(query).dim() == 4 and not is_interleaved(_example(query)):
        node.update_kwarg("query", _ordered(query, node, node))
