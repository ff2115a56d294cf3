"""Which calls are compiled, and when. Only counts move a call up, so two runs of a script compile at the same steps."""

import collections
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch_private as private
from . import calls, check, frames, replays, runs, targets, timing
from .calls import Family, Shapes

WINDOW = 12  # Shapes are judged by a family's latest calls.
COMMON = 3  # Shapes that come this often in the window become a kind of their own.
VARIED = 6  # This many calls in the window with no kind become one kind, which is compiled for any size.
WARM_UP = 4  # eager calls of a new kind. The last one compiles, and the others are timed.
PATIENCE = 4  # Each compile multiplies the misses that the next one waits for by this.
MOST_SHAPES = 4  # kinds of their own, in a family
MOST_FAMILIES = 64
RECAPTURE = 100  # the fewest calls between two times that a model's graphs make room for an eager step

ROUTERS: "weakref.WeakValueDictionary[int, Router]" = weakref.WeakValueDictionary()


class Kind:
    """Calls that share compiled code."""

    def __init__(self, family: Family, shapes: Shapes | None, entry: Callable[..., Any]) -> None:
        self.description = family.describe(shapes)
        self.tracer = frames.Tracer(entry, shapes is None, functools.partial(targets.prepare, family.device.type))
        self.calls = 0
        self.eager_because = targets.unsupported(family.device.type)
        self.last_run: runs.Run | None = None
        self.timing, self.replays = timing.Timing(), replays.Replays()
        self.keeps_changing = False
        self._compiles = self._hits = self._misses = self._fruitless = 0
        self._is_compiling, self._lock = False, threading.Lock()
        self._stay_eager: runs.StayEager = weakref.WeakMethod(self.stay_eager)

    def runs_eagerly(self) -> bool:
        """Whether the next call will."""
        return bool(self.eager_because or self.timing.wants_eager or self.calls < WARM_UP)

    def is_timed(self) -> bool:
        return not (self.eager_because or self.keeps_changing or self.timing.is_done())

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        # Another thread does not wait for the compiler.
        if self.eager_because or self.timing.wants_eager or self._is_compiling:
            return self.tracer.entry(model, *args, **kwargs)
        if self.calls < WARM_UP:
            return self._watch_backward(self.tracer.entry(model, *args, **kwargs))
        with self._lock:
            run = runs.Run(not self._is_compiling and self._may_compile(), self._stay_eager, self.replays.call)
            self.replays.begin_call()
            if run.may_compile:
                self._is_compiling = True
        try:
            result = self.tracer.call(run, model, args, kwargs)
        finally:
            if run.may_compile:
                self._is_compiling = False
        self.last_run = run
        if run.may_compile and not (run.routes or run.has_new_code):
            self.stay_eager("none of it could be compiled")
        self._misses += bool(run.missed)
        self._hits += not (run.missed or run.may_compile)
        return result

    def _may_compile(self) -> bool:
        """A miss is a call for which some frame's guards fail, as after a new hook. That frame runs eagerly."""
        if self.keeps_changing or (self._compiles and self._misses < PATIENCE**self._compiles):
            return False
        self._fruitless = self._fruitless + 1 if self._compiles and not self._hits else 0
        # The second compile makes an input of each number that has changed. A third would do no better.
        self.keeps_changing = self._fruitless == 2
        if not self.keeps_changing:
            self._compiles, self._hits, self._misses = self._compiles + 1, 0, 0
        return not self.keeps_changing

    def stay_eager(self, reason: str) -> None:
        self.eager_because = self.eager_because or reason
        self.replays.clear()

    def _watch_backward(self, result: Any) -> Any:
        """A script that takes second derivatives from the start then pays for no compile."""
        stay_eager = self._stay_eager

        @private.hidden_from_dynamo
        def before_backward(gradients: Any) -> None:
            if torch.is_grad_enabled() and (method := stay_eager()):
                method(runs.SECOND_DERIVATIVES)

        for value in private.leaves(result):
            if isinstance(value, torch.Tensor) and value.grad_fn:
                value.grad_fn.register_prehook(before_backward)
        return result

    def timed(self, step: timing.Step) -> None:
        """That of the latest call."""
        if self.calls < WARM_UP or self.timing.wants_eager:
            self.timing.add_eager(step)
            if self.timing.compiled_is_slower():
                self.stay_eager("its compiled steps were slower")
        elif self.last_run and not (self.last_run.missed or self.last_run.unfinished):
            self.timing.add_compiled(step)


