"""A cache whose tensors keep their sizes and addresses, and how it is filled from transformers' own and handed back.

A key's slot is its position, in sliding layers too. The model builds its own mask, which hides the other slots.
A recurrent layer has no slots. It is a copy of theirs, and theirs keeps the state from before the latest step.
"""

import copy
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import cache_utils

from ... import _torch_private as private
from ..reasons import Cause, Unsupported
from .memory import Memory, capacity_for

_ATTENTION = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_RECURRENT = ("LinearAttentionLayer", "DummyLayer")  # Not every version has both.
_CONSPICUOUS = 1000.0  # It pads an encoder's values, so that a model which ignores their mask fails its comparison.


class Slots(NamedTuple):
    keys: torch.Tensor  # [rows, heads, slots, width]
    values: torch.Tensor
    window: int | None


class _FullLayer(cache_utils.CacheLayerMixin):
    """An encoder's keys and values, for one step."""

    is_compileable = True  # So transformers reads no mask on the host.

    def __init__(self, slots: Slots) -> None:
        self.keys, self.values, self.is_initialized = slots.keys, slots.values, True
        self.is_sliding, self.sliding_window = slots.window is not None, slots.window

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        raise AssertionError("it starts with its tensors")

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        raise Unsupported(Cause.OWN_LOOP, "each step adds to the cache of its encoder")

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self.get_max_length()

    def get_max_length(self) -> int:
        return self.keys.shape[2]


class _Layer(_FullLayer):
    """The decoder's own, of which one step fills the next slot."""

    def __init__(self, slots: Slots, length: torch.Tensor) -> None:
        super().__init__(slots)
        self._length, self._is_updated = length, False

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._is_updated, slot = True, self._length.view(1)
        self.keys.index_copy_(2, slot, key_states.to(self.keys.dtype))
        self.values.index_copy_(2, slot, value_states.to(self.values.dtype))
        return self.keys, self.values

    def get_seq_length(self) -> torch.Tensor:
        return self._length + 1 if self._is_updated else self._length


class _PromptLayer(_FullLayer):
    """It starts empty, and a padded prompt fills it."""

    _is_updated = False

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._is_updated = True
        return self.keys.copy_(key_states), self.values.copy_(value_states)

    def get_seq_length(self) -> int:
        return self.get_max_length() if self._is_updated else 0


def first_slots(layers: list[Slots], memory: Memory, rows: int, count: int) -> list[Slots]:
    """For a prompt, in the buffers that the steps after it will be lent. The layers give the other sizes."""
    names = itertools.count()

    def first(like: torch.Tensor) -> torch.Tensor:
        shape = rows, like.shape[1], capacity_for(count), like.shape[3]
        return memory.tensor(next(names), shape, like.dtype)[:, :, :count]

    return [Slots(first(keys), first(values), window) for keys, values, window in layers]


def for_a_prompt(slots: list[Slots]) -> Any:
    return cache_utils.Cache(layers=[_PromptLayer(each) for each in slots])


def fill(theirs: Any, slots: list[Slots], length: int) -> None:
    """As the model would have, given a prompt of that length."""
    for index, (keys, values, _) in enumerate(slots):
        theirs.update(keys[:, :, :length].clone(), values[:, :, :length].clone(), index)


def contents(theirs: Any) -> tuple[list[torch.Tensor], list[Any]]:
    """Its tensors, and all that it holds besides their values."""
    leaves = private.leaves([vars(theirs) | {"layers": [[type(each), vars(each)] for each in theirs.layers]}])
    form = [(each.shape, each.dtype) if isinstance(each, torch.Tensor) else each for each in leaves]
    return [each for each in leaves if isinstance(each, torch.Tensor)], form


