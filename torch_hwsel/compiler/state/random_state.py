"""The state of the default generators, and runs that draw from an earlier one."""

import contextlib
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import torch

from . import other_threads


class RandomState:
    """That of the default generators, on the CPU and on some devices."""

    def __init__(self, devices: Collection[torch.device]) -> None:
        self.devices, self._cpu = devices, torch.get_rng_state()
        self._others = {d: torch.get_device_module(d).get_rng_state(d) for d in devices if d.type != "cpu"}

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, state in self._others.items():
            torch.get_device_module(device).set_rng_state(state, device)

    def fingerprint(self) -> str:
        return f"{zlib.crc32(torch.cat([self._cpu, *self._others.values()]).numpy().tobytes()):08x}"


def of(graph: Any) -> RandomState | None:
    """The present state, if a graph with this metadata draws random numbers."""
    return RandomState(graph.devices) if graph.is_random else None


@contextlib.contextmanager
def drawing_from(state: RandomState | None) -> Iterator[None]:
    """The block draws from that state, and the generators are then as they were. With None, it must draw nothing."""
    if state is None:
        yield
        return
    with other_threads.held_back():
        present = RandomState(state.devices)
        try:
            state.restore()
            yield
        finally:
            present.restore()
