"""What the overrides have done."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..ops import front
from . import override, switch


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

    def __str__(self) -> str:
        lines = [f"on for {', '.join(self.groups)}" if self.groups else "off"]
        if self.groups and not self.ops:
            lines.append("No call has reached it. It acts only on a Hopper GPU, or one that hwsel tune has measured.")
        width = max(map(len, self.ops), default=0)
        for name, calls in self.ops.items():
            reasons = "".join(f"; {count} {reason}" for reason, count in calls.reasons.items())
            lines.append(f"{name:{width}}  {calls.taken} taken, {calls.left} left to torch{reasons}")
        if self.groups and front.failure:
            lines.append(
                f"Every call passes through Python, which is slower, because a C++ build failed: {front.failure}"
            )
        return "\n".join(lines)


def acceleration() -> Acceleration:
    """For each of torch's ops, the calls that `accelerate` and `fast_fp32` have taken so far, and why not the rest.

    >>> acceleration().groups
    ()
    """
    counts = {
        name: counter + front.repeats(f"aten::{name}")
        for name, counter in sorted(override.COUNTS.copy().items())
        if counter
    }
    ops = {name: Calls(c[None], {why: n for why, n in c.most_common() if why}) for name, c in counts.items()}
    return Acceleration(switch.groups_on(), ops)
