"""The times of a specialization's steps, eager and compiled. They can only send it back to eager mode, for a while."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

TIMED = 8  # compiled steps
CLOSE = 0.7  # A script's first steps are slow. So unless compiled ones take less than this share, eager is timed again.
SLOWER = 1.03  # A compiled step that then takes this many times as long goes back to eager.


class Step(NamedTuple):
    seconds: float
    size: int  # the elements in its call's tensors


class Timing:
    def __init__(self) -> None:
        self.before: list[Step] = []  # eager ones
        self.after: list[Step] = []
        self.wants_eager = False  # whether the next steps must be eager, to be timed again
        self._again: list[Step] = []

    def is_done(self) -> bool:
        return len(self.after) >= TIMED and not self.wants_eager

    def add_compiled(self, step: Step) -> None:
        self.after.append(step)
        if len(self.after) == TIMED and not torch.are_deterministic_algorithms_enabled():
            self.wants_eager = not self.before or statistics.median(map(self._share_of_eager, self.after)) > CLOSE

    def _share_of_eager(self, step: Step) -> float:
        """Of the best eager step, allowing for a larger batch."""
        best = min(each.seconds * max(1, step.size / max(each.size, 1)) for each in self.before)
        return step.seconds / best if best else math.inf

    def add_eager(self, step: Step) -> None:
        (self._again if self.wants_eager else self.before).append(step)
        if len(self._again) == TIMED:
            self.before, self.wants_eager = self._again, False

    def compiled_is_slower(self) -> bool:
        return len(self._again) == TIMED and self.is_slower_so_far()

    def is_slower_so_far(self) -> bool:
        """Loading data or saving can slow any step, so the best step and the typical one must agree."""
        return self._is_slower_by(min) and self._is_slower_by(statistics.median)

    def _is_slower_by(self, pick: Callable[[list[float]], float]) -> bool:
        """Each compiled step is set against the eager ones of the next size up, so a larger batch is no evidence."""
        ours, eager = [], []
        for step in self.after:
            if sizes := [each.size for each in self.before if each.size >= step.size]:
                ours.append(step.seconds)
                eager.append(pick([each.seconds for each in self.before if each.size == min(sizes)]))
        return 2 * len(ours) >= TIMED and pick(ours) > SLOWER * pick(eager)


def median(steps: list[Step]) -> float:
    return statistics.median(step.seconds for step in steps)


def now(device: torch.device) -> float:
    """A step lasts from one call to the next, so it includes the backward pass and the optimizer."""
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()
