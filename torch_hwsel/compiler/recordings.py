"""A span's forward and backward, each captured as a graph, and the calls that replay them.

Graphs share a pool of memory, so each may overwrite what another has saved for its backward. A graph *spares* only the
recordings that held their saved tensors while it was captured. A call is *pending* from its forward until its first
backward. A forward is replayed only if it spares every pending call. A backward that finds its saved tensors gone, as a
second one does, runs the forward again without graphs.

Each graph is checked against the code that it captured, before it serves a call.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import increment_version, saved_tensors_hooks

from .. import _torch_private as private
from . import analysis, check, other_threads, recompute, runs
from .buffers import Incoming, Outgoing, unfilled, view_of, without_repeats
from .comparison import Expectation, Results
from .cuda_graphs import Memory
from .modes import Modes
from .random_state import RandomState
from .runs import Refusal

_MOST_UNCHECKED_CALLS = 16  # Each runs the captured code again, for the check of a backward that may not come.
_numbers = itertools.count()


class Part(NamedTuple):
    """What is recorded. Inputs are known by their positions."""

    function: Callable[..., Sequence[Any]]  # runs it without graphs
    for_capture: Callable[..., Sequence[Any]]  # the same, without reading the generator or hooking a node
    facts: analysis.Facts
    fixed: Sequence[int]  # the tensors that a graph uses where they are: weights, buffers, and all that it writes to
    copied: Sequence[int]  # the other tensors

    def addresses(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple([args[i].data_ptr() for i in self.fixed])


class Pool:
    """Recordings and calls are known here by their numbers."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.lock = memory, threading.RLock()
        self.pending: dict[int, int] = {}  # each recording's call
        self.holding: set[int] = set()  # the recordings whose backward is still to be captured


class _Backward(NamedTuple):
    replay: Callable[[], None]
    gradient: Incoming
    gradients: Outgoing
    spares: frozenset[int]


