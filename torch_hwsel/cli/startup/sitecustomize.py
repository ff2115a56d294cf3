"""`hwsel run --compile` puts this folder first on PYTHONPATH, so that each Python of the command runs this file."""

import importlib
import os
import sys
from typing import Any


def _start(torch: Any) -> None:
    from torch_hwsel.compiler import everywhere

    everywhere.start()


def _run_the_one_that_this_hides() -> None:
    folder, ours = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if each != folder]
    try:
        importlib.import_module(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


def _wait_for_torch() -> None:
    try:
        import wrapt

        import torch_hwsel  # noqa: F401
    except ImportError as error:
        print(f"hwsel: warning: nothing will be compiled in {sys.executable}: {error}", file=sys.stderr)
    else:
        wrapt.register_post_import_hook(_start, "torch")


if __name__ == "sitecustomize":
    _wait_for_torch()
    _run_the_one_that_this_hides()
