"""What `acceleration()` says of compiled models: whether it helped, and if not, what to do."""

import collections
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from .. import _torch_private as private
from ..errors import HwselWarning
from . import reasons, sources
from .history import COMPILED, EAGER, REPLAYED, ROUTES, History, Loss
from .reasons import Reason
from .routing import timing
from .routing.dispatcher import DISPATCHERS, Dispatcher
from .routing.specialization import WARMING_UP, Specialization

MANY_CALLS = 100  # A model that has had this many, with nothing compiled, warns.
_NEED_AN_EDIT = [reasons.Cause[name] for name in ("GRAPH_BREAK", "DATA_DEPENDENT", "UNSUPPORTED_OP", "MUTATION")]
_MOST_CAUSES = 8  # that are printed


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 - 1e-9 else share:.0%}"


def _shares(histories: Iterable[History]) -> tuple[float, float]:
    """Of the work that is compiled, whether or not it is replayed, and of the work that is replayed."""
    eager, compiled, replayed = map(
        sum, zip(*([each.totals().work[r] for r in ROUTES] for each in histories), strict=True)
    )
    total = eager + compiled + replayed or 1
    return (compiled + replayed) / total, replayed / total


def _describe_shares(compiled: float, replayed: float) -> str:
    return f"{_percent(compiled)} of the work is compiled, and {_percent(replayed)} is replayed"


@dataclass(frozen=True)
class Cause:
    kind: str  # such as "graph_break" or "failing_guard"
    text: str
    place: str  # a file and a line
    remedy: str
    calls: int
    share: float  # of the model's work, that it has slowed

    def __str__(self) -> str:
        return f"{self.text}\n     {_percent(self.share)} of the work, in {_count(self.calls, 'call')}. {self.remedy}"


@dataclass(frozen=True)
class CallKind:
    description: str
    calls: int
    route: str  # the fastest that any part of its last call took
    reasons: tuple[str, ...]  # why that call was no faster
    seconds_before: float | None  # of a step, from one call to the next
    seconds_after: float | None
    compile_seconds: float
    routes: Mapping[str, int] = field(default_factory=dict)  # its calls, by the route that did most of each
    compiled_share: float = 0.0
    replayed_share: float = 0.0
    compiles: int = 0
    skipped: tuple[str, ...] = ()  # the work that its last call left out: "logits" or "padding"

    @property
    def break_even(self) -> int | None:
        """The number of steps after which compiling has paid off, if it has made them faster."""
        if self.seconds_before is None or self.seconds_after is None or self.seconds_after >= self.seconds_before:
            return None
        return math.ceil(self.compile_seconds / (self.seconds_before - self.seconds_after))

    def summary(self) -> str:
        routes = ", ".join(f"{count} {route}" for route, count in self.routes.items() if count)
        shares = _describe_shares(self.compiled_share, self.replayed_share)
        times = [f"{_count(self.compiles, 'compile')} in {self.compile_seconds:.1f} s"] if self.compiles else []
        if self.seconds_before and self.seconds_after:
            paid = f", which pays off after {self.break_even} steps" if self.break_even else ""
            times += [
                f"a step took {1e3 * self.seconds_before:.2f} ms, and {1e3 * self.seconds_after:.2f} compiled{paid}"
            ]
        times += [f"it skips {' and '.join(self.skipped)}"] if self.skipped else []
        lines = [f"{self.description}:", f"{_count(self.calls, 'call')}: {routes}; {shares}", "; ".join(times)]
        return "\n    ".join(filter(None, lines))

    def __str__(self) -> str:
        return "\n    ".join([self.summary(), *self.reasons])


@dataclass(frozen=True)
class CompiledModel:
    name: str
    kinds: tuple[CallKind, ...]
    eager_calls: Mapping[str, int]  # the calls that belong to no kind, by reason
    causes: tuple[Cause, ...] = ()  # the costliest first
    compiled_share: float = 0.0
    replayed_share: float = 0.0

    def __str__(self) -> str:
        calls = sum(kind.calls for kind in self.kinds) + sum(self.eager_calls.values())
        shares = _describe_shares(self.compiled_share, self.replayed_share)
        lines = [f"{self.name}: {_count(calls, 'call')}; {shares}" if calls else f"{self.name}: not called yet"]
        lines += [kind.summary() for kind in self.kinds]
        lines += [f"{_count(count, 'other call')} ran eagerly: {why}" for why, count in self.eager_calls.items()]
        lines += ["Why it is no faster, the costliest first:"] if self.causes else []
        lines += [f"{number}. {cause}" for number, cause in enumerate(self.causes[:_MOST_CAUSES], 1)]
        if rest := self.causes[_MOST_CAUSES:]:
            lines.append(f"and {len(rest)} more, in `.causes`")
        return "\n  ".join(lines)


