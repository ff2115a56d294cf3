"""Chooses for each call of a graph whether work is skipped."""

import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import GraphModule

from .. import active_call, sources, values
from ..history import EAGER
from ..partition import analysis
from ..reasons import EAGER_PART, Cause, Reason, Unsupported, absorb, log
from ..state.random_state import RandomState
from . import flat
from .attempt import Attempt, Compiled

MOST_IN_VAIN = 3  # Skipping stops once it was in vain for this many of the latest calls, or for the first.
_FIRST_CALL = Reason(Cause.WARM_UP, "it is compiled once the script has shown what it reads", effect=EAGER_PART)
_READ = Reason(Cause.NOT_SKIPPED, "the script reads the logits, or values at the padding", effect="no work is skipped")


class Route:
    """What runs a graph in which work might be skipped. `plain` runs all of it, and the `notes` get why."""

    def __init__(self, module: GraphModule, attempts: Iterator[Attempt], plain: Compiled, notes: list[Reason]) -> None:
        self._module, self._attempts, self._plain, self._notes = module, attempts, plain, notes
        self._ops, self._place = analysis.weight(module), sources.place_of_nodes(module.graph.nodes)
        self._devices = {each.device for each in values.tensors_in([*map(flat.example, module.graph.nodes)])}
        self.attempt, self._lock = next(attempts, None), threading.Lock()

    def _give_up(self, reason: Reason | None, tries_next: bool) -> None:
        if reason:
            log.info("%s", reason := reason.at(reason.effect or "no work is skipped", self._place))
            self._notes.append(reason)
        self.attempt = next(self._attempts, None) if tries_next else None

    def _settle(self, args: Sequence[Any]) -> None:
        """Go on to the first attempt that may serve this call."""
        while attempt := self.attempt:
            if attempt.calls:
                flags = [flag[0] for flag in attempt.in_vain]
                if sum(flags) >= MOST_IN_VAIN or flags == [True]:
                    self._give_up(_READ, tries_next=False)
                return
            try:
                if attempt.is_worthwhile(args):
                    return attempt.check(self._module, args)
                self._give_up(None, tries_next=True)
            except Exception as error:
                self._give_up(absorb(error, "skipping"), tries_next=True)

    def __call__(self, *args: Any) -> Sequence[Any]:
        if not (call := active_call.current()):
            return self._plain.op_by_op(*args)
        start = time.perf_counter()
        with self._lock:
            self._settle(args)
        if not (attempt := self.attempt):
            return self._plain(*args)
        attempt.calls += 1
        attempt.in_vain.append([False])
        if attempt.calls == 1:
            call.will_compile, call.seconds_checking = True, call.seconds_checking + time.perf_counter() - start
            call.work[EAGER, _FIRST_CALL] += self._ops
        random = RandomState(self._devices)
        try:
            return attempt(call, args, random)
        except Unsupported as error:
            attempt.in_vain[-1][0] = True
            call.work[EAGER, error.reason.at(EAGER_PART, self._place)] += self._ops
        except BaseException:
            random.restore()  # The call may start over.
            raise
        random.restore()
        return self._plain.op_by_op(*args)
