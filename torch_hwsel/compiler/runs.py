"""One call under Dynamo. Its graphs note here what they did, for the router and the report."""

import contextlib
import dataclasses
import gc
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

SECOND_DERIVATIVES = "the script takes second derivatives, which compiled code does not have"
BATCHED_GRADIENTS = "the script takes batched gradients, which compiled code does not have"
StayEager = weakref.WeakMethod[Callable[[str], None]]  # sends a kind's later calls to eager mode


@dataclasses.dataclass
class Run:
    may_compile: bool
    stay_eager: StayEager
    replay: Callable[..., Any]  # `Replays.call`, of this kind
    missed: types.CodeType | None = None  # a function that had no compiled code for this call
    routes: set[str] = dataclasses.field(default_factory=set)  # those of the segments that did not run eagerly
    reasons: dict[str, None] = dataclasses.field(default_factory=dict)  # why it was not faster, in order
    # Each of these waits for a segment's kernels, at the end of the call.
    unfinished: dict[Callable[["Run"], None], None] = dataclasses.field(default_factory=dict)
    has_new_code: bool = False  # whether any of them has compiled
    seconds_checking: float = 0.0
    frames: list[Any] = dataclasses.field(default_factory=list)  # the compiled ones that it has entered, in order
    may_start_over: bool = False  # Its first graph has raised an error, and has changed nothing.


class Refusal(Exception):
    """A graph must not be compiled, or not be captured. The message says why, in words for the report."""


class _Thread(threading.local):
    run: Run | None = None
    has_called = False


_thread = _Thread()
_callers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def current() -> Run | None:
    return _thread.run


def note_thread() -> None:
    """This one calls a compiled model."""
    if not _thread.has_called:
        _thread.has_called = True
        _callers.add(threading.current_thread())


def other_threads_call() -> bool:
    return any(thread.is_alive() and thread is not threading.current_thread() for thread in [*_callers])


def during(run: Run, function: Callable[..., Any], model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        _thread.run = run
        return function(model, *args, **kwargs)
    finally:
        _thread.run = None


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def explain(error: BaseException, work: str = "compiling") -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, Refusal) else f"{work} failed: {type(error).__name__}: {first_line:.200}"
