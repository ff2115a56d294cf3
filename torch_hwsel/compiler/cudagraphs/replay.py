"""One call of a region: replayed from a capture where one fits, and otherwise run partition by partition."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ... import _torch_private as private
from .. import active_call
from ..active_call import ActiveCall
from ..history import REPLAYED
from ..partition.analysis import ALIASED
from ..reasons import NOT_REPLAYED, Cause, Reason, Unsupported
from ..runtime import recompute
from ..runtime.copies import Copy
from ..state import other_threads
from . import head_start, policy, recording
from .capture import Capture, CaptureTable, Region, numbers

_MOST_AWAITING_CALLS = 16  # Each runs the captured code again, for the check of a backward that may not come.
_REALLOCATED = "its weights are freed after the forward, and gathered again elsewhere, as under FSDP"


def call_region(region: Region, *args: Any) -> Sequence[Any]:
    if not (call := active_call.current()):
        return region.function(*args)
    if call.is_captured_whole:
        return region.for_capture(*args)
    if overwritten := region.meta.inputs.overwritten:  # A recomputation needs their present values.
        args = tuple(Copy.apply(value) if i in overwritten else value for i, value in enumerate(args))
    table: CaptureTable = call.captures
    key, seen = region.key(args), table.seen(call.has_buckets)
    entered, call.entered = call.entered, None
    for capture in table.captures.get(key, ()):
        early = head_start.outputs(entered, capture, args) if entered else None
        if (outputs := _replay(capture, args, call, early)) is not None:
            seen[key] = True
            if call.graphs and region.is_whole:
                call.graphs[-1] = functools.partial(_replay_again, capture, args, call.graphs[-1])
            return outputs
    found = policy.capture_if_due(table, region, key, args)
    if isinstance(found, Capture) and (outputs := _replay(found, args, call)) is not None:
        return outputs
    try:
        call.not_replayed = (found if isinstance(found, Reason) else ALIASED)._replace(effect=NOT_REPLAYED)
        results = region.function(*args)
    finally:
        call.not_replayed = None
    # A kernel's first launch may compile, tune or allocate, which no capture allows. So the backward must have run too.
    if not call.compiling:
        seen.setdefault(key, region.meta.result is None)
        if region.meta.result is not None and (node := results[region.meta.result].grad_fn):
            node.register_hook(private.hidden_from_dynamo(lambda *gradients: seen.__setitem__(key, True)))
    return results


def _replay_again(capture: Capture, args: Sequence[Any], otherwise: Callable[[], Any]) -> None:
    """For `Specialization.repeat`, whose caller vouches for the arguments. Their key takes longer than the launch."""
    call = active_call.current()
    assert call
    if _replay(capture, args, call) is None:
        otherwise()


def _replay(
    capture: Capture, args: Sequence[Any], call: ActiveCall, early: list[Any] | None = None
) -> list[Any] | None:
    """The outputs, or None if the capture cannot be replayed now. `early` has those of a head start."""
    region, pool, awaited = capture.region, capture.pool, capture.awaited
    # A copy would not see what the graph writes.
    if capture.mutated and any(args[i].untyped_storage().data_ptr() in capture.mutated for i in region.copied):
        return None
    with pool.lock:
        if not (early or capture.spares_pending_calls()):
            return None
        call.work[REPLAYED, None] += region.meta.ops
        if region.meta.result is None:
            return early or (_forward_without_gradients if torch.is_grad_enabled() else _forward)(capture, args)[0]
        with other_threads.held_back_if(region.meta.is_random):
            if awaited:
                recording.expect_backward(awaited, region, args)
            forward = recompute.Forward(region.function, region.meta, capture.modes, args, call)
            results: list[Any] = []
            _apply(_PendingCall(capture, forward, call.captures), args, results, *[args[i] for i in capture.wanted])
    outputs, backups = results
    forward.keep(args, [args[i] for i in capture.saved], capture.backups, backups)
    if awaited:
        forward.back_up_the_rest()  # for the check of the backward
        if awaited.calls > _MOST_AWAITING_CALLS:
            capture.awaited = None
            pool.holding.discard(capture.number)
            policy.settle(
                call.captures, capture, Unsupported(Cause.NO_BACKWARD, "the script no longer runs its backward")
            )
    return outputs


def _forward(capture: Capture, args: Sequence[Any]) -> tuple[list[Any], list[torch.Tensor]]:
    results, inputs = capture.replay_forward(args), capture.region.meta.inputs
    if inputs.mutated:
        increment_version([args[i] for i in inputs.counted])
    return results


_forward_without_gradients = torch.no_grad()(_forward)


class _PendingCall:
    """What one replayed call keeps for its backward. After the first one, that no longer includes the graphs."""

    def __init__(self, capture: Capture, forward: recompute.Forward, table: CaptureTable) -> None:
        self.capture: Capture | None = capture
        self.number, self._wanted, self._forward, self._table = (
            next(numbers),
            capture.wanted,
            forward,
            weakref.ref(table),
        )

    def backward(self, node: Any, gradient: Any) -> recompute.Gradients:
        try:
            gradients = self._forward.backward(node, gradient, self._wanted, lambda: self._replay(gradient))
        finally:
            self._release()
        if private.backward_keeps_graph():
            self._forward.back_up_the_rest()
        return gradients

    def _replay(self, gradient: torch.Tensor) -> list[Any] | None:
        if not (capture := self.capture):
            return None
        with capture.pool.lock:
            if not self._release():
                return None
            if capture.region.addresses(self._forward.inputs) != capture.addresses:
                self._give_up(capture)
                return None
            if capture.awaited:
                self._record(capture, gradient)
            if not capture.backward:
                return None
            capture.pool.evict_all_but(capture.backward.spares)
            return capture.backward.replay([gradient])

    def _give_up(self, capture: Capture) -> None:
        capture.awaited = None
        capture.pool.holding.discard(capture.number)
        if table := self._table():
            policy.settle(table, capture, Unsupported(Cause.MOVING_WEIGHTS, _REALLOCATED))

    def _record(self, capture: Capture, gradient: torch.Tensor) -> None:
        forward, error = self._forward, None
        if not forward.changed() <= forward.old_values().keys():  # The check could not replay this call's forward.
            return
        forward.drop_unneeded_backups()
        try:
            recording.record_backward(capture, forward, gradient)
        except BaseException as caught:
            error = caught
        if table := self._table():
            policy.settle(table, capture, error)
        if error and not isinstance(error, Exception):  # Ctrl-C
            raise error

    def _release(self) -> bool:
        """Whether the pool still had this call's saved tensors."""
        capture, self.capture = self.capture, None
        if not capture or capture.pool.pending.get(capture.number) != self.number:
            return False
        return capture.pool.pending.pop(capture.number, None) is not None

    @private.hidden_from_dynamo  # A backward inside a compiled function ends here.
    def __del__(self) -> None:
        self._release()


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _PendingCall, args: Sequence[Any], results: list[Any], *wanted: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call, capture = call, call.capture
        assert capture
        results += _forward(capture, args)
        capture.pool.pending[capture.number] = call.number
        return results[0][capture.region.meta.result]

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, gradient: torch.Tensor | None) -> Any:
        with private.without_subclasses():  # Weights may be watched for changes, and this makes none.
            return None, None, None, *ctx.call.backward(ctx, gradient)


# `Function.apply` first looks at each argument for `torch.func`, under which nothing is replayed.
_apply = super(torch.autograd.Function, _Replayed).apply
