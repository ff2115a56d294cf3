"""Which devices other live processes have taken.

A claim is an operating-system lock on one of a device's numbered slot files, so it dies with its
process. The files stay empty and are never removed, which keeps a shared directory safe to use.
"""

import collections
import contextlib
import dataclasses
import hashlib
import os
import re
import stat
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import HwselWarning
from .backend import Backend
from .machine import DeviceInfo, Machine, identity

if TYPE_CHECKING:
    import filelock

# `hwsel run` lists here the devices that it has claimed for its command.
INHERITED = "HWSEL_CLAIMED"
_PATIENCE = 20.0  # seconds to wait for another process's turn to end
_MOST_SLOTS = 1000

_locks: dict[str, "filelock.BaseFileLock | None"] = {}
_warned = False


def held() -> frozenset[str]:
    """The identities of the devices that this process holds, with a lock or without."""
    return frozenset(_locks)


def release(identities: Iterable[str]) -> None:
    for name in list(identities):
        if lock := _locks.pop(name, None):
            lock.release()


def _directory() -> Path:
    if shared := os.environ.get("HWSEL_CLAIM_DIR", "").strip():
        path = Path(shared).expanduser()
        path.mkdir(parents=True, exist_ok=True)
    elif os.name == "nt":
        (path := Path(tempfile.gettempdir(), "hwsel")).mkdir(exist_ok=True)
    else:  # not TMPDIR, which schedulers set apart for each job
        (path := Path(f"/tmp/hwsel-{os.getuid()}")).mkdir(0o700, exist_ok=True)
        found = path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            raise PermissionError(f"{path} is not a directory that this user owns")
    return path


def _lock(path: Path) -> "filelock.BaseFileLock":
    import filelock

    with contextlib.suppress(FileNotFoundError):
        found = path.lstat()
        if not stat.S_ISREG(found.st_mode) or found.st_size or found.st_nlink > 1:
            raise PermissionError(f"{path} is not one of ours")  # locking it could empty someone's file
    # Anyone may open the file, so that users can count each other. The directory decides who gets to it.
    return filelock.FileLock(
        path,
        mode=0o666,
        thread_local=False,
        poll_interval=0.005,
        fallback_to_soft=False,
        preserve_lock_file=True,
    )


def _slot_prefix(device: DeviceInfo) -> str:
    return hashlib.sha256(identity(device).encode()).hexdigest()[:32]


class Turn:
    """The right to count and to claim, which one process has at a time."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory

    def count(self, machine: Machine) -> Machine:
        if self._directory is None:
            return machine
        prefixes = {_slot_prefix(device) for device in machine.devices}
        slots = (re.fullmatch(r"(\w{32})\.\d{1,3}", name) for name in os.listdir(self._directory))
        taken = collections.Counter(s[1] for s in slots if s and s[1] in prefixes and self._is_taken(s[0]))
        ours = [name for name, lock in _locks.items() if lock and lock.is_locked]
        ours += os.environ.get(INHERITED, "").split(",")
        devices = (
            d if d.backend is Backend.CPU
            else dataclasses.replace(d, claims=max(0, taken[_slot_prefix(d)] - ours.count(identity(d))))
            for d in machine.devices
        )  # fmt: skip
        return dataclasses.replace(machine, devices=tuple(devices))

    def claim(self, device: DeviceInfo) -> None:
        if device.backend is not Backend.CPU and identity(device) not in _locks:
            _locks[identity(device)] = self._free_slot(self._directory, device) if self._directory else None

    def _is_taken(self, name: str) -> bool:
        assert self._directory is not None
        try:
            with _lock(self._directory / name).acquire(blocking=False):
                return False
        except TimeoutError:
            return True
        except OSError:  # a link, a directory or some such, which nobody can hold
            return False

    @staticmethod
    def _free_slot(directory: Path, device: DeviceInfo) -> "filelock.BaseFileLock | None":
        problem: OSError | None = None
        for slot in range(_MOST_SLOTS):
            try:
                lock = _lock(directory / f"{_slot_prefix(device)}.{slot}")
                lock.acquire(blocking=False)
            except OSError as error:
                problem = error
            else:
                return lock
        _warn(problem)
        return None


def _warn(problem: OSError | None) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"cannot claim devices, so jobs that start together may pick the same one: {problem}. "
            "Set HWSEL_CLAIM_DIR to a directory that you can write to.",
            HwselWarning,
            stacklevel=2,
        )


@contextlib.contextmanager
def turn(machine: Machine) -> Iterator[Turn]:
    """Wait for the turn. A directory that cannot be used gives a warning, and a turn without claims."""
    with contextlib.ExitStack() as stack:
        directory = None
        if any(device.backend is not Backend.CPU and device.index is not None for device in machine.devices):
            try:
                candidate = _directory()
                stack.enter_context(_lock(candidate / "turn").acquire(_PATIENCE))
                os.listdir(candidate)
                directory = candidate
            except OSError as error:
                _warn(error)
        yield Turn(directory)


def counted(machine: Machine) -> Machine:
    """`machine`, with each device's count of other processes' claims."""
    with turn(machine) as now:
        return now.count(machine)
