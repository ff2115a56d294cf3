"""Counts the ops that one call runs as plain Python, so that the report can weigh each reason for that.

It uses Python's profiling hook, since a mode of torch's would change what the call does. That hook does not see
operators such as `+`, so graphs are weighed without those too.
"""

import collections
import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.utils.checkpoint

from ... import _torch_private as private
from .. import pipeline
from ..active_call import ActiveCall
from ..history import EAGER
from ..partition import analysis
from ..reasons import Reason

_IN_A_CHECKPOINT = "a checkpointed block runs as Python, since "
_is_op_name = functools.cache(analysis.is_op_name)


def _is_torchs_op(function: Any) -> bool:
    if not _is_op_name(getattr(function, "__name__", "")):
        return False
    owner, module = getattr(function, "__self__", None), getattr(function, "__module__", None) or ""
    return issubclass(type(owner), torch.Tensor) or module.startswith("torch")


def _reason_around(frame: Any, by_id: Mapping[int, Reason]) -> Reason | None:
    """That of the innermost function that has one. None inside a graph, which counts its own ops."""
    is_checkpointed = False
    while frame and frame.f_code.co_filename != pipeline.__file__:
        if reason := by_id.get(id(frame.f_code)):
            return reason._replace(effect=f"{_IN_A_CHECKPOINT}{reason.effect}") if is_checkpointed else reason
        is_checkpointed |= frame.f_code.co_filename == torch.utils.checkpoint.__file__
        frame = frame.f_back
    return None


class Census:
    """The counts of one call stand for those of later ones, until another function is traced or is left to Python."""

    def __init__(self) -> None:
        self._ops: Mapping[Reason, int] = {}
        self._functions = 0  # those that had a reason when it last counted
        self._size = 0  # the ops of a call for which no guard fails

    def is_due(self, reasons: Mapping[int, Reason]) -> bool:
        return len(reasons) > self._functions

    @contextlib.contextmanager
    def counting(self, reasons: Mapping[int, Reason]) -> Iterator[None]:
        """Each call of a function that has a reason counts as an op too."""
        by_id = dict(reasons)
        counts: collections.Counter[Reason] = collections.Counter()

        @private.hidden_from_dynamo
        def on_event(frame: Any, event: str, function: Any) -> None:
            if event == "call" and (reason := by_id.get(id(frame.f_code))):
                counts[reason] += 1
            elif event == "c_call" and _is_torchs_op(function) and (reason := _reason_around(frame, by_id)):
                counts[reason] += 1

        try:
            if sys.getprofile():  # The script's own profiler keeps the hook.
                counts.update(by_id.values())
            else:
                sys.setprofile(on_event)
            yield
        finally:
            if sys.getprofile() is on_event:
                sys.setprofile(None)
        self._ops, self._functions = counts, len(by_id)

    def add_to(self, call: ActiveCall) -> None:
        """Whatever else is missing from a call's work has run eagerly since a guard failed."""
        if call.has_traced:
            self._functions = 0
        for reason, ops in self._ops.items() if call.frames or not call.missed else ():
            call.work[EAGER, reason] += ops
        if call.missed:
            call.work[EAGER, call.missed] += max(self._size - sum(call.work.values()), 1)
        else:
            self._size = sum(call.work.values())
