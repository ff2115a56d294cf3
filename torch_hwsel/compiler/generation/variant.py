"""The tokens of one model in one state of its Python: how far they have come on the way to compiled steps."""

import collections
import contextlib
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
from .python_state import Calls

# The steps before the compile. It takes seconds, and saves little beside a graph of eager kernels.
COMPILE_AFTER_REPLAYS, COMPILE_AFTER_EAGER = 4096, 8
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


class Variant(Specialization):
    """As a specialization, it counts the steps that are not compiled. `compiled` has the others."""

    def __init__(self, name: str, model: Any, signature: Signature, has_one_row: bool) -> None:
        self._name, self._signature, self._sizes = name, signature, "one row" if has_one_row else "batches"
        super().__init__(name, call_method, signature, (), self._sizes)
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
        self.calls, self._compiled_in_a_row = self.calls + 1, 0
        self.last_call = call = ActiveCall(False, self.history, self.captures)
        call.work[route, reason] = 1
        self.history.add(call.work)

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
