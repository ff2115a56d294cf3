"""Run Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def needs(condition, what):
    """Skip without `what`. CI installs everything, so there it is a failure."""
    if not condition:
        (pytest.fail if os.environ.get("HWSEL_TEST_NEEDS_ALL") else pytest.skip)(f"needs {what}")


def environment(**changes):
    """This process's variables, able to import the checkout. A value of None removes one."""
    paths = [str(ROOT), str(ROOT / "triton_kernels"), str(ROOT / "tests" / "startup"), os.environ.get("PYTHONPATH")]
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), "TRITON_INTERPRET": None, **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def python(*args, check=True, timeout=900, input=None, **variables):
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        env=environment(**variables),
        cwd=ROOT,
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done
