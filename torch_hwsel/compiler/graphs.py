"""The backend that Dynamo gives its graphs to."""

import functools
import hashlib
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from .. import _torch_private as private
from . import analysis, attention, calls, channels_last, cuts, forms, runs, sources, spans, targets
from .modes import Modes, attention_backends
from .runs import Refusal
from .segments import Segment

_MODE_CHANGES = (private.ENTER_AUTOCAST, private.EXIT_AUTOCAST, private.SET_GRAD_ENABLED)
_AUTOGRAD_METHODS = ("backward", "detach_", "register_hook", "requires_grad_", "retain_grad")
_ATTENDS = re.compile("scaled_dot_product_attention|multi_head_attention")
_AOT_SETTINGS = {
    "donated_buffer": False,  # A second backward needs the saved tensors again.
    "backward_pass_autocast": "off",  # Scripts call `backward` outside of autocast.
    "force_non_lazy_backward_lowering": True,  # A failure must come while we can still fall back.
}

# The bytes of an input that each call may copy, in case it has to be repeated. A weight or a buffer must be small.
_LARGEST_BACKUP = 64 << 20


@functools.cache
def _source_hash() -> str:
    """Compiled graphs are cached on disk, and any of our passes or ops may have shaped them."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _check(graph: GraphModule, inputs: Sequence[Any]) -> None:
    for value in inputs:
        if isinstance(value, torch.Tensor) and (type(value) not in private.PLAIN_TYPES or value.is_nested):
            raise Refusal(f"it takes a nested tensor, or a tensor subclass ({type(value).__name__})")
    for node in forms.nodes(graph):
        target, value = node.target, node.meta.get("example_value")
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            raise Refusal(f"it has a sparse tensor{_place([node])}")
        if not node.op.startswith("call") or target in (*_MODE_CHANGES, private.LOG_API_USAGE):
            continue
        # An op with neither inputs nor a result changes one of torch's settings.
        changes_a_setting = not node.all_input_nodes and value is None
        is_control_flow = isinstance(target, private.HigherOrderOperator) and not private.is_checkpoint(target)
        if changes_a_setting or is_control_flow or target in _AUTOGRAD_METHODS or node.op == "call_module":
            raise Refusal(f"it calls {getattr(target, '__name__', target)}{_place([node])}")


def _place(nodes: Sequence[Node]) -> str:
    stacks = (re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "") for node in nodes)
    return next(filter(None, map(sources.place, stacks)), "")


def _structure(graph: GraphModule) -> list[Any]:
    """Its ops and their arguments, without names."""
    positions: Any = {node: (Node, position) for position, node in enumerate(graph.graph.nodes)}

    def target(node: Node) -> Any:
        if node.op == "get_attr":
            found = operator.attrgetter(str(node.target))(graph)
            return _structure(found) if isinstance(found, GraphModule) else id(found)
        return None if node.op == "placeholder" else node.target

    return [(target(n), repr(torch.fx.map_arg((n.args, n.kwargs), positions.get))) for n in graph.graph.nodes]


class _Found(NamedTuple):
    """What compiling a segment needs."""

    facts: analysis.Facts
    examples: list[Any]
    has_gradients: bool
    storages: dict[int, int]  # of its inputs


class _Analyser(torch.fx.Interpreter):
    """Runs the segments on fake tensors."""

    def __init__(self, whole: GraphModule, fake: Callable[[Any], Any]) -> None:
        super().__init__(whole, garbage_collect_values=False)
        self._fake = fake
        self.found: dict[str, _Found] = {}

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, has_gradients = [*map(self._fake, args)], torch.is_grad_enabled()
        examples = [value.detach() if isinstance(value, torch.Tensor) else value for value in args]
        wanted = [i for i, value in enumerate(args) if isinstance(value, torch.Tensor) and value.requires_grad]
        storages = {i: private.storage_id(value) for i, value in enumerate(args) if isinstance(value, torch.Tensor)}
        facts, outputs = analysis.analyse(self.fetch_attr(target), args)
        for i in facts.scattered:
            examples[i] = examples[i].clone()
        for i in set(wanted) - set(facts.unused):
            examples[i].requires_grad_()
        self.found[target] = _Found(facts, examples, has_gradients, storages)
        return outputs


def _compile_segment(graph: GraphModule, facts: analysis.Facts, examples: list[Any]) -> Segment:
    segment = Segment(
        forms.of(graph), facts, _place([node for node in graph.graph.nodes if node.op.startswith("call")])
    )
    if not (facts.is_trivial or facts.unsupported):
        target = targets.TARGETS[facts.device.type]
        # Tracing builds the choice of attention into the code, and torch's cache leaves that out of its key.
        tag = f"{torch.compiler.config.cache_key_tag} {_source_hash()} {Modes.current()._replace(autocast_depth=0)}"
        try:
            with (
                private.apart_from_frame(),
                private.aot_settings(**_AOT_SETTINGS),
                private.cache_tag(tag),
                private.overlapping_compiles() as waits,
            ):
                segment.use(target.compile(forms.copy_of(graph), examples), target, waits)
        except Exception as error:
            segment.give_up(runs.explain(getattr(error, "inner_exception", error)))
    return segment


def _backup_limits(whole: GraphModule, values: spans.Values, fixed: set[Node]) -> dict[int, int]:
    """By storage, for the tensors that the script can reach."""
    ends = [*whole.graph.find_nodes(op="placeholder"), *whole.graph.output_node().all_input_nodes]
    return {
        private.storage_id(tensor): analysis.SMALL if node in fixed else _LARGEST_BACKUP
        for node in ends
        for tensor in analysis.tensors_in(values[node])
    }


def _segments(found: Mapping[str, _Found], whole: GraphModule, limits: Mapping[int, int]) -> dict[str, Segment]:
    """Those that are alike, as repeated blocks are, share their code."""
    written = {each.storages[i] for each in found.values() for i in each.facts.written}
    compiled: list[tuple[Any, Segment]] = []
    segments = {}
    for name, (facts, examples, has_gradients, storages) in found.items():
        facts.overwritten = [i for i in facts.free_inputs if storages[i] in written]
        facts.backed_up = [i for i in facts.free_inputs if analysis.nbytes(examples[i]) <= limits.get(storages[i], -1)]
        module = getattr(whole, name)
        layouts = [(analysis.layout(value), getattr(value, "requires_grad", None)) for value in examples]
        key = (facts, layouts, has_gradients, _structure(module))
        if not (segment := next((segment for other, segment in compiled if other == key), None)):
            with torch.set_grad_enabled(has_gradients):
                compiled.append((key, segment := _compile_segment(module, facts, examples)))
        segment.facts.backed_up = sorted({*segment.facts.backed_up, *facts.backed_up})
        segments[name] = segment
    return segments


def _objection_to(graph: GraphModule) -> Callable[[], str | None]:
    """What says why the graph must run eagerly now. Dynamo has no guard on `sdpa_kernel`."""
    nodes = [*forms.nodes(graph)]
    if any(map(cuts.passes_on_a_sparse_gradient, nodes)):
        return lambda: "a sparse gradient flows through it"
    if not any(_ATTENDS.search(str(node.target)) for node in nodes if node.op == "call_function"):
        return lambda: None
    allowed = attention_backends()
    return lambda: None if attention_backends() == allowed else "`sdpa_kernel` has chosen other backends"


def compile_graph(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """It raises if the graph as a whole cannot be compiled. A segment that cannot be runs eagerly."""
    _check(graph, inputs)
    devices = {value.device.type for value in inputs if isinstance(value, torch.Tensor)}
    present = [target for name, target in targets.TARGETS.items() if name in devices]
    eager, objection = forms.eager(graph), _objection_to(graph)
    attention.improve(graph)
    channels_last.turn(graph)
    whole = cuts.split(graph, cuts.segment_numbers(graph, all(target.cuts_blocks for target in present)))
    with Modes.current().restored(), private.on_fakes() as fake:
        analyser = _Analyser(whole, fake)
        analyser.run(*map(fake, inputs))
    facts = {name: found.facts for name, found in analyser.found.items()}
    placeholders = zip(whole.graph.find_nodes(op="placeholder"), inputs, strict=True)
    fixed = {node for node, value in placeholders if private.has_fixed_address(value)}
    for name, segment in _segments(analyser.found, whole, _backup_limits(whole, analyser.env, fixed)).items():
        cuts.replace_part(whole, name, segment)
    if any(target.graphs for target in present):
        spans.join(whole, analyser.env, facts, fixed)
    changes_modes = any(node.target in _MODE_CHANGES for node in graph.graph.nodes)

    has_effects = any(each.written or each.is_random or each.has_hidden_effects for each in facts.values())

    def run(*args: Any) -> Any:
        current = runs.current()
        is_first = bool(current and len(current.frames) == 1 and current.frames[0].is_entry)
        # The router has just asked `calls.watcher`, and none of the script has run since.
        if (reason := objection() or (None if is_first else calls.watcher())) and current:
            current.reasons[f"a part runs eagerly: {reason}"] = None
        modes = Modes.current() if changes_modes else None
        try:
            return (eager if reason else whole.forward)(*args)
        except BaseException:
            if modes:  # The graph has no `finally` where the script had a `with`.
                modes.restore()
            if current:
                current.may_start_over = is_first and not has_effects
            raise

    return run


def backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile(backend="hwsel")` calls. A graph that cannot be compiled runs eagerly."""
    try:
        return compile_graph(graph, inputs)
    except Exception:
        return forms.eager(graph)
