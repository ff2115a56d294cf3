"""Run a command on claimed devices: the work of `hwsel run`."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from types import FrameType

from . import claims
from .backend import MASKS, Backend
from .machine import DeviceInfo, identity

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


def confined(env: Mapping[str, str], devices: Sequence[DeviceInfo]) -> dict[str, str]:
    """`env`, changed so that a program sees only `devices`, numbered from 0."""
    backend = devices[0].backend
    result = {**env, claims.INHERITED: ",".join(map(identity, devices))}
    if backend not in MASKS:
        result["HWSEL_DEVICE"] = ",".join(map(str, devices))
        if backend is Backend.CPU:
            result |= {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1"}
        return result
    variable = MASKS[backend][0]
    if backend is Backend.CUDA:
        entries = [identity(device) for device in devices]  # a UUID means the same card in any order
    else:
        # An index counts through the mask that is in force, which the new one replaces.
        current = env.get(variable, env.get("CUDA_VISIBLE_DEVICES") if backend is Backend.ROCM else None)
        entries = [current.split(",")[d.index or 0].strip() if current else str(d.index) for d in devices]
    if backend is Backend.ROCM:
        result.pop("CUDA_VISIBLE_DEVICES", None)
    return result | {variable: ",".join(entries), "HWSEL_DEVICE": str(backend)}


def run(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Run `command`, passing signals on. Returns its exit status as a shell would."""
    process = subprocess.Popen(command, env=env, close_fds=False)

    def forward(number: int, frame: FrameType | None) -> None:
        # A terminal sends its own signals to the whole foreground group, so the command has those already.
        if not (signal.Signals(number).name in ("SIGINT", "SIGQUIT") and _in_foreground()):
            process.send_signal(number)

    for name in _FORWARDED:
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), forward)
    status = process.wait()
    return status if status >= 0 else 128 - status


def _in_foreground() -> bool:
    if os.name == "nt":
        return True
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
