"""Where the user's cache is. It needs no Triton."""

import os
from pathlib import Path


def directory() -> Path:
    if chosen := os.environ.get("HWSEL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "torch-hwsel")
