"""A graph reads and writes fixed addresses. Tensors are copied to and from those, so that every call has its own.

The objects here do not own the memory at those addresses. Its pool does, and other graphs use it in between.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ... import _torch_private as private
from ..reasons import Cause, Unsupported
from ..runtime.copies import without_repeats


def _end(tensor: torch.Tensor) -> int:
    """The address after its last element."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _laid_out_as(tensor: torch.Tensor, memory: torch.UntypedStorage, offset: int = 0) -> torch.Tensor:
    return tensor.new_empty(0).set_(memory, offset, tensor.shape, tensor.stride())


def _unowned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise Unsupported(Cause.UNSUPPORTED_OP, "it has a sparse or a conjugated tensor")
    start, nbytes = (tensor.data_ptr(), _end(tensor) - tensor.data_ptr()) if tensor.numel() else (0, 0)
    with torch.inference_mode(False):
        return _laid_out_as(tensor, private.storage_at(start, tensor.device, nbytes))


@contextlib.contextmanager
def unfilled() -> Iterator[None]:
    """In deterministic mode, torch fills each new tensor with NaN. A graph would do so again, over its inputs."""
    settings: Any = torch.utils.deterministic
    was_on, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = was_on


def view_of(base: torch.Tensor, view: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """What takes the same view of a later call's tensor."""
    if view.requires_grad or view.dtype != base.dtype or view.is_conj() or view.is_neg():
        raise Unsupported(Cause.MUTATION, "it returns a view of an input")
    if view is base:
        return lambda later: later
    shape, strides, offset = view.shape, view.stride(), view.storage_offset() - base.storage_offset()
    return lambda later: later.detach().as_strided(shape, strides, later.storage_offset() + offset)


class Incoming:
    def __init__(self, buffer: torch.Tensor) -> None:
        self._place = _unowned(without_repeats(buffer))
        self._index = tuple(map(slice, self._place.shape)) if self._place.shape != buffer.shape else None

    def fill(self, value: torch.Tensor) -> None:
        self._place.copy_(value[self._index] if self._index else value)

    def __str__(self) -> str:
        return f"{self._place.dtype} {[*self._place.shape]}"


class Outgoing:
    """A graph's results, which need not be tensors. Their copies have the same strides."""

    def __init__(self, values: Sequence[Any], keeps_aliases: bool) -> None:
        self._others = [None if isinstance(value, torch.Tensor) else value for value in values]
        groups: dict[int, dict[int, torch.Tensor]] = collections.defaultdict(dict)
        for i, value in enumerate(values):
            if isinstance(value, torch.Tensor):
                groups[private.storage_id(value) if keeps_aliases and value.numel() else i][i] = _unowned(value)
        batches: dict[torch.dtype, dict[int, torch.Tensor]] = collections.defaultdict(dict)
        self._views: list[_Views] = []
        for group in groups.values():
            first, *others = group.values()
            is_dense = not first.numel() or torch.empty_like(first, device="meta").stride() == first.stride()
            if not others and (is_dense or not keeps_aliases):
                batches[first.dtype] |= group
            else:
                self._views.append(_Views(group))
        self._batches = [([*batch], [*batch.values()]) for batch in batches.values()]

    def copies(self) -> list[Any]:
        values = self._others.copy()
        for positions, tensors in self._batches:
            for i, copy in zip(positions, private.clone_all(tensors), strict=True):
                values[i] = copy
        for views in self._views:
            views.copy_into(values)
        return values

    def __str__(self) -> str:
        return f"{len(self._others)} values in {len(self._batches) + len(self._views)} batches"


class _Views:
    """Tensors that share their memory, or one that has gaps or repeats."""

    def __init__(self, tensors: dict[int, torch.Tensor]) -> None:
        self._tensors, first = tensors, next(iter(tensors.values()))
        self._start = min(t.data_ptr() for t in tensors.values()) // 16 * 16  # Each copy keeps its alignment.
        self._memory = private.storage_at(self._start, first.device, max(map(_end, tensors.values())) - self._start)

    def copy_into(self, values: list[Any]) -> None:
        memory = self._memory.clone()
        for i, t in self._tensors.items():
            values[i] = _laid_out_as(t, memory, (t.data_ptr() - self._start) // t.itemsize)
