"""From one of Dynamo's graphs to the function that runs it: rewrite, split, compile, and join for capture."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _torch_private as private
from . import active_call, passes, sources, values
from .backends import BACKENDS
from .cudagraphs import joining
from .cudagraphs.graph_pool import GraphPool
from .history import EAGER
from .later import Later
from .partition import analysis, eager_graphs, sharing, splitting
from .partition.metadata import GraphMetadata
from .reasons import EAGER_PART, Cause, Reason, StrictError, Unsupported, absorb
from .runtime.compiled_code import CompiledCode
from .runtime.partition import Partition
from .skipping import route
from .skipping.attempt import Attempt
from .skipping.choices import variants
from .state.fallback import fallback_reason
from .state.modes import Modes, attention_backends
from .updates import markers, step, validation

_AUTOCAST = (private.ENTER_AUTOCAST, private.EXIT_AUTOCAST)
_MODE_CHANGES = (*_AUTOCAST, private.SET_GRAD_ENABLED)
_AUTOGRAD_METHODS = ("backward", "detach_", "register_hook", "requires_grad_", "retain_grad")
_ATTENDS = re.compile("scaled_dot_product_attention|multi_head_attention")


def _refuse_unsupported(graph: GraphModule, inputs: Sequence[Any]) -> None:
    for value in values.tensors_in(inputs):
        if type(value) not in private.PLAIN_TYPES or value.is_nested:
            detail = f"it takes a nested tensor, or a tensor subclass ({type(value).__name__})"
            raise Unsupported(Cause.UNSUPPORTED_OP, detail)
    for node in eager_graphs.nodes(graph):
        target, example = node.target, node.meta.get("example_value")
        if isinstance(example, torch.Tensor) and example.layout != torch.strided:
            raise Unsupported(Cause.UNSUPPORTED_OP, "it has a sparse tensor", sources.place_of_nodes([node]))
        if not node.op.startswith("call") or target in (*_MODE_CHANGES, private.LOG_API_USAGE, *markers.MARKERS):
            continue
        # An op with neither inputs nor a result changes one of torch's settings.
        changes_a_setting = not node.all_input_nodes and example is None
        is_control_flow = isinstance(target, private.HigherOrderOperator) and not private.is_checkpoint(target)
        if changes_a_setting or is_control_flow or target in _AUTOGRAD_METHODS or node.op == "call_module":
            name = getattr(target, "__name__", target)
            raise Unsupported(Cause.GRAPH_BREAK, f"it calls {name}", sources.place_of_nodes([node]))


def _compile_partition(analysed: sharing.Analysed) -> Partition:
    graph, meta, examples, has_gradients, _ = analysed
    partition = Partition(eager_graphs.of(graph), meta, sources.place_of_nodes(graph.graph.nodes))
    if meta.is_trivial:
        return partition
    if meta.not_compiled or not (backend := BACKENDS.get(meta.device.type)):
        partition.give_up(meta.not_compiled or no_compiler(meta.device))
        return partition
    try:
        with torch.set_grad_enabled(has_gradients):
            # Tracing builds the choice of attention into the code, and torch's cache leaves that out of its key.
            modes = Modes.current()._replace(autocast_depth=0)
            with (
                private.apart_from_frame(),
                private.aot_settings(),
                private.cache_tag(f"{torch.compiler.config.cache_key_tag} {passes.cache_key()} {modes}"),
                private.overlapping_compiles() as waits,
            ):
                passes.run(passes.Stage.PARTITION, meta.device, (own := eager_graphs.copy_of(graph)).graph)
                own.recompile()
                function = backend.compile(own, examples, meta.device)
        partition.use(CompiledCode(function, meta, backend.route, backend.warm_up_runs), waits)
    except Exception as error:
        partition.give_up(absorb(error))
    return partition


def no_compiler(device: torch.device) -> Reason:
    return Reason(Cause.NO_COMPILER, f"there is no compiler for {device.type}")


def _extra_guard(graph: GraphModule) -> Callable[[], Reason | None]:
    """What says why the graph must run eagerly now. Dynamo has no guard on `sdpa_kernel`."""
    nodes = [*eager_graphs.nodes(graph)]
    if any(map(splitting.passes_on_a_sparse_gradient, nodes)):
        return lambda: Reason(Cause.UNSUPPORTED_OP, "a sparse gradient flows through it")
    if not any(_ATTENDS.search(str(node.target)) for node in nodes if node.op == "call_function"):
        return lambda: None
    allowed, changed = attention_backends(), Reason(Cause.TRANSFORM, "`sdpa_kernel` has chosen other backends")
    return lambda: None if attention_backends() == allowed else changed


def _device_of(inputs: Sequence[Any]) -> torch.device:
    return values.main_device(tensor.device for tensor in values.tensors_in(inputs))


def _compile_parts(graph: GraphModule, inputs: Sequence[Any], metas: list[GraphMetadata] | None = None) -> Any:
    """Of a graph that has had its passes. The list gets each partition's metadata."""
    device = _device_of(inputs)
    backend = BACKENDS.get(device.type)
    whole = splitting.split(graph, splitting.partition_numbers(graph, not backend or backend.shares_blocks))
    with Modes.current().restored(), private.on_fakes() as fake:
        analyser = sharing.Analyser(whole, fake)
        analyser.run(*map(fake, inputs))
    placeholders = zip(whole.graph.find_nodes(op="placeholder"), inputs, strict=True)
    static = {node for node, value in placeholders if private.has_fixed_address(value)}
    for names, analysed in sharing.groups(whole, analyser.partitions, analyser.env, static):
        partition = _compile_partition(analysed)
        for name in names:
            splitting.replace_part(whole, name, partition)
    if backend and backend.graph_pool:
        has_checkpoints = any(private.is_checkpoint(node.target) for node in graph.graph.nodes)
        joining.join(whole, analyser.env, static, device.type, backend.graph_pool, has_checkpoints)
    if metas is not None:
        metas += [each.meta for each in analyser.partitions.values()]
    return private.forward_of(whole)


