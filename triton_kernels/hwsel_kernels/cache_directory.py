"""Where the user's cache is. It needs no torch."""

import os
from pathlib import Path

import platformdirs


def path() -> Path:
    return Path(os.environ.get("HWSEL_CACHE_DIR") or platformdirs.user_cache_dir("torch-hwsel")).expanduser()
