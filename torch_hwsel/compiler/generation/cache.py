"""A key-value cache with a fixed number of slots, and one step of a model over it.

A key's slot is its position, in sliding layers too. The model builds its own mask, which hides the other slots.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from transformers import cache_utils

from ... import _torch_private as private
from ..reasons import Cause, Unsupported

FEWEST_SLOTS = 256
_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def capacity_for(length: int) -> int:
    """A power of two, or one and a half times one."""
    power = max(FEWEST_SLOTS, 1 << (length - 1).bit_length())
    return power * 3 // 4 if power * 3 // 4 >= max(length, FEWEST_SLOTS) else power


class Memory:
    """Named buffers that steps of every size share. A buffer moves only to grow."""

    def __init__(self, device: torch.device, before_moving: Callable[[], None]) -> None:
        self._device, self._before_moving = device, before_moving
        self._buffers: dict[Hashable, torch.Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._buffers.values())

    def tensor(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        key, size = (name, dtype), math.prod(shape)
        if key in self._buffers and len(self._buffers[key]) < size:
            self._before_moving()
            del self._buffers[key]
        with torch.inference_mode(False):  # A later call may write to it outside that mode.
            if key not in self._buffers:
                self._buffers[key] = torch.empty(size, dtype=dtype, device=self._device)
            return self._buffers[key][:size].view(shape).detach()


class _Layer(cache_utils.CacheLayerMixin):
    """It lasts for one step."""

    is_compileable = True  # So transformers reads no mask on the host.

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: torch.Tensor, window: int | None) -> None:
        self.keys, self.values, self.is_initialized = keys, values, True
        self.is_sliding, self.sliding_window = window is not None, window
        self._length, self._is_updated = length, False

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        raise AssertionError("it starts with its tensors")

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._is_updated, slot = True, self._length.view(1)
        self.keys.index_copy_(2, slot, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, slot, value_states.to(self.values.dtype))
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> torch.Tensor:
        return self._length + 1 if self._is_updated else self._length

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class State(NamedTuple):
    """All that a step reads and writes, besides the model."""

    tokens: torch.Tensor  # [rows, 1]
    positions: torch.Tensor | None  # likewise
    mask: torch.Tensor  # [rows, slots]
    length: torch.Tensor  # how many slots are filled
    keys: list[torch.Tensor]  # each [rows, heads, slots, width]
    values: list[torch.Tensor]
    windows: list[int | None]
    logits: torch.Tensor  # [rows, words]

    def advanced(self) -> list[torch.Tensor]:
        """What a step changes, apart from the slot that it fills."""
        return [each for each in (self.logits, self.length, self.positions) if each is not None]

    def mark_sizes_as_varying(self) -> None:
        for tensor in (self.tokens, self.positions, self.mask, *self.keys, *self.values, self.logits):
            if tensor is not None and len(self.tokens) > 1:
                private.mark_as_varying(tensor, 0)
        private.mark_as_varying(self.mask, 1)
        for tensor in (*self.keys, *self.values):
            private.mark_as_varying(tensor, 2)


def step(model: Any, state: State, cache_name: str, constants: dict[str, Any]) -> None:
    layers = [_Layer(k, v, state.length, w) for k, v, w in zip(state.keys, state.values, state.windows, strict=True)]
    # This tells the compiler that all layers have the same sizes, so that it compiles them once.
    assert all(t.shape[::2] == state.mask.shape for t in (*state.keys, *state.values))
    state.mask.index_fill_(1, state.length.view(1), 1)
    inputs = {"input_ids": state.tokens, "attention_mask": state.mask, cache_name: cache_utils.Cache(layers=layers)}
    if state.positions is not None:
        inputs["position_ids"] = state.positions
    state.logits.copy_(model(**inputs, **constants, return_dict=True).logits[:, -1])
    for counter in state.advanced()[1:]:
        counter.add_(1)


def windows_of(theirs: Any, device: torch.device) -> list[int | None]:
    """It raises if we cannot hold that cache."""
    for layer in theirs.layers:
        is_plain = type(layer) in _LAYERS and layer.is_initialized and not getattr(layer, "record_past", False)
        if not (is_plain and layer.keys.dim() == layer.values.dim() == 4 and layer.keys.device == device):
            raise Unsupported(Cause.OWN_LOOP, f"its cache has a {type(layer).__name__} that ours cannot stand for")
    if len({layer.get_seq_length() for layer in theirs.layers}) != 1:
        raise Unsupported(Cause.OWN_LOOP, "the layers of its cache have different lengths")
    return [layer.sliding_window if layer.is_sliding else None for layer in theirs.layers]


def bytes_of_slots(theirs: Any, slots: Callable[[Any], int]) -> int:
    """Of as many slots in each layer as that function says."""
    return sum(t[:, :, :1].nbytes * slots(layer) for layer in theirs.layers for t in (layer.keys, layer.values))


def load(theirs: Any, inputs: dict[str, Any], words: int, memory: Memory) -> State:
    """Their layers become views of ours one by one, so their cache is whole at all times, and is never held twice."""
    tokens, length = inputs["input_ids"], theirs.get_seq_length()
    capacity, held = capacity_for(length + 1), dict[str, list[torch.Tensor]](keys=[], values=[])
    for number, layer in enumerate(theirs.layers):
        for name, tensors in held.items():
            old = getattr(layer, name)
            new = memory.tensor((name, number), (*old.shape[:2], capacity, old.shape[3]), old.dtype)
            if private.storage_id(old) == private.storage_id(new):
                setattr(layer, name, old := old.clone())
            # A slot that the mask hides is still multiplied by zero, so it must hold no NaN.
            setattr(layer, name, new.zero_()[:, :, length - old.shape[2] : length].copy_(old))
            tensors.append(new)
    mask, given = memory.tensor("mask", (len(tokens), capacity), torch.long).zero_(), inputs.get("attention_mask")
    mask[:, :length] = 1 if given is None else given[:, :length]
    if (positions := inputs.get("position_ids")) is not None:
        positions = memory.tensor("positions", tokens.shape, positions.dtype).copy_(positions)
    return State(
        memory.tensor("tokens", tokens.shape, tokens.dtype),
        positions,
        mask,
        memory.tensor("length", (), torch.long).fill_(length),
        held["keys"],
        held["values"],
        windows_of(theirs, tokens.device),
        memory.tensor("logits", (len(tokens), words), torch.float32),
    )


def store(state: State, length: int, theirs: Any) -> None:
    """Their cache gets the first slots, as views."""
    for layer, keys, values, window in zip(theirs.layers, state.keys, state.values, state.windows, strict=True):
        kept = slice(0 if window is None else max(length - window + 1, 0), length)
        layer.keys, layer.values = keys[:, :, kept], values[:, :, kept]
        if window is not None:
            layer.cumulative_length = length


def detach(theirs: Any) -> None:
    """For a cache that the script will see, and that later calls must not overwrite."""
    for layer in theirs.layers:
        layer.keys, layer.values = (t.clone(memory_format=torch.contiguous_format) for t in (layer.keys, layer.values))
