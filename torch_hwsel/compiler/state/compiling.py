"""What the process does while something is compiled."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import tqdm

from . import collector, other_threads

_QUIET = 2.0  # seconds of compiling before a terminal shows it
_lock = threading.RLock()  # Settings are the whole process's, so one thread at a time changes them and puts them back.
count = 0  # of compiles, in the whole process


@contextlib.contextmanager
def alone() -> Iterator[None]:
    global count
    # The collector would search the compiler's many objects over and over.
    with _lock, collector.paused(), warnings.catch_warnings():
        count += 1
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def shown(name: str) -> Iterator[None]:
    """A terminal gets a line of progress."""
    done, text = threading.Event(), f"hwsel is compiling {name}"

    def show() -> None:
        with tqdm.tqdm(desc=text, bar_format="{desc}: {elapsed}", delay=_QUIET, leave=False, disable=None) as line:
            while not done.wait(0.5):
                line.update()

    with other_threads.starting_our_own():
        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
