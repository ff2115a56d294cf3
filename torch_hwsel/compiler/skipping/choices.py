"""The ways in which a graph's work might be skipped."""

from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from ..partition import eager_graphs, splitting
from ..passes import attention
from ..reasons import Reason, Unsupported, log
from . import flat, head
from .tokens import Tokens
from .variant import Variant

_FEWEST_CACHED = 4  # tensors


def _attentions(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)


def _may_have_padding(graph: Graph, static: Sequence[int]) -> bool:
    """Whether its lengths vary, or a mask comes from the batch."""
    placeholders = graph.find_nodes(op="placeholder")
    given = [each for i, each in enumerate(placeholders) if i not in static]
    from_batch = flat.descendants(graph, given)
    found = [attention.arguments(node) for node in _attentions(graph)]
    return (
        bool(found)
        and all(len(flat.shape(each["query"])) == 4 for each in found)
        and any(
            each.get("attn_mask") in from_batch or not isinstance(flat.shape(each["query"])[2], int) for each in found
        )
    )


def _tokens(graph: Graph) -> Tokens:
    attentions = _attentions(graph)
    tokens = Tokens(graph, attentions[len(attentions) // 2])
    if 2 * len(tokens.packed.keys() & attentions) < len(attentions):
        raise flat.refusal(tokens.obstacle or attentions[0], "needs the padding")
    return tokens


def _after_the_cache(graph: Graph) -> list[Node]:
    """The first differentiable outputs after all attention, if several others lead into it, as a cache's do."""
    outputs = {each for each in flat.outputs(graph) if isinstance(each, Node) and splitting.is_differentiable(each)}
    inner = outputs & flat.ancestors(source for node in _attentions(graph) for source in node.all_input_nodes)
    later = flat.descendants(graph, (user for each in outputs - inner for user in each.users))
    return (
        sorted(outputs - inner - later) if sum(len(flat.shape(each)) == 4 for each in inner) >= _FEWEST_CACHED else []
    )


def variants(module: GraphModule, static: Sequence[int], notes: list[Reason]) -> Iterator[Variant]:
    """The one that skips most comes first. The notes get why a model that learns has no better one."""
    if not any(node.target in (F.cross_entropy, F.scaled_dot_product_attention) for node in eager_graphs.nodes(module)):
        return
    try:
        fused = head.fuse(graph := flat.flatten(module))
    except Unsupported as error:
        log.info("no work is skipped: %s", error.reason)
        return
    candidates: list[tuple[str, Callable[[], Variant]]] = []
    if _may_have_padding(graph, static):
        candidates.append(("the padding is computed", lambda: Variant(graph, fused, _tokens(graph), static)))
    if fused:
        candidates.append(("the logits are stored", lambda: Variant(graph, fused, None, static)))
    if _after_the_cache(graph):
        unfused = flat.flatten(module) if fused else graph
        candidates.append(
            ("a cache splits the graph", lambda: Variant(unfused, {}, None, static, _after_the_cache(unfused)))
        )
    for effect, create in candidates:
        try:
            found = create()
        except Unsupported as error:
            log.info("%s", reason := error.reason._replace(effect=effect))
            notes.extend([reason] if reason.place and torch.is_grad_enabled() else [])
        else:
            yield found
