"""The tokens of one model in one state of its Python: how far they have come on the way to compiled steps."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

import torch

from .. import active_call
from ..active_call import ActiveCall
from ..backends import BACKENDS
from ..cudagraphs import in_place
from ..history import REPLAYED
from ..reasons import Cause, Reason, Unsupported, log
from ..routing import timing
from ..routing.dispatcher import call_method
from ..routing.signatures import Signature
from ..routing.specialization import SLOWER, WARM_UP, Specialization
from ..state.modes import without_cudnn
from . import cache, step
from .inputs import Inputs
from .python_state import Calls, Fingerprint

# The steps before the compile. It takes seconds, and saves little beside a graph of eager kernels.
COMPILE_AFTER_REPLAYS, COMPILE_AFTER_EAGER = 4096, 8
PROMPTS_FIRST = 2  # of a size, that run eagerly before any is looked at. A capture takes as long as several.
_TRIALS = 3  # Rounding can send one token to other experts, so one disagreement proves nothing.
_MOST_UNREPLAYED = 24  # compiled steps in a row. A graph of eager kernels is then the faster.
_ROUNDING = 8  # times a type's epsilon
_LEAST_TOLERANCE = 1e-4
_TF32_TOLERANCE = 5e-3


def _tolerance(model: Any, device: torch.device) -> float:
    """Of the logits, where attention is summed in another order."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    if hasattr(model, "_original_forward"):  # Accelerate has put an autocast inside it.
        dtypes.add(torch.bfloat16)
    least = _TF32_TOLERANCE if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32" else 0
    return max(least, _LEAST_TOLERANCE, *(_ROUNDING * torch.finfo(dtype).eps for dtype in dtypes))


class _Uncompiled(Specialization):
    def __init__(self, name: str, signature: Signature, sizes: str) -> None:
        super().__init__(name, call_method, signature, (), sizes)

    def count(self, route: str, reason: Reason | None) -> None:
        self.calls += 1
        self.last_call = call = ActiveCall(False, self.history, self.captures)
        call.work[route, reason] = 1
        self.history.add(call.work)


@dataclasses.dataclass
class Bucket:
    """The prompts that have the same rows and the same padded length."""

    calls: int = 0
    key: Hashable = None  # of the graph that has passed its trial
    eager_because: Reason | None = None
    _trials: int = 0
    _next_trial: int = 0

    def is_due(self) -> bool:
        return self.calls >= self._next_trial

    def start_trial(self) -> None:
        """Each waits twice as long as the last, in case the graph is dropped as often as it is captured."""
        self.key, self._trials = None, self._trials + 1
        self._next_trial = self.calls + (PROMPTS_FIRST << self._trials)


class Prompts(_Uncompiled):
    """What is known of a variant's prompts. It counts those that were looked at for a replay."""

    def __init__(self, name: str, signature: Signature, sizes: str) -> None:
        super().__init__(name, signature, sizes)
        self.buckets: dict[tuple[int, int], Bucket] = collections.defaultdict(Bucket)
        self.python: Calls | None = None
        self.layers: list[cache.Slots] = []
        self.words = 0