def _standing(specialization: Specialization) -> list[Reason]:
    """The reasons that will hold for its next call, and those of its last one."""
    call, eager_because = specialization.last_call, specialization.history.eager_because
    first = eager_because or (None if call else WARMING_UP)
    found = [first, *(reason for _, reason in (call.work if call else ())), *specialization.tracer.python.values()]
    found += call.notes if call and not eager_because else []
    return [*dict.fromkeys(reason for reason in found if reason)]


def _describe(entry: str, specialization: Specialization) -> CallKind:
    history, call, times = specialization.history, specialization.last_call, specialization.timing
    taken = [route for route, _ in call.work] if call and not history.eager_because else []
    before, after = (timing.median(steps) if steps else None for steps in (times.before, times.after))
    return CallKind(
        f"{entry}, {specialization.description}" if entry else specialization.description,
        specialization.calls,
        max(taken, key=ROUTES.index, default=EAGER),
        tuple(map(str, _standing(specialization))),
        before,
        after,
        specialization.tracer.seconds,
        {route: history.totals().calls[route] for route in (REPLAYED, COMPILED, EAGER)},
        *_shares([history]),
        specialization.compiles,
        tuple(sorted(call.skipped)) if call and not history.eager_because else (),
    )


def _remedy(reason: Reason) -> str:
    """Nobody can rewrite a line of an installed package."""
    if reason.cause in _NEED_AN_EDIT and (package := sources.package_of(reason.place)):
        return f"That line is in `{package}`. Turn off the option that leads there, or try another version or none."
    return reason.cause.value


def _causes(dispatcher: Dispatcher, entries: list[Dispatcher]) -> tuple[Cause, ...]:
    """Reasons of one cause and place count as one. The warm-up is a cause only until it has ended."""
    specializations = [each for entry in entries for each in entry.specializations()]
    owners: list[Dispatcher | Specialization] = [*entries, *specializations]
    found = [(reason, loss, each.place) for each in owners for reason, loss in [*each.history.totals().losses.items()]]
    found += [(reason, Loss(), each.place) for each in specializations for reason in _standing(each)]
    if dispatcher.history.eager_because:
        found.append((dispatcher.history.eager_because, Loss(), dispatcher.place))
    total = sum(sum(each.history.totals().work.values()) for each in owners)
    merged: dict[tuple[reasons.Cause, str], tuple[Reason, Loss]] = {}
    for reason, loss, place in sorted(found, key=lambda each: -each[1].cost):
        if not (total and reason.cause is reasons.Cause.WARM_UP):
            if reason.cause is reasons.Cause.WARM_UP:
                reason, place = WARMING_UP, dispatcher.place
            reason = reason._replace(place=reason.place or place)
            first, so_far = merged.get(key := (reason.cause, reason.place), (reason, Loss()))
            merged[key] = first, so_far.plus(loss)
    return tuple(
        Cause(
            each.cause.name.lower(),
            str(each),
            each.place,
            _remedy(each),
            loss.calls,
            loss.work / (total or sum(entry.calls for entry in entries) or 1),
        )
        for each, loss in sorted(merged.values(), key=lambda pair: -pair[1].cost)
    )


def of(dispatcher: Dispatcher) -> CompiledModel:
    entries, eager_calls = {"": dispatcher} | dispatcher.parts, collections.Counter[str]()
    for entry in entries.values():
        for reason, loss in [*entry.history.totals().losses.items()]:
            eager_calls[str(reason)] += loss.calls
    named = [(name, each) for name, entry in entries.items() for each in entry.specializations()]
    return CompiledModel(
        dispatcher.name,
        tuple(_describe(name, each) for name, each in named),
        {why: n for why, n in eager_calls.items() if n},
        _causes(dispatcher, [*entries.values()]),
        *_shares([*(entry.history for entry in entries.values()), *(each.history for _, each in named)]),
    )


def compiled_models() -> tuple[CompiledModel, ...]:
    return tuple(map(of, [*DISPATCHERS.values()]))


@private.hidden_from_dynamo
def warn_if_nothing_is_compiled(dispatcher: Dispatcher) -> None:
    owner = dispatcher.owner()
    if owner and not owner.has_warned and not (model := of(owner)).compiled_share and model.causes:
        owner.has_warned = True
        message = (
            f"hw.compile has compiled nothing in {dispatcher.calls} calls of {dispatcher.name}: "
            f"{model.causes[0].text}. {model.causes[0].remedy} print(hw.acceleration()) says more."
        )
        warnings.warn(message, HwselWarning, stacklevel=4)
