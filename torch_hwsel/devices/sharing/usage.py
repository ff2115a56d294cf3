"""Who is on each device, for `hwsel list`. None of this goes into a snapshot."""

import contextlib
import datetime
import os
from typing import NamedTuple

from ..discovery import cuda
from ..policy import rules
from ..policy.machine import DeviceInfo, Machine
from . import claims, leases, promises, queue, records
from .records import Record


class Process(NamedTuple):
    """Unknown is None."""

    user: str | None = None
    pid: int | None = None
    program: str | None = None
    since: str | None = None  # ISO 8601
    memory: int | None = None  # bytes on the device
    place: int | None = None  # a waiter's, in the queue for this device
    request: str | None = None  # what a waiter wants, or the memory that a holder asked for
    name: str | None = None  # the job's


class Usage(NamedTuple):
    holders: list[Process]
    others: list[Process]  # those that compute there without a claim
    waiting: list[Process]


def _when(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def _user(number: int | None) -> str | None:
    if number is None or os.name != "posix":
        return None
    import pwd

    try:
        return records.tidy(pwd.getpwuid(number).pw_name)
    except KeyError:
        return str(number)


def _recorded(record: Record | None) -> Process:
    if record is None:
        return Process()
    request = record.request or (rules.gibibytes(record.promised) if record.promised else None)
    return Process(
        _user(record.user), record.pid, record.program, _when(record.since), None, None, request, record.name or None
    )


def _running(pid: int, memory: int | None) -> tuple[Process, set[int]]:
    """A process that the driver lists, and its own and its ancestors' numbers. A container may hide it."""
    import psutil

    with contextlib.suppress(psutil.Error):
        found = psutil.Process(pid)
        name = records.tidy(found.name()).partition(" ")[0]  # A program may have put its arguments into its title.
        described = Process(records.tidy(found.username()), pid, name, _when(found.create_time()), memory)
        return described, promises.family(pid) or {pid}
    return Process(pid=pid, memory=memory), {pid}


def current(machine: Machine) -> dict[DeviceInfo, Usage]:
    found = {device: Usage([], [], []) for device in machine.devices}
    keys = {device: claims.machine_wide_key(device) for device in machine.devices}
    if folder := claims.folder_for(machine):
        with claims.locked(folder, seconds=2):
            names = leases.names(folder)
            slots, waiters = claims.taken(folder, names, keys.values()), queue.waiters(folder, names)
            for device, key in keys.items():
                found[device].holders.extend(_recorded(claims.holder(slot, names)) for slot in slots.get(key, ()))
                queued = (waiter.record for waiter in waiters if key in waiter.record.wants)
                found[device].waiting.extend(
                    _recorded(record)._replace(place=place) for place, record in enumerate(queued, 1)
                )
    for device, usage in found.items():
        for pid, memory in cuda.running(device):
            if pid == os.getpid():
                continue
            process, family = _running(pid, memory)
            at = next((at for at, holder in enumerate(usage.holders) if holder.pid in family), None)
            if at is None:
                usage.others.append(process)
            elif memory is not None:
                usage.holders[at] = usage.holders[at]._replace(memory=(usage.holders[at].memory or 0) + memory)
    return found
