"""Recorded launches, ready to be sent again. A block is taken just before its first use, and let go after its last."""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..driver.launch_record import Launch


class _Step(NamedTuple):
    new: list[tuple[int, int]]  # the slots to fill first, with their sizes
    launch: Launch | None
    bound: Callable[[list[Any]], Any]  # picks the launch's blocks
    finished: list[int]  # slots that nothing needs afterwards


def draw_seed(generator: torch.Generator | None = None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


class Schedule:
    def __init__(
        self,
        runtime: Any,
        launches: Sequence[tuple[Launch, list[int]]],
        sizes: Mapping[int, int],
        kept: Collection[int],
    ) -> None:
        """`sizes` has the slots of new blocks, and `kept` the slots that hold results."""
        self.runtime, self._steps, self._spare = runtime, [], [None] * len(sizes)
        last_uses: dict[int, _Step] = {}
        for launch, slots in launches:
            new = [(slot, sizes[slot]) for slot in dict.fromkeys(slots) if slot in sizes and slot not in last_uses]
            pick = operator.itemgetter(*slots if slots[1:] else [slice(slots[0], slots[0] + 1)])
            self._steps.append(_Step(new, launch, pick, []))
            last_uses |= dict.fromkeys(slots, self._steps[-1])
        if unwritten := [(slot, sizes[slot]) for slot in set(kept) if slot in sizes and slot not in last_uses]:
            self._steps.append(_Step(unwritten, None, list, []))
        for slot, step in last_uses.items():
            if slot not in kept:
                step.finished.append(slot)

    def replay(self, blocks: list[Any]) -> None:
        """`blocks` starts with the inputs, and ends up with the results in their slots."""
        runtime = self.runtime
        blocks += self._spare
        for new, launch, bound, finished in self._steps:
            for slot, size in new:
                blocks[slot] = runtime.take(size)
            if launch:
                runtime.launch(with_new_seed(launch) if launch.seed_at else launch, bound(blocks))
            for slot in finished:
                blocks[slot] = None


def with_new_seed(launch: Launch) -> Launch:
    old, at = launch.parameters, launch.seed_at
    return launch._replace(parameters=old[:at] + draw_seed().to_bytes(8, "little") + old[at + 8 :])
