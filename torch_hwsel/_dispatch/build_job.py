"""Compile one library into the cache: `python build_job.py STEM COMPILER ARGUMENTS...`.

It is a process of its own, so that the build need not end before the program that started it. A library's name ends in
its checksum, since loading one that was cut short kills the process.
"""

import hashlib
import subprocess
import sys
from pathlib import Path


def _name(stem: Path, file: Path) -> Path:
    return stem.with_name(f"{stem.name}-{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}.so")


def _libraries(stem: Path) -> list[Path]:
    return sorted(stem.parent.glob(f"{stem.name}-*.so"))


def find(stem: Path) -> Path | None:
    """The library, if it is there and whole."""
    try:
        return next((path for path in _libraries(stem) if path == _name(stem, path)), None)
    except FileNotFoundError:  # A job has just removed a damaged one.
        return None


def main(stem: Path, compile: list[str]) -> None:
    import filelock

    with filelock.FileLock(stem.with_suffix(".lock")):
        if find(stem):  # Another job held the lock first.
            return
        for damaged in _libraries(stem):
            damaged.unlink()
        draft = stem.with_suffix(".draft")
        try:
            if subprocess.run([*compile, "-o", draft]).returncode == 0:
                draft.replace(_name(stem, draft))
        finally:
            draft.unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
