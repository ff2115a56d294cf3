"""What the overrides and the compiler have done."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass

from ._dispatch import cpp
from .compiler.report import CompiledModel, compiled_models
from .overrides import override, switch


@dataclass(frozen=True)
class Calls:
    taken: int
    reasons: Mapping[str, int]  # for the calls left to torch

    @property
    def left(self) -> int:
        return sum(self.reasons.values())


@dataclass(frozen=True)
class Acceleration:
    groups: tuple[str, ...]  # those that are on
    ops: Mapping[str, Calls]  # by ATen's names
    models: tuple[CompiledModel, ...] = ()  # those that `compile` was given

    def __str__(self) -> str:
        lines = [f"on for {', '.join(self.groups)}" if self.groups else "off"]
        if self.groups and not self.ops:
            lines.append("No call has reached it. It acts only on a Hopper GPU, or one that hwsel tune has measured.")
        width = max(map(len, self.ops), default=0)
        for name, calls in self.ops.items():
            reasons = "".join(f"; {count} {reason}" for reason, count in calls.reasons.items())
            lines.append(f"{name:{width}}  {calls.taken} taken, {calls.left} left to torch{reasons}")
        if self.groups and cpp.failure:
            lines.append(
                f"Every call passes through Python, which is slower, because a C++ build failed: {cpp.failure}"
            )
        if self.models and lines == ["off"]:
            lines = ["accelerate() is off"]
        return "\n".join([*lines, *map(str, self.models)])


def acceleration() -> Acceleration:
    """For each of torch's ops, the calls that `accelerate` and `fast_fp32` have taken so far, and why not the rest.

    It also lists each model that `compile` was given, with the route of each kind of call and what that has gained.

    >>> acceleration().groups
    ()
    """
    ops = {}
    for name, counters in sorted(override.COUNTS.copy().items()):
        if counts := +collections.Counter({reason: count.value for reason, count in counters.copy().items()}):
            ops[name] = Calls(counts[None], {reason: count for reason, count in counts.most_common() if reason})
    return Acceleration(switch.groups_on(), ops, compiled_models())
