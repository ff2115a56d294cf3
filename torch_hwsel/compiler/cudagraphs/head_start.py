"""A frame's first graph is launched before its guards are checked, so the device works while the host checks them.

A large model's guards take milliseconds. Nothing else hides them in a loop that waits for each result, as a diffusers
pipeline does. The outputs are used only if the guards then hold, and lead to the same capture with the same inputs. So
such a graph must leave no trace: it writes to no input, draws no numbers, and no values make it fail.
"""

import operator
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from .capture import Capture, CaptureTable

FEWEST_WEIGHTS = 64  # The guards on fewer take no longer than a launch.
IN_A_ROW = 2  # calls with the same capture, before it has a head start
_PATIENCE = 4  # Each launch in vain multiplies that by this.
_address = torch.UntypedStorage.data_ptr


def _form(value: Any) -> Any:
    return type(value) is torch.Tensor and (value.layout, value.shape, value.dtype, value.device)


class _Launcher:
    """How to replay a capture from a frame's variables alone. It keeps no tensor alive."""

    def __init__(self, capture: Capture, args: Sequence[Any], paths: dict[int, Any]) -> None:
        region = capture.region
        self._paths, self._forms = paths, [_form(args[i]) for i in paths]
        self._stream = region.pool_type.current_stream(region.meta.device)
        storages = [args[i].untyped_storage() for i in region.static]
        self._storages, self._addresses = [*map(weakref.ref, storages)], [*map(_address, storages)]

    def launch(self, capture: Capture, variables: dict[str, Any]) -> tuple[dict[int, Any], list[Any]] | None:
        """The inputs that it has copied, and its outputs. None if the graph cannot run on these."""
        region, pool, storages = capture.region, capture.pool, [*map(operator.call, self._storages)]
        try:
            given = {i: private.leaf_at(variables, path) for i, path in self._paths.items()}
            has_weights = [*map(_address, storages)] == self._addresses  # type: ignore[arg-type]
        except (AttributeError, LookupError, TypeError):  # An argument is missing, or a weight has been freed.
            return None
        fits = [*map(_form, given.values())] == self._forms
        if not (has_weights and fits and region.pool_type.current_stream(region.meta.device) == self._stream):
            return None
        with pool.lock:
            return (given, capture.forward.replay(given)) if capture.spares_pending_calls() else None  # type: ignore[arg-type]


def _launcher(capture: Capture, args: Sequence[Any], variables: dict[str, Any]) -> _Launcher | None:
    region, meta = capture.region, capture.region.meta
    leaves_a_trace = meta.inputs.mutated or meta.is_random or meta.may_assert or meta.result is not None
    if leaves_a_trace or capture.views or not region.is_first or len(region.static) < FEWEST_WEIGHTS:
        return None
    try:
        found = {id(value): path for path, value in private.leaves_with_paths(variables) if _form(value)}
        return _Launcher(capture, args, {i: found[id(args[i])] for i in region.copied})
    except (KeyError, ValueError):  # An input is no argument, or lies in a container whose items have no paths.
        return None


class _Habit:
    """What one frame has replayed first in a specialization's latest calls."""

    def __init__(self) -> None:
        self.capture: weakref.ref[Capture] | None = None
        self.launcher: _Launcher | None = None
        self.in_a_row, self.needed = 0, IN_A_ROW
        self.is_unused = False  # its latest launch


class Entered(NamedTuple):
    habit: _Habit
    variables: dict[str, Any]
    capture: Capture | None = None  # if that has been launched, with its inputs and outputs
    given: dict[int, Any] | None = None
    outputs: list[Any] | None = None


def enter(table: CaptureTable, frame: Any, variables: dict[str, Any]) -> Entered | None:
    """Before a frame's guards. None of the script runs between those and its graph."""
    if torch.is_grad_enabled() or not table.captures:
        return None
    habit = table.head_starts.get(frame) or table.head_starts.setdefault(frame, _Habit())
    if habit.is_unused:
        habit.is_unused, habit.launcher, habit.in_a_row, habit.needed = False, None, 0, habit.needed * _PATIENCE
    launcher, capture = habit.launcher, habit.capture and habit.capture()
    if not (launcher and capture and (launched := launcher.launch(capture, variables))):
        return Entered(habit, variables)
    habit.is_unused = True
    return Entered(habit, variables, capture, *launched)


def outputs(entered: Entered, capture: Capture, args: Sequence[Any]) -> list[Any] | None:
    """For the frame's first region, which is to replay this capture. None unless that has been done."""
    habit = entered.habit
    if entered.capture is capture and all(args[i] is each for i, each in (entered.given or {}).items()):
        habit.is_unused = False
        return entered.outputs
    if not habit.capture or habit.capture() is not capture:
        habit.launcher, habit.capture, habit.in_a_row = None, weakref.ref(capture), 0
    habit.in_a_row += 1
    if habit.in_a_row == habit.needed:
        habit.launcher = _launcher(capture, args, entered.variables)
    return None
