"""Dynamo, held to the router's decisions. It compiles a frame only when allowed to, and its errors never escape.

Dynamo compiles a frame before any of it has run. So a frame that fails to compile can still run as plain Python, and
nothing happens twice.
"""

import builtins
import collections
import contextlib
import itertools
import os
import threading
import time
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import tqdm

from .. import _torch_private as private
from . import calls, graphs, guards, misreads, other_threads, runs, sources

_MOST_IN_A_CALL = 16  # compiles of one function, such as a layer's `forward` that has a graph break
_OPTIMIZERS = os.path.dirname(torch.optim.__file__)  # They write to weights in place, which no segment may.
_FAILED = object()
_QUIET = 2.0  # seconds of compiling before a terminal shows it
_SETTINGS = {
    # Dynamo leaves out these guards for speed, and then misses a new hook or an unfrozen parameter.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,  # In torch 2.11 a list counts as a constant.
    "use_recursive_dict_tags_for_guards": False,
    "trace_numpy": False,  # Traced, it draws other random numbers.
    "rewrite_assert_with_torch_assert": False,  # It would raise another error, and on a GPU end the process.
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "optimize_ddp": False,  # Our own cuts let DDP reduce one block's gradients during the next one's backward.
    "invalidate_compile_context_weakrefs": True,  # `swap_tensors` refuses a weight that has a weak reference.
    "suppress_errors": False,
    "record_runtime_overhead": False,  # It marks each call for a profiler, even when none is running.
    # The router bounds compiles. Dynamo's own count is shared by all instances of a class, dead ones too.
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
}
# Sizes and numbers are constants until a recompile finds that they have changed.
_STATIC = {
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "specialize_float": False,
    "allow_unspec_int_on_nn_module": True,
}
_DYNAMIC = {"assume_static_by_default": False, "specialize_float": True, "allow_unspec_int_on_nn_module": False}

compiles = 0  # of frames, in the whole process
_numbers = itertools.count()
_lock = threading.RLock()  # Settings are the whole process's, so one thread at a time changes them and puts them back.


class _Frame:
    """A function's compiled code. Dynamo would keep it for ever, so it goes with the last kind that has used it."""

    def __init__(self, is_entry: bool, release: Callable[[], None]) -> None:
        self.is_entry = is_entry
        weakref.finalize(self, release).atexit = False


def _entering(
    frame: "weakref.ref[_Frame]", first: Callable[[], bool], second: Callable[[], bool]
) -> Callable[[], bool]:
    """The last of a frame's guards."""

    def holds() -> bool:
        if not ((alive := frame()) and first() and second()):
            return False
        if run := runs.current():
            run.frames.append(alive)
        return True

    return holds


