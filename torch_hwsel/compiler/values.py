"""Questions about a graph's inputs and outputs, which may be real, fake or symbolic."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from .. import _torch_private as private

_CPU = torch.device("cpu")


def main_device(devices: Iterable[torch.device]) -> torch.device:
    """Where a call or a graph runs. One on a GPU may also have tensors on the CPU."""
    for device in devices:
        if device != _CPU:
            return device
    return _CPU


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [value for value in private.leaves(tree) if isinstance(value, torch.Tensor)]


def storages(values: Iterable[Any]) -> dict[int, int]:
    """Each tensor's storage, by its position."""
    return {i: private.storage_id(value) for i, value in enumerate(values) if isinstance(value, torch.Tensor)}


def layout(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return f"{value.device} {value.dtype} {value.shape} {value.stride()} {value.storage_offset()}"


def varies(value: Any) -> bool:
    numbers = (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)
    return any(isinstance(number, torch.SymInt) for number in numbers)


def nbytes(values: Any) -> int:
    """Of the tensors among them, at their present sizes."""
    return sum(math.prod(map(private.size_hint, t.shape)) * t.itemsize for t in tensors_in(values))


def edge(tensor: torch.Tensor) -> tuple[Any, int]:
    """The tensor's edge in the autograd graph, as `next_functions` lists it."""
    found = get_gradient_edge(tensor)
    return found.node, found.output_nr


def reached(result: torch.Tensor, ends: set[tuple[Any, int]]) -> set[tuple[Any, int]]:
    """The edges that a backward pass from `result` goes along, if it stops at `ends`."""
    seen, pending = set(), [edge(result)]
    while pending:
        if (current := pending.pop()) not in seen and current[0] is not None:
            seen.add(current)
            pending += () if current in ends else current[0].next_functions
    return seen
