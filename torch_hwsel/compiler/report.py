"""What `acceleration()` says of compiled models."""

import math
import types
from collections.abc import Mapping
from dataclasses import dataclass

from . import routing, timing


@dataclass(frozen=True)
class CallKind:
    description: str
    calls: int
    route: str  # "eager", "compiled" or "replayed"
    reasons: tuple[str, ...]  # why it is no faster
    seconds_before: float | None  # of a step, from one call to the next
    seconds_after: float | None
    compile_seconds: float

    @property
    def break_even(self) -> int | None:
        """The number of steps after which compiling has paid off, if it has made them faster."""
        if self.seconds_before is None or self.seconds_after is None or self.seconds_after >= self.seconds_before:
            return None
        return math.ceil(self.compile_seconds / (self.seconds_before - self.seconds_after))

    def __str__(self) -> str:
        parts = [f"{self.description}: {self.route}, {self.calls} calls"]
        if self.seconds_before and self.seconds_after:
            parts.append(f"a step took {1e3 * self.seconds_before:.2f} ms, and {1e3 * self.seconds_after:.2f} compiled")
        if self.compile_seconds:
            paid = f", which pays off after {self.break_even} steps" if self.break_even else ""
            parts.append(f"{self.compile_seconds:.1f} s of compiling{paid}")
        return "\n    ".join(["; ".join(parts), *self.reasons])


@dataclass(frozen=True)
class CompiledModel:
    name: str
    kinds: tuple[CallKind, ...]
    eager_calls: Mapping[str, int]  # the calls that belong to no kind, by reason

    def __str__(self) -> str:
        others = [f"{count} calls ran eagerly: {reason}" for reason, count in self.eager_calls.items()]
        return "\n  ".join([f"{self.name}:", *([*map(str, self.kinds), *others] or ["not called yet"])])


def _function(code: types.CodeType, kind: routing.Kind) -> str:
    is_entry = code.co_filename == kind.tracer.entry.__code__.co_filename
    return "the call as a whole" if is_entry else f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def _describe(kind: routing.Kind) -> CallKind:
    run, reasons = kind.last_run, []
    if kind.eager_because or not run:
        reasons.append(kind.eager_because or f"a kind's first {routing.WARM_UP} calls are eager")
    if run:
        reasons += run.reasons
        if run.missed:
            cause = "changes on every call" if kind.keeps_changing else "has changed since it was compiled"
            reasons.append(f"{_function(run.missed, kind)} ran eagerly: something that it reads {cause}")
    reasons += [f"the graph breaks{place}: {cause}" for place, cause in kind.tracer.graph_breaks.items()]
    reasons += [f"{_function(code, kind)} runs as Python: {why}" for code, why in kind.tracer.refused.items()]
    route = (
        "eager"
        if kind.eager_because or not run
        else max(run.routes, key=("compiled", "replayed").index, default="eager")
    )
    before, after = (timing.median(times) if times else None for times in (kind.timing.before, kind.timing.after))
    return CallKind(kind.description, kind.calls, route, tuple(reasons), before, after, kind.tracer.seconds)


def compiled_models() -> tuple[CompiledModel, ...]:
    return tuple(
        CompiledModel(router.name, tuple(map(_describe, router.kinds())), dict(router.eager_calls))
        for router in [*routing.ROUTERS.values()]
    )
