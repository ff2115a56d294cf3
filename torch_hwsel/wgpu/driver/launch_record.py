"""What one call of an op, or of a graph, asks of its device, written down as it runs. `schedule` replays it."""

import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

PARAMETER_WORDS = 128
SLOT_BYTES = 4 * PARAMETER_WORDS


class Launch(NamedTuple):
    pipeline: Any
    layout: Any
    parameters: bytes
    across: int
    down: int
    reports_faults: bool  # Its last binding is then a fault word, which the runtime adds.
    writable: tuple[bool, ...]  # for each binding
    form: Hashable  # what its shader was generated from
    seed_at: int = 0  # where in `parameters` a random seed stands, if there is one


class LaunchRecord:
    """Blocks are numbered: the op's inputs, then each new one. The record keeps none of them alive."""

    def __init__(self, inputs: Iterable[object]) -> None:
        self.slots = {id(block): slot for slot, block in enumerate(inputs)}
        self.first_new = len(self.slots)
        self.sizes: dict[int, int] = {}  # of the new blocks
        self.launches: list[tuple[Launch, list[int]]] = []  # each with its blocks
        self.runtime: Any = None
        self.is_cacheable = True

    def allocated(self, block: Any) -> None:
        self.slots[id(block)] = slot = self.first_new + len(self.sizes)
        self.sizes[slot] = block.size
        self._used(block.runtime)

    def launched(self, launch: Launch, blocks: Sequence[Any]) -> None:
        slots = [self.slots.get(id(block), -1) for block in blocks]
        self.is_cacheable &= -1 not in slots
        self.launches.append((launch, slots))
        self._used(blocks[0].runtime)

    def seeded(self, seed: int) -> None:
        """The last launch has this seed among its parameters. A replay draws another."""
        launch, slots = self.launches[-1]
        self.launches[-1] = launch._replace(seed_at=launch.parameters.index(seed.to_bytes(8, "little"))), slots

    def _used(self, runtime: Any) -> None:
        self.is_cacheable &= self.runtime in (None, runtime)
        self.runtime = runtime


class _Thread(threading.local):
    record: LaunchRecord | None = None


thread = _Thread()


def recorded(record: LaunchRecord, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, written into `record`. A context manager's exit could be interrupted before it ended that."""
    try:
        thread.record = record
        return function(*args)
    finally:
        thread.record = None


def mark_not_cacheable() -> None:
    """The running op depends on more than its arguments' shapes: on their values, say."""
    if thread.record:
        thread.record.is_cacheable = False
