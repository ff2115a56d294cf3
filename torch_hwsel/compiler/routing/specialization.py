"""The calls that share compiled code: when they are compiled, compiled again, or sent back to eager mode."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ... import _torch_private as private
from .. import active_call, pipeline, sources, values
from ..active_call import ActiveCall
from ..backends import BACKENDS
from ..cudagraphs.capture import CaptureTable
from ..frontend.tracer import Tracer
from ..history import EAGER, History
from ..reasons import Cause, Reason, absorb, log
from ..runtime import recompute
from . import timing
from .signatures import Shapes, Signature

WARM_UP = 4  # eager calls of a new specialization. The last one compiles, and the others are timed.
PATIENCE = 4  # Each compile multiplies the misses that the next one waits for by this.
LONGEST_WAIT = 12  # calls that a compile waits for one that misses, since a script may switch between states
RETRY = 8  # A verdict of "slower" lasts until there have been this many times as many calls.
SLOWER = Reason(Cause.NO_GAIN, "its compiled steps were slower")
WARMING_UP = Reason(Cause.WARM_UP, "it runs eagerly until it has been timed and compiled")


class Specialization:
    def __init__(
        self, name: str, entry: Callable[..., Any], signature: Signature, shapes: Shapes | None, sizes: str = ""
    ) -> None:
        """`sizes` describes them in the place of the shapes."""
        self.description, self.place = signature.describe(shapes, sizes), sources.place_of_caller()
        self.timing, self.captures = timing.Timing(), CaptureTable()
        self.history = History(f"{name}, {self.description}", self.captures.clear)
        backend = BACKENDS.get(signature.device.type)
        self.tracer = Tracer(entry, shapes is None, backend.prepare if backend else lambda: None)
        self.calls = self.compiles = 0
        self.last_call: ActiveCall | None = None
        self._hits = self._misses = self._fruitless = self._retry_at = self._wait = 0
        self._keeps_changing, self._is_compiling, self._lock = False, False, threading.Lock()
        log.info("%s: a new kind of call", self.history.name)
        if not backend:
            self.history.stay_eager(pipeline.no_compiler(signature.device))

    def runs_eagerly(self) -> bool:
        """Whether the next call will."""
        return bool(self.history.eager_because or self.timing.wants_eager or self.calls < WARM_UP)

    def is_timed(self) -> bool:
        return not (self.history.eager_because or self._keeps_changing or self.timing.is_done())

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], graphs: list[Any] | None = None) -> Any:
        """The list gets what runs each of the call's graphs again, on the same tensors."""
        self.calls += 1
        history = self.history
        if self.calls == self._retry_at and history.eager_because is SLOWER:
            log.info("%s: is timed again", history.name)
            history.eager_because, self.timing, self.last_call = None, timing.Timing(), None
        if not (self.tracer.has_started or self.runs_eagerly()):
            try:
                self.tracer.start()
            except Exception as error:
                history.stay_eager(absorb(error))
        # Another thread does not wait for the compiler.
        if self.runs_eagerly() or self._is_compiling:
            history.add({(EAGER, history.eager_because or WARMING_UP): 1})
            result = self.tracer.entry(model, *args, **kwargs)
            return self._watch_backward(result) if self.calls < WARM_UP else result
        with self._lock:
            call = ActiveCall(not self._is_compiling and self._may_compile(), history, self.captures)
            self.captures.window.append({})
            call.graphs = graphs
            self._is_compiling |= call.may_compile
        try:
            result = self.tracer.call(call, model, args, kwargs)
        finally:
            call.graphs = None
            if call.may_compile:
                self._wait, self._is_compiling = 0 if call.has_traced else self._wait - 1, False
        self.last_call = call
        if call.may_compile and not self._wait:
            self._after_compiling(call)
        history.add(call.work or {(EAGER, history.eager_because): 1})
        self._misses += bool(call.missed)
        self._hits += not (call.missed or call.may_compile)
        return result

    def repeat(self, graph: Callable[[], Any]) -> None:
        """For a caller who knows that the guards still hold, and that the last call did nothing but run this graph."""
        self.calls, call = self.calls + 1, ActiveCall(False, self.history, self.captures)
        active_call.during(call, graph)
        self.history.add(call.work)
        self.last_call = call

    def _may_compile(self) -> bool:
        """A miss is a call for which some frame's guards fail, as after a new hook. That frame runs eagerly."""
        if self._wait:
            return True
        if self._keeps_changing or (self.compiles and self._misses < PATIENCE**self.compiles):
            return False
        self._fruitless = self._fruitless + 1 if self.compiles and not self._hits else 0
        # The second compile makes an input of each number that has changed. A third would do no better.
        self._keeps_changing = self._fruitless == 2
        log.info("%s: %s", self.history.name, "its guards keep failing" if self._keeps_changing else "compiling")
        if not self._keeps_changing:
            self.compiles, self._hits, self._misses, self._wait = self.compiles + 1, 0, 0, LONGEST_WAIT
        return not self._keeps_changing

    def _after_compiling(self, call: ActiveCall) -> None:
        log.info("%s: has spent %.1f s compiling", self.history.name, self.tracer.seconds)
        if (
            call.will_compile
            or any(route != EAGER for route, _ in call.work)
            or any(partition.code for partition in call.compiling)
        ):
            return
        reasons = [partition.reason for partition in call.compiling] + [reason for _, reason in call.work]
        found = (reason for reason in (*reasons, *self.tracer.python.values()) if reason)
        first = next(found, Reason(Cause.NO_GAIN, "it has too few ops"))
        self.history.stay_eager(first._replace(effect="none of it could be compiled"))

    def _watch_backward(self, result: Any) -> Any:
        """A script that takes second derivatives from the start then pays for no compile."""
        reference = weakref.ref(self.history)

        @private.hidden_from_dynamo
        def before_backward(gradients: Any) -> None:
            if torch.is_grad_enabled() and (history := reference()):
                history.stay_eager(recompute.SECOND_DERIVATIVES)

        for tensor in values.tensors_in(result):
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(before_backward)
        return result

    def timed(self, step: timing.Step) -> None:
        """That of the latest call."""
        if self.calls < WARM_UP or self.timing.wants_eager:
            self.timing.add_eager(step)
            if self.timing.compiled_is_slower():
                self.history.stay_eager(SLOWER)
                self._retry_at = self.calls * RETRY
        elif (call := self.last_call) and not call.missed:
            if not any(reason and reason.cause is Cause.WARM_UP for _, reason in call.work):
                self.timing.add_compiled(step)