class Variant(_Uncompiled):
    """As a specialization, it counts the steps that are not compiled. `compiled` has the others."""

    def __init__(self, name: str, model: Any, signature: Signature, has_one_row: bool, values: Hashable) -> None:
        """`values` are those of the model's fingerprint."""
        self._name, self._signature, self._sizes = name, signature, "one row" if has_one_row else "batches"
        super().__init__(name, signature, self._sizes)
        self.prompts, self._values = Prompts(name, signature, f"{self._sizes}, prompts"), values
        self._backend = BACKENDS[signature.device.type]
        self.has_graphs = bool(self._backend.in_place_pool)
        self.tolerance = _tolerance(model, signature.device)
        self.weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self.python: Calls | None = None  # what a step runs, once that has been seen
        self.is_checked, self._trials, self._unreplayed, self._compiled_in_a_row = False, 0, 0, 0
        self._latest: collections.deque[timing.Step] = collections.deque(maxlen=timing.TIMED)
        self.latest_call: float = math.inf  # its steps
        self.compiled: Specialization | None = None

    def count(self, route: str, reason: Reason | None) -> None:
        self._compiled_in_a_row = 0
        super().count(route, reason)

    def is_worth_padding(self, size: tuple[int, int]) -> bool:
        """A prompt, to that size. A recorder would keep every temporary of its pass."""
        if not (self.is_checked and self.has_graphs) or self._backend.recorder:
            return False
        bucket = self.prompts.buckets[size]
        is_declined = self.history.eager_because or self.prompts.history.eager_because or bucket.eager_because
        return bucket.calls >= PROMPTS_FIRST and not is_declined

    def holds_for_prompts(self, now: Fingerprint) -> bool:
        """Prompts whose own functions have changed are watched again, and their graphs are not used."""
        if not (self._values == now.values and self.python and self.python.are_unchanged(now)):
            return False
        if self.prompts.python and not self.prompts.python.are_unchanged(now):
            self.prompts.python = None
        return True

    def needed(self, inputs: Inputs) -> Inputs:
        """Empty tensors stand for the arguments that a step does not read, so their sizes do not matter."""
        unread = self.python.unread & inputs.others.keys() if self.python else ()
        empty = {name: inputs.others[name].new_empty([0] * inputs.others[name].dim()) for name in unread}
        return inputs._replace(others=inputs.others | empty)

    def compare(self, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        off, self._trials = in_place.difference(ours, theirs), self._trials + 1
        self.is_checked = off <= self.tolerance
        log.info("%s: logits over our cache are off by %.2g", self.history.name, off)
        if not self.is_checked and self._trials == _TRIALS:
            detail = f"over a cache of fixed size, its logits are off by {off:.2g} times their size"
            raise Unsupported(Cause.OWN_LOOP, detail)

    def is_compiled(self) -> bool:
        """Whether the next step is, or will be the one that compiles."""
        if self.compiled:
            return not self.compiled.history.eager_because
        if self._backend.recorder:
            return False
        return self.calls >= (COMPILE_AFTER_REPLAYS if self.has_graphs else COMPILE_AFTER_EAGER)

    def run_compiled(self, graphs: list[Any], model: Any, state: step.State) -> None:
        """The list lasts as long as the state, and keeps the step's graph. Guards take longer than the step may."""
        if not (compiled := self.compiled):
            sizes = f"{self._sizes}, compiled"
            compiled = self.compiled = Specialization(self._name, call_method, self._signature, (), sizes)
        if graphs:
            compiled.repeat(graphs[0])
        else:
            state.mark_for_the_compiler()
            active_call.eagerly(compiled.call, model, (step.run, state), {}, graphs)
            call = compiled.last_call
            if not (call and len(graphs) == len(call.frames) == 1 and not compiled.tracer.python):
                graphs.clear()
        is_replayed = compiled.last_call and all(route == REPLAYED for route, _ in compiled.last_call.work)
        self._unreplayed = 0 if is_replayed or not self.has_graphs else self._unreplayed + 1
        if self._unreplayed == _MOST_UNREPLAYED:
            compiled.history.stay_eager(Reason(Cause.EAGER_KERNELS, "its compiled steps could not be replayed"))
        self._compiled_in_a_row = 0 if self._unreplayed or compiled.calls <= WARM_UP else self._compiled_in_a_row + 1
        if not self._compiled_in_a_row:  # Only whole calls lead to a compile or a capture.
            graphs.clear()

    def timed(self, token: timing.Step) -> None:
        """From one token to the next. The loop waits for each, so that is the device's time too."""
        if not (compiled := self.compiled):
            self._latest.append(token)
        elif self._compiled_in_a_row > 1 and not (times := compiled.timing).is_done():  # One may have run ahead.
            times.before = [*self._latest]
            times.add_compiled(token)
            is_close, times.wants_eager = times.wants_eager, False  # The earlier steps were warm, and stand.
            if is_close and times.is_slower_so_far():
                compiled.history.stay_eager(SLOWER._replace(cause=Cause.EAGER_KERNELS) if self.has_graphs else SLOWER)

    def run_replayed(
        self, graphs: in_place.Graphs, model: Any, state: step.State, sizes: Hashable, theirs: cache.Theirs
    ) -> None:
        run = functools.partial(active_call.eagerly, step.run, model, state)
        key, undo = self.key(sizes, state.mask.shape[1]), functools.partial(theirs.undo_a_step, state.cache)
        with contextlib.nullcontext() if graphs.has(key) else without_cudnn():
            graphs.run(key, run, state.advanced(), self.tolerance, undo=undo)
        self.count(REPLAYED, None)

    def key(self, sizes: Hashable, capacity: int) -> Hashable:
        return id(self), sizes, capacity
