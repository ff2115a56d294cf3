"""The queue of waiters. Each has a lease on a record, and they are served in the order of their arrival times."""

import dataclasses
import re
import time
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..policy.backend import Backend
from ..policy.machine import DeviceInfo, Machine, identity
from . import claims, leases, promises, records
from .records import Record

_MOST_WAITERS = 1000  # of one user
_SILENT_SECONDS = 10.0  # a live waiter touches its file every second


class Waiter(NamedTuple):
    path: Path
    text: bytes
    record: Record

    @property
    def order(self) -> tuple[float, str]:
        return self.record.since + self.record.delay, self.path.name

    def is_unchanged(self) -> bool:
        file = leases.look(self.path)
        return file is not None and file.text == self.text and _is_fresh(file)

    def is_stopped(self) -> bool:
        """Sooner than its silence would tell, where this process can see that one."""
        import psutil

        try:
            process = psutil.Process(self.record.pid)
            stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
            return stopped and process.uids().effective == self.record.user
        except psutil.Error:
            return False


def _is_fresh(file: leases.Held) -> bool:
    """A time in the future means that the clock has been set back since the last touch."""
    return time.time() - file.touched < _SILENT_SECONDS


def _all(folder: Path, names: Iterable[str]) -> Iterator[tuple[Waiter, leases.Held]]:
    for name in names:
        if re.fullmatch(r"wait\.\d+\.\d+", name) and (file := leases.look(folder / name)):
            if record := records.read(file):
                yield Waiter(folder / name, file.text, record), file


def waiters(folder: Path, names: Iterable[str]) -> list[Waiter]:
    """Those in the queue, in order. A stopped one is left out, and has its place again when it goes on."""
    found = [waiter for waiter, file in _all(folder, names) if _is_fresh(file) and not waiter.is_stopped()]
    return sorted(found, key=lambda waiter: waiter.order)


class Ticket:
    """This caller's place in the queue."""

    def __init__(self, folder: Path, record: Record) -> None:
        """It comes after every waiter that is there, whatever the clock says."""
        last = max((waiter.order[0] for waiter, _ in _all(folder, leases.names(folder))), default=0.0)
        self.record = dataclasses.replace(
            record, delay=min(max(last + 1e-3 - record.since, 0.0), records.LONGEST_DELAY)
        )
        paths = (folder / f"wait.{leases.user_id()}.{n}" for n in range(_MOST_WAITERS))
        self._lease = leases.first_free(paths, lambda: self.record.line(), lasting=False)
        self.order = record.since + self.record.delay, self._lease.path.name

    def release(self) -> None:
        self._lease.release()


class State(NamedTuple):
    """What other processes hold and wait for, at one moment."""

    slots: dict[str, list[Path]]
    ahead: list[Waiter]
    holders: dict[str, list[Record]]

    def counted_on(self, machine: Machine) -> Machine:
        def counted(device: DeviceInfo) -> DeviceInfo:
            if device.backend is Backend.CPU:
                return device
            key = claims.key(device)
            waiting = sum(key in waiter.record.wants for waiter in self.ahead)
            promised = promises.outstanding(device, self.holders.get(key, ())) or None
            return dataclasses.replace(
                device, claims=len(self.slots.get(key, ())), waiters=waiting, promised_memory=promised
            )

        return dataclasses.replace(machine, devices=tuple(map(counted, machine.devices)))


def state(folder: Path | None, machine: Machine, ticket: Ticket | None = None) -> State:
    """To a caller without a ticket, every waiter is ahead."""
    if folder is None:
        return State({}, [], {})
    try:
        names = leases.names(folder)
    except FileNotFoundError:
        names = []
    ahead = [waiter for waiter in waiters(folder, names) if ticket is None or waiter.order < ticket.order]
    slots = claims.taken(folder, names, map(claims.key, machine.devices))
    holders = {key: [*filter(None, (claims.holder(slot, names) for slot in held))] for key, held in slots.items()}
    return State(slots, ahead, holders)


def keys(devices: Collection[DeviceInfo]) -> tuple[str, ...]:
    unique = {identity(device): device for device in devices if device.backend is not Backend.CPU}
    return tuple(sorted(map(claims.key, unique.values())))


def counted(machine: Machine) -> Machine:
    """`machine`, with each device's counts of other processes' claims and of waiters."""
    if (folder := claims.folder_for(machine)) is None:
        return machine
    with claims.locked(folder, seconds=2):
        return state(folder, machine).counted_on(machine)
