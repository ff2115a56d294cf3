"""Memory that jobs have asked for with `min_memory`, and do not use yet. It is not free for another job to count on."""

import contextlib
from collections.abc import Sequence

from ..discovery import cuda
from ..policy.machine import DeviceInfo
from .records import Record


def family(pid: int) -> set[int] | None:
    """A process's number and its ancestors'. None if a container hides it."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return {pid, *(parent.pid for parent in psutil.Process(pid).parents())}
    return None


def unattributed(device: DeviceInfo) -> int:
    """The bytes in use by no process that we can see: all of them in many containers, and on AMD's cards."""
    if device.total_memory is None or device.free_memory is None:
        return 0
    seen = sum(memory or 0 for pid, memory in cuda.running(device) if pid > 0 and family(pid))
    return max(0, device.total_memory - device.free_memory - seen)


def outstanding(device: DeviceInfo, holders: Sequence[Record]) -> int:
    """Unattributed memory that has come into use since the first of these promises counts as the holders'."""
    promising = [record for record in holders if record.promised]
    if not promising:
        return 0
    processes = [(family(pid) or set(), memory or 0) for pid, memory in cuda.running(device) if pid > 0]
    owed = sum(
        max(0, record.promised - sum(memory for pids, memory in processes if record.pid in pids))
        for record in promising
    )
    growth = unattributed(device) - min(promising, key=lambda record: record.since).unattributed
    return max(0, owed - max(0, growth))
