"""Stands in for a CUDA graph of eager kernels: a function's launches are recorded, fused, and then sent again.

Like a CUDA graph, it has the addresses of the tensors that the function uses built in, and keeps none of them alive.
"""

import collections
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...compiler.reasons import Cause, Unsupported
from ..driver import launch_record, runtime
from ..driver.buffers import Block
from ..driver.launch_record import Launch, LaunchRecord
from ..replay.schedule import with_new_seed
from .graph import optimized


class _OpenRecord(LaunchRecord):
    """Any block that it has not seen allocated is an input. Those get negative slots, until it is closed."""

    def __init__(self) -> None:
        super().__init__(())
        self.inputs: list[Any] = []

    def launched(self, launch: Launch, blocks: Sequence[Any]) -> None:
        for block in blocks:
            if id(block) not in self.slots:
                self.slots[id(block)] = -2 - len(self.inputs)  # -1 stands for an unknown block.
                self.inputs.append(types.SimpleNamespace(address=block.address))
        super().launched(launch, blocks)

    def close(self) -> None:
        """The inputs come first, as in any record."""
        count = self.first_new = len(self.inputs)
        self.sizes = {slot + count: size for slot, size in self.sizes.items()}
        for _, slots in self.launches:
            slots[:] = [-2 - slot if slot < 0 else slot + count for slot in slots]


class Recorder:
    """Its functions share the blocks of their temporaries, which it keeps."""

    def __init__(self, device: torch.device) -> None:
        self._runtime = runtime.of(device.index)
        self._temporaries: dict[tuple[int, int], Block] = {}  # by their size, and their number among those

    @staticmethod
    def current_stream(device: torch.device) -> None:
        """All streams share one queue."""

    def _with_blocks(self, record: _OpenRecord) -> Iterator[tuple[Launch, list[Any]]]:
        blocks, counts = dict(enumerate(record.inputs)), collections.Counter[int]()
        for launch, slots in optimized(record, set()):
            for slot in dict.fromkeys(slot for slot in slots if slot not in blocks):
                counts[size := record.sizes[slot]] += 1
                if (key := (size, counts[size])) not in self._temporaries:
                    self._temporaries[key] = self._runtime.take(size)
                blocks[slot] = self._temporaries[key]
            yield launch, [blocks[slot] for slot in slots]

    def capture(self, function: Callable[[], None], is_random: bool) -> Callable[[], None]:
        launch_record.recorded(record := _OpenRecord(), function)
        if not record.is_cacheable or record.runtime is not self._runtime:
            raise Unsupported(
                Cause.NEEDS_HOST, "it cannot be captured: it copies between devices, or has an op for the CPU"
            )
        record.close()
        steps: list[Callable[[], None]] = []
        for is_constant, run in itertools.groupby(self._with_blocks(record), _is_constant):
            if is_constant:
                steps.append(functools.partial(self._runtime.queue, [runtime.command_for(*each) for each in run]))
            else:
                steps += [functools.partial(self._launch_anew, *each) for each in run]
        return functools.partial(self._replay, steps)

    def _launch_anew(self, launch: Launch, blocks: list[Any]) -> None:
        self._runtime.launch(with_new_seed(launch) if launch.seed_at else launch, blocks)

    def _replay(self, steps: list[Callable[[], None]]) -> None:
        for step in steps:
            step()
        self._runtime.submit()  # The device then works while the host goes on.


def _is_constant(found: tuple[Launch, Any]) -> bool:
    """Other launches get a new seed, or the fault word of the thread that sends them."""
    return not (found[0].seed_at or found[0].reports_faults)
