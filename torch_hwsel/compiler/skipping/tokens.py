"""Which nodes of a flat graph can run on the real positions alone, and the proof that nothing else reads the padding.

A *packed* node is local, or is attention, whose mask says at run time what each position sees. Any other node that
reads a packed one must be a *sink*, which says at run time which positions it needs: a loss that ignores some labels, a
pick of one position from each row, or a masked sum. Otherwise all that leads to it stays padded.
"""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from ... import _torch_private as private
from ...ops import expert_linear, packed_attention
from .. import values
from ..passes import attention, dropout
from . import flat, head, locality, moves
from .flat import example, shape
from .locality import BATCH, LENGTH, Axes

EXPANDS = ("expand", "expand_as")
_LARGEST_TABLE = 256 << 20  # bytes of an embedding that learns. A graph would keep a second copy of its gradient.


class Packed(NamedTuple):
    axes: Any  # its `Axes`, or a list of them for a tuple of tensors
    entries: dict[Node, tuple[Axes, int]] = {}  # noqa: RUF012  # padded inputs that it needs packed, and at which rank


class Sink(NamedTuple):
    source: Node  # packed
    moves: list[Node]  # from there to the rows that it reads
    loss: head.Loss | None = None
    weights: Node | None = None  # of each position in a sum. It reads those whose weight is not zero.


