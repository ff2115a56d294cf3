"""Dynamo, held to its specialization's decisions. It compiles only when allowed to, and its errors never escape.

Dynamo compiles a frame before any of it has run. So a frame that fails to compile can still run as plain Python, and
nothing happens twice.
"""

import builtins
import collections
import inspect
import itertools
import os
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention.flex_attention

from ... import _torch_private as private
from .. import active_call, pipeline
from ..active_call import ActiveCall
from ..cudagraphs import head_start
from ..reasons import Cause, Reason, absorb
from ..skipping import lazy, weights
from ..state import compiling
from ..state.fallback import fallback_reason
from ..updates import markers, validation
from . import eager_ops, explanations, graph_breaks, guards

_MOST_IN_A_CALL = 16  # compiles of one function, such as a layer's `forward` that has a graph break
# They write to weights or gradients in place, which no partition may.
_OPTIMIZERS = os.path.dirname(torch.optim.__file__), torch.nn.utils.clip_grad.__file__
_OPTIMIZER = Reason(Cause.OPTIMIZER, "it is part of an optimizer's step")
# `torch.cond` and its like call torch.compile themselves, which does nothing where Dynamo traces the call.
_HIGHER_ORDER = (os.path.join(torch.__path__[0], "_higher_order_ops"), torch.nn.attention.flex_attention.__file__)
_COMPILES_ITSELF = Reason(Cause.GRAPH_BREAK, "it is a higher-order op, which torch compiles by itself")
_FAILED = object()

compiles = censuses = 0  # in the whole process
_numbers = itertools.count()


class _Frame:
    """A function's compiled code. Dynamo would keep it for ever, so it goes with the last tracer that has used it."""

    def __init__(self, original: types.CodeType, is_entry: bool, release: Callable[[], None]) -> None:
        self.original, self.is_entry = original, is_entry
        self.compiled: private.CompiledFrame | None = None
        self.graph_break: Reason | None = None
        weakref.finalize(self, release).atexit = False


def _entering(
    frame: "weakref.ref[_Frame]", first: Callable[[], bool], second: Callable[[], bool]
) -> Callable[[dict[str, Any]], bool]:
    """Our guard on a frame, which runs before Dynamo's own on its variables."""

    def holds(variables: dict[str, Any]) -> bool:
        if not (alive := frame()):
            return False
        if not (call := active_call.current()):
            return first() and second()
        try:
            call.entered = head_start.enter(call.captures, alive, variables)
            if not (first() and second()):
                return False
        except KeyboardInterrupt:  # Dynamo takes any error for a guard that fails.
            call.is_interrupted = True
            raise
        call.frames.append(alive)
        return True

    return holds


