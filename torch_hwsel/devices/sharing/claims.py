"""Which devices other live processes have taken.

A claim is a lease on one of a device's numbered slot files, and claims are counted and made under a
lease on the file `lock`. Those files are empty, since any user may take them. A record beside the slot, which is
one user's own, says who has it.
"""

import collections
import contextlib
import dataclasses
import hashlib
import os
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ...errors import HwselWarning
from ..policy.backend import Backend
from ..policy.machine import CLAIMED, DeviceInfo, Machine, identity, inherited_claims
from . import leases, promises, records
from .leases import Lease
from .records import Job, Record

_SLOT = re.compile(r"((?:in-)?[0-9a-f]{32})\.\d{1,3}")
_MOST_SLOTS = 1000
_SETTLING_SECONDS = 3 * leases.TENDING_SECONDS

Report = Callable[[OSError], None]  # is told why the directory cannot be used
_warned = False


@dataclasses.dataclass
class _Claim:
    record: Record
    slot: str = ""
    leases: list[Lease] = dataclasses.field(default_factory=list)

    def line(self) -> bytes:
        import psutil

        if self.record.pid != os.getpid() and not psutil.pid_exists(self.record.pid):  # A fork carries on the work.
            self.record = dataclasses.replace(self.record, pid=os.getpid())
        return self.record.line()


_claims: dict[str, _Claim] = {}


def held() -> frozenset[str]:
    """The identities of the devices that this process holds, with a lock or without."""
    return frozenset(_claims)


def release(identities: Iterable[str]) -> None:
    for name in list(identities):
        for lease in _claims.pop(name).leases:
            lease.release()


def key(device: DeviceInfo) -> str:
    """What a device's files are named by.

    Inside `hwsel run` a device has another key. The job's processes then share out its devices among
    themselves, never wait for the claim that was made for them, and count as one claim outside.
    """
    outer = inherited_claims(os.environ).get(identity(device))
    return machine_wide_key(device) if outer is None else f"in-{_digest(identity(device) + outer)}"


def machine_wide_key(device: DeviceInfo) -> str:
    return _digest(identity(device))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def taken(folder: Path, names: Iterable[str], keys: Iterable[str]) -> dict[str, list[Path]]:
    """For each key, the slots that other processes hold."""
    wanted, ours = set(keys), {claim.slot for claim in _claims.values()}
    found = collections.defaultdict(list)
    for name in names:
        if (slot := _SLOT.fullmatch(name)) and slot[1] in wanted and name not in ours and leases.look(folder / name):
            found[slot[1]].append(folder / name)
    return found


def holder(slot: Path, names: Iterable[str]) -> Record | None:
    """None if the holder could not write its record."""
    beside = (leases.look(slot.with_name(name)) for name in names if name.startswith(f"{slot.name}.user"))
    return next((records.read(file) for file in beside if file), None)


def claim(folder: Path | None, device: DeviceInfo, job: Job, min_memory: int | None, report: Report) -> None:
    if device.backend is Backend.CPU:
        return
    is_new = identity(device) not in _claims
    mine = _claims.setdefault(identity(device), _Claim(records.of_this_process(job)))
    if min_memory and min_memory > mine.record.promised:
        before = mine.record.unattributed if mine.record.promised else promises.unattributed(device)
        mine.record = dataclasses.replace(mine.record, promised=min_memory, unattributed=before)
    if folder is None:
        return
    try:
        if is_new:
            _take(folder, device, mine)
        for lease in mine.leases:
            try:
                lease.tend()  # This writes the record.
            except OSError as error:  # If another user has its file, the claim is good without it.
                if leases.is_of_the_directory(error):
                    raise
    except OSError as error:
        report(error)


def _take(folder: Path, device: DeviceInfo, mine: _Claim) -> None:
    mine.leases.append(leases.first_free(folder / f"{key(device)}.{n}" for n in range(_MOST_SLOTS)))
    mine.slot = mine.leases[0].path.name
    mine.leases.append(Lease(folder / f"{mine.slot}.user{leases.user_id()}", mine.line).keep())
    outer = inherited_claims(os.environ).get(identity(device), "")
    if _SLOT.fullmatch(outer):  # Should all who have the outer claim die first, this process takes it over.
        mine.leases.append(Lease(folder / outer).keep())
        mine.leases.append(Lease(folder / f"{outer}.user{leases.user_id()}", mine.line).keep())


class Inherited:
    """This process's claims on `devices`, to be shared with a command."""

    def __init__(self, devices: Iterable[DeviceInfo]) -> None:
        self._claims = {name: _claims[name] for name in map(identity, devices) if name in _claims}
        self.variables = {CLAIMED: ",".join(f"{name}={claim.slot}" for name, claim in self._claims.items())}
        held = (lease.descriptor for claim in self._claims.values() for lease in claim.leases)
        self.descriptors = [descriptor for descriptor in held if descriptor is not None]

    def started(self, pid: int) -> None:
        for claim in self._claims.values():
            claim.record = dataclasses.replace(claim.record, pid=pid)
            for lease in claim.leases:
                lease.tend()

    def close(self) -> None:
        """The claims then last as long as anything that the command has left running."""
        for name in self._claims:
            for lease in _claims.pop(name).leases:
                lease.close()


def warn(problem: object) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"cannot claim devices, so jobs that start together may pick the same one: {problem}. "
            "Set HWSEL_CLAIM_DIR to a directory that you can write to.",
            HwselWarning,
            stacklevel=2,
        )


def folder_for(machine: Machine, report: Report = warn) -> Path | None:
    """The claim directory. None if there is nothing to claim, or if it cannot be used."""
    if any(device.backend is not Backend.CPU and device.index is not None for device in machine.devices):
        try:
            leases.names(folder := leases.directory())
            return folder
        except OSError as error:
            report(error)
    return None


@contextlib.contextmanager
def locked(folder: Path | None, seconds: float, settled: bool = False, report: Report = warn) -> Iterator[bool]:
    """The right to count and to claim, which one process has at a time. Gives False if `seconds` pass first.

    A new `lock` file may mean that the directory was cleaned. With `settled`, wait for claims to come back.
    """
    with contextlib.ExitStack() as stack:
        had, deadline = True, time.monotonic() + seconds
        try:
            if folder is not None:
                lease = Lease(folder / "lock", lasting=False)
                stack.callback(lease.release)
                while not (had := lease.take()) and time.monotonic() < deadline:
                    time.sleep(0.005)
                if had and settled:
                    time.sleep(min(max(lease.path.lstat().st_mtime + _SETTLING_SECONDS - time.time(), 0), 1))
        except OSError as error:
            report(error)
        yield had
