"""Python's garbage collector."""

import contextlib
import gc
from collections.abc import Iterator

MANY_OBJECTS = 100_000  # About this many new ones make a full collection due, in a process that has imported torch.


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A block that leaves many objects ends with a full collection.

    Otherwise Python would search them once for each generation, and last in the middle of some later step.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            try:
                if gc.get_count()[0] > MANY_OBJECTS:
                    gc.collect()
            finally:
                gc.enable()