class Tracer:
    """Runs one specialization's calls under Dynamo."""

    def __init__(self, entry: Callable[..., Any], is_dynamic: bool, prepare: Callable[[], None]) -> None:
        self.entry, self._is_dynamic, self._prepare = entry, is_dynamic, prepare
        self.seconds = 0.0  # spent compiling
        # The functions that run as plain Python, wholly or in part, by their code's id. Dynamo's may be unhashable.
        self.python: dict[int, Reason] = {}
        self._refused: set[types.CodeType] = set()  # those that are not to be traced again
        self._compiled_in_call: collections.Counter[types.CodeType] = collections.Counter()
        self._traced: Callable[..., Any] | None = None
        # Dynamo keeps compiled code, and the sizes that it has seen, by function. So each tracer gets its own.
        self._entry_code = entry.__code__.replace(co_name=f"specialization_{next(_numbers)}")
        # Compiled code finds its graphs among the globals, so threads that start it at once must share those.
        self._own_entry = types.FunctionType(self._entry_code, {"__name__": __name__, "__builtins__": builtins})
        self._frames: set[_Frame] = set()
        self._misses = explanations.Misses()
        self._census = eager_ops.Census()
        self._will_compile = False  # in its next call, which a census would slow

    @property
    def has_started(self) -> bool:
        return self._traced is not None

    def start(self) -> None:
        self._traced = private.with_dynamo(self._own_entry, pipeline.compile_graph, self._on_miss)

    def call(self, call: ActiveCall, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        global censuses
        if call.may_compile:
            self._compiled_in_call.clear()
            name = getattr(model, "__name__", type(model).__name__)
            with compiling.shown(name):
                result = self._call(call, model, args, kwargs)
        elif self._census.is_due(self.python) and not self._will_compile:
            censuses += 1
            with self._census.counting(self.python):
                result = self._call(call, model, args, kwargs)
        else:
            result = self._call(call, model, args, kwargs)
        self._census.add_to(call)
        self._will_compile = call.will_compile
        return result

    def _call(self, call: ActiveCall, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._traced
        try:
            result = active_call.during(call, self._traced, model, *args, **kwargs)
        except Exception:
            if not call.may_start_over:
                raise
            result = _FAILED
        finally:
            call.entered = None
            self._adopt(call.frames)
            self.python |= call.python
            self.seconds += call.seconds_checking
        if call.is_interrupted:
            raise KeyboardInterrupt
        if result is _FAILED:
            # Dynamo puts off Python's side effects until after the graph. Eager mode has those before the error.
            return self.entry(model, *args, **kwargs)
        for partition in call.compiling:  # A call that raises leaves the waiting to the next one.
            start = time.perf_counter()
            partition.wait_for_kernels()
            self.seconds += time.perf_counter() - start
        return result

    def _adopt(self, frames: list[_Frame]) -> None:
        """Another tracer may have compiled them."""
        if not self._frames.issuperset(frames):
            self._frames.update(frames)
            self.python |= {
                id(each.compiled.code): each.graph_break for each in frames if each.compiled and each.graph_break
            }

    def _leave_to_python(self, code: types.CodeType, reason: Reason, with_callees: bool) -> Any:
        if id(code) not in self.python:
            self.python[id(code)] = explanations.about(code, code is self._entry_code, reason, "runs as Python")
        return private.uncompiled_frame(with_callees)

    def _on_miss(self, frame: Any, convert: Callable[[], Any]) -> Any:
        global compiles
        call, code = active_call.current(), frame.f_code
        assert call
        call.entered = None
        if reason := fallback_reason():
            return self._leave_to_python(code, reason, with_callees=True)
        if code in self._refused:
            return private.uncompiled_frame(with_callees=False)
        if code.co_filename.startswith(_OPTIMIZERS):
            # Meeting each of its helpers would take longer than the step. But a closure calls the model.
            given = private.leaves([frame.f_locals.get(name) for name in ("args", "kwargs", "closure")])
            return self._leave_to_python(code, _OPTIMIZER, with_callees=not any(map(callable, given)))
        if code.co_filename.startswith(_HIGHER_ORDER):
            return self._leave_to_python(code, _COMPILES_ITSELF, with_callees=True)
        # Dynamo cannot trace a tensor that has no memory.
        if weights.are_watched() and any(map(lazy.is_among, frame.f_locals.values())):
            return private.uncompiled_frame(with_callees=False)
        if not call.may_compile:
            versions = (each.compiled for each in [*self._frames] if each.original is code and each.compiled)
            call.missed = call.missed or explanations.about(
                code, code is self._entry_code, self._misses.explain(frame, versions), "ran eagerly"
            )
            return private.uncompiled_frame(with_callees=True)
        compiles, call.has_traced = compiles + 1, True
        self._misses.forget()
        self._compiled_in_call[code] += 1
        if self._compiled_in_call[code] > _MOST_IN_A_CALL:
            return self._refuse(
                code, Reason(Cause.GRAPH_BREAK, f"one call needed over {_MOST_IN_A_CALL} versions of it")
            )
        start = time.perf_counter()
        try:
            return self._compile(call, code, convert)
        except Exception as error:
            return self._refuse(code, absorb(error))
        finally:
            self.seconds += time.perf_counter() - start

    def _refuse(self, code: types.CodeType, reason: Reason) -> Any:
        """The functions that it calls get their own turn."""
        self._refused.add(code)
        return self._leave_to_python(code, reason, with_callees=False)

    def _compile(self, call: ActiveCall, code: types.CodeType, convert: Callable[[], Any]) -> Any:
        """`convert()`, which has Dynamo compile a frame, with our rules and our guard added."""
        inlined: list[private.InlinedCall] = []
        tensor_methods: set[str] = set()
        missed: list[tuple[types.CodeType, int]] = []
        observer = graph_breaks.Observer()
        with (
            compiling.alone(),
            private.dynamo_settings(self._is_dynamic),
            private.without_redundant_guards(),
            private.leaving_to_python(),
            private.noting_calls(inlined, tensor_methods),
            private.noting_missed_lookups(missed),
            private.deferring_updates(markers.Rules(observer.reads.conditions)),
            private.deferring_validation(validation.expect),
            private.observing(observer),
            private.tracing_more(observer),
            private.collecting_what_dynamo_keeps() as release,
        ):
            self._prepare()
            frame = _Frame(code, code is self._entry_code, release)
            converted = convert()
        guards.check_lookups(missed)
        frame.compiled = private.CompiledFrame.of(converted)
        frame.graph_break = explanations.of_graph_break(observer.breaks[0]) if observer.breaks else None
        for each in observer.in_vain if frame.graph_break else ():
            self._refuse(each, frame.graph_break)  # type: ignore[arg-type]
        if frame.compiled:
            conditions = guards.for_calls(inlined, tensor_methods), observer.reads.guard()
            frame.compiled.add_guard(_entering(weakref.ref(frame), *conditions), explanations.OURS)
        # Dynamo cannot go on after a break in a loop. A generator is never compiled alone, and counts for its caller.
        elif frame.graph_break and not code.co_flags & inspect.CO_GENERATOR:
            self.python[id(code)] = frame.graph_break
        call.frames.append(frame)
        return converted
