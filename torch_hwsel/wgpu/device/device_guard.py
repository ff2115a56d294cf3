"""Keeps Ctrl-C, or an error in a backward hook, from aborting the process.

torch's device guard for a Python backend asks Python for the device's type at every autograd node, from C++ functions
that must not throw. It looks up the guard's `type_`, lets Python run any signal handlers that are due, and calls what
it found. That fails if a handler raises. It also fails while a hook's error unwinds the C++ stack, since that error is
still pending.

So the lookup takes a pending error out of the way, to be raised once the backward pass has ended. From the lookup to
the call, signals are put off. Both are made of builtin iterators, since any bytecode could itself be interrupted.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import collections
import contextlib
import ctypes
import functools
import itertools
import operator
import os
import threading
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

_pending = [ctypes.c_void_p() for _ in ("class", "value", "traceback")]


class _State(threading.local):
    def __init__(self) -> None:
        self.is_asked = False
        self.error: BaseException | None = None
        self.signals: list[int] = []  # those that were put off


_state = _State()


class _ErrorKeeper(dict[int | None, None]):
    """Its key is the address of the pending error's class. Only an error runs bytecode here."""

    def __missing__(self, address: int) -> None:
        try:
            ctypes.pythonapi["PyErr_Restore"](*_pending)  # ctypes then raises it.
        except BaseException as error:
            _state.error = error


def _calls(function: Callable[..., Any], *args: Any) -> Iterator[Any]:
    """Each item is the result of another call."""
    return itertools.starmap(function, repeat(args))


def _in_turn(*steps: Iterator[Any]) -> Callable[..., Any]:
    """A function that takes an item from each of these, and returns the last."""
    return functools.partial(next, map(operator.itemgetter(-1), zip(*steps, strict=False)))


def answering(answer: Any) -> property:
    """A method such as the guard's `type_`. It ignores its one argument, if it has one."""
    sent_again = map(map, repeat(_thread.interrupt_main), _calls(getattr, _state, "signals"))
    call = _in_turn(
        map(collections.deque, sent_again),
        map(list.clear, _calls(getattr, _state, "signals")),
        _calls(setattr, _state, "is_asked", False),
        repeat(answer),
    )
    lookup = _in_turn(
        _calls(ctypes.pythonapi["PyErr_Fetch"], *map(ctypes.byref, _pending)),
        _calls(setattr, _state, "is_asked", True),
        map(_ErrorKeeper({None: None}).__getitem__, _calls(getattr, _pending[0], "value")),
        repeat(call),
    )
    return property(lookup)


def raising(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_backward(*args, **kwargs)
        except Exception:  # With its error gone, the engine raises a SystemError.
            if _state.error is None:
                raise
        try:
            raise _state.error
        finally:
            _state.error = None

    return run


class _Handler(NamedTuple):
    original: Callable[..., Any]

    def __call__(self, number: int, frame: Any) -> None:
        if _state.is_asked:
            _state.signals.append(number)
        else:
            self.original(number, frame)


@contextlib.contextmanager
def _keeping_c_handler(number: int) -> Iterator[None]:
    """`signal.signal` also replaces a handler that C has put before Python's, as `faulthandler.register` does."""
    action = ctypes.create_string_buffer(512)  # more than any system's `struct sigaction`
    sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *args: None
    sigaction(number, None, action)
    yield
    sigaction(number, action, None)


def wrap_signal_handlers() -> None:
    """The present ones and later ones. `signal.signal` and `signal.getsignal` still give the program its own."""
    set_handler, get_handler = _signal.signal, _signal.getsignal

    def unwrapped(handler: Any) -> Any:
        return handler.original if isinstance(handler, _Handler) else handler

    _signal.signal = lambda number, new: unwrapped(set_handler(number, _Handler(new) if callable(new) else new))
    _signal.getsignal = lambda number: unwrapped(get_handler(number))
    with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
        for number in _signal.valid_signals():
            if callable(handler := get_handler(number)):
                with _keeping_c_handler(number):
                    _signal.signal(number, handler)