class Recording:
    """After its backward's capture it calls `captured(self, error)`, where the error is None if all went well."""

    def __init__(self, part: Part, args: Sequence[Any], pool: Pool, captured: "weakref.WeakMethod[Any]") -> None:
        self.part, self.pool, self.number, self._captured = part, pool, next(_numbers), captured
        self.modes, self._spares = Modes.current(), frozenset(pool.holding)
        self.wanted: list[int] = []  # the inputs that get gradients
        self.saved: list[int] = []  # those that the backward reads
        self._written = {args[i].untyped_storage().data_ptr() for i in part.facts.written}
        self._changed = [i for i in part.facts.written if i not in part.facts.statistics]
        # The captured result and leaves. The autograd graph between them holds the saved tensors.
        self._tape: tuple[torch.Tensor, list[torch.Tensor]] | None = None
        self._backward: _Backward | None = None
        self._unchecked_calls = 0
        self._backups = recompute.Backups(part.facts, args, () if part.facts.result is None else part.facts.backed_up)
        self._views: list[tuple[int, int, Callable[..., Any]]] = []  # the outputs that are inputs, or views of them
        with other_threads.held_back_if(part.facts.is_random):
            # Before the capture, whose memory then takes the place of what these runs have used.
            self._expected: Expectation | None = check.expectation(part.function, part.facts, args)
            self._expected_for: str | None = self._random_state()  # None once the next call is no longer this one
            with self.modes.restored():
                replay, (self._inputs, self._outputs) = pool.memory.capture(lambda: self._record(args))
            self._forward = pool.memory.in_turn(replay) if part.facts.is_random else replay
            self._check_forward(args)
        if self._tape:
            pool.holding.add(self.number)
        else:
            self._expected = None

    def _random_state(self) -> str:
        return RandomState(self.part.facts.devices).fingerprint() if self.part.facts.is_random else ""

    def _check(self, results: Results) -> None:
        assert self._expected
        found = self._expected.summary(results)
        if difference := self._expected.mismatch(found) or self._expected.excess(found):
            raise Refusal(f"its replay disagrees with the code that it captured: {difference}")

    def _check_forward(self, args: Sequence[Any]) -> None:
        facts = self.part.facts
        with check.undoing_writes(facts.written, args, RandomState(facts.devices) if facts.is_random else None):
            with torch.no_grad():
                outputs, _ = self._without_backups(self._replay_forward(args))
            if facts.result is not None:
                outputs[facts.result].requires_grad_()
            self._check(check.forward_results(facts, args, outputs, facts.written))

    def _check_backward(self, forward: recompute.Forward, like: torch.Tensor) -> None:
        """That uses up the saved tensors, so it then replays the pending call's forward again."""
        facts, args = self.part.facts, forward.inputs
        gradients = self._replay_backward(check.gradient_for(like))
        self._check(check.gradient_results(facts, dict(zip(self.wanted, gradients, strict=True))))
        self._expected = None
        del gradients
        self._evict_all_but(self._spares)
        changed, old_values = forward.changed(), forward.old_values()
        with check.undoing_writes({*facts.written, *changed}, args, forward.random):
            for i in {*facts.read_and_written, *changed}:
                without_repeats(args[i].data).copy_(without_repeats(old_values[i].detach()))
            self._replay_forward(args)

    def _record(self, args: Sequence[Any]) -> tuple[dict[int, Incoming], Outgoing]:
        part, facts, inputs = self.part, self.part.facts, [*args]
        for i in facts.tensors:  # The script's autograd nodes belong to its own stream, so these are all new leaves.
            inputs[i] = args[i].detach()
            with unfilled():
                if i in facts.scattered and i in part.copied:
                    inputs[i] = torch.empty_like(inputs[i])
                elif i in part.copied:
                    inputs[i] = inputs[i].new_empty_strided(args[i].shape, args[i].stride())
            if facts.result is not None:
                inputs[i].requires_grad_(args[i].requires_grad)
        saved: set[int] = set()

        def pack(tensor: torch.Tensor) -> torch.Tensor:
            saved.add(private.storage_id(tensor))
            return tensor.detach()

        with saved_tensors_hooks(pack, lambda tensor: tensor):
            outputs = part.for_capture(*inputs)
        storages = {i: private.storage_id(inputs[i]) for i in facts.tensors}
        if Modes.current() != self.modes or (facts.result is not None and not self.modes.has_gradients):
            raise Refusal("it changes grad mode or autocast")
        joined = self._backups.joined(inputs)  # They follow the outputs, and are copied out with those.
        outputs, sources = [*outputs], {storage: i for i, storage in storages.items()}
        for position, output in enumerate(outputs):
            if isinstance(output, torch.Tensor) and private.storage_id(output) in sources:
                i = sources[private.storage_id(output)]
                self._views.append((position, i, view_of(inputs[i], output)))
                outputs[position] = None
        if facts.result is not None:
            edges = {i: analysis.edge(inputs[i]) for i in facts.tensors if inputs[i].requires_grad}
            reached = analysis.reached(outputs[facts.result], set(edges.values()))
            for node, _ in reached:
                saved.update(map(private.storage_id, private.saved_by_compiled_node(node) or ()))
            self.wanted = [i for i in edges if edges[i] in reached]
            self.saved = [i for i in storages if storages[i] in saved and i not in facts.bookkeeping]
            self._tape = outputs[facts.result], [inputs[i] for i in self.wanted]
        return {i: Incoming(inputs[i]) for i in part.copied}, Outgoing([*outputs, *joined], keeps_aliases=True)

    def call(self, args: Sequence[Any], run: runs.Run) -> Sequence[Any] | None:
        """The outputs, or None if it cannot be replayed now."""
        expected_for, self._expected_for = self._expected_for, None
        if self._written and any(args[i].untyped_storage().data_ptr() in self._written for i in self._inputs):
            return None  # A copy would not see what the graph writes.
        with self.pool.lock:
            if not self.pool.pending.keys() <= self._spares:
                return None
            if self.part.facts.result is None:
                with torch.no_grad():
                    return self.forward(args)
            outputs: list[Any] = []
            with other_threads.held_back_if(self.part.facts.is_random):
                if self._expected and expected_for != self._random_state():  # The captured call had no backward.
                    self._expected = check.expectation(self.part.function, self.part.facts, args)
                forward = recompute.Forward(self.part.function, self.part.facts, self.modes, args, run)
                _apply(_Call(self, forward), args, outputs, *[args[i] for i in self.wanted])
        outputs, joined = self._without_backups(outputs)
        forward.keep(args, [args[i] for i in self.saved], self._backups, joined)
        if self._expected:
            forward.back_up_the_rest()  # for the check of the backward
            self._unchecked_calls += 1
            if self._unchecked_calls > _MOST_UNCHECKED_CALLS:
                self._end_capture(Refusal("the script no longer runs its backward"))
        return outputs

    def _without_backups(self, results: list[Any]) -> tuple[list[Any], list[Any]]:
        count = len(results) - len(self._backups.batches)
        return results[:count], results[count:]

    def forward(self, args: Sequence[Any]) -> list[Any]:
        outputs = self._replay_forward(args)
        if self._changed:
            increment_version([args[i] for i in self._changed])
        return outputs

    def _replay_forward(self, args: Sequence[Any]) -> list[Any]:
        for i, incoming in self._inputs.items():
            incoming.fill(args[i])
        self._forward()
        outputs = self._outputs.copies()
        for position, i, view in self._views:
            outputs[position] = view(args[i])
        return outputs

    def backward(self, gradient: torch.Tensor, forward: recompute.Forward) -> list[Any] | None:
        """Of the pending call. It gives None if the backward cannot be replayed."""
        if self._expected:
            if not forward.changed() <= forward.old_values().keys():  # The check could not replay this call's forward.
                return None
            forward.drop_unneeded_backups()
            self._prepare_backward(forward, gradient)
        return self._replay_backward(gradient) if self._backward else None

    def _replay_backward(self, gradient: torch.Tensor) -> list[Any]:
        assert self._backward
        replay, incoming, outgoing, spares = self._backward
        self._evict_all_but(spares)
        incoming.fill(gradient)
        replay()
        return outgoing.copies()

    def _evict_all_but(self, spares: frozenset[int]) -> None:
        for number in self.pool.pending.keys() - spares:
            self.pool.pending.pop(number, None)

    def _prepare_backward(self, forward: recompute.Forward, like: torch.Tensor) -> None:
        def record() -> tuple[Incoming, Outgoing]:
            assert self._tape
            (result, leaves), self._tape = self._tape, None
            with unfilled():
                gradient = torch.empty_like(result)
            gradients = torch.autograd.grad(result, leaves, gradient, allow_unused=True)
            return Incoming(gradient), Outgoing(gradients, keeps_aliases=False)

        self.pool.holding.discard(self.number)
        error: BaseException | None = None
        try:
            replay, (gradient, gradients) = self.pool.memory.capture(record)
            self._backward = _Backward(replay, gradient, gradients, frozenset(self.pool.holding))
            self._check_backward(forward, like)
        except BaseException as caught:
            error = caught
        self._end_capture(error)
        if error and not isinstance(error, Exception):  # Ctrl-C
            raise error

    def _end_capture(self, error: BaseException | None) -> None:
        if error:
            self.pool.holding.discard(self.number)
            self._tape = self._backward = self._expected = None
        if captured := self._captured():
            captured(self, error)


