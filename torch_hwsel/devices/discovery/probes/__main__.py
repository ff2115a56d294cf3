"""Run one probe: `__main__.py MARK OPTIONS SYS_PATH FILE ARG...`. An answer is MARK, then one line of JSON.

With `repeat` among the options it answers once for each line of input, each time from a fresh fork.
"""

import importlib.machinery
import json
import os
import sys
import types
from collections.abc import Callable


def outcome(function: Callable[..., object], *args: str) -> dict[str, object]:
    try:
        return {"answer": function(*args)}
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0]}


def tell(channel: int, mark: str, found: dict[str, object]) -> None:
    """Drivers print to the same pipe, so an answer starts a line of its own."""
    with open(channel, "w", closefd=False) as pipe:
        pipe.write(f"\n{mark}{json.dumps(found)}\n")


def main() -> None:
    mark, options, paths, file, *args = sys.argv[1:]
    standard = sys.path[:]
    if "site" in options:
        importlib.import_module("site").main()
    sys.path[:] = [*standard, *paths.split(os.pathsep)]  # No file of the user's may hide a standard module.
    channel, module = os.dup(1), types.ModuleType("probe")
    found = outcome(lambda: importlib.machinery.SourceFileLoader("probe", file).exec_module(module))
    if "error" in found or "repeat" not in options:
        tell(channel, mark, found if "error" in found else outcome(module.probe, *args))
        os._exit(0)
    while sys.stdin.readline():
        if not (pid := os.fork()):
            tell(channel, mark, outcome(module.probe, *args))
            os._exit(0)
        if code := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            tell(channel, mark, {"exit": code})


if __name__ == "__main__":
    main()
