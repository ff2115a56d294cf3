"""The one thread that calls the driver.

Python raises Ctrl-C's KeyboardInterrupt between any two calls of the main thread. Inside wgpu's wrappers that would
lose a submission, leave a lock held, or be swallowed by a `__del__`. No signal handler runs on another thread, so a job
here always finishes, and only the wait for it can be interrupted.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from queue import SimpleQueue  # It is written in C, unlike the locking of a `Future`, which an interrupt can break.
from typing import Any, TypeVar

FORKED = (
    "wgpu cannot be used in a process that was forked after it started, such as a DataLoader worker: "
    "keep the dataset on the CPU, and move each batch in the main process"
)
Result = TypeVar("Result")
_Reply = SimpleQueue[tuple[Any, BaseException | None]]
_jobs: SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...], _Reply]]
_thread: threading.Thread
_after_reply: list[Callable[[], None]] = []
_user: int | None = None  # the process that has given it a job


def _run(function: Callable[..., Any], args: tuple[Any, ...], reply: _Reply) -> None:
    try:
        reply.put((function(*args), None))
    except BaseException as error:
        reply.put((None, error))


def _serve() -> None:
    while True:
        _run(*_jobs.get())
        while _after_reply:
            _after_reply.pop()()


def after_reply(function: Callable[[], None]) -> None:
    """From a job: run this, which must not raise, once the caller has its result and before the next job."""
    if threading.get_ident() == _thread.ident:
        _after_reply.append(function)
    else:
        function()


def is_forked() -> bool:
    return _user not in (None, os.getpid())


def call(function: Callable[..., Result], *args: Any) -> Result:
    """`function(*args)` on that thread, after the jobs before it."""
    global _user
    if is_forked():
        raise RuntimeError(FORKED)
    _user = os.getpid()
    if sys.is_finalizing() or threading.get_ident() == _thread.ident:
        return function(*args)
    reply: _Reply = SimpleQueue()
    _jobs.put((function, args, reply))
    result: Result
    result, error = reply.get()
    try:
        if error:
            raise error
    finally:
        del error  # Its traceback holds this frame, and the cycle would keep the callers' tensors alive.
    return result


@atexit.register
def _finish() -> None:
    """The driver must not be unloaded under a job that an interrupt has left running."""
    if _user == os.getpid():
        call(lambda: None)


def _start() -> None:
    """A process that is forked before the driver's first use gets a thread of its own."""
    global _jobs, _thread
    if _user is None:
        _jobs, _thread = SimpleQueue(), threading.Thread(target=_serve, name="hwsel wgpu", daemon=True)
        _thread.start()


_start()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start)
