"""Whose code a file holds. Libraries are written with Dynamo in mind, and the script is not."""

import functools
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

_TORCH_AND_OURS = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_STANDARD = sysconfig.get_path("stdlib"), "<frozen"


def is_torchs_or_ours(file: str) -> bool:
    return file.startswith(_TORCH_AND_OURS)


@functools.lru_cache(maxsize=4096)
def is_library(file: str) -> bool:
    """An installed package, and not Python's own library."""
    return is_torchs_or_ours(file) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def package_of(file: str) -> str | None:
    """The name of the installed package that has this file."""
    found = re.search(r"(?:site|dist)-packages[/\\](\w+)", file)
    return found[1] if found else None


def is_standard(file: str) -> bool:
    return file.startswith(_STANDARD) and not is_library(file)


def is_script(file: str) -> bool:
    return not (is_library(file) or is_standard(file))


def place(stack: Iterable[tuple[str, Any]]) -> str:
    """The innermost of these files and lines that is the script's, or else a library's other than torch."""
    outside = [(file, line) for file, line in stack if not (is_torchs_or_ours(file) or is_standard(file))]
    own = [(file, line) for file, line in outside if is_script(file)]
    return "".join(f"{file}:{line}" for file, line in (own or outside)[-1:])


def place_of_nodes(nodes: Iterable[torch.fx.Node]) -> str:
    """That of the first op among them that has one."""
    traces = (node.meta.get("stack_trace") or "" for node in nodes if node.op.startswith("call"))
    return next(filter(None, (place(re.findall(r'File "(.+)", line (\d+)', trace)) for trace in traces)), "")


def place_of_caller() -> str:
    return place(reversed([(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None)]))
