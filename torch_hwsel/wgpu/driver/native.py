"""The calls made for every launch, straight to wgpu's C library. Its Python wrappers cost several times the calls.

A mistake here shows when the command encoder is finished, which does go through the wrappers.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from wgpu.backends.wgpu_native import ffi, lib

from .launch_record import Launch


class Binder:
    """Makes bind groups. The first binding of each is one slot of `parameters`. It takes one thread at a time."""

    def __init__(self, device: Any, parameters: Any, slot_bytes: int, most: int) -> None:
        self._device, self._entries = device._internal, ffi.new("WGPUBindGroupEntry[]", 1 + most)
        for number, entry in enumerate(self._entries):
            entry.binding = number
        self._entries[0].buffer, self._entries[0].size = parameters._internal, slot_bytes
        self._descriptor = ffi.new("WGPUBindGroupDescriptor *", {"entries": self._entries})

    def bind(self, layout: Any, buffers: Sequence[Any]) -> Any:
        for number, buffer in enumerate(buffers, 1):
            entry = self._entries[number]
            entry.buffer, entry.size = buffer._internal, buffer.size
        self._descriptor.layout, self._descriptor.entryCount = layout._internal, 1 + len(buffers)
        return ffi.gc(lib.wgpuDeviceCreateBindGroup(self._device, self._descriptor), lib.wgpuBindGroupRelease)


def offsets(count: int, step: int) -> list[Any]:
    return [ffi.new("uint32_t *", slot * step) for slot in range(count)]


def encode(compute_pass: Any, launches: Iterable[tuple[Launch, Any]], slots: Sequence[Any]) -> None:
    handle, current = compute_pass._internal, None
    for ((pipeline, _, _, across, down, _, _, _, _), group), slot in zip(launches, slots, strict=False):
        if pipeline is not current:
            lib.wgpuComputePassEncoderSetPipeline(handle, (current := pipeline)._internal)
        lib.wgpuComputePassEncoderSetBindGroup(handle, 0, group, 1, slot)
        lib.wgpuComputePassEncoderDispatchWorkgroups(handle, across, down, 1)


def is_settled(promise: Any, seconds: float) -> bool:
    """Wait for one of wgpu's promises, but no longer than `seconds`."""
    event = promise._thread_event
    return event is None or bool(event.wait(seconds))
