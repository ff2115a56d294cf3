"""Stands in for a CUDA graph of eager kernels: a function's launches are recorded, fused, and then sent again.

Like a CUDA graph, it has the addresses of the tensors that the function uses built in, and keeps none of them alive.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...compiler.reasons import Cause, Unsupported
from ..driver import launch_record
from ..driver.launch_record import Launch, LaunchRecord
from ..replay.schedule import Schedule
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
    """It holds no memory: each replay takes its temporaries from the device's pools."""

    def __init__(self, device: torch.device) -> None:
        pass

    @staticmethod
    def current_stream(device: torch.device) -> None:
        """All streams share one queue."""

    def capture(self, function: Callable[[], None], is_random: bool) -> Callable[[], None]:
        launch_record.recorded(record := _OpenRecord(), function)
        if not record.is_cacheable:
            raise Unsupported(
                Cause.NEEDS_HOST, "it cannot be captured: it copies to or from the CPU, or runs an op there"
            )
        record.close()
        schedule, inputs = Schedule(record.runtime, optimized(record, set()), record.sizes, ()), record.inputs
        return lambda: schedule.replay(inputs.copy())
