"""Run one probe: `__main__.py SYS_PATH FILE ARG...`. Prints one line of JSON."""

import importlib.machinery
import json
import os
import sys
import types


def main() -> None:
    paths, file, *args = sys.argv[1:]
    sys.path[:] = paths.split(os.pathsep)
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # drivers print, and must not print into the answer
    try:
        module = types.ModuleType("probe")
        importlib.machinery.SourceFileLoader("probe", file).exec_module(module)
        outcome = {"answer": module.probe(*args)}
    except Exception as error:
        outcome = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
    print(json.dumps(outcome), file=channel, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
