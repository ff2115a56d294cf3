"""Run one probe: `__main__.py SYS_PATH NAME ARG...`. Prints one line of JSON."""

import json
import os
import sys


def main() -> None:
    paths, name, *args = sys.argv[1:]
    sys.path[:] = [os.path.dirname(__file__), *paths.split(os.pathsep)]
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # drivers print, and must not print into the answer
    try:
        outcome = {"answer": __import__(name).probe(*args)}
    except Exception as error:
        outcome = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
    print(json.dumps(outcome), file=channel, flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
