"""Locked files in a directory that other users may write to.

A lease is an operating-system lock, so it ends with the last process that has it, however that dies.
No file is ever removed or emptied, and none is trusted to be what its name says.
"""

import contextlib
import errno
import itertools
import os
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

TENDING_SECONDS = 0.25  # how soon a removed file comes back
_TOUCHING_SECONDS = 1.0
_MOST_BYTES = 1 << 14
_MOST_FILES = 20_000
_FLAGS = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))

_lock = threading.RLock()
_leases: set["Lease"] = set()
_tender: threading.Thread | None = None


def directory() -> Path:
    if shared := os.environ.get("HWSEL_CLAIM_DIR", "").strip():
        if (expanded := os.path.expanduser(shared)).startswith("~"):
            raise FileNotFoundError(f"{shared!r} names the home of an unknown user")
        (path := Path(expanded).absolute()).mkdir(parents=True, exist_ok=True)
    elif os.name == "nt":
        (path := Path(tempfile.gettempdir(), "hwsel")).mkdir(exist_ok=True)
    else:  # It is not TMPDIR, which schedulers set apart for each job.
        (path := Path(f"/tmp/hwsel-{os.getuid()}")).mkdir(0o700, exist_ok=True)
        found = path.lstat()
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid():
            raise PermissionError(f"{path} is not a directory that this user owns")
    return path


def names(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in itertools.islice(entries, _MOST_FILES))


def user_id() -> int:
    return os.getuid() if os.name == "posix" else 0


def _try_lock(descriptor: int) -> bool:
    import filelock

    return filelock.lock_descriptor(descriptor, blocking=False)


def _open(path: Path | str, access: int = os.O_RDONLY) -> tuple[int, os.stat_result]:
    descriptor = os.open(path, access | _FLAGS)
    found = os.fstat(descriptor)
    if not stat.S_ISREG(found.st_mode) or found.st_nlink > 1 or (access == os.O_RDWR and found.st_uid != user_id()):
        os.close(descriptor)
        raise PermissionError(f"{path} is not one of ours")
    return descriptor, found


class Held(NamedTuple):
    """A file that someone has a lease on."""

    text: bytes
    owner: int
    touched: float


def look(path: Path | str) -> Held | None:
    """None if nobody holds the file. Looking at a free one locks it for an instant."""
    try:
        descriptor, found = _open(path)
    except OSError:
        return None
    try:
        if _try_lock(descriptor):
            return None
        os.lseek(descriptor, 1, os.SEEK_SET)  # Windows lets nobody else read the first byte of a locked file.
        return Held(os.read(descriptor, _MOST_BYTES).partition(b"\n")[0], found.st_uid, found.st_mtime)
    finally:
        os.close(descriptor)


class Lease:
    """A lock on `path`. With `text`, the file is this user's own, and holds the line that `text()` gives.

    A `lasting` lease passes to forks, and the others do not.
    """

    def __init__(self, path: Path, text: Callable[[], bytes] | None = None, lasting: bool = True) -> None:
        self.path, self._text, self._lasting = path, text, lasting
        self._folder_mode = stat.S_IMODE(path.parent.stat().st_mode)
        self._descriptor: int | None = None
        self._file: os.stat_result | None = None
        self._written: bytes | None = None
        self._taker = os.getpid()
        self._tended = False

    def take(self) -> bool:
        """False if another process has it."""
        with _lock:
            with contextlib.suppress(FileExistsError):
                created = os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
                try:
                    os.chmod(created if os.chmod in os.supports_fd else self.path, 0o644 if self._text else 0o666)
                finally:
                    os.close(created)
            descriptor, found = _open(self.path, os.O_RDWR if self._text else os.O_RDONLY)
            try:
                if not _try_lock(descriptor):
                    return False
                self._unlock()
                self._descriptor, self._file, self._written = os.dup(descriptor), found, None
            finally:
                os.close(descriptor)
            try:
                self._write()
            except OSError:
                self._unlock()
                raise
            _leases.add(self)
            return True

    def _unlock(self) -> None:
        if (descriptor := self.descriptor) is not None:
            os.close(descriptor)
        self._descriptor = None

    def keep(self) -> "Lease":
        """From now on keep the file fresh, and take it whenever it is free or has been removed."""
        global _tender
        with _lock:
            self._tended = True
            _leases.add(self)
            if _tender is None:
                _tender = threading.Thread(target=_tend, name="hwsel-claims", daemon=True)
                _tender.start()
        return self

    @property
    def descriptor(self) -> int | None:
        """None if it has been closed behind our back, as making a daemon does."""
        with contextlib.suppress(OSError):
            if self._file and self._descriptor is not None and os.path.samestat(os.fstat(self._descriptor), self._file):
                return self._descriptor
        return None

    def close(self) -> None:
        """Let go, and leave the lock to any other process that shares it."""
        with _lock:
            self._unlock()
            _leases.discard(self)

    def release(self) -> None:
        """End the lease, for this process's forks too. A fork can give up only its own share."""
        import filelock

        with _lock:
            if (descriptor := self.descriptor) is not None and self._taker == os.getpid():
                filelock.unlock_descriptor(descriptor)
            self.close()

    def _write(self) -> None:
        if self._text and self._descriptor is not None and (text := self._text()) != self._written:
            os.lseek(self._descriptor, 0, os.SEEK_SET)
            os.write(self._descriptor, b"\n%b\n" % text)
            self._written = text

    def tend(self) -> None:
        try:
            found = os.lstat(self.path)
        except FileNotFoundError:
            found = None
            with contextlib.suppress(FileExistsError):
                self.path.parent.mkdir(0o700)
                self.path.parent.chmod(self._folder_mode)
        if found and self._file and os.path.samestat(found, self._file) and self.descriptor is not None:
            self._write()
            # This is a sign of life, to waiters and to cleaners.
            if abs(time.time() - found.st_mtime) > _TOUCHING_SECONDS:
                os.utime(self._descriptor if self._descriptor and os.utime in os.supports_fd else self.path)
        else:
            self.take()


def is_of_the_directory(error: OSError) -> bool:
    """Whether no other file would fare better, as on a full disk."""
    return errno.errorcode.get(error.errno or 0) in ("ENOSPC", "EDQUOT", "EROFS", "EMFILE", "ENFILE", "EIO", "EFBIG")


def first_free(paths: Iterable[Path], text: Callable[[], bytes] | None = None, lasting: bool = True) -> Lease:
    """A kept lease on the first of `paths` that can be had."""
    problem: OSError = BlockingIOError("every file is in use")
    for path in paths:
        try:
            if (lease := Lease(path, text, lasting)).take():
                return lease.keep()
        except OSError as error:
            if is_of_the_directory(error):
                raise
            problem = error
    raise problem


def _tend() -> None:
    global _tender
    while True:
        time.sleep(TENDING_SECONDS)
        with _lock:
            if not (tended := [lease for lease in _leases if lease._tended]):
                _tender = None
                return
            for lease in tended:
                with contextlib.suppress(OSError):
                    lease.tend()


def _in_fork() -> None:
    global _lock, _tender
    _lock, _tender = threading.RLock(), None
    for lease in list(_leases):
        if lease._lasting:
            lease._taker = -1
            lease.keep()
        else:
            lease.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_in_fork
    )
