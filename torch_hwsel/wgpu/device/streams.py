"""`torch.Stream` and `torch.Event`. An adapter has one queue, which every stream stands for: all work is in order."""

import time
from typing import Any

import torch

from ... import _torch_private as private
from ..driver import runtime
from .stand_ins import stand_in


class DeviceEvent(torch.Event):
    """wgpu tells only when all of its work is done. So a timed event waits for the device as it is recorded."""

    def __init__(self, device: torch.device, *, enable_timing: bool = False, **options: Any) -> None:
        self._runtime, self._is_timed = runtime.of(device.index), enable_timing
        self._is_pending = False
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        self._runtime = self._runtime if stream is None else runtime.of(stream.device.index)
        self._is_pending = True
        if self._is_timed:
            self.synchronize()
            self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        if self._is_pending:
            self._runtime.synchronize()
            self._is_pending = False

    def query(self) -> bool:
        """It waits, since the queue moves only when it is given work or asked for a result."""
        self.synchronize()
        return True

    def wait(self, stream: Any = None) -> None:
        if runtime.of(stream and stream.device.index) is not self._runtime:
            self.synchronize()

    def elapsed_time(self, other: Any) -> float:
        """In milliseconds."""
        if not (self._is_timed and other._is_timed):
            raise ValueError("both events must be created with enable_timing=True")
        if self._seconds is None or other._seconds is None:
            raise ValueError("both events must be recorded before their elapsed time is asked for")
        return float(1e3 * (other._seconds - self._seconds))


class DeviceStream(torch.Stream):
    def synchronize(self) -> None:
        runtime.of(self.device.index).synchronize()

    def query(self) -> bool:
        self.synchronize()
        return True

    def record_event(self, event: Any = None) -> Any:
        (event := event or DeviceEvent(self.device)).record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        if stream.device != self.device:
            stream.synchronize()


@private.hidden_from_dynamo  # Compiled code asks for it, and Dynamo would take it for more of the model.
def current_stream(index: int | None) -> DeviceStream:
    return DeviceStream(torch.device("wgpu", runtime.of(index).index))


Event = stand_in(torch.Event, DeviceEvent, default_device="wgpu")
Stream = stand_in(torch.Stream, DeviceStream, default_device="wgpu")
