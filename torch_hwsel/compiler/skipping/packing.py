"""Rewrites a flat graph so that its packed nodes run on one row, which has the real positions of all rows."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from ... import _torch_private as private
from ...ops.packed_attention import PackedAttention
from ..passes import attention, dropout, repeats
from . import flat, head, layout, moves
from .flat import example, shape
from .locality import Axes
from .tokens import EXPANDS, Sink, Tokens

# Multiply-adds of a padded batch's logits. Up to here, launching a fused loss takes longer than computing it. A larger
# one stays outside the graphs, where its backward can wait for the count of the labels, and skip all other rows.
MOST_FOR_A_PACKED_LOSS = 1 << 40


def attend(
    query: Any, key: Any, value: Any, spans: torch.Tensor, dtype: torch.dtype, chance: float, seed: Any, scale: float
) -> Any:
    tensors = (each[0].transpose(0, 1).to(dtype) for each in (query, key, value))
    return PackedAttention.overload(*tensors, spans, seed if chance else None, float(chance), scale)[0].transpose(0, 1)[
        None
    ]


private.PURE_FUNCTIONS.append(attend)


def _spans(found: layout.Layout, number: int) -> torch.Tensor:
    return found.spans[number]


def _in_order(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    return tensor.permute(*order).contiguous().permute(*map(order.index, range(len(order))))


def outermost_first(tensor: torch.Tensor) -> list[int]:
    """An example's axes, by their order in memory."""
    return sorted(range(tensor.dim()), key=lambda axis: -private.size_hint(tensor.stride(axis)))


def _is_worth_packing(loss: Node, sink: Sink) -> bool:
    """Whether it is a small fused loss, which adds up the positions' own losses in any order."""
    if loss.target is not head.fused_loss or loss.kwargs.get("reduction") == "none":
        return False
    arguments: Any = loss.args
    rows, _, _, (weight, _), _ = arguments
    is_plain = example(rows).dtype is example(sink.source).dtype and isinstance(loss.kwargs["ignore_index"], int)
    work = private.size_hint(example(sink.source).numel()) * shape(weight)[0]
    return is_plain and not any(map(moves.may_repeat_rows, sink.moves)) and work <= MOST_FOR_A_PACKED_LOSS


