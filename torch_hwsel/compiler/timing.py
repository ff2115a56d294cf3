"""The times of a kind's steps, eager and compiled. They can only send it back to eager mode."""

import statistics
import time

import torch

TIMED = 8  # compiled steps
CLOSE = 0.7  # A script's first steps are slow. So unless compiled ones take less than this share, eager is timed again.
SLOWER = 1.03  # A compiled step that then takes this many times as long goes back to eager.


class Timing:
    def __init__(self) -> None:
        self.before: list[float] = []  # the seconds of eager steps
        self.after: list[float] = []
        self.wants_eager = False  # whether the next steps must be eager, to be timed again
        self._again: list[float] = []

    def is_done(self) -> bool:
        return len(self.after) >= TIMED and not self.wants_eager

    def add_compiled(self, seconds: float) -> None:
        self.after.append(seconds)
        if len(self.after) == TIMED and not torch.are_deterministic_algorithms_enabled():
            self.wants_eager = not self.before or statistics.median(self.after) > CLOSE * min(self.before)

    def add_eager(self, seconds: float) -> None:
        (self._again if self.wants_eager else self.before).append(seconds)
        if len(self._again) == TIMED:
            self.before, self.wants_eager = self._again, False

    def compiled_is_slower(self) -> bool:
        """Loading data or saving can slow any step, so the best step and the typical one must agree."""
        picks = (min, statistics.median)
        return len(self._again) == TIMED and all(pick(self.after) > SLOWER * pick(self.before) for pick in picks)


def now(device: torch.device) -> float:
    """A step lasts from one call to the next, so it includes the backward pass and the optimizer."""
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter()
