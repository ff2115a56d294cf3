"""Run a command under this process's claims, and pass signals on to it: the work of `hwsel run`."""

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence

from ..discovery import child
from ..sharing import claims

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_FORWARDED = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

# A signal does not say whether it was sent to us alone, or to our whole group and so to the command too. This
# process is in the group with those signals blocked, and says which it has had. It also has the claims, and outlives
# a killed `hwsel run` for as long as the command does, even one that closes what it inherits.
_WITNESS = """
import os, signal, sys, time
for number in map(int, sys.stdin):
    time.sleep(0.05)
    os.write(1, b"y" if number in signal.sigpending() and signal.sigwait([number]) else b"n")
job = int(sys.argv[1])
while os.kill(job, 0) or not os.path.exists("/proc/self") or ") Z " not in open(f"/proc/{job}/stat").read():
    time.sleep(0.1)
"""


def _witness(job: int, descriptors: Sequence[int]) -> "subprocess.Popen[bytes] | None":
    if sys.platform == "win32" or not (python := child.interpreter()):
        return None
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    try:
        # By its real path, so that `pkill -f` of a project's or of this program's name does not pass for a group.
        return subprocess.Popen(
            [os.path.realpath(python), "-I", "-S", "-c", _WITNESS, str(job)],
            bufsize=0,
            pass_fds=descriptors,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:  # The command is running, and must still be waited for.
        return None
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _has_reached(job: int, number: int, witness: "subprocess.Popen[bytes] | None") -> bool:
    if sys.platform == "win32":
        return number == signal.SIGINT  # A console tells all of its programs.
    with contextlib.suppress(OSError):
        if witness and witness.stdin and witness.stdout:
            witness.stdin.write(b"%d\n" % number)
            return witness.stdout.read(1) == b"y" and os.getpgid(job) == os.getpgrp()
    return False


def run(command: Sequence[str], env: Mapping[str, str], inherited: claims.Inherited) -> int:
    """Returns the command's exit status as a shell would."""
    events: queue.SimpleQueue[int] = queue.SimpleQueue()  # signals, and 0 for the command's end
    with contextlib.ExitStack() as stack:
        stack.callback(inherited.close)

        def catch(numbers: Sequence[int]) -> None:
            for number in numbers:
                stack.callback(signal.signal, number, signal.signal(number, lambda caught, _: events.put(caught)))

        # nohup ignores it, for example.
        ignored = [number for number in _FORWARDED if signal.getsignal(number) == signal.SIG_IGN]
        catch([number for number in _FORWARDED if number not in ignored])
        for descriptor in inherited.descriptors:
            os.set_inheritable(descriptor, True)
        # Windows itself would look beside this interpreter first, and so miss a virtual environment's.
        program = shutil.which(command[0], path=env.get("PATH"))
        process = subprocess.Popen(command, executable=program, env={**env, **inherited.variables}, close_fds=False)
        catch(ignored)
        inherited.started(process.pid)
        if witness := _witness(process.pid, inherited.descriptors):
            stack.callback(stack.enter_context(witness).kill)
        threading.Thread(target=lambda: events.put(0 * process.wait()), daemon=True).start()

        pending: list[int] = []
        while process.returncode is None:
            with contextlib.suppress(queue.Empty):  # A signal that another thread takes does not end this wait.
                number = pending.pop(0) if pending else events.get(timeout=0.2)
                if number and _has_reached(process.pid, number, witness):
                    # `timeout` signals its child and then its group, and means one signal.
                    pending += [other for _ in range(events.qsize()) if (other := events.get()) != number]
                elif number:
                    process.send_signal(number)
        return process.returncode if process.returncode >= 0 else 128 - process.returncode