def _window(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


def _tensors(layer: Any) -> list[torch.Tensor]:
    return [each for each in private.leaves(vars(layer)) if isinstance(each, torch.Tensor)]


class Ours(NamedTuple):
    layers: list[Any]  # `Slots`, or a recurrent layer
    source: list[Slots]  # for cross-attention

    def for_one_step(self, length: torch.Tensor) -> Any:
        own = cache_utils.Cache(layers=[_Layer(x, length) if isinstance(x, Slots) else x for x in self.layers])
        if not self.source:
            return own
        return cache_utils.EncoderDecoderCache(own, cache_utils.Cache(layers=[_FullLayer(x) for x in self.source]))

    def slots(self) -> list[Slots]:
        return [each for each in self.layers if isinstance(each, Slots)]

    def states(self) -> list[torch.Tensor]:
        """Of the recurrent layers."""
        return [tensor for each in self.layers if not isinstance(each, Slots) for tensor in _tensors(each)]


def _parts(cache: Any) -> list[Any]:
    has_encoder = type(cache) is cache_utils.EncoderDecoderCache
    return [cache.self_attention_cache, cache.cross_attention_cache] if has_encoder else [cache]


def is_default(cache: Any) -> bool:
    return all(type(each) is cache_utils.DynamicCache and not each.offloading for each in _parts(cache))


class Theirs:
    """transformers' cache, once a prompt has filled it. It raises if ours cannot stand for that."""

    def __init__(self, cache: Any, device: torch.device) -> None:
        self.cache, (self._layers, self._source, *_) = cache, (*(each.layers for each in _parts(cache)), [])
        self.attention = [layer for layer in self._layers if type(layer) in _ATTENTION]
        self._recurrent = [layer for layer in self._layers if type(layer).__name__ in _RECURRENT]
        for layer in (*self._layers, *self._source):
            if layer in self._recurrent:
                is_plain = all(tensor.device == device for tensor in _tensors(layer))
            else:
                is_plain = type(layer) in _ATTENTION and layer.is_initialized and layer.keys.device == device
                is_plain = is_plain and layer.keys.dim() == layer.values.dim() == 4
            if not is_plain or getattr(layer, "record_past", False) or (layer in self._source and layer.is_sliding):
                raise Unsupported(Cause.OWN_LOOP, f"its cache has a {type(layer).__name__} that ours cannot stand for")
        if len({layer.get_seq_length() for layer in self.attention}) != 1:
            raise Unsupported(Cause.OWN_LOOP, "the layers of its cache have no common length")

    @property
    def length(self) -> int:
        return int(self.attention[0].get_seq_length())

    def states(self) -> list[torch.Tensor]:
        return [tensor for layer in self._recurrent for tensor in _tensors(layer)]

    def layout(self) -> tuple[Any, ...]:
        """Whatever the rows and the slots."""
        layers = (*self.attention, *self._source)
        slots = [(t.dtype, t.shape[1], t.shape[3]) for layer in layers for t in (layer.keys, layer.values)]
        windows = [getattr(layer, "sliding_window", type(layer)) for layer in self._layers]
        return tuple(slots), tuple(windows), tuple((t.dtype, t.shape[1:]) for t in self.states())

    def has_only_slots(self) -> bool:
        return not (self._recurrent or self._source)

    def without_slots(self) -> list[Slots]:
        """Its layers, as tensors that hold nothing."""
        return [Slots(each.keys[:0].clone(), each.values[:0].clone(), _window(each)) for each in self.attention]

    def identities(self) -> list[Any]:
        """Of all that the recurrent layers hold. A step that can be replayed changes only their tensors' values."""
        leaves = private.leaves([vars(layer) for layer in self._recurrent])
        return [id(each) if isinstance(each, torch.Tensor) else each for each in leaves]

    def bytes_in_ours(self, slots: Callable[[Any], int], source_slots: int = 0) -> int:
        """With as many slots in each layer as that function says."""
        counts = [(layer, slots(layer)) for layer in self.attention] + [(each, source_slots) for each in self._source]
        keys = sum(t[:, :, :1].nbytes * count for layer, count in counts for t in (layer.keys, layer.values))
        return keys + sum(tensor.nbytes for tensor in self.states())

    def lend(self, memory: Memory, source_slots: int) -> Ours:
        """Their keys become views of ours layer by layer, so they are whole at all times, and are never held twice."""
        length, names = self.length, itertools.count()

        def moved(layer: Any, name: str, end: int, capacity: int, padding: float) -> torch.Tensor:
            old = getattr(layer, name)
            new = memory.tensor(next(names), (*old.shape[:2], capacity, old.shape[3]), old.dtype)
            if private.storage_id(old) == private.storage_id(new):
                setattr(layer, name, old := old.clone())
            # A slot that the mask hides is still multiplied by zero, so it must hold no NaN.
            setattr(layer, name, new.fill_(padding)[:, :, end - old.shape[2] : end].copy_(old))
            return new

        def slots(layer: Any, end: int, capacity: int, padding: float = 0) -> Slots:
            keys, values = moved(layer, "keys", end, capacity, 0), moved(layer, "values", end, capacity, padding)
            return Slots(keys, values, _window(layer))

        def copied(layer: Any) -> Any:
            ours = copy.copy(layer)
            vars(ours).update(private.map_tensors(lambda t: memory.tensor(next(names), t.shape, t.dtype), vars(layer)))
            return ours

        capacity = capacity_for(length + 1)
        ours = Ours(
            [slots(each, length, capacity) if type(each) in _ATTENTION else copied(each) for each in self._layers],
            [slots(each, each.get_seq_length(), source_slots, _CONSPICUOUS) for each in self._source],
        )
        self.undo_a_step(ours)
        return ours

    def undo_a_step(self, ours: Ours) -> None:
        """Running it again then gives the same."""
        private.copy_all(ours.states(), self.states())

    def catch_up(self, ours: Ours, length: int) -> None:
        """They get the first slots as views, and the recurrent states as copies."""
        for layer, (keys, values, window) in zip(self.attention, ours.slots(), strict=True):
            kept = slice(0 if window is None else max(length - window + 1, 0), length)
            layer.keys, layer.values = keys[:, :, kept], values[:, :, kept]
            if window is not None:
                layer.cumulative_length = length
        private.copy_all(self.states(), ours.states())

    def detach(self) -> None:
        """For a cache that the script will see, and that later calls must not overwrite."""
        for layer in (*self.attention, *self._source):
            tensors = layer.keys, layer.values
            layer.keys, layer.values = (t.clone(memory_format=torch.contiguous_format) for t in tensors)
