"""Turn a function into a batch of calls that is long enough to time from the host."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_CACHE_BYTES = 128 << 20  # more than any GPU's L2 cache


@dataclass
class Batch:
    run: Callable[[], None]  # returns once the device is done
    calls: int

    def seconds(self) -> float:
        """The time of one call."""
        start = time.perf_counter()
        self.run()
        return (time.perf_counter() - start) / self.calls


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()


def rotation(args: Sequence[Any]) -> list[Sequence[Any]]:
    """`args` and copies of it, enough that a GPU reads each from memory and not from its cache."""
    size = sum(a.nbytes for a in args if isinstance(a, torch.Tensor))
    copies = min(_CACHE_BYTES // max(size, 1), 15) if args and args[0].is_cuda else 0
    return [args] + [[a.clone() if isinstance(a, torch.Tensor) else a for a in args] for _ in range(copies)]


def batch(
    function: Callable[..., Any], sets: Sequence[Sequence[Any]], device: torch.device, seconds: float, graph: bool
) -> Batch:
    """About `seconds` of calls. With `graph` they replay from a CUDA graph, which leaves out host time."""

    def call(count: int) -> None:
        for i in range(count):
            function(*sets[i % len(sets)])

    def eager(count: int) -> Batch:
        return Batch(lambda: (call(count), synchronize(device))[1], count)

    eager(len(sets)).run()
    calls = max(1, round(seconds / eager(len(sets)).seconds()))
    if not graph:
        return eager(calls)
    recorded, captured = torch.cuda.CUDAGraph(), len(sets) * max(1, min(calls, 16) // len(sets))
    with torch.cuda.stream(_capture_stream(device)):
        call(1)  # cuBLAS sets up a workspace on a stream's first call
        recorded.capture_begin()
        call(captured)
        recorded.capture_end()

    def replay(times: int) -> Batch:
        return Batch(lambda: ([recorded.replay() for _ in range(times)], synchronize(device))[1], times * captured)

    synchronize(device)
    replay(1).run()
    return replay(max(1, round(seconds / replay(1).seconds() / captured)))


_streams: dict[torch.device, torch.cuda.Stream] = {}


def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return _streams.setdefault(device, torch.cuda.Stream(device))
