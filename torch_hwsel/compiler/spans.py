"""Segments that follow each other are joined into spans, and a span is what a graph replays.

Like a segment, a span is one autograd node with one differentiable result. Blocks were cut apart only so that they
compile once, so a whole model is usually one span.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Graph, GraphModule, Node

from .. import _torch_private as private
from . import runs, targets
from .analysis import Facts, input_names, nbytes, varies
from .buffers import Copy
from .recordings import Part
from .segments import Segment

# Copying a tensor of this many bytes, and then its gradient, takes longer than a segment's launches.
_LARGEST_COPY = 64 << 20
# A span's gradients all arrive at its end, and its graph has a second copy of them. DDP reduces a bucket at a time.
_MOST_GRADIENTS, _BUCKET = 512 << 20, 25 << 20

Values = Mapping[Node, Any]  # the fake tensors, sizes and tuples of a graph's nodes


class Span:
    def __init__(self, part: Part, examples: Sequence[Any], place: str) -> None:
        self.part, self.place = part, place
        self.device: torch.device = part.facts.device
        self.memory: Any = targets.TARGETS[self.device.type].graphs
        # Dynamo's guards hold everything else to what was compiled.
        self._numbers = [i for i in range(len(examples)) if i not in part.facts.tensors]
        self._varying = [i for i in part.facts.tensors if varies(examples[i])]

    def key(self, args: Sequence[Any]) -> Hashable:
        """All that a graph has built in."""
        layouts = [(args[i].shape, args[i].stride()) for i in self._varying]
        switches = *private.precision_switches(), private.cudnn_is_deterministic()
        stream = self.memory.current_stream(self.device)
        return self, stream, switches, self.part.addresses(args), *layouts, *[args[i] for i in self._numbers]

    def __call__(self, *args: Any) -> Sequence[Any]:
        if not (run := runs.current()):
            return self.part.function(*args)
        if overwritten := self.part.facts.overwritten:  # A recomputation needs their present values.
            args = tuple(Copy.apply(value) if i in overwritten else value for i, value in enumerate(args))
        outputs: Sequence[Any] = run.replay(self, args, run)
        return outputs


def _outputs(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def _inputs(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return [*dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)]


class _Joiner:
    def __init__(self, whole: GraphModule, values: Values, facts: Mapping[str, Facts], fixed: set[Node]) -> None:
        self._whole, self._values, self._facts, self._fixed = whole, values, facts, fixed

    def _segment(self, call: Node) -> Segment:
        segment: Segment = getattr(self._whole, str(call.target))
        return segment

    def _is_differentiable(self, node: Node) -> bool:
        return bool(getattr(self._values[node], "requires_grad", False))

    def runs_of_segments(self) -> list[list[Node]]:
        """Each span's calls, with the nodes that unpack their results. They are found from the last one backwards."""
        most = (
            _BUCKET if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else _MOST_GRADIENTS
        )
        spans: list[list[Node]] = [[]]
        gradients, device = 0, None
        for call in reversed(self._whole.graph.find_nodes(op="call_module")):
            facts, nodes = self._facts[str(call.target)], [call, *call.users]
            results = [node for node in call.users if node.users and self._is_differentiable(node)]
            inside = set(spans[-1])
            if gradients >= most or device != facts.device or any(not inside.issuperset(n.users) for n in results):
                spans.append([])
            if not getattr(targets.TARGETS.get(facts.device.type), "graphs", None):
                device = None
                continue
            leaving = [self._values[node] for node in _outputs(nodes + spans[-1]) if node in call.users]
            if facts.not_captured or (not spans[-1] and len(results) > 1) or nbytes(leaving) > _LARGEST_COPY:
                self._segment(call).not_replayed_because(facts.not_captured or "its results are large, or several")
                spans.append([])
                continue
            weights = [self._values[n] for n in call.all_input_nodes if n in self._fixed and self._is_differentiable(n)]
            gradients, device = (gradients if spans[-1] else 0) + nbytes(weights), facts.device
            spans[-1][:0] = nodes
        return [nodes for nodes in spans if nodes]

    def span(self, nodes: list[Node]) -> Span | None:
        inputs, outputs = _inputs(nodes), _outputs(nodes)
        calls = [node for node in nodes if node.op == "call_module"]
        examples = [self._values[node] for node in inputs]
        facts = self._joined_facts(calls, inputs, outputs)
        fixed = [
            i for i in facts.tensors if (inputs[i] in self._fixed and i not in facts.overwritten) or i in facts.written
        ]
        copied = [i for i in facts.tensors if i not in fixed]
        if facts.is_trivial or not facts.tensors:
            return None
        if nbytes([examples[i] for i in copied]) > _LARGEST_COPY * len(calls):
            for call in calls:
                self._segment(call).not_replayed_because("its inputs are large")
            return None
        graph, new = Graph(), {}
        for node in inputs:
            new[node] = graph.placeholder(node.name)
        for node in nodes:
            new[node] = graph.node_copy(node, new.__getitem__)
        graph.output(tuple(new[node] for node in outputs))

        def function(form: Callable[[Segment], Any]) -> Any:
            return GraphModule({str(call.target): form(self._segment(call)) for call in calls}, graph).forward

        part = Part(
            function(lambda segment: segment), function(operator.attrgetter("for_capture")), facts, fixed, copied
        )
        return Span(part, examples, self._segment(calls[0]).place)

    def _joined_facts(self, calls: list[Node], inputs: list[Node], outputs: list[Node]) -> Facts:
        examples = [self._values[node] for node in inputs]
        each = [(self._facts[str(call.target)], [*map(self._values.get, call.args)]) for call in calls]  # type: ignore[arg-type]
        storages = {i: private.storage_id(t) for i, t in enumerate(examples) if isinstance(t, torch.Tensor)}

        def inputs_among(positions: Callable[[Facts], Any]) -> list[int]:
            found = {private.storage_id(args[i]) for facts, args in each for i in positions(facts)}
            return [i for i in storages if storages[i] in found]

        written = inputs_among(lambda facts: facts.written)
        changed = inputs_among(lambda facts: set(facts.written) - set(facts.statistics))
        read = inputs_among(lambda facts: set(facts.tensors) - set(facts.bookkeeping))
        as_they_are = inputs_among(lambda facts: set(facts.tensors) - set(facts.scattered))
        saved = inputs_among(lambda facts: () if facts.result is None else set(facts.tensors) - set(facts.free_inputs))
        return Facts(
            each[0][0].devices,
            is_trivial=all(facts.is_trivial for facts, _ in each),
            is_random=any(facts.is_random for facts, _ in each),
            names=input_names(inputs),
            tensors=[*storages],
            variables=inputs_among(lambda facts: facts.variables),
            scattered=[i for i in storages if i not in as_they_are],
            free_inputs=[i for i in storages if i not in saved and i not in written],
            backed_up=[i for i in inputs_among(lambda facts: facts.backed_up) if i not in written],
            saves_tensors=any(facts.saves_tensors and facts.result is not None for facts, _ in each),
            result=next((i for i, node in enumerate(outputs) if self._is_differentiable(node)), None),
            written=written,
            statistics=[i for i in written if i not in changed],
            bookkeeping=[i for i in written if i not in read],
            overwritten=[i for i in inputs_among(lambda facts: facts.overwritten) if i not in written],
        )


def join(whole: GraphModule, values: Values, facts: Mapping[str, Facts], fixed: set[Node]) -> None:
    """`whole` calls segments, by the names in `facts`. Afterwards it calls spans, wherever there can be one.

    `fixed` are the inputs whose addresses seldom change.
    """
    joiner, graph = _Joiner(whole, values, facts, fixed), whole.graph
    found = [(nodes, joiner.span(nodes)) for nodes in joiner.runs_of_segments()]
    for number, (nodes, span) in enumerate(found):  # The last comes first, so each one's inputs are still as they were.
        if span:
            setattr(whole, name := f"span_{number}", span)
            with graph.inserting_before(nodes[0]):
                call = graph.create_node("call_module", name, tuple(_inputs(nodes)))
                for position, output in enumerate(_outputs(nodes)):
                    item = graph.call_function(operator.getitem, (call, position))
                    output.replace_all_uses_with(item, lambda user, nodes=nodes: user not in nodes)  # type: ignore[misc]
            for node in reversed(nodes):
                graph.erase_node(node)
    whole.recompile()
