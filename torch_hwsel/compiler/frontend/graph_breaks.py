"""Python that Dynamo would trace into something else. The graph breaks there, and Python runs it.

A graph has only tensor ops. It has no `except`, no cache and no generator of Python's, and Dynamo's guards see only
what it has modelled. The rules are strictest for the script's own code.
"""

import collections
import functools
import inspect
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

from ... import _torch_private as private
from .. import sources
from . import guards, libraries, try_blocks

Stack = Sequence[private.TracedFrame]  # the outermost first
# These show more of an object, or of a tensor's history, than any guard holds.
_INTROSPECTION = {"__dict__", "vars", "dir", "is_leaf", "grad_fn", "_base", "retains_grad", "output_nr"}
_MANY_OPS = 100  # Tracing fewer again takes no time.
_RAISED_BY_OPS = re.compile("(Base)?Exception|(Runtime|Index|Lookup|LinAlg|OutOfMemory|Accelerator)Error")


def _owner(stack: Stack) -> types.CodeType | None:
    """The script's function on whose behalf the innermost frame runs, if it does. Python's own library is its tool."""
    for frame in reversed(stack):
        file = frame.code.co_filename
        if not (sources.is_standard(file) or private.is_polyfill(file)):
            return frame.code if sources.is_script(file) else None
    return None


class Observer:
    """Follows one trace. A method that gives a reason breaks the graph."""

    def __init__(self) -> None:
        self.reads = guards.Reads()
        self.breaks: list[Any] = []  # exceptions, whose `real_stack` has the program's frames
        self.in_vain: set[types.CodeType] = set()  # functions whose own trace would take long, and give no graph
        self._clauses = functools.cache(try_blocks.around)

    def instruction(self, stack: Stack) -> str | None:
        frame = stack[-1]
        if not sources.is_script(frame.code.co_filename):
            return None
        self.reads.note_code(frame.code, frame.globals)
        forwards_attributes = frame.code.co_name.endswith(("attr__", "attribute__"))
        if frame.loaded_name in _INTROSPECTION and not forwards_attributes:
            return f"it uses `{frame.loaded_name}`, which can change unseen"
        return "it asks whether two objects are one, which can change unseen" if frame.compares_objects() else None

    def broke(self, stack: Stack) -> None:
        """For each frame that a break leaves. Dynamo would trace each of them in turn, up to the same break."""
        frame, file = stack[-1], stack[-1].code.co_filename
        takes_anything = frame.code.co_flags & inspect.CO_VARARGS
        is_wrapper = takes_anything and sources.is_library(file) and not sources.is_torchs_or_ours(file)
        if len(stack) > 1 and frame.ops > _MANY_OPS and (is_wrapper or frame.is_in_context_manager):
            self.in_vain.add(frame.code)

    def op(self, stack: Stack) -> str | None:
        for frame in stack:
            if sources.is_torchs_or_ours(file := frame.code.co_filename):
                continue
            is_script = sources.is_script(file)
            if is_script and frame.is_in_context_manager:
                return "a tensor op is in a `with` block, whose context manager would not see its errors"
            for keyword, names in self._clauses(frame.code, frame.offset):
                if is_script or any(map(_RAISED_BY_OPS.fullmatch, names)):
                    return f"a tensor op is in a `try` block, whose `{keyword}` would not see its errors"
        return None

    def value(self, stack: Stack, value: Any) -> str | None:
        if not _owner(stack):
            return None
        self.reads.note_value(value)
        return "it uses a deque, which Dynamo misreads once it is full" if type(value) is collections.deque else None

    def guards_length(self, stack: Stack, value: Any) -> bool:
        """Dynamo guards a dict only by the keys that it has found there."""
        return type(value) in (dict, collections.OrderedDict) and bool(_owner(stack))

    def cached_call(self, function: Any) -> str | None:
        code = getattr(function, "__code__", None)
        is_library = code and not sources.is_script(code.co_filename)
        return None if is_library else "it calls a function that has a cache, which a graph would bypass"

    is_undone, replacement = staticmethod(libraries.is_undone), staticmethod(libraries.replacement)

    def is_library(self, code: types.CodeType) -> bool:
        return sources.is_library(code.co_filename)

    def is_settled(self, function: Any, first: Callable[[], Any]) -> bool:
        """Whether a call may be made now, and its result be built in."""
        if holds := libraries.rests_on_its_object(function, first):
            self.reads.conditions.append(holds)
        return bool(holds)

    def hides_the_compiler(self, stack: Stack) -> bool:
        """Whether `is_compiling()` says no. Libraries ask so as to be traceable, but a module's result may differ."""
        code = stack[-1].code
        return bool(_owner(stack)) or (code.co_name == "forward" and sources.is_torchs_or_ours(code.co_filename))
