"""Dynamo's failing guards and graph breaks, as reasons for the report."""

import linecache
import re
import types
from collections.abc import Iterable
from typing import Any

from ... import _torch_private as private
from .. import active_call, sources
from ..reasons import Cause, Reason

OURS = "a method, a function or an environment variable that it uses is unchanged"
_MOST_CHARACTERS = 200
_DATA_DEPENDENT = re.compile(r"(?i)data.dependent|dynamic shape op|Tensor\.(item|tolist)\(")


def of_graph_break(error: Any) -> Reason:
    """The error's stack may start with the frames that called us."""
    title = str(error).strip().splitlines()[0]
    cause = Cause.DATA_DEPENDENT if _DATA_DEPENDENT.search(title) else Cause.GRAPH_BREAK
    more = re.search(r"Explanation: (.+?)(\. |$)", str(error), re.MULTILINE)
    stack = [(frame.filename, frame.lineno) for frame in error.real_stack or ()]
    start = max((i for i, (file, _) in enumerate(stack) if file == active_call.__file__), default=0)
    detail = f"{title.rstrip('.')}. {more[1].rstrip('.')}" if more and more[1].strip() else title
    cause = Cause.CHECKPOINT if title == private.REENTRANT else cause
    return Reason(cause, detail[:_MOST_CHARACTERS], sources.place(stack[start:]), "the graph breaks")


def about(code: types.CodeType, is_entry: bool, reason: Reason, effect: str) -> Reason:
    """The reason, as one of this function's."""
    if is_entry:
        return reason.at(f"the call as a whole {effect}", "")
    name = getattr(code, "co_qualname", code.co_name).removeprefix("torch_dynamo_resume_in_")
    return reason.at(f"{name} {effect}", f"{code.co_filename}:{code.co_firstlineno}")


def _readable(guard: str) -> str:
    """Dynamo writes `self.norm.eps` as `L['self']._modules['norm'].eps`."""
    guard = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", guard)
    guard = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", guard)
    return re.sub(r"^___check_(obj|type)_id\((.*), \d+\).*", r"\2 is the same \1", guard).replace(
        "same obj", "same object"
    )


def _place(comment: str) -> str:
    """Dynamo cuts off the start of a file's path, even within a name. It has read the file through `linecache`."""
    if not (found := re.search(r"# (\S+):(\d+) in ", comment)):
        return ""
    return f"{next((file for file in [*linecache.cache] if file.endswith(found[1])), found[1])}:{found[2]}"


def _explain(frame: Any, versions: Iterable[private.CompiledFrame]) -> Reason:
    """Among a function's compiled versions, the one whose guards get furthest is the one that was meant."""
    if not (outcomes := [version.failing_guard(frame) for version in versions]):
        return Reason(Cause.FAILING_GUARD, "it did not run in the call that was compiled")
    guard, _, comment = max(outcomes)[1].partition("  #")
    detail = f"this guard fails: {_readable(guard.strip()):.{_MOST_CHARACTERS}}"
    return Reason(Cause.FAILING_GUARD, detail, _place(comment))


class Misses:
    """Naming a guard runs them all again, so a function's 1st, 2nd, 4th, 8th miss and so on stand for the others."""

    def __init__(self) -> None:
        self._seen: dict[types.CodeType, tuple[int, Reason]] = {}

    def forget(self) -> None:
        self._seen = {}

    def explain(self, frame: Any, versions: Iterable[private.CompiledFrame]) -> Reason:
        count, reason = self._seen.get(frame.f_code, (0, None))
        if reason is None or (count + 1).bit_count() == 1:
            reason = _explain(frame, versions)
        self._seen[frame.f_code] = count + 1, reason
        return reason
