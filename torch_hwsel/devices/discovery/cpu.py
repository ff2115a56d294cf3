"""The CPU, as far as this process's container lets it use it."""

import math
import os
import platform
import posixpath
from collections.abc import Iterator

from ..policy.backend import Backend
from ..policy.machine import DeviceInfo
from . import installed_torch, sysfs

_VECTOR_PREFIXES = ("sse", "ssse", "avx", "fma", "amx", "asimd", "neon", "sve", "bf16", "vsx", "altivec", "vx")
_NATIVE_HALVES = {"bfloat16": {"avx512_bf16", "amx_bf16", "bf16"}, "float16": {"avx512_fp16", "asimdhp"}}


def discover(notes: list[str]) -> list[DeviceInfo]:
    first = (sysfs.text("/proc/cpuinfo") or "").partition("\n\n")[0]
    info = {
        key.strip().lower(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())
    }
    flags = (info.get("flags") or info.get("features") or "").split()
    vectors = [flag for flag in flags if flag.startswith(_VECTOR_PREFIXES)]
    if not flags and (torch := installed_torch.imported()):
        capability = torch.backends.cpu.get_cpu_capability().lower()
        vectors = [] if capability in ("default", "no avx") else [capability]
    total, free = _memory()
    return [
        DeviceInfo(
            Backend.CPU,
            info.get("model name") or platform.machine() or "CPU",
            arch=platform.machine() or None,
            total_memory=total,
            free_memory=free,
            vector_instructions=tuple(vectors) or None,
            cores=_cores(),
            dtypes=("float32", "float64", *(name for name, signs in _NATIVE_HALVES.items() if signs & {*flags})),
        )
    ]


def _groups(controller: str) -> Iterator[str]:
    """This process's control group and its ancestors, any of which may set a limit."""
    for line in (sysfs.text("/proc/self/cgroup") or "").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            while True:
                yield f"/sys/fs/cgroup/{controller if controllers else ''}{path}"
                if path == posixpath.dirname(path):
                    break
                path = posixpath.dirname(path)


def _memory() -> tuple[int, int]:
    import psutil

    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for group in _groups("memory"):
        limit = sysfs.number(f"{group}/memory.max") or sysfs.number(f"{group}/memory.limit_in_bytes")
        if limit and limit < memory.total:
            used = sysfs.number(f"{group}/memory.current") or sysfs.number(f"{group}/memory.usage_in_bytes") or 0
            counts = dict(line.split()[:2] for line in (sysfs.text(f"{group}/memory.stat") or "").splitlines())
            reclaimable = int(counts.get("total_inactive_file") or counts.get("inactive_file") or 0)
            total, free = min(total, limit), min(free, limit, max(0, limit - used + reclaimable))
    return total, free


def _cores() -> int | None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    for group in _groups("cpu"):
        quota, _, period = (sysfs.text(f"{group}/cpu.max") or "").partition(" ")
        if not quota:
            quota, period = (sysfs.text(f"{group}/cpu.cfs_{part}_us") or "" for part in ("quota", "period"))
        if cores and quota.isdigit() and period.isdigit():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
