"""One way to skip work in a graph: which outputs are left for later, and the stages that compute the rest."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from hwsel_kernels.runtime.layout import dense_strides

from ... import _torch_private as private
from ..partition import eager_graphs, splitting
from ..passes import dropout
from ..reasons import Cause, Unsupported
from . import flat, head, layout, stages
from .flat import example
from .packing import Packing, outermost_first
from .redo import Output
from .tokens import Tokens


class Variant:
    """Its `stages` compute what is `handed` on. From that, the stage `after` them computes what is not `skipped`."""

    def __init__(
        self,
        graph: Graph,
        fused: Mapping[Node, head.Fused],
        tokens: Tokens | None,
        static: Collection[int],
        ends: Collection[Node] = (),
    ) -> None:
        """With `ends`, it only leaves out the outputs that those depend on."""
        self._graph, self._fused, self._tokens = graph, fused, tokens
        self.placeholders, self.outputs = graph.find_nodes(op="placeholder"), flat.outputs(graph)
        sinks = {*fused, *ends, *(tokens.sinks if tokens else ())}
        # A loss may add another that the script gets too, such as the one that balances experts.
        terms = {each for each in self.outputs if flat.is_tensor(each) and not example(each).dim()}
        terms = {*filter(splitting.is_differentiable, terms - flat.ancestors(sinks))}
        following = flat.descendants(graph, {user for sink in sinks | terms for user in sink.users})
        self.skipped = self._outputs_to_skip(sinks, following)
        self.at_once = [each for each in self.outputs if isinstance(each, Node) and each not in self.skipped]
        needed = flat.ancestors(self.at_once)
        after = [node for node in graph.nodes if node in needed and node in following]
        crossing = dict.fromkeys([*flat.entering(after), *(each for each in self.at_once if each not in following)])
        self.handed = [each for each in crossing if each.op != "placeholder"]
        self.differentiable = [each for each in self.handed if splitting.is_differentiable(each)]
        self.partial = self._partial_output()
        self._refuse_if_unsound(sinks, needed, following)
        results = [each for each in after if each in self.at_once]
        self.after = [stages.of(after, results, is_large=stages.is_heavy(after))] if after else []
        self.kinds = [
            kind for kind, is_skipped in (("padding", tokens), ("logits", fused), ("cache", ends)) if is_skipped
        ]
        wanted = [*self.handed, *([self.partial] if self.partial else [])]
        if tokens:
            self._pack(tokens, wanted, static)
        else:
            early = flat.ancestors(wanted)
            nodes = [node for node in graph.nodes if node in early and node.op != "placeholder"]
            groups = [([node for node in nodes if node not in fused], {"is_large": True}), ([*fused], {})]
            self.inputs, self.results, self.stages = self.placeholders, wanted, stages.cut(groups, wanted, ())
        self.shapes = functools.lru_cache(maxsize=256)(functools.partial(_outputs_at, [*map(example, self.skipped)]))

    def _outputs_to_skip(self, sinks: set[Node], following: set[Node]) -> list[Node]:
        """Also those that a sink's gradient flows through, such as a cache. Each would split the graph."""
        late = flat.descendants(self._graph, [each.linear for each in self._fused.values()])
        late |= self._tokens.late if self._tokens else set()
        late |= {
            node for node in flat.ancestors(sinks) if splitting.is_differentiable(node) and node.op != "placeholder"
        }
        return [
            each for each in dict.fromkeys(self.outputs) if each in late and each not in following and each not in sinks
        ]

    def _partial_output(self) -> Node | None:
        """Where the graph has no loss, its last states or logits. What follows may need only their real positions."""
        if not (tokens := self._tokens) or any(sink.loss for sink in tokens.sinks.values()):
            return None
        packed = [each for each in self.skipped if each in tokens.packed and splitting.is_differentiable(each)]
        return max((each for each in packed if flat.shape(each)[:-1] == (tokens.batch, tokens.length)), default=None)

    def _refuse_if_unsound(self, sinks: set[Node], needed: set[Node], following: set[Node]) -> None:
        if not (self.partial or sinks):
            raise Unsupported(Cause.NOT_SKIPPED, "all of its results have every position")
        for node, each in self._fused.items():
            if each.linear in needed or node in following:
                raise flat.refusal(each.linear, "gives logits that more than the loss needs at once")
        computed = flat.ancestors([*self.handed, *([self.partial] if self.partial else [])])
        for node in flat.ancestors(self.skipped) - computed:
            if dropout.may_draw(node):
                raise flat.refusal(node, "draws random numbers for an output that would be skipped")
        for node in self.skipped:
            if not flat.is_tensor(node) or example(node).dim() < 2 or node.target is private.as_leaf:
                raise flat.refusal(node, "gives an output that cannot be left for later")
        # A hook on one would miss the gradient that comes through the other.
        before = flat.ancestors(source for each in self.differentiable for source in each.all_input_nodes)
        for node in before.intersection(self.differentiable, self.at_once):
            raise flat.refusal(node, "gives an output that another one depends on")

    def _pack(self, tokens: Tokens, wanted: list[Node], static: Collection[int]) -> None:
        packing = Packing(self._graph, tokens, wanted)
        self.results = [*map(packing.padded, wanted), packing.layout]
        self.inputs = packing.graph.find_nodes(op="placeholder")
        shared = stages.weights_alone(packing.before, [self.inputs[1 + i] for i in static])
        earlier = {*self.inputs, *packing.before, *packing.planning, *packing.body}
        groups = [
            (packing.before, {"is_large": len(packing.before) - len(shared) >= stages.FEWEST_NODES}),
            (packing.planning, {}),
            (stages.with_their_own(packing.body, shared), {"is_large": True, "is_packed": True}),
            ([node for node in packing.graph.nodes if node not in earlier], {}),
        ]
        # Without the last key as an output, the last block would differ from the others.
        self.stages = stages.cut(groups, [*self.results, *filter(None, [packing.key])], shared)
        body = next(stage for stage in self.stages if stage.is_packed)
        for node in eager_graphs.nodes(body.module):  # The padded batch's symbols mean nothing there.
            node.meta["example_value"] = private.map_tensors(_without_sizes, example(node))
        for node, placeholder in zip(body.inputs, body.module.graph.find_nodes(op="placeholder"), strict=True):
            if node in packing.planning and node.target is not dropout.new_key:
                placeholder.meta[stages.VARYING] = [node.args[1].position if node.target is layout.pack else 1]  # type: ignore[union-attr]

    def labels(self, args: Sequence[Any]) -> Iterator[tuple[int, int, float]]:
        """For each fused loss in a call, its number of logits, its width, and the share of its labels that count."""
        for node in self._fused:
            arguments: Any = node.args
            _, _, target, (weight, _), _ = arguments
            nodes = [each for each in sorted(flat.ancestors([target])) if each.op != "placeholder"]
            (labels,) = eager_graphs.eager(flat.emit(nodes, self.placeholders, [target], flat.Settings(True)))(*args)
            yield (
                labels.numel() * flat.shape(weight)[0],
                flat.shape(weight)[1],
                float((labels != node.kwargs["ignore_index"]).float().mean()),
            )

    def in_full(self) -> GraphModule:
        """From the placeholders to the `differentiable` results and the skipped outputs, with the losses unfused."""
        results = [
            *(self._fused[each].loss if each in self._fused else each for each in self.differentiable),
            *self.skipped,
        ]
        wanted, graph, inputs = (
            [*results, *(each for each in self.handed if each not in self._fused)],
            self._graph,
            self.placeholders,
        )
        if self._tokens:
            packing = Packing(graph, self._tokens, wanted, shown=self.skipped)
            graph, inputs = packing.graph, packing.graph.find_nodes(op="placeholder")[1:]
            results, wanted = [*map(packing.padded, results)], [*map(packing.padded, wanted)]
            packing.layout.update_arg(0, None)
        needed = flat.ancestors(wanted)
        nodes = [node for node in graph.nodes if node in needed and node.op != "placeholder"]
        return flat.emit(nodes, inputs, results, flat.Settings(True))


def _without_sizes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty([0] * tensor.dim(), dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)


def _outputs_at(examples: list[torch.Tensor], symbols: tuple[tuple[Any, int], ...]) -> list[Output]:
    """Each is dense, with its axes in its example's order."""

    def described(tensor: torch.Tensor) -> Iterator[Any]:
        shape = tuple(private.evaluate(private.expression(size), dict(symbols)) for size in tensor.shape)
        yield from (shape, dense_strides(shape, reversed(outermost_first(tensor))))
        yield from (tensor.dtype, tensor.device, tensor.requires_grad)

    return [Output(*described(each)) for each in examples]