class _Call:
    """What one replayed call keeps for its backward. After the first one, that no longer includes the graphs."""

    def __init__(self, recording: Recording, forward: recompute.Forward) -> None:
        self._recording: Recording | None = recording
        self._wanted, self._number, self._forward = recording.wanted, next(_numbers), forward

    def forward(self, args: Sequence[Any], outputs: list[Any]) -> Any:
        recording = self._recording
        assert recording
        outputs += recording.forward(args)
        recording.pool.pending[recording.number] = self._number
        return outputs[recording.part.facts.result or 0]

    def backward(self, node: Any, gradient: Any) -> recompute.Gradients:
        try:
            gradients = self._forward.backward(node, gradient, self._wanted, lambda: self._replay(gradient))
        finally:
            self._release()
        if private.backward_keeps_graph():
            self._forward.back_up_the_rest()
        return gradients

    def _replay(self, gradient: torch.Tensor) -> list[Any] | None:
        if not (recording := self._recording):
            return None
        with recording.pool.lock:
            return recording.backward(gradient, self._forward) if self._release() else None

    def _release(self) -> bool:
        """Whether the pool still had this call's saved tensors."""
        recording, self._recording = self._recording, None
        if not recording or recording.pool.pending.get(recording.number) != self._number:
            return False
        return recording.pool.pending.pop(recording.number, None) is not None

    def __del__(self) -> None:
        self._release()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, args: Sequence[Any], outputs: list[Any], *wanted: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call = call
        return call.forward(args, outputs)

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        return None, None, None, *ctx.call.backward(ctx, gradient)


# `Function.apply` first looks at each argument for `torch.func`, under which nothing is replayed.
_apply = super(torch.autograd.Function, _Replayed).apply
