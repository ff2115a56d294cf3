"""Facts about this install of torch. Importing it takes seconds and hundreds of megabytes, so its files are read."""

import functools
import importlib.util
import re
import runpy
import sys
from pathlib import Path
from typing import Any, NamedTuple

_ARCHITECTURES = re.compile(rb"sm_\d+[af]?(?: (?:sm|compute)_\d+[af]?)*(?=\0)")
_CHUNK, _OVERLAP = 1 << 20, 1 << 10


class Versions(NamedTuple):
    torch: str | None
    cuda: str | None
    hip: str | None
    xpu: str | None


def imported() -> Any:
    """torch, if this process has imported it, or else None."""
    if sys.modules.get("torch") is None:
        return None
    import torch  # This waits, if another thread is still importing it.

    return torch


def is_initialized(runtime: str) -> bool:
    """Whether this process uses "cuda" or "xpu"."""
    return bool((torch := imported()) and getattr(torch, runtime).is_initialized())


def _folder() -> Path | None:
    spec = importlib.util.find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def _version_file() -> dict[str, Any]:
    folder = _folder()
    return runpy.run_path(str(folder / "version.py")) if folder else {}


def versions() -> Versions:
    found = vars(torch.version) if (torch := imported()) else _version_file()
    version = str(torch.__version__) if torch else found.get("__version__")
    return Versions(version, found.get("cuda"), found.get("hip"), found.get("xpu"))


@functools.cache
def cuda_architectures() -> tuple[str, ...] | None:
    """What `torch.cuda.get_arch_list()` gives, which is one string in torch's library of Python bindings."""
    found = b""
    for library in (_folder() or Path()).glob("lib/*torch_python.[sd][ol]*"):
        with open(library, "rb") as file:
            text = b""
            while chunk := file.read(_CHUNK):
                text = text[-_OVERLAP:] + chunk
                found = max([found, *_ARCHITECTURES.findall(text)], key=len)
    return tuple(found.decode().split()) or None
