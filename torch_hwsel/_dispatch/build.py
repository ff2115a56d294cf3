"""Build a C++ file against this torch, in the background, and keep the library in the cache directory.

`torch.utils.cpp_extension` cannot serve here. It needs ninja, blocks its caller, and waits for ever on a killed build.
"""

import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from hwsel_kernels import cache_directory

from . import build_job

_TORCH = Path(torch.__file__).parent


class Build:
    def __init__(self, name: str) -> None:
        source = Path(__file__).parent.parent / "csrc" / name
        toolchain = _TORCH, torch.__version__, torch.version.git_version, platform.machine(), platform.libc_ver()
        files = [source, *sorted(source.parent.glob("*.h"))]
        digest = hashlib.sha256(repr(toolchain).encode() + b"".join(map(Path.read_bytes, files))).hexdigest()
        self._stem = cache_directory.path() / f"{source.stem}-{digest[:16]}"
        self._path = build_job.find(self._stem)
        if self._path is None:
            self._stem.parent.mkdir(parents=True, exist_ok=True)
            flags = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}"]
            compile = [os.environ.get("CXX", "c++"), *flags, str(source), "-lc10", "-ltorch_cpu"]
            command = [sys.executable, build_job.__file__, str(self._stem), *compile]
            self._log = tempfile.TemporaryFile("w+", errors="replace")
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=self._log, stderr=self._log)

    def result(self, waits: bool) -> Path | None:
        """None while it runs. Raises OSError if it failed."""
        if self._path is None and (self._process.wait() if waits else self._process.poll()) is not None:
            self._path = build_job.find(self._stem)
            if self._path is None:
                self._log.seek(0)
                lines = self._log.read().splitlines() or [f"the build ended with status {self._process.returncode}"]
                raise OSError(next((line for line in lines if "error" in line), lines[-1]))
        return self._path