class _Kinds:
    """Those of one family. The key None stands for varying shapes."""

    def __init__(self, family: Family, entry: Callable[..., Any]) -> None:
        self._family, self._entry = family, entry
        self.by_shapes: dict[Shapes | None, Kind] = {}
        self._window: collections.deque[Shapes] = collections.deque(maxlen=WINDOW)

    def find(self, shapes: Shapes) -> Kind | None:
        self._window.append(shapes)
        kinds = self.by_shapes
        if shapes not in kinds:
            has_room = len(kinds.keys() - {None}) < MOST_SHAPES
            if has_room and self._window.count(shapes) >= (WINDOW if None in kinds else COMMON):
                kinds[shapes] = Kind(self._family, shapes, self._entry)
            elif None not in kinds and sum(each not in kinds for each in self._window) >= VARIED:
                kinds[None] = Kind(self._family, None, self._entry)
        return kinds.get(shapes) or kinds.get(None)


class Router:
    """One model's kinds of call. `entry(model, *args, **kwargs)` makes a call eagerly."""

    def __init__(self, name: str, entry: Callable[..., Any]) -> None:
        self.name, self._entry = name, entry
        self._families: dict[Family, _Kinds] = {}
        self.eager_calls: collections.Counter[str] = collections.Counter()  # those that no kind counts, by reason
        self._step: tuple[Kind, torch.device, float, int, int] | None = None  # the one that is being timed
        self._calls = self._keeps_graphs_until = 0
        self._lock = threading.Lock()
        ROUTERS[id(self)] = self

    def kinds(self) -> list[Kind]:
        return [kind for kinds in [*self._families.values()] for kind in [*kinds.by_shapes.values()]]

    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if runs.current():  # This is part of a compiled call, whose Dynamo sees it.
            return self._entry(model, *args, **kwargs)
        return self._route(model, args, kwargs)

    @private.hidden_from_dynamo
    def _route(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kind = self._find(model, args, kwargs)
        if isinstance(kind, Kind):
            return kind.call(model, args, kwargs)
        self.eager_calls[kind] += 1
        return self._entry(model, *args, **kwargs)

    def _find(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Kind | str:
        """The call's kind, or why it runs eagerly. It also ends one step's timing, and starts the next."""
        step, self._step = self._step, None
        if reason := calls.watcher():
            return reason
        runs.note_thread()
        if private.has_global_module_hooks():
            return "a hook is registered on all modules"
        if step:
            timed, device, start, size, stalls = step
            if stalls == _stalls():
                timed.timed(timing.Step(timing.now(device) - start, size))
        family, shapes = calls.classify(model, args, kwargs)
        with self._lock:
            if family not in self._families:
                if len(self._families) == MOST_FAMILIES:
                    return f"the model has been called in more than {MOST_FAMILIES} ways"
                self._families[family] = _Kinds(family, self._entry)
            kind = self._families[family].find(shapes)
        self._calls += 1
        if (not kind or kind.runs_eagerly()) and family.has_gradients and self._calls >= self._keeps_graphs_until:
            if replays.make_room([each.replays for each in self.kinds()]):
                self._keeps_graphs_until = self._calls + RECAPTURE
        if kind and kind.is_timed():
            self._step = kind, family.device, timing.now(family.device), sum(map(math.prod, shapes)), _stalls()
        return kind or "its shapes were new or rare"


def _stalls() -> int:
    """A step in which this changes says nothing of later ones."""
    return frames.compiles + replays.captures + check.count