def _skipping(graph: GraphModule, inputs: Sequence[Any], notes: list[Reason]) -> route.Route | None:
    """If some of the graph's work may be skipped. The notes get why no more is."""
    backend = BACKENDS.get((device := _device_of(inputs)).type)
    # Once FSDP has freed the weights, a skipped output could not be computed.
    if not (backend and backend.skips_work and active_call.current()) or private.has_sharded_weights(graph.graph):
        return None
    static = [i for i, value in enumerate(inputs) if private.has_fixed_address(value)]
    later = functools.partial(Later, _compile_parts, device)
    attempts = (Attempt(each, later, bool(backend.graph_pool)) for each in variants(graph, static, notes))
    try:
        found = route.Route(graph, attempts, later(graph), notes)
    except Exception as error:
        absorb(error, "skipping")
        return None
    return found if found.attempt else None


def _pool_for_whole_step(update: markers.Update, inputs: Sequence[Any]) -> type[GraphPool] | None:
    """Among several ranks, hooks in C++ may be waiting for the gradients."""
    backend = BACKENDS.get(_device_of(inputs).type)
    is_small = values.nbytes(inputs) <= step.LARGEST and not joining.has_ranks()
    has_backward = any(action.marker is markers.backward for action in update.actions)
    return backend.graph_pool if backend and is_small and has_backward else None


def compile_graph(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """It raises if the graph as a whole cannot be compiled. A partition that cannot be runs eagerly."""
    _refuse_unsupported(graph, inputs)
    update = markers.take_out(graph)
    ops, place = analysis.weight(graph), sources.place_of_nodes(graph.graph.nodes)
    eager, extra_guard = eager_graphs.eager(graph), _extra_guard(graph)
    enters_autocast = any(node.target in _AUTOCAST for node in graph.graph.nodes)
    draw = passes.unused_draws.take_out(graph)
    compiled: Any = _skipping(graph, inputs, notes := list[Reason]())
    has_effects, whole = bool(draw), None
    if not compiled:
        passes.run_on_module(_device_of(inputs), graph)
        compiled = _compile_parts(graph, inputs, metas := list[GraphMetadata]())
        has_effects |= any(meta.inputs.mutated or meta.is_random or meta.has_hidden_effects for meta in metas)
        if update and (pool_type := _pool_for_whole_step(update, inputs)):
            is_random = any(meta.is_random for meta in metas)
            whole = step.WholeStep(update, compiled, inputs, is_random, pool_type, ops, place)

    def run(*args: Any) -> Any:
        call = active_call.current()
        is_first = bool(call and len(call.frames) == 1 and call.frames[0].is_entry)
        # The dispatcher has just asked for a fallback reason, and none of the script has run since.
        if (reason := extra_guard() or (None if is_first else fallback_reason())) and call:
            call.work[EAGER, reason.at(EAGER_PART, place)] += ops
        if call and call.graphs is not None:
            call.graphs.append(functools.partial(run, *args))
        if notes and call:
            call.notes += notes
        has_gradients, modes = torch.is_grad_enabled(), Modes.current() if enters_autocast else None
        try:
            if draw and not reason:
                draw()
            if not (whole and call and not reason):
                outputs = (eager if reason else compiled)(*args)
            elif (results := whole.replay(call, args)) is not None:
                return results
            else:
                outputs = whole.run(call, args)
            if update:
                update.verify(outputs)
        except BaseException as error:
            torch.set_grad_enabled(has_gradients)  # The graph has no `finally` where the script had a `with`.
            if modes:
                modes.restore()
            if call:
                may_have_stepped = whole and not isinstance(error, validation.InvalidArgumentError)
                is_untouched = not (has_effects or may_have_stepped)
                call.may_start_over = is_first and is_untouched and not isinstance(error, StrictError)
            raise
        return step.act(update, outputs, args) if update else outputs

    return run


def dynamo_backend(graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """What `torch.compile(backend="hwsel")` calls. A graph that cannot be compiled runs eagerly."""
    try:
        compiled = compile_graph(graph, inputs)
    except Exception as error:
        absorb(error)
        return eager_graphs.eager(graph)
    # Its frame lacks our guard, so it is no part of a call of `hw.compile`'s that may be around it.
    return functools.partial(active_call.during, None, compiled)
