"""What a group of calls has done: each route's share of the work, and what each reason has cost.

Work is counted in torch's ops, and every call counts as one whole.
"""

import collections
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

from .reasons import Cause, Reason, log

ROUTES = EAGER, COMPILED, REPLAYED = "eager", "compiled", "replayed"
Work = Mapping[tuple[str, Reason | None], int]  # one call's ops, by their route and the reason that it was no faster
_COST_OF_A_LAUNCH = 0.5  # Compiled code that is not replayed loses about half as much as eager code does.


class Loss(NamedTuple):
    cost: float = 0.0
    work: float = 0.0
    calls: int = 0

    def plus(self, other: "Loss") -> "Loss":
        return Loss(self.cost + other.cost, self.work + other.work, self.calls + other.calls)


class Totals:
    def __init__(self) -> None:
        self.calls: collections.Counter[str] = collections.Counter()  # by the route that did most of each
        self.work = dict.fromkeys(ROUTES, 0.0)  # leaving out the warm-up
        self.losses: dict[Reason, Loss] = {}

    def add(self, work: Work, calls: int) -> None:
        total, by_route = sum(work.values()), dict.fromkeys(ROUTES, 0)
        for (route, reason), ops in work.items():
            by_route[route] += ops
            share = calls * ops / total
            if not (reason and reason.cause is Cause.WARM_UP):
                self.work[route] += share
            if reason:
                loss = Loss(share if route == EAGER else share * _COST_OF_A_LAUNCH, share, calls)
                self.losses[reason] = loss.plus(self.losses.get(reason, Loss()))
        self.calls[max(ROUTES, key=by_route.__getitem__)] += calls


class History:
    """Most calls are like the one before them, and are only counted."""

    def __init__(self, name: str, drop_captures: Callable[[], None] = lambda: None) -> None:
        self.name, self._drop_captures = name, drop_captures
        self.eager_because: Reason | None = None  # why every later call is eager
        self._totals, self._lock = Totals(), threading.RLock()
        self._latest: Work = {}
        self._repeats = 0

    def stay_eager(self, reason: Reason) -> None:
        if not self.eager_because:
            log.info("%s stays eager: %s", self.name, reason)
            self.eager_because = reason
        self._drop_captures()

    def add(self, work: Work) -> None:
        with self._lock:
            if work != self._latest:
                known, self._latest = self.totals().losses, work
                for _, reason in work:
                    if reason and reason not in known:
                        log.info("%s: %s", self.name, reason)
            self._repeats += 1

    def totals(self) -> Totals:
        with self._lock:
            if self._repeats:
                self._totals.add(self._latest, self._repeats)
                self._repeats = 0
        return self._totals
