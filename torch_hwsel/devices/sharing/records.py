"""Who holds a device or waits for one, as written in the claim directory. Another user's record is untrusted."""

import dataclasses
import json
import os
import re
import sys
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..policy.decision import printable
from .leases import Held

_LONGEST_TEXT = 80
LONGEST_DELAY = 1e9  # seconds
_YEAR_3000 = 32_503_680_000


@dataclass(frozen=True)
class Record:
    pid: int
    program: str
    since: float
    request: str = ""  # a waiter's, in words
    wants: tuple[str, ...] = ()  # the keys of the devices that a waiter could use
    user: int | None = None  # the file's owner, which nobody can forge
    name: str = ""  # from `hwsel run --name`
    promised: int = 0  # bytes of the device's memory that a holder asked for
    unattributed: int = 0  # what `promises.unattributed` gave then
    delay: float = 0.0  # added to a waiter's `since` for its place, where the clock has been set back

    def line(self) -> bytes:
        fields = dataclasses.asdict(self)
        del fields["user"]
        return json.dumps(fields, separators=(",", ":")).encode()


class Job(NamedTuple):
    """What others are told that a claim or a wait is for."""

    program: str | None = None  # a path. By default it is the script that Python runs.
    name: str = ""


def of_this_process(job: Job) -> Record:
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    name = os.path.basename(job.program or script or sys.executable or "python")
    if name == "__main__.py" and script:
        name = os.path.basename(os.path.dirname(script))
    return Record(os.getpid(), tidy(name), time.time(), name=tidy(job.name))


def tidy(text: str) -> str:
    return printable(text[:_LONGEST_TEXT])


def read(held: Held) -> Record | None:
    """None for anything but a well-formed record. Unknown keys are ignored."""
    try:
        fields: Any = json.loads(held.text)
        pid, program, since, request, wants = (fields[key] for key in ("pid", "program", "since", "request", "wants"))
        sound = type(pid) is int and 0 < pid < 2**31 and type(since) is float and 0 < since < _YEAR_3000
        name, amounts = fields.get("name", ""), [fields.get(key, 0) for key in ("promised", "unattributed")]
        sound = sound and all(type(amount) is int and 0 <= amount < 2**63 for amount in amounts)
        delay = fields.get("delay", 0.0)
        if (
            sound
            and type(delay) is float
            and 0 <= delay <= LONGEST_DELAY
            and type(program) is type(request) is type(name) is str
            and all(re.fullmatch(r"[\w-]{1,40}", key) for key in wants)
        ):
            promised, unattributed = amounts
            texts = tidy(request), tuple(wants), held.owner, tidy(name)
            return Record(pid, tidy(program), since, *texts, promised, unattributed, delay)
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return None
