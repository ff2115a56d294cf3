"""Ask a driver from a child process, so that its crash, hang or chatter costs nothing else."""

import contextlib
import functools
import importlib
import json
import math
import os
import queue
import re
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any

from ..policy import snapshot
from ..policy.backend import Backend
from ..policy.machine import DeviceInfo
from . import installed_torch, probes
from .probes import __main__ as runner

if TYPE_CHECKING:  # so that the tools that freeze a program find them
    from .probes import libcuda, nvml  # noqa: F401

_DRIVER_SECONDS, _TORCH_SECONDS, _LONGEST_SECONDS = 20.0, 60.0, 1e6
_MOST_BYTES = 1 << 20
_MARK = "hwsel-probe-says:"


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
    return min(seconds, _LONGEST_SECONDS)


class _Asking:
    """A question that is under way. A subclass starts the work, and says how to stop it."""

    def __init__(self, name: str, seconds: float) -> None:
        self._name, self._seconds = name, _timeout(seconds)
        self._deadline = time.monotonic() + self._seconds
        self._outcomes: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._last_words = ""
        self.stop: Callable[[], object] = lambda: None
        self.repeats = False

    def _listen(self, pipe: IO[bytes], wait: Callable[[], int]) -> None:
        """Unloading a driver takes as long as loading it, so an answer does not wait for the exit."""

        def listen() -> None:
            with pipe:
                while line := pipe.readline(_MOST_BYTES):
                    if (text := line.decode(errors="replace").strip()).startswith(_MARK):
                        self._outcomes.put(text.removeprefix(_MARK))
                    else:
                        self._last_words = text[-300:] or self._last_words
            self.stop, self.repeats = lambda: None, False
            self._outcomes.put({"exit": wait()})

        threading.Thread(target=listen, daemon=True).start()

    def answer(self) -> Any:
        try:
            found = self._outcomes.get(timeout=max(self._deadline - time.monotonic(), 0))
            ((outcome, value),) = (json.loads(found) if isinstance(found, str) else found).items()
        except queue.Empty:
            self.repeats = False
            raise ProbeError(f"the {self._name} probe hung, and was stopped after {self._seconds:g} s") from None
        except (ValueError, AttributeError):
            raise ProbeError(f"the {self._name} probe printed rubbish: {found[:60]!r}") from None
        finally:
            if not self.repeats:
                self.stop()
        if outcome == "exit":
            ending = signal.strsignal(-value) if value < 0 else f"exit status {value}"
            raise ProbeError(f"the {self._name} probe crashed ({ending}) {self._last_words}".strip())
        if outcome != "answer":
            raise ProbeError(value)
        return value

    def in_fork(self, function: Callable[[], object]) -> None:
        try:
            readable, writable = os.pipe()
            with warnings.catch_warnings():
                # Python warns about threads, whose locks a probe does not take.
                warnings.simplefilter("ignore", DeprecationWarning)
                pid = os.fork()
        except OSError as error:
            raise ProbeError(f"the {self._name} probe could not start: {error}") from None
        if pid == 0:
            try:
                os.dup2(writable, 1), os.dup2(writable, 2)
                runner.tell(writable, _MARK, runner.outcome(function))
            finally:
                os._exit(0)
        os.close(writable)
        self.stop = lambda: _kill(pid)
        self._listen(open(readable, "rb"), lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


class Probe(_Asking):
    """The `probe` function of one module in `package`, which starts running at once."""

    def __init__(
        self, name: str, *args: str, package: ModuleType = probes, imports_torch: bool = False, repeats: bool = False
    ) -> None:
        super().__init__(name, _TORCH_SECONDS if imports_torch else _DRIVER_SECONDS)

        def function() -> object:
            return importlib.import_module(f"{package.__name__}.{name}").probe(*args)

        if interpreter():
            self._in_interpreter(os.path.join(package.__path__[0], f"{name}.py"), args, imports_torch, repeats)
        elif sys.platform == "linux" and not (imports_torch and installed_torch.is_initialized("cuda")):
            self.in_fork(function)
        else:
            threading.Thread(target=lambda: self._outcomes.put(runner.outcome(function)), daemon=True).start()

    def _in_interpreter(self, file: str, args: tuple[str, ...], site: bool, repeats: bool) -> None:
        # Without `site`, Python starts in a few milliseconds. torch may need its .pth files.
        self.repeats = repeats and sys.platform == "linux"
        options = ",".join(name for name, wanted in (("site", site), ("repeat", self.repeats)) if wanted)
        command = [sys.executable, "-I", "-S", runner.__file__, _MARK, options, os.pathsep.join(map(str, sys.path))]
        try:
            process = subprocess.Popen(
                [*command, file, *args],
                stdin=subprocess.PIPE if self.repeats else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=self.repeats,
            )
        except OSError as error:
            raise ProbeError(f"the {self._name} probe could not start: {error}") from None
        assert process.stdout
        self._questions, self.stop = process.stdin, process.kill
        if self.repeats:
            self.stop = lambda: _kill(-process.pid)  # with its fork
            self.again()
        self._listen(process.stdout, lambda: (process.stdin and process.stdin.close(), process.wait())[1])

    def again(self) -> None:
        assert self._questions
        self._deadline = time.monotonic() + self._seconds
        with contextlib.suppress(OSError, ValueError):  # It has ended, which `answer` will report.
            os.write(self._questions.fileno(), b"\n")


def interpreter() -> str | None:
    """The Python to start. In a frozen program there is none: `sys.executable` is that program."""
    return None if getattr(sys, "frozen", False) or "__compiled__" in globals() else sys.executable or None


class _Kept(threading.local):
    probes: dict[tuple[str, ...], Probe] | None = None


_kept = _Kept()


@contextlib.contextmanager
def repeatedly() -> Iterator[None]:
    """Within this, `ask` keeps its child for the next time, which then costs a fork and not a start of Python."""
    kept = _kept.probes = {}
    try:
        yield
    finally:
        _kept.probes = None
        for probe in kept.values():
            probe.stop()


def ask(name: str, *args: str) -> Probe:
    if _kept.probes is None:
        return Probe(name, *args)
    if (probe := _kept.probes.get((name, *args))) and probe.repeats:
        probe.again()
    else:
        probe = _kept.probes[(name, *args)] = Probe(name, *args, repeats=True)
    return probe


def device(backend: Backend, facts: dict[str, Any]) -> DeviceInfo:
    """A driver's numbers get the same checks as a snapshot's."""
    try:
        return DeviceInfo(**snapshot.read_device({"backend": str(backend), **facts}, "the driver's answer"))
    except ValueError as error:
        raise ProbeError(error) from None


@functools.cache
def compiled_architectures() -> tuple[str, ...]:
    """The architectures in this torch. Asking breaks CUDA for later forks, so a fork does the asking."""
    if not installed_torch.imported() and not installed_torch.versions().hip:
        if archs := installed_torch.cuda_architectures():
            return archs
        raise ProbeError("torch's library does not list them")
    import torch

    from ... import _torch_private as private

    if not hasattr(os, "fork") or torch.cuda.is_initialized():
        return tuple(private.cuda_arch_flags())
    asking = _Asking("architecture", _DRIVER_SECONDS)
    asking.in_fork(private.cuda_arch_flags)
    return tuple(asking.answer())
