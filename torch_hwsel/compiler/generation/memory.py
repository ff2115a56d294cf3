"""The buffers that a model's steps share, and the few sizes that they come in."""

import math
from collections.abc import Callable, Hashable, Sequence

import torch

FEWEST_SLOTS = 256


def capacity_for(length: int) -> int:
    """A power of two, or one and a half times one."""
    power = max(FEWEST_SLOTS, 1 << (length - 1).bit_length())
    return power * 3 // 4 if power * 3 // 4 >= max(length, FEWEST_SLOTS) else power


def padded_length(length: int) -> int:
    """Of a prompt. At least one token is padding, so that each comparison with eager mode has some."""
    return min(capacity_for(length + 1), max(FEWEST_SLOTS // 4, 1 << length.bit_length()))


class Memory:
    """Named buffers that steps of every size share. A buffer moves only to grow."""

    def __init__(self, device: torch.device, before_moving: Callable[[], None]) -> None:
        self._device, self._before_moving = device, before_moving
        self._buffers: dict[Hashable, torch.Tensor] = {}
        self._views: dict[Hashable, torch.Tensor] = {}  # each buffer's latest

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def tensor(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        if (key := (name, dtype)) not in self._views or self._views[key].shape != shape:
            self._views.pop(key, None)
            self._views[key] = self._view(key, shape, dtype)
        return self._views[key].detach()

    def _view(self, key: Hashable, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape)
        if key in self._buffers and len(self._buffers[key]) < size:
            self._before_moving()
            del self._buffers[key]
        with torch.inference_mode(False):  # A later call may write to it outside that mode.
            if key not in self._buffers:
                self._buffers[key] = torch.empty(size, dtype=dtype, device=self._device)
            return self._buffers[key][:size].view(shape)