class Tokens:
    def __init__(self, graph: Graph, first_attention: Node) -> None:
        self._graph, query = graph, attention.arguments(first_attention)["query"]
        self.batch, _, self.length, _ = shape(query)
        self._device, self._verdicts = example(query).device, dict[Any, Any]()
        self._used = flat.ancestors([graph.output_node()])
        self.packed: dict[Node, Packed] = {}
        self.sinks: dict[Node, Sink] = {}
        self.late: set[Node] = set()  # all that depends on the padding
        self.obstacle: Node | None = None  # the last op found that reads the padding, and is needed at once
        padded: set[Node] = set()
        while needed := self._label(padded):
            self.obstacle = max(node for node in needed if any(each in self.packed for each in node.all_input_nodes))
            padded |= flat.ancestors(needed)

    def _label(self, padded: Collection[Node]) -> set[Node]:
        """The nodes that read the padding, and that more than a late output depends on."""
        self.packed, self.sinks, self.late = {}, {}, set()
        after_sinks: set[Node] = set()
        for node in self._graph.nodes:
            if not node.op.startswith("call") or node in padded:
                continue
            if not after_sinks.isdisjoint(sources := node.all_input_nodes):
                after_sinks.add(node)
            elif packed := self._pack(node):
                self.packed[node] = packed
            elif node in self._used and (sink := self._sink(node)):
                self.sinks[node] = sink
                after_sinks.add(node)
                continue
            if node in self.packed or not self.late.isdisjoint(sources):
                self.late.add(node)
        mixing = self.late - self.packed.keys()
        outputs = [each for each in flat.outputs(self._graph) if isinstance(each, Node)]
        at_once = [each for each in outputs if each in mixing and (each in after_sinks or not _has_rows(each))]
        read_by_packed = [source for node in self.packed for source in node.all_input_nodes if source in mixing]
        return flat.ancestors([*at_once, *read_by_packed], self.sinks) & mixing

    def _sink(self, node: Node) -> Sink | None:
        if pool := self._pool(node):
            return pool
        if loss := head.loss_of(node):
            rows, axis, others = loss.rows, loss.axis, [each for each in node.all_input_nodes if each is not loss.rows]
        elif node.target is operator.getitem and flat.is_tensor(node) and shape(node)[:-1] == (self.batch,):
            rows, axis, others = node, 1, []
        else:
            return None
        source, axis, found = moves.trace(rows, axis, self.packed.__contains__)
        others += [each for move in found for each in move.all_input_nodes[1:]]
        if source not in self.packed or not self.late.isdisjoint(others):
            return None
        sizes = (self.batch, self.length), (self.batch * self.length,)
        is_plain = axis == example(source).dim() - 1 and shape(source)[:-1] in sizes
        in_order = self.packed[source].axes in (self.leading(), Axes(None if self.batch == 1 else 0, 0))
        return Sink(source, found, loss) if is_plain and in_order else None

    def _pool(self, node: Node) -> Sink | None:
        """The sum in a mean over the real positions: `(states * mask).sum(1)`."""
        if flat.name(node) != "sum" or flat.named(node, ("input", "dim")).get("dim") not in (1, -2) or not node.args:
            return None
        product: Any = node.args[0]
        if product not in self.packed or flat.name(product) != "mul" or not self._is_hidden_state(product):
            return None
        for factor in product.all_input_nodes:
            # The mask may have been packed itself, by ops that only view or convert it.
            while (
                factor in self.packed
                and flat.name(factor) in (*EXPANDS, "float", "to")
                and factor.args[0] in factor.all_input_nodes
            ):
                factor = factor.args[0]
            if (
                factor not in self.late
                and flat.is_tensor(factor)
                and shape(factor)[:-1] == shape(product)[:-1]
                and not example(factor).requires_grad
            ):
                return Sink(product, [], weights=factor)
        return None

    def leading(self) -> Axes:
        return Axes(None if self.batch == 1 else 0, 1)

    def _pack(self, node: Node) -> Packed | None:
        if node.target is F.scaled_dot_product_attention:
            return self._attention(node)
        if node.target is private.as_leaf:
            return None
        inside = [each for each in node.all_input_nodes if each in self.packed]
        if node.target is operator.getitem and inside and isinstance(axes := self.packed[inside[0]].axes, list):
            return Packed(axes[node.args[1]]) if isinstance(node.args[1], int) else None
        if inside:
            return (
                self._local(node, {})
                or ((entries := self._broadcast(node, inside)) and self._local(node, entries))
                or None
            )
        # Packing starts at an embedding, or at the hidden states: any floats with a vector for each position.
        if node.target is F.embedding and self._is_hidden_state(node):
            given = flat.named(node, ("input", "weight"))
            is_large = (table := example(given["weight"])).requires_grad and values.nbytes(table) > _LARGEST_TABLE
            return None if is_large else self._local(node, {given["input"]: (self.leading(), 2)})
        states = [each for each in node.all_input_nodes if flat.is_tensor(each) and self._is_hidden_state(each)]
        if not states:
            return None
        entries = dict.fromkeys(states, (self.leading(), 3))
        return self._local(node, entries) or self._local(node, self._beside(node, self.leading(), 3) | entries)

    def _is_hidden_state(self, node: Node) -> bool:
        return shape(node)[:-1] == (self.batch, self.length) and example(node).is_floating_point()

    def _broadcast(self, node: Node, inside: list[Node]) -> dict[Node, tuple[Axes, int]]:
        if not all(map(flat.is_tensor, inside)):
            return {}
        widest = max(inside, key=lambda each: example(each).dim())
        return self._beside(node, self.packed[widest].axes, example(widest).dim())

    def _beside(self, node: Node, axes: Axes, rank: int) -> dict[Node, tuple[Axes, int]]:
        """The padded inputs that vary along these axes, once they are broadcast."""
        found = {}
        for each in node.all_input_nodes:
            if each not in self.packed and flat.is_tensor(each) and example(each).dim() <= rank:
                sizes = (1,) * (rank - example(each).dim()) + shape(each)
                full = axes.sized(sizes, self.batch, self.length)
                if sizes != axes.sized(sizes, 1, 1) and all(n in (1, m) for n, m in zip(sizes, full, strict=True)):
                    found[each] = axes, rank
        return found

    def _axes_of(self, value: Any, entries: dict[Node, tuple[Axes, int]]) -> Any:
        if not isinstance(value, Node):
            return None
        return entries[value][0] if value in entries else self.packed[value].axes if value in self.packed else None

    def _local(self, node: Node, entries: dict[Node, tuple[Axes, int]]) -> Packed | None:
        first, name = next(iter(node.args), None), flat.name(node)
        axes = own = self._axes_of(first, entries)
        if name in (*moves.RESHAPES, *EXPANDS) or dropout.chance(node) is not None:
            if not (own and isinstance(first, Node) and example(first).dtype is example(node).dtype):
                return None
            if first in entries and not self._is_hidden_state(first):
                return None
            entries = {first: entries[first]} if first in entries else {}
            if name in moves.RESHAPES:
                axes = locality.after_reshape(own, shape(first), shape(node), self.batch, self.length)
            elif len(sizes := shape(node)) != len(shape(first)) or sizes != own.sized(sizes, self.batch, self.length):
                return None
        elif node.target is expert_linear.ExpertLinear.overload:
            weight, experts = (self._axes_of(each, entries) for each in node.args[1:])
            axes = own if experts == own and not weight else None
        else:
            axes = self._probe(node, entries)
        if axes is None:
            return None
        results = zip(axes if isinstance(axes, list) else [axes], values.tensors_in(example(node)), strict=True)
        for each, result in results:
            if not all(isinstance(size, int) for size in each.sized([*map(private.expression, result.shape)], 1, 1)):
                return None
        return Packed(axes, entries)

    def _probe(self, node: Node, entries: dict[Node, tuple[Axes, int]]) -> Any:
        """The axes of its results, if it is local. Blocks repeat, so each distinct call is run once."""
        inputs = {}
        for each in node.all_input_nodes:
            if not flat.is_tensor(each):
                return None
            sizes = shape(each)
            if each in entries or each in self.packed:
                axes, rank = entries.get(each) or (self.packed[each].axes, len(sizes))
                sizes = axes.sized((1,) * (rank - len(sizes)) + sizes, BATCH, LENGTH)
            if not all(isinstance(size, int) for size in sizes):
                return None
            inputs[each] = sizes, example(each).dtype, example(each).device
        results = [(tuple(map(private.expression, t.shape)), t.device) for t in values.tensors_in(example(node))]
        call = repr(torch.fx.map_arg((node.args, node.kwargs), inputs.get))
        if (key := (node.target, call, flat.settings(node), *results)) not in self._verdicts:
            self._verdicts[key] = self._run(node, inputs, results) if results else None
        return self._verdicts[key]

    def _run(self, node: Node, inputs: dict[Node, Any], expected: list[Any]) -> Any:
        has_batch = self.batch != 1
        with private.plain_fakes(), flat.settings(node).entered():
            fakes = {each: torch.empty(n, dtype=dtype, device=device) for each, (n, dtype, device) in inputs.items()}
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), fakes.get)
            function: Any = getattr(torch.Tensor, node.target) if isinstance(node.target, str) else node.target
            try:
                with locality.OnlyLocal(has_batch):
                    results = function(*args, **kwargs)
            except Exception:  # A size that is built into the call does not fit the primes.
                return None
        tensors = values.tensors_in(results)
        found = [locality.axes_in(each.shape, has_batch) for each in tensors]
        sized = [
            (axes and axes.sized(t.shape, self.batch, self.length), self._device)
            for axes, t in zip(found, tensors, strict=True)
        ]
        return None if sized != expected else found[0] if isinstance(results, torch.Tensor) else found

    def _attention(self, node: Node) -> Packed | None:
        given, axes = attention.arguments(node), Axes(self.leading().batch, 2)
        query, key, value, mask = given["query"], given["key"], given["value"], given.get("attn_mask")
        if not all(
            each in self.packed and self.packed[each].axes == axes and len(shape(each)) == 4
            for each in (query, key, value)
        ):
            return None
        if shape(key) != shape(value) or shape(query)[3] != shape(key)[3] or shape(query)[1] % shape(key)[1]:
            return None
        if (
            any(isinstance(given.get(name), Node) for name in ("scale", "dropout_p", "is_causal"))
            or given.get("dropout_p") == 1
        ):
            return None
        if mask is not None:
            heads = ((1,) * 4 + shape(mask))[-3]
            if mask in self.late or example(mask).requires_grad or heads != 1 or given.get("is_causal"):
                return None
        result = private.concrete(example(node))
        return Packed(axes) if result.is_cpu or packed_attention.has_kernel(result) else None


def _has_rows(output: Node) -> bool:
    """Such an output can be left for later. A smaller one sums the positions up, and a script wants it at once."""
    return flat.is_tensor(output) and example(output).dim() >= 3
