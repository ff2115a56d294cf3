"""A visibility mask that this process sets for itself, for a runtime that drives one device in each process."""

import os
from collections.abc import Callable

from ...errors import NoDeviceError


class OwnMask:
    """A runtime reads `variable` as it starts. `has_started` says whether that moment has passed."""

    def __init__(self, variable: str, has_started: Callable[[], bool], too_late: str) -> None:
        self._variable, self._has_started, self._too_late = variable, has_started, too_late
        self._replaced: list[str | None] = []

    def set(self, value: str, device: object) -> None:
        if os.environ.get(self._variable) == value:
            return
        if self._has_started():
            raise NoDeviceError(f"cannot use {device}, since {self._too_late}")
        self._replaced.append(os.environ.get(self._variable))
        os.environ[self._variable] = value

    def restore(self) -> None:
        """Put back the user's mask, unless the runtime has started meanwhile."""
        if self._replaced and not self._has_started():
            if self._replaced[0] is None:
                os.environ.pop(self._variable, None)
            else:
                os.environ[self._variable] = self._replaced[0]
        self._replaced.clear()
