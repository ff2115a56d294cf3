"""Ask a driver from a child process, so that its crash, hang or chatter costs nothing else."""

import functools
import json
import math
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from ... import _torch_private as private
from .. import snapshot
from ..backend import Backend
from ..machine import DeviceInfo

_DRIVER_SECONDS, _TORCH_SECONDS = 20.0, 60.0
_MOST_BYTES = 1 << 20
_PROBES = Path(__file__).with_name("probes")


class ProbeError(Exception):
    def __str__(self) -> str:
        # The text goes into snapshots, and a directory can hold a user's name.
        return re.sub(r"(?:[A-Za-z]:)?(?:[/\\][^\s/\\'\"]+)+[/\\]", "", super().__str__())[:400]


def _timeout(default: float) -> float:
    typed = os.environ.get("HWSEL_PROBE_TIMEOUT", "").strip()
    if not typed:
        return default
    if not re.fullmatch(r"\d*\.?\d+ ?s?", typed) or not 0 < (seconds := float(typed.rstrip(" s"))) < math.inf:
        raise ValueError(f"HWSEL_PROBE_TIMEOUT is {typed!r}: set it to a number of seconds above 0")
    return seconds


class Probe:
    """The `probe` function of one file in `folder`, which starts running at once."""

    def __init__(self, name: str, *args: str, folder: Path = _PROBES, imports_torch: bool = False) -> None:
        self._name = name
        self._seconds = _timeout(_TORCH_SECONDS if imports_torch else _DRIVER_SECONDS)
        self._deadline = time.monotonic() + self._seconds
        self._line = b""
        self._process: subprocess.Popen[bytes] | None = None
        # Without `site`, Python starts in a few milliseconds. torch may need its .pth files.
        flags = ["-I"] if imports_torch else ["-I", "-S"]
        runner = [str(_PROBES / "__main__.py"), os.pathsep.join(map(str, sys.path)), str(folder / f"{name}.py")]
        try:
            self._chatter = tempfile.TemporaryFile()
            self._process = subprocess.Popen(
                [sys.executable, *flags, *runner, *args],
                stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=self._chatter,
            )  # fmt: skip
        except OSError as error:
            raise ProbeError(f"the {name} probe could not start: {error}") from None
        self._answered = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        """Unloading a driver takes as long as loading it, so the answer does not wait for the exit."""
        assert self._process and self._process.stdout
        with self._process.stdout as pipe:
            self._line = pipe.readline(_MOST_BYTES)
        if self._line:
            self._answered.set()
        self._process.wait()
        self._answered.set()

    def answer(self) -> Any:
        assert self._process
        with self._chatter:
            try:
                in_time = self._answered.wait(self._deadline - time.monotonic())
            finally:
                self._process.kill()
            if not in_time:
                raise ProbeError(f"the {self._name} probe hung, and was stopped after {self._seconds:g} s")
            if not self._line:
                code = self._process.returncode
                self._chatter.seek(max(0, self._chatter.seek(0, os.SEEK_END) - 1000))
                words = self._chatter.read().decode(errors="replace").strip().rpartition("\n")[2]
                ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                raise ProbeError(f"the {self._name} probe crashed ({ending}) {words}".strip())
        try:
            ((outcome, value),) = json.loads(self._line).items()
        except (ValueError, AttributeError):
            raise ProbeError(f"the {self._name} probe printed rubbish: {self._line[:60]!r}") from None
        if outcome != "answer":
            raise ProbeError(value)
        return value


def device(backend: Backend, facts: dict[str, Any]) -> DeviceInfo:
    """A driver's numbers get the same checks as a snapshot's."""
    try:
        return snapshot.read_device({"backend": str(backend), **facts}, "the driver's answer")
    except ValueError as error:
        raise ProbeError(error) from None


@functools.cache
def compiled_architectures() -> tuple[str, ...]:
    """The architectures in this torch. Asking spoils CUDA for later forks, so a fork does the asking."""
    if not hasattr(os, "fork") or torch.cuda.is_initialized():
        return tuple(private.cuda_arch_flags())
    readable, writable = os.pipe()
    with open(readable, "rb", buffering=0) as answer, open(writable, "wb", buffering=0) as sink:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about threads: the fork takes no lock
                pid = os.fork()
        except OSError as error:
            raise ProbeError(error) from None
        if pid == 0:
            try:
                sink.write(" ".join(private.cuda_arch_flags()).encode() + b"\n")
            finally:
                os._exit(0)
        sink.close()
        waiting = select.poll()
        waiting.register(answer)
        text = answer.read(4096) if waiting.poll(_timeout(_DRIVER_SECONDS) * 1000) else b""
    if not text:
        os.kill(pid, signal.SIGKILL)
    threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True).start()
    if not text:
        raise ProbeError("torch did not answer")
    return tuple(text.decode().split())
