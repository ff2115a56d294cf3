"""Finds each call's specialization. Only counts create one, so two runs of a script compile at the same steps."""

import collections
import functools
import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from .. import active_call, sources
from ..cudagraphs import policy
from ..frontend import tracer
from ..history import EAGER, History
from ..reasons import Cause, Reason
from ..runtime import check
from ..skipping import weights
from ..state import compiling
from ..state.fallback import fallback_reason
from . import signatures, timing
from .signatures import Shapes, Signature
from .specialization import WARM_UP, Specialization

WINDOW = 12  # Shapes are judged by a signature's latest calls.
COMMON = 3  # Shapes that come this often in the window get a specialization of their own.
VARIED = 6  # This many calls in the window without one share one, which is compiled for any size.
MOST_SHAPES = 4  # specializations of their own, for a signature
MOST_SIGNATURES = 64
RECAPTURE = 100  # the fewest calls between two times that a model's graphs make room for an eager step

DISPATCHERS: "weakref.WeakValueDictionary[int, Dispatcher]" = weakref.WeakValueDictionary()


def call_method(module: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(module, *args, **kwargs)


class _Shapes:
    """One signature's specializations. The key None stands for varying shapes."""

    def __init__(self, create: Callable[[Shapes | None], Specialization]) -> None:
        self._create = create
        self.specializations: dict[Shapes | None, Specialization] = {}
        self._window: collections.deque[Shapes] = collections.deque(maxlen=WINDOW)

    def find(self, shapes: Shapes) -> Specialization | Reason:
        self._window.append(shapes)
        if (found := (known := self.specializations).get(shapes)) and found.calls >= WARM_UP:
            return found
        window, count = [*self._window], self._window.count(shapes)
        # A batch that is cut to the longest length comes often too, but among others.
        others = {*window[window.index(shapes) :]} - {shapes, *known}
        is_steady = count == WINDOW if None in known else len(others) < 2 and (found or count >= COMMON)
        if is_steady and not found and len(known.keys() - {None}) < MOST_SHAPES:
            found = known[shapes] = self._create(shapes)
        elif None not in known and not (is_steady and found):
            uncompiled = [each for each in window if each not in known or known[each].calls < WARM_UP]
            if len(uncompiled) >= VARIED and (len({*uncompiled}) > 2 or known.keys().isdisjoint(uncompiled)):
                known[None] = self._create(None)
        if found := (is_steady and found) or known.get(None):
            return found
        return (
            Reason(Cause.VARYING_SHAPES, "its shapes were rare")
            if known
            else Reason(Cause.WARM_UP, "its shapes were new")
        )


class _TimedStep(NamedTuple):
    specialization: Specialization
    device: torch.device
    start: float
    size: int
    stalls: int


class Dispatcher:
    """One entry's specializations. `entry(model, *args, **kwargs)` makes a call eagerly."""

    def __init__(self, name: str, entry: Callable[..., Any], owner: "Dispatcher | None" = None) -> None:
        self.name, self.entry, self.place = name, entry, sources.place_of_caller()
        self.owner = weakref.ref(owner or self)  # that of the model's own call
        self.parts: dict[str, Dispatcher] = {}  # those of its other entries, by their names in the model
        self.has_warned = False
        self.history = History(name)  # of the calls that have no specialization
        self.calls = self._keeps_graphs_until = 0
        self._signatures: dict[Signature, _Shapes] = {}
        self._step: _TimedStep | None = None
        self._lock = threading.Lock()
        if not owner:
            DISPATCHERS[id(self)] = self

    def part(self, name: str, entry: Callable[..., Any], class_: "type[Dispatcher] | None" = None) -> Any:
        if name not in self.parts:
            self.parts.setdefault(name, (class_ or Dispatcher)(f"{self.name}.{name}", entry, self))
        return self.parts[name]

    def specializations(self) -> list[Specialization]:
        return [each for shapes in [*self._signatures.values()] for each in [*shapes.specializations.values()]]

    @private.hidden_from_dynamo
    def call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        found = self._find(model, args, kwargs)
        weights.disarm()
        try:
            if isinstance(found, Specialization):
                return active_call.dispatched(found.call, model, args, kwargs)
            self.history.add({(EAGER, found): 1})
            return active_call.dispatched(self.entry, model, *args, **kwargs)
        finally:
            weights.arm()

    def _find(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Specialization | Reason:
        """The call's specialization, or why it runs eagerly. It also ends one step's timing, and starts the next."""
        step, self._step = self._step, None
        if reason := fallback_reason():
            return reason
        active_call.note_thread()
        if private.has_global_module_hooks():
            return Reason(Cause.TRANSFORM, "a hook is registered on all modules")
        if step and step.stalls == stalls():
            step.specialization.timed(timing.Step(timing.now(step.device) - step.start, step.size))
        signature, shapes = signatures.classify(model, args, kwargs)
        with self._lock:
            if not (known := self._signatures.get(signature)):
                if len(self._signatures) == MOST_SIGNATURES:
                    return Reason(Cause.MANY_SIGNATURES, f"the model has been called in over {MOST_SIGNATURES} ways")
                known = self._signatures[signature] = _Shapes(
                    functools.partial(Specialization, self.name, self.entry, signature)
                )
            found = known.find(shapes)
        if signature.has_gradients and (isinstance(found, Reason) or found.runs_eagerly()):
            if self.calls >= self._keeps_graphs_until and policy.make_room(
                [each.captures for each in self.specializations()]
            ):
                self._keeps_graphs_until = self.calls + RECAPTURE
        if isinstance(found, Specialization) and found.is_timed():
            size = sum(map(math.prod, shapes))
            self._step = _TimedStep(found, signature.device, timing.now(signature.device), size, stalls())
        return found


def stalls() -> int:
    """A step in which this changes says nothing of later ones."""
    return compiling.count + tracer.censuses + policy.count + check.count