class Packing:
    """`graph` has a placeholder for the `Rounding`, and then the original's.

    The nodes in `shown` are computed in padded form, and all that depends on them goes through that form.
    """

    def __init__(self, original: Graph, tokens: Tokens, wanted: Sequence[Node], shown: Collection[Node] = ()) -> None:
        self._tokens, self.graph = tokens, Graph()
        self._padded: dict[Node, Node] = {}
        self._packed: dict[Node, Node] = {}
        self._alike: dict[Any, Node] = {}
        self._canonical: dict[Node, Node] = {}
        self.body: list[Node] = []
        rounding, needed = self.graph.placeholder("rounding"), flat.ancestors([*wanted, *tokens.sinks])
        dependent = flat.descendants(original, tokens.packed)
        for node in original.nodes:
            if node.op == "placeholder" or (node in needed and node not in dependent):
                self._padded[node] = self.graph.node_copy(node, self._padded.__getitem__)
        self.before = [node for node in self.graph.nodes if node.op != "placeholder"]
        packed = [node for node in tokens.packed if node in needed]
        self._plan(rounding, packed)
        for node in original.nodes:
            if node in needed and node in dependent:
                if node in self._labels:
                    self._padded[node] = self._packed_loss(node)
                    continue
                if node not in tokens.packed:
                    self._padded[node] = self.graph.node_copy(node, self.padded)
                    continue
                self._packed[node] = self._rewrite(node)
                self.body.append(self._packed[node])
                if node in shown:
                    self._packed[node] = self._glue(
                        node, layout.pack, self.padded(node), tokens.packed[node].axes, 0, self.layout
                    )

    def _glue(self, like: Node, function: Any, *args: Any) -> Node:
        return flat.outside_checkpoints(flat.add(self.graph, like, function, *args))

    def _first_like(self, node: Node) -> Node:
        """Each block slices the rotation or the mask anew, and one of those results serves them all."""
        if node not in self._canonical:
            if node.op == "placeholder" or dropout.may_draw(node) or not node.all_input_nodes:
                return node
            call = torch.fx.map_arg((node.args, node.kwargs), self._first_like)
            self._canonical[node] = self._alike.setdefault((node.target, repr(call), flat.settings(node)), node)
        return self._canonical[node]

    def _mask(self, node: Node) -> tuple[Node | None, bool]:
        given = attention.arguments(node)
        mask = given.get("attn_mask")
        return mask and self._padded[self._first_like(mask)], given.get("is_causal", False)

    def _plan(self, rounding: Node, packed: list[Node]) -> None:
        """The layout, and all that the packed nodes get from padded ones."""
        tokens, first = self._tokens, packed[0]
        states = next(
            each
            for each, (axes, _) in tokens.packed[first].entries.items()
            if len(shape(each)) in (2, 3) and shape(each)[:2] == (tokens.batch, tokens.length)
        )
        numbers, needed = self._glue(first, layout.positions, self._padded[states]), dict[Node, Node]()
        for node, sink in tokens.sinks.items():
            rows = numbers if len(shape(sink.source)) == 3 else self._glue(first, "flatten", numbers, 0, 1)
            rows = moves.repeat(self.graph, sink.moves, rows, self._padded.__getitem__)
            if sink.weights:
                rows = self._glue(first, layout.weighted, rows, self._padded[sink.weights])
            if loss := sink.loss:
                ignored = torch.fx.map_arg(loss.ignore_index, self._padded.__getitem__)
                rows = self._glue(first, layout.labelled, rows, self._padded[loss.target], ignored)
            needed[node] = rows
        attentions = [node for node in packed if node.target is F.scaled_dot_product_attention]
        masks = [*dict.fromkeys(map(self._mask, attentions))]
        self.layout = self._glue(first, layout.plan, rounding, numbers, masks, [*needed.values()])
        self._labels: dict[Node, Node] = {}  # of the losses that are packed too
        for node, sink in tokens.sinks.items():
            if (loss := sink.loss) and _is_worth_packing(node, sink):
                labels = needed[node], self._padded[loss.target], loss.ignore_index
                self._labels[node] = self._glue(loss.target, layout.pack_labels, *labels, self.layout)
        self._spans = {mask: self._glue(first, _spans, self.layout, number) for number, mask in enumerate(masks)}
        self._entries: dict[tuple[Node, Axes, int], Node] = {}
        for node in packed:
            for source, how in tokens.packed[node].entries.items():
                if (key := (self._first_like(source), *how)) not in self._entries:
                    self._entries[key] = self._glue(source, layout.pack, self._padded[key[0]], *how, self.layout)
                    flat.always_with_gradients(self._entries[key])
        draws = any(map(dropout.may_draw, packed))
        self.key = self._glue(first, dropout.new_key, example(states).device) if draws else None
        for node in filter(None, (self.layout, self.key, *self._spans.values())):
            node.meta["example_value"] = None
        self.planning = [node for node in self.graph.nodes if node >= numbers]

    def padded(self, node: Node) -> Node:
        if node not in self._padded:
            dense = self._glue(node, layout.unpack, self._packed[node], self._tokens.packed[node].axes, self.layout)
            self._padded[node] = self._glue(node, _in_order, dense, outermost_first(example(node)))
            flat.always_with_gradients(dense, self._padded[node])
        return self._padded[node]

    def _packed_loss(self, node: Node) -> Node:
        source = self._tokens.sinks[node].source
        rows = self._glue(source, "reshape", self._packed[source], 1, -1, shape(source)[-1])
        (layer, scale), settings = torch.fx.map_arg((node.args[3:], node.kwargs), self._padded.__getitem__)
        loss = flat.add(self.graph, node, head.fused_loss, rows, -1, self._labels[node], layer, scale, **settings)
        self.body += rows, loss
        return loss

    def _next_key(self, node: Node) -> Node | None:
        if not dropout.may_draw(node):
            return None
        self.key = flat.add(self.graph, node, dropout.next_key, self.key)
        self.key.meta["example_value"] = None
        self.body.append(self.key)
        return self.key

    def _rewrite(self, node: Node) -> Node:
        axes, entries = self._tokens.packed[node]
        first: Any = next(iter(node.args), None)

        def new(source: Node) -> Node:
            if source in entries:
                return self._entries[self._first_like(source), *entries[source]]
            return self._packed.get(source) or self._padded[source]

        if node.target is F.scaled_dot_product_attention:
            given = attention.arguments(node)
            query, (key, value) = (
                given["query"],
                (repeats.before_repeats(given[name], self._packed.__contains__) for name in ("key", "value")),
            )
            key, value = (key, value) if shape(key) == shape(value) else (given["key"], given["value"])
            scale = 1 / math.sqrt(shape(query)[3]) if given.get("scale") is None else float(given["scale"])
            chance = given.get("dropout_p", 0)
            settings = self._spans[self._mask(node)], example(node).dtype, chance, self._next_key(node), scale
            return flat.add(self.graph, node, attend, *map(new, (query, key, value)), *settings)
        if (name := flat.name(node)) in (*moves.RESHAPES, *EXPANDS):
            sizes = axes.sized(shape(node), 1, -1)
            return flat.add(self.graph, node, "expand" if name in EXPANDS else "reshape", new(first), sizes)
        if (chance := dropout.chance(node)) is not None:
            return flat.add(self.graph, node, dropout.by_hash, new(first), chance, self._next_key(node), axes.position)
        return self.graph.node_copy(node, new)
