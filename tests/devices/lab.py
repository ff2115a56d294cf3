"""Jobs on a shared machine. Each is a fork of the test, which spares it the import of torch."""

import contextlib
import logging
import os
import signal
import sys
import time
import traceback
import warnings

import psutil

import torch_hwsel as hw
from torch_hwsel import cli
from torch_hwsel.devices.sharing import usage


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.01)
    return found


class Job:
    """`function()` in a session of its own, with its output in a file."""

    def __init__(self, function, log, user=None):
        self._log, self._status = log, None
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            self.pid = os.fork()
        if self.pid:
            os.close(output)
            return
        status = 99
        try:
            os.setsid(), os.dup2(output, 1), os.dup2(output, 2)
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.stdout = sys.stderr = open(1, "w", buffering=1)
            logging.getLogger().handlers.clear()
            warnings.simplefilter("error", hw.HwselWarning)
            if user:
                os.umask(0o077), os.setgroups([]), os.setgid(user), os.setuid(user)
            status = function() or 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)

    @property
    def output(self):
        return self._log.read_text()

    def says(self, words):
        try:
            return until(lambda: words in self.output and self.output)
        except AssertionError:
            raise AssertionError(f"{words!r} is not in {self.output!r}") from None

    @property
    def status(self):
        if self._status is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self._status = os.waitstatus_to_exitcode(found[1])
        return self._status

    def wait(self):
        until(lambda: self.status is not None)
        return self.status

    def kill(self):
        """With all that it has started."""
        for send in (os.kill, os.killpg)[self.status is not None :]:
            with contextlib.suppress(ProcessLookupError):
                send(self.pid, signal.SIGKILL)
        self.wait()

    def cpu_seconds(self):
        family = [psutil.Process(self.pid), *psutil.Process(self.pid).children()]
        return sum(sum(process.cpu_times()[:4]) for process in family)


class Lab:
    def __init__(self, folder):
        self._folder, self.jobs = folder, []

    def start(self, function, user=None):
        self.jobs.append(Job(function, self._folder / f"job-{len(self.jobs)}.log", user))
        return self.jobs[-1]

    def picks(self, count=1, user=None, **request):
        """A job that says "got 0 1." and then holds its cards."""

        def job():
            print(f"got {' '.join(str(device.index) for device in hw.best_devices(count, **request))}.")
            time.sleep(600)

        return self.start(job, user)

    def holds(self, count=1, **request):
        (job := self.picks(count, **request)).says("got")
        return job

    def waits(self, count=1, **request):
        (job := self.picks(count, **{"wait": 600, "idle": True} | request)).says("in the queue")
        return job

    def hwsel(self, *args, user=None):
        def job():
            warnings.resetwarnings()
            return cli.main(args)

        return self.start(job, user)


def claims():
    return [device.claims for device in hw.list_devices()[1:]]


def people(index=0):
    machine = hw.Machine.current()
    return usage.current(machine)[machine.devices[1 + index]]
