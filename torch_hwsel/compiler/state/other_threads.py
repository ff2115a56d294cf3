"""Makes the script's other threads wait before they draw random numbers, or wait for a whole GPU.

A generator belongs to the process. While a graph is captured, torch gives an error to any other thread that draws from
it, and CUDA to one that synchronizes the device. While a check rewinds it, such a thread would shift our numbers, and
get its own twice.

torch has no lock for this, so those calls get a gate. It costs each a few microseconds, and cannot be removed safely
while threads run. So it is put in only once the script has a thread of its own.
"""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ... import _torch_private as private

_SETTLE = 0.05  # seconds, for calls that began before there was a gate
_ours: "weakref.WeakSet[threading.Thread]" = weakref.WeakSet()
_without_scripts: list[threading.Thread] = []  # all threads, when none was the script's
_compiling: list[list[threading.Thread]] = []  # the threads at the start of each compile that is under way
_NOTHING = contextlib.nullcontext()


class _Gate:
    def __init__(self) -> None:
        self.lock = threading.RLock()  # held for as long as the gate is closed
        self.closed_by: int | None = None
        self.inside: set[int] = set()  # the threads that are in a call

    @private.hidden_from_dynamo
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (thread := threading.get_ident()) in self.inside:
            return function(*args, **kwargs)
        try:
            self.inside.add(thread)
            if self.closed_by not in (None, thread):
                self.inside.discard(thread)
                with self.lock:
                    self.inside.add(thread)
            return function(*args, **kwargs)
        finally:
            self.inside.discard(thread)


_gate = _Gate()


@functools.cache
def _install() -> None:
    os.register_at_fork(after_in_child=_gate.__init__)  # type: ignore[misc]  # A child has none of those threads.
    private.around_process_wide_calls(_gate.call)
    time.sleep(_SETTLE)


@contextlib.contextmanager
def starting_our_own() -> Iterator[None]:
    """Threads that start in the block are the compilers', and draw nothing."""
    _compiling.append(before := threading.enumerate())
    try:
        yield
    finally:
        _compiling.remove(before)
        _ours.update(set(threading.enumerate()).difference(before))


def _is_native(thread: threading.Thread) -> bool:
    """Python also lists the threads of C++, such as autograd's, that have asked it for their name."""
    return thread.name.startswith("Dummy-")


def _script_has_threads() -> bool:
    """Besides the caller's. Autograd's thread works for the main one, unless the script has others in any case."""
    current = threading.current_thread()
    caller = threading.main_thread() if _is_native(current) else current
    threads = next(iter(_compiling), None) or threading.enumerate()
    others = (each for each in threads if each is not caller and each not in _ours and not _is_native(each))
    return any(not each.name.startswith("hwsel") for each in others)  # Those compile kernels, say, and draw nothing.


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    if _script_has_threads():
        _install()
    thread = threading.get_ident()
    with _gate.lock:
        before, _gate.closed_by = _gate.closed_by, thread
        try:
            while _gate.inside - {thread}:
                time.sleep(0.001)
            yield
        finally:
            _gate.closed_by = before


def wait_for_captures() -> None:
    with _gate.lock:
        pass


def held_back_if(draws: bool) -> contextlib.AbstractContextManager[None]:
    """For each call of a model, so it is quick where the script has no threads."""
    global _without_scripts
    if not draws or (threads := threading.enumerate()) == _without_scripts:
        return _NOTHING
    if _script_has_threads():
        return held_back()
    _without_scripts = threads
    return _NOTHING
