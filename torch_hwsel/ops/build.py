"""Build a C++ file against this torch, in the background, and keep the library in the cache directory."""

import hashlib
import os
import platform
import subprocess
import tempfile
import uuid
from pathlib import Path

import torch

_TORCH = Path(torch.__file__).parent
# The shell puts the library in place, so the build need not end before this process does.
_SCRIPT = 'new=$1 kept=$2; shift 2; "$@" -o "$new" && mv -f "$new" "$kept"'


class Build:
    def __init__(self, name: str) -> None:
        from hwsel_kernels.runtime import cache

        source = Path(__file__).with_name(name)
        toolchain = _TORCH, torch.__version__, torch.version.git_version, platform.machine(), platform.libc_ver()
        digest = hashlib.sha256(repr(toolchain).encode() + source.read_bytes()).hexdigest()
        self._path, self._process = cache.directory() / f"{source.stem}-{digest[:16]}.so", None
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}"]
            compile = [os.environ.get("CXX", "c++"), *flags, str(source), "-lc10", "-ltorch_cpu"]
            command = ["sh", "-c", _SCRIPT, "sh", f"{self._path}.{uuid.uuid4().hex}", str(self._path), *compile]
            self._log = tempfile.TemporaryFile("w+", errors="replace")
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)

    def result(self, waits: bool) -> Path | None:
        """None while it runs. Raises OSError if it failed."""
        status = 0 if self._process is None else self._process.wait() if waits else self._process.poll()
        if status:
            self._log.seek(0)
            lines = self._log.read().splitlines() or [f"the compiler ended with status {status}"]
            raise OSError(next((line for line in lines if "error" in line), lines[-1]))
        return None if status is None else self._path
