"""One call under Dynamo. Its graphs note here what they did, for the router and the report."""

import contextlib
import dataclasses
import os
import sysconfig
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

_OURS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
SECOND_DERIVATIVES = "the script takes second derivatives, which compiled code does not have"
BATCHED_GRADIENTS = "the script takes batched gradients, which compiled code does not have"


@dataclasses.dataclass
class Run:
    may_compile: bool
    stay_eager: weakref.WeakMethod[Callable[[str], None]]  # sends later calls of this kind to eager mode
    missed: types.CodeType | None = None  # a function that had no compiled code for this call
    routes: set[str] = dataclasses.field(default_factory=set)  # those of the segments that did not run eagerly
    reasons: dict[str, None] = dataclasses.field(default_factory=dict)  # why it was not faster, in order


class Refusal(Exception):
    """A graph must not be compiled. The message says why, in words for the report."""


class _Thread(threading.local):
    run: Run | None = None


_thread = _Thread()


def current() -> Run | None:
    return _thread.run


@contextlib.contextmanager
def running(run: Run) -> Iterator[None]:
    try:
        _thread.run = run
        yield
    finally:
        _thread.run = None


def explain(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line if isinstance(error, Refusal) else f"compiling failed: {type(error).__name__}: {first_line:.200}"


def place(stack: Iterable[tuple[str, Any]]) -> str:
    """The innermost of these files and lines that is the program's own, or else a library's other than torch."""
    outside = [(file, line) for file, line in stack if not file.startswith(_OURS)]
    own = [(file, line) for file, line in outside if not file.startswith(sysconfig.get_path("purelib"))]
    return "".join(f" ({file}:{line})" for file, line in (own or outside)[-1:])
