"""The call that this thread is making under Dynamo. Its graphs note here what they did."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .. import _torch_private as private
from .history import History
from .reasons import Reason


class ActiveCall:
    missed: Reason | None = None  # why some function had no compiled code for this call
    not_replayed: Reason | None = None  # why the region that is running is not replayed
    seconds_checking = 0.0
    has_traced = False  # Dynamo has been given one of its functions.
    will_compile = False  # A graph has run op by op, and is compiled in the next call.
    has_buckets = False  # The regions that are running have only a few sizes, all of which will come again.
    is_captured_whole = False  # Its regions are a part of a larger graph.
    may_start_over = False  # Its first graph has raised an error, and has changed nothing.
    is_interrupted = False  # A Ctrl-C has come in a guard, and is raised at the call's end.
    entered: Any = None  # a `head_start.Entered`, from a frame's first guard until its first region
    graphs: list[Callable[[], Any]] | None = None  # If this is a list, it gets what runs each graph again.

    def __init__(self, may_compile: bool, history: History, captures: Any) -> None:
        """The history and the `CaptureTable` are its specialization's."""
        self.may_compile, self.history, self.captures = may_compile, history, captures
        self.work: dict[tuple[str, Reason | None], int] = collections.defaultdict(int)
        self.compiling: dict[Any, None] = {}  # the partitions to wait for, at its end
        self.python: dict[int, Reason] = {}  # its graphs' code that goes on to plain Python, by id
        self.skipped: set[str] = set()  # the kinds of work
        self.notes: list[Reason] = []  # why no more was skipped
        self.frames: list[Any] = []  # the compiled ones that it has entered, in order


class _Thread(threading.local):
    call: ActiveCall | None = None
    has_called = False
    is_dispatched = stays_eager = False


_thread = _Thread()
_callers: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()


def current() -> ActiveCall | None:
    return _thread.call


@private.skipped_by_dynamo
def is_dispatched() -> bool:
    """Whether this thread is inside an entry's call, by any route."""
    return _thread.is_dispatched


def dispatched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = _thread.is_dispatched
    try:
        _thread.is_dispatched = True
        return function(*args, **kwargs)
    finally:
        _thread.is_dispatched = outer


def stays_eager() -> bool:
    """Whether a compiled model that is called now is to run as it is."""
    return _thread.stays_eager


def eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = _thread.stays_eager
    try:
        _thread.stays_eager = True
        return dispatched(function, *args, **kwargs)
    finally:
        _thread.stays_eager = outer


def note_thread() -> None:
    """This thread calls a compiled model."""
    if not _thread.has_called:
        _thread.has_called = True
        _callers.add(threading.current_thread())


@contextlib.contextmanager
def noting_thread() -> Iterator[None]:
    """This thread runs compiled code, but only inside the block. A chat's calls come from ever other threads."""
    is_new = (thread := threading.current_thread()) not in _callers
    _callers.add(thread)
    try:
        yield
    finally:
        if is_new and not _thread.has_called:
            _callers.discard(thread)


def other_threads_call() -> bool:
    return any(thread.is_alive() and thread is not threading.current_thread() for thread in [*_callers])


def during(call: ActiveCall | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer = _thread.call
    try:
        _thread.call = call
        return function(*args, **kwargs)
    finally:
        _thread.call = outer
