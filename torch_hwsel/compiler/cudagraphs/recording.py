"""Capturing a region's forward, and later its backward. Each graph is checked against the code that it captured."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks

from ... import _torch_private as private
from .. import values
from ..reasons import Cause, Unsupported
from ..runtime import check, recompute
from ..runtime.copies import Copy, without_repeats
from ..state import other_threads, random_state
from ..state.modes import Modes
from .buffers import Incoming, Outgoing, unfilled, view_of
from .capture import AwaitedBackward, Capture, Graph, Pool, Region

_SUBJECT = "its replay disagrees with the code that it captured"


def _fingerprint(region: Region) -> str:
    return state.fingerprint() if (state := random_state.of(region.meta)) else ""


def _graph_inputs(region: Region, args: Sequence[Any]) -> list[Any]:
    """The script's autograd nodes belong to its own stream, so these are all new leaves."""
    inputs = [*args]
    for i in region.meta.inputs.tensors:
        inputs[i] = args[i].detach()
        with unfilled():
            if i in region.meta.inputs.scattered and i in region.copied:
                inputs[i] = torch.empty_like(inputs[i])
            elif i in region.copied:
                inputs[i] = inputs[i].new_empty_strided(args[i].shape, args[i].stride())
        if region.meta.result is not None:
            inputs[i].requires_grad_(args[i].requires_grad)
    return inputs


def _capture_forward(region: Region, args: Sequence[Any], pool: Pool) -> tuple[Capture, Any, list[torch.Tensor]]:
    """Also gives the captured result, and the leaves that it has gradients for."""
    meta, modes, spares = region.meta, Modes.current(), frozenset(pool.holding)
    backups = recompute.Backups(meta, args, () if meta.result is None else meta.inputs.backed_up)
    held: set[int] = set()  # the storages that the backward reads

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        held.add(private.storage_id(tensor))
        return tensor.detach()

    with modes.restored(), pool.memory.capturing(meta.is_random) as launch:
        inputs = _graph_inputs(region, args)
        with saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = [*region.for_capture(*inputs)]
        if Modes.current() != modes or (meta.result is not None and not modes.has_gradients):
            raise Unsupported(Cause.GRAPH_BREAK, "it changes grad mode or autocast")
        joined = backups.joined(inputs)
    storages, views, wanted, result = values.storages(inputs), [], [], None
    sources = {storage: i for i, storage in storages.items()}
    for position, storage in values.storages(outputs).items():
        if storage in sources:
            views.append((position, sources[storage], view_of(inputs[sources[storage]], outputs[position])))
            outputs[position] = None
    if meta.result is not None:
        edges = {i: values.edge(inputs[i]) for i in storages if inputs[i].requires_grad}
        reached = values.reached(result := outputs[meta.result], set(edges.values()))
        for node, _ in reached:
            held.update(map(private.storage_id, private.saved_by_compiled_node(node) or ()))
        wanted = [i for i in edges if edges[i] in reached]
    saved = [i for i in storages if storages[i] in held and i not in meta.inputs.bookkeeping]
    incoming = {i: Incoming(inputs[i]) for i in region.copied}
    forward = Graph(launch, incoming, Outgoing([*outputs, *joined], keeps_aliases=True), spares)
    mutated = {args[i].untyped_storage().data_ptr() for i in meta.inputs.mutated}
    capture = Capture(region, pool, modes, forward, views, backups, region.addresses(args), mutated, wanted, saved)
    return capture, result, [inputs[i] for i in wanted]


def record_forward(region: Region, args: Sequence[Any], pool: Pool) -> Capture:
    meta = region.meta
    with other_threads.held_back_if(meta.is_random):
        # This comes before the capture, whose memory then takes the place of what these runs have used.
        expected, fingerprint = check.expectation(region.function, meta, args), _fingerprint(region)
        capture, result, leaves = _capture_forward(region, args, pool)
        # Those runs had a copy of each input, so none shared its memory with another.
        storages = values.storages(args)
        shared = [i for i in region.copied if [*storages.values()].count(storages[i]) > 1]
        args = [Copy.apply(value.detach()) if i in shared else value for i, value in enumerate(args)]
        with check.undoing_writes(meta.inputs.mutated, args, random_state.of(meta)):
            with torch.no_grad():
                outputs, _ = capture.replay_forward(args)
            if meta.result is not None:
                outputs[meta.result].requires_grad_()
            expected.demand(check.forward_results(meta, args, outputs, meta.inputs.mutated), _SUBJECT)
    if result is not None:
        capture.awaited = AwaitedBackward(result, leaves, expected, fingerprint)
        pool.holding.add(capture.number)
    return capture


def expect_backward(awaited: AwaitedBackward, region: Region, args: Sequence[Any]) -> None:
    """For each call until one runs its backward. That is checked on the inputs of its own call."""
    captured_with, awaited.random_state = awaited.random_state, None
    if captured_with != _fingerprint(region):
        awaited.expected = check.expectation(region.function, region.meta, args)
    awaited.calls += 1


def record_backward(capture: Capture, forward: recompute.Forward, like: torch.Tensor) -> None:
    """For the pending call. The check uses up its saved tensors, so its forward is then replayed again."""
    awaited, capture.awaited, pool, meta = capture.awaited, None, capture.pool, capture.region.meta
    assert awaited
    pool.holding.discard(capture.number)
    with pool.memory.capturing(is_random=False) as launch:
        with unfilled():
            gradient = torch.empty_like(awaited.result)
        gradients: Any = torch.autograd.grad(awaited.result, awaited.leaves, gradient, allow_unused=True)
    graph = Graph(launch, {0: Incoming(gradient)}, Outgoing(gradients, keeps_aliases=False), frozenset(pool.holding))
    expected = awaited.expected
    del awaited, gradient, gradients  # Their memory goes back to the pool.
    pool.evict_all_but(graph.spares)
    found = dict(zip(capture.wanted, graph.replay([check.gradient_for(like)]), strict=True))
    expected.demand(check.gradient_results(meta, found), _SUBJECT)
    del found, expected
    pool.evict_all_but(capture.forward.spares)
    args, changed, old_values = forward.inputs, forward.changed(), forward.old_values()
    with check.undoing_writes({*meta.inputs.mutated, *changed}, args, forward.random):
        for i in {*meta.read_and_mutated, *changed}:
            without_repeats(args[i].data).copy_(without_repeats(old_values[i].detach()))
        capture.replay_forward(args)
    capture.backward = graph
