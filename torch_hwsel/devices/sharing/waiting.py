"""Join the queue, and sleep until something happens that could change the decision.

Between decisions a waiter looks only at files that it knows to be held. That disturbs nobody and needs
no lock, so a waiter can be stopped without holding the others up.
"""

import dataclasses
import itertools
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path

from ..policy import rules
from ..policy.machine import DeviceInfo
from ..policy.request import Request
from . import claims, leases, queue, records

_GLANCE_SECONDS = 0.1
_FRONT = 6  # places further back look less often: merely waking is most of a waiter's cost
_GLANCES_A_STOP_CHECK = 5
_LOAD_SECONDS = 0.6  # between readings of the load on a device that nobody has claimed
_REVIEW_SECONDS = 5.0

_log = logging.getLogger("torch_hwsel")


def _in_words(asked: Request) -> str:
    noun = "devices" if asked.count > 1 else "device"
    words = f"{asked.count} idle {noun}" if asked.idle else f"{asked.count} {noun}"
    return words + (f" with {rules.gibibytes(asked.min_memory)} free" if asked.min_memory else "")


class Wait:
    """One call's wait, from its first decision to its last."""

    def __init__(self, asked: Request, seconds: float, job: records.Job) -> None:
        self._asked, self._job = asked, job
        self._deadline = time.monotonic() + seconds
        self._wants: tuple[DeviceInfo, ...] = ()
        self._place = 0
        self.ticket: queue.Ticket | None = None

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def join(self, folder: Path | None, wants: tuple[DeviceInfo, ...], report: claims.Report) -> None:
        """Take a place in the queue, or keep it with what this caller could use now."""
        self._wants = wants
        if self.ticket:
            self.ticket.record = dataclasses.replace(self.ticket.record, wants=queue.keys(wants))
        elif folder and queue.keys(wants):
            record = records.of_this_process(self._job)
            try:
                self.ticket = queue.Ticket(
                    folder, dataclasses.replace(record, request=_in_words(self._asked), wants=queue.keys(wants))
                )
            except OSError as error:
                report(error)

    def leave(self) -> None:
        if self.ticket:
            self.ticket.release()
            self.ticket = None

    def say(self, where: str) -> None:
        limit = "" if self.left == math.inf else f" up to {self.left:.0f} s"
        names = ", ".join(sorted(map(str, self._wants)))
        _log.warning("hwsel: waiting%s for %s, of %s: %s", limit, _in_words(self._asked), names, where)

    def _announce(self, rivals: list[queue.Waiter]) -> None:
        if len(rivals) + 1 != self._place:
            self._place = len(rivals) + 1
            self.say(f"number {self._place} in the queue")

    def sleep(self, state: queue.State, has_eased: Callable[[], bool]) -> None:
        """Return once it is worth deciding again. `has_eased` reads the devices, which costs more than files do."""
        unbarred = {claims.key(device) for device in self._wants}
        rivals = [waiter for waiter in state.ahead if not unbarred.isdisjoint(waiter.record.wants)]
        self._announce(rivals)
        # Of the waiters ahead for a device, the last stands for all: nothing can change until it has left.
        watched = []
        for waiter in reversed(rivals):
            if not unbarred.isdisjoint(waiter.record.wants):
                watched.append(waiter)
                unbarred -= {*waiter.record.wants}
        slots = [slot for key in unbarred for slot in state.slots.get(key, ())]
        reading = _LOAD_SECONDS if any(not state.slots.get(key) for key in unbarred) else _REVIEW_SECONDS

        load_check, review = time.monotonic() + reading, time.monotonic() + _REVIEW_SECONDS
        for glance in itertools.count(1):
            if (left := self.left) <= 0:
                return
            time.sleep(min(_GLANCE_SECONDS * (1 if self._place <= _FRONT else 2.5), left))
            if not (all(map(leases.look, slots)) and all(waiter.is_unchanged() for waiter in watched)):
                if not all(path.exists() for path in (*slots, *(waiter.path for waiter in watched))):
                    # A removed file is not a released claim, so let it come back.
                    time.sleep(2 * leases.TENDING_SECONDS)
                return
            if glance % _GLANCES_A_STOP_CHECK == 0 and any(waiter.is_stopped() for waiter in watched):
                return
            if (now := time.monotonic()) > review:
                review = now + _REVIEW_SECONDS
                self._announce(rivals := [waiter for waiter in rivals if waiter.is_unchanged()])
            if unbarred and now > load_check:
                if has_eased():
                    return
                took = time.monotonic() - now  # This takes seconds where it must import torch.
                load_check = now + max(reading, min(5 * took, took + 2 * _REVIEW_SECONDS))