class Tracer:
    """Runs one kind of call under Dynamo."""

    def __init__(self, entry: Callable[..., Any], is_dynamic: bool, prepare: Callable[[], None]) -> None:
        self.entry, self._prepare = entry, prepare
        self.seconds = 0.0  # spent compiling
        self.refused: dict[types.CodeType, str] = {}  # functions that run as plain Python, and why
        self.graph_breaks: dict[str, str] = {}  # their causes, by place
        self._settings = _SETTINGS | (_DYNAMIC if is_dynamic else _STATIC)
        self._compiled_in_call: collections.Counter[types.CodeType] = collections.Counter()
        self._traced: Callable[..., Any] | None = None
        self._entry_code: types.CodeType | None = None
        self._frames: set[_Frame] = set()

    def call(self, run: runs.Run, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._traced is None:
            # Dynamo keeps compiled code, and the sizes that it has seen, by function. So each kind gets its own.
            code = self._entry_code = self.entry.__code__.replace(co_name=f"kind_{next(_numbers)}")
            own = types.FunctionType(code, {"__name__": __name__, "__builtins__": builtins})
            self._traced = private.with_dynamo(own, graphs.compile_graph, self._on_miss)
        if not run.may_compile:
            return self._call(run, model, args, kwargs)
        self._compiled_in_call.clear()
        name = getattr(model, "__name__", type(model).__name__)
        with other_threads.starting_our_own(), _progress(f"hwsel is compiling {name}"):
            return self._call(run, model, args, kwargs)

    def _call(self, run: runs.Run, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._traced
        try:
            result = runs.during(run, self._traced, model, args, kwargs)
        except Exception:
            if not run.may_start_over:
                raise
            result = _FAILED
        finally:
            self._frames.update(run.frames)
            self.seconds += run.seconds_checking
        if result is _FAILED:
            # Dynamo puts off Python's side effects until after the graph. Eager mode has those before the error.
            return self.entry(model, *args, **kwargs)
        for finish in run.unfinished:  # A call that raises leaves the waiting to the next one.
            start = time.perf_counter()
            finish(run)
            self.seconds += time.perf_counter() - start
        return result

    def _on_miss(self, code: types.CodeType, convert: Callable[[], Any]) -> Any:
        global compiles
        run = runs.current()
        assert run
        if calls.watcher():
            return private.uncompiled_frame(with_callees=True)
        if code in self.refused or code.co_filename.startswith(_OPTIMIZERS):
            return private.uncompiled_frame(with_callees=False)
        if not run.may_compile:
            run.missed = code
            return private.uncompiled_frame(with_callees=True)
        compiles += 1
        self._compiled_in_call[code] += 1
        if self._compiled_in_call[code] == _MOST_IN_A_CALL:
            self.refused[code] = f"one call needed more than {_MOST_IN_A_CALL} versions of it"
        return self._compile(code, convert)

    def _compile(self, code: types.CodeType, convert: Callable[[], Any]) -> Any:
        start = time.perf_counter()
        breaks: list[Any] = []
        try:
            with (
                _lock,
                runs.without_collector(),  # It would search the compiler's many objects over and over.
                private.dynamo_settings(**self._settings),
                private.leaving_to_python(),
                private.noting_graph_breaks(breaks),
                warnings.catch_warnings(),
            ):
                warnings.simplefilter("ignore")
                self._prepare()
                return self._guarded(code, convert)
        except Exception as error:
            self.refused[code] = runs.explain(getattr(error, "inner_exception", error))
            return private.uncompiled_frame(with_callees=False)  # The functions that it calls get their own turn.
        finally:
            self.seconds += time.perf_counter() - start
            for cause in breaks[:1]:
                place = sources.place((frame.filename, frame.lineno) for frame in cause.real_stack or ())
                self.graph_breaks.setdefault(place, str(cause).strip().splitlines()[0])

    def _guarded(self, code: types.CodeType, convert: Callable[[], Any]) -> Any:
        """`convert()`, which has Dynamo compile a frame, with our rules and our guard added."""
        inlined: list[private.InlinedCall] = []
        tensor_methods: set[str] = set()
        missed: list[tuple[types.CodeType, int]] = []
        observer = misreads.Observer()
        with (
            private.noting_calls(inlined, tensor_methods),
            private.noting_missed_lookups(missed),
            private.observing(observer),
            private.collecting_what_dynamo_keeps() as release,
        ):
            frame = _Frame(code is self._entry_code, release)
            converted = convert()
        guards.check_lookups(missed)
        conditions = guards.for_calls(inlined, tensor_methods), observer.reads.guard()
        private.add_guard(converted, _entering(weakref.ref(frame), *conditions))
        self._frames.add(frame)
        if run := runs.current():
            run.frames.append(frame)
        return converted


@contextlib.contextmanager
def _progress(text: str) -> Iterator[None]:
    done = threading.Event()

    def show() -> None:
        with tqdm.tqdm(desc=text, bar_format="{desc}: {elapsed}", delay=_QUIET, leave=False, disable=None) as line:
            while not done.wait(0.5):
                line.update()

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
