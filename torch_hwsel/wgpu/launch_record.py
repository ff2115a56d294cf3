"""What one call of an op asks of its device, written down as it runs. `plans` replays it."""

import threading
from collections.abc import Iterable, Sequence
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


class LaunchRecord:
    """Blocks are numbered: the op's inputs, then each new one. The record keeps none of them alive."""

    def __init__(self, inputs: Iterable[object]) -> None:
        self.slots = {id(block): slot for slot, block in enumerate(inputs)}
        self.first_new = self.next = len(self.slots)
        self.events: list[int | tuple[Launch, list[int]]] = []  # a size to allocate, or a launch and its blocks
        self.runtime: Any = None
        self.is_cacheable = True

    def allocated(self, block: Any) -> None:
        self.slots[id(block)] = self.next
        self.next += 1
        self._add(block.runtime, block.size)

    def launched(self, launch: Launch, blocks: Sequence[Any]) -> None:
        slots = [self.slots.get(id(block), -1) for block in blocks]
        self.is_cacheable &= -1 not in slots
        self._add(blocks[0].runtime, (launch, slots))

    def _add(self, runtime: Any, event: Any) -> None:
        self.is_cacheable &= self.runtime in (None, runtime)
        self.runtime = runtime
        self.events.append(event)


class _Thread(threading.local):
    record: LaunchRecord | None = None


thread = _Thread()


def mark_not_cacheable() -> None:
    """The running op depends on more than its arguments' shapes: on their values, say, or on a seed."""
    if thread.record:
        thread.record.is_cacheable = False
