"""What a model keeps between calls of `generate`: its variants, their graphs, and the memory of a small cache."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..backends import BACKENDS
from ..cudagraphs import in_place
from ..history import EAGER
from ..reasons import NOT_REPLAYED, absorb
from ..routing.dispatcher import Dispatcher
from ..routing.specialization import Specialization
from .memory import Memory
from .python_state import Fingerprint
from .variant import Variant

MOST_VARIANTS = 4
KEPT_SHARE, ALWAYS_KEPT = 1 / 5, 32 << 20  # A cache stays up to this share of the weights' bytes, or this many bytes.
_SAMPLED_FIRST = 8  # tokens with the same settings, before their choice is captured


def budget(variant: Variant) -> float:
    return max(ALWAYS_KEPT, KEPT_SHARE * variant.weight_bytes)


class Decoder(Dispatcher):
    """Its own history counts the calls that were left to transformers."""

    device: torch.device | None = None
    memory: Memory
    graphs: in_place.Graphs | None = None

    def __init__(self, name: str, entry: Callable[..., Any], owner: Dispatcher | None = None) -> None:
        super().__init__(name, entry, owner)
        self.in_use = threading.Lock()  # One call at a time has the memory.
        self._variants: dict[Hashable, Variant] = {}  # the latest last
        self._stream: Hashable = None
        self._sampled: tuple[Hashable, int] = None, 0
        self._captures_sampling = True
        self.sampling_verdicts: dict[Hashable, bool] = {}  # whether our kernels may serve these kinds of warpers

    def variants(self) -> list[Variant]:
        return [*self._variants.values()]

    def specializations(self) -> list[Specialization]:
        prompts = [variant.prompts for variant in self.variants() if variant.prompts.calls]
        return [*prompts, *(each for variant in self.variants() for each in (variant, variant.compiled) if each)]

    def variant(self, layout: Hashable, python: Fingerprint, create: Callable[[], Variant]) -> Variant:
        found = self._variants.pop(key := (layout, python.values), None)
        is_stale = bool(found and found.python and not found.python.are_unchanged(python))
        if is_stale or len(self._variants) == MOST_VARIANTS:
            self._drop_graphs()
            if not is_stale:
                del self._variants[next(iter(self._variants))]
        self._variants[key] = found = create() if is_stale or not found else found
        return found

    def _drop_graphs(self) -> None:
        if self.graphs:
            self.graphs.clear()
        for each in self.specializations():
            each.captures.clear()

    def work_on(self, device: torch.device) -> None:
        pool_type = BACKENDS[device.type].in_place_pool
        stream = pool_type.current_stream(device) if pool_type else None
        if (device, stream) != (self.device, self._stream):
            self.release()
            own = weakref.proxy(self)  # A cycle would keep a deleted model's cache.
            self.memory = Memory(device, lambda: own._drop_graphs())
            self.graphs = in_place.Graphs(pool_type, device) if pool_type else None
            self.device, self._stream = device, stream

    def release(self) -> None:
        self._drop_graphs()
        self.device = self.graphs = None
        vars(self).pop("memory", None)

    def sample(self, key: Hashable, function: Callable[[], None], tokens: torch.Tensor) -> None:
        """Settings that keep changing are never captured. Only tokens are checked: top-p's sums round differently."""
        latest, count = self._sampled
        self._sampled = key, count + 1 if key == latest else 1
        graphs = self.graphs
        assert graphs
        if graphs.has(key) or (
            self._captures_sampling and self._sampled[1] > _SAMPLED_FIRST and graphs.can_replay(key)
        ):
            try:
                return graphs.run(key, function, [tokens], tolerance=0, is_random=True)
            except Exception as error:
                if graphs.has(key):
                    raise
                self._captures_sampling = False
                self.history.add({(EAGER, absorb(error, "capturing").at(NOT_REPLAYED, "the choice of a token")): 1})
        function()
