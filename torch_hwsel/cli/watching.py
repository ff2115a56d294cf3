"""`hwsel list --watch`: a live view on a terminal, and one listing after another anywhere else."""

import contextlib
import queue
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from . import listing
from .listing import Listing


def watch(read: Callable[[], Listing], seconds: float, as_json: bool) -> NoReturn:
    """It ends only with a signal, or with the pipe that it writes to."""
    screen = listing.console()
    if as_json or not screen.is_terminal or screen.is_dumb_terminal:
        while True:
            due, found = time.monotonic() + seconds, read()
            print(listing.as_json(found, None) if as_json else f"{listing.as_text(found, screen)}\n", flush=True)
            time.sleep(max(0, due - time.monotonic()))

    with _signals() as events, Live(console=screen, screen=True, auto_refresh=False) as live:
        while True:
            due, found = time.monotonic() + seconds, read()
            heading = f"{time.strftime('%H:%M:%S')}  every {seconds:g} s  Ctrl-C to quit"
            with contextlib.suppress(queue.Empty):
                while True:
                    live.update(_view(heading, found, screen), refresh=True)
                    events.get(timeout=max(0, due - time.monotonic()))  # The window has a new size.


def _view(heading: str, found: Listing, screen: Console) -> Group:
    parts = [part for table in listing.tables(found, screen.width) for part in (Text(), table)]
    return Group(Text(heading, "dim", no_wrap=True), *parts)


@contextlib.contextmanager
def _signals() -> Iterator["queue.SimpleQueue[int]"]:
    """A queue that gets each resize. SIGTERM raises, so that the terminal is put back as it was."""
    events: queue.SimpleQueue[int] = queue.SimpleQueue()
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda n, _: sys.exit(128 + n)))
        if sys.platform != "win32":
            stack.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, lambda n, _: events.put(n)))
        yield events
