"""The ways in which a graph's work might be skipped."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from ..partition import eager_graphs
from ..passes import attention
from ..reasons import Reason, Unsupported, log
from . import flat, head
from .tokens import Tokens
from .variant import Variant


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


def variants(module: GraphModule, static: Sequence[int], notes: list[Reason]) -> Iterator[Variant]:
    """The one that skips most comes first. The notes get why a model that learns has no better one."""

    @contextlib.contextmanager
    def noting(effect: str) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            log.info("%s", reason := error.reason._replace(effect=effect))
            notes.extend([reason] if reason.place and torch.is_grad_enabled() else [])

    if not any(node.target in (F.cross_entropy, F.scaled_dot_product_attention) for node in eager_graphs.nodes(module)):
        return
    try:
        fused = head.fuse(graph := flat.flatten(module))
    except Unsupported as error:
        log.info("no work is skipped: %s", error.reason)
        return
    if _may_have_padding(graph, static):
        with noting("the padding is computed"):
            yield Variant(graph, fused, _tokens(graph), static)
    if fused:
        with noting("the logits are stored"):
            yield Variant(graph, fused, None, static)
