"""One adapter's queue of work. Any thread appends to `pending`, and all the rest runs on the worker thread.

A command leaves the queue only once the driver has accepted it, so no error loses one.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import wgpu

from . import native, worker
from .buffers import Pools
from .launch_record import SLOT_BYTES, Launch

BATCH = 1024  # the most launches in a submission
_MOST_IN_FLIGHT = 32  # submissions that the host may run ahead by
_MOST_STAGED = 32 << 20  # bytes of uploads that the driver may hold a copy of
_MOST_BIND_GROUPS = 16384
_PULSE = 1.0  # seconds between checks, during a wait, that the device is still there


@dataclasses.dataclass
class Upload:
    data: memoryview
    is_awaited: bool = False  # Its caller waits for it, and looks at `error`.
    error: wgpu.GPUError | None = None


class Exchange:
    """Two addresses swap their buffers."""


# What to do, and a key: a launch's bind group layout or else None, and then the addresses of its buffers.
Command = tuple[Launch | Upload | Exchange, tuple[Any, ...]]
_Ending = Callable[[Any], None] | None  # It adds to a command encoder, after the launches.


class Commands:
    def __init__(self, device: Any, pools: Pools, most_bindings: int) -> None:
        self._device, self._pools = device, pools
        self.pending: list[Command] = []
        self.fault = 0  # the code that a fault word last held, until someone reports it
        self._bind_groups: dict[Hashable, Any] = {}
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self._parameters = device.create_buffer(size=BATCH * SLOT_BYTES + 4, usage=usage)
        self._binder = native.Binder(device, self._parameters, SLOT_BYTES, most_bindings)
        self._slots = native.offsets(BATCH, SLOT_BYTES)
        self._in_flight = self._staged = 0
        self._late_error: Exception | None = None  # of a submission whose caller had gone on

    def submit(self, waits: bool) -> None:
        """Half of this is the driver's work, without Python's lock. Unless it `waits`, the caller goes on then."""
        if self._in_flight >= _MOST_IN_FLIGHT:
            self._wait()
        finish = self._encode_pending()
        if waits:
            return finish()

        def finish_later() -> None:
            try:
                finish()
            except Exception as error:
                self._late_error = error

        worker.after_reply(finish_later)

    def read(self, address: int, offset: int, size: int, fault_word: int | None) -> memoryview:
        """Finish all the work, and return those bytes. The code in `fault_word`, if any, moves to `fault`."""
        self._check_pulse()
        landing, buffers = self._landing(size), self._pools.buffers

        def copy(encoder: Any) -> None:
            if size:
                encoder.copy_buffer_to_buffer(buffers[address], offset, landing, 0, size)
            if fault_word is not None:
                encoder.copy_buffer_to_buffer(buffers[fault_word], 0, landing, size, 4)
                encoder.clear_buffer(buffers[fault_word], 0, 4)

        self._submit(copy)
        data = self._mapped(landing)
        self.fault = self.fault or data[size]
        return data[:size]

    def release(self) -> None:
        """Destroy the retired buffers. Some go first, since the work that is left may need their memory."""
        for _ in range(2):
            self._bind_groups.clear()
            self._pools.destroy_retired({address for _, key in self.pending[:] for address in key[1:]})
            self._submit()
            self._wait()

    def _submit(self, ending: _Ending = None) -> None:
        """Give the driver all that is pending now, and then `ending`."""
        self._encode_pending(ending)()

    def _encode_pending(self, ending: _Ending = None) -> Callable[[], None]:
        """It returns what sends the last submission."""
        error, self._late_error = self._late_error, None
        if error:
            raise error
        run: list[tuple[Launch, Any]] = []
        keys: list[tuple[Any, ...]] = []  # of the commands that the next submission completes

        def send(encoder: Any = None) -> None:
            self._send(encoder or self._encode(run, None))
            del self.pending[: len(keys)], run[:], keys[:]

        for command, key in self.pending[:]:
            if type(command) is Launch:
                if len(run) == BATCH:
                    send()
                run.append((command, self._bind_groups.get(key) or self._bind(key)))
                keys.append(key)
            elif isinstance(command, Upload):
                if run and any(key[1] in earlier for earlier in keys):  # The write would overtake that launch.
                    send()
                self._upload(command, self._pools.buffers[key[1]])
                keys.append(())
            else:
                send()
                buffers, (_, a, b) = self._pools.buffers, key
                buffers[a], buffers[b] = buffers[b], buffers[a]
                self._bind_groups.clear()
                del self.pending[0]
        return functools.partial(send, self._encode(run, ending))

    def _encode(self, run: list[tuple[Launch, Any]], ending: _Ending) -> Any:
        encoder = self._device.create_command_encoder()
        if run:
            self._device.queue.write_buffer(self._parameters, 0, b"".join([launch.parameters for launch, _ in run]))
            native.encode(compute := encoder.begin_compute_pass(), run, self._slots)
            compute.end()
        if ending:
            ending(encoder)
        return encoder

    def _send(self, encoder: Any) -> None:
        self._device.queue.submit([encoder.finish()])
        self._in_flight += 1

    def _bind(self, key: tuple[Any, ...]) -> Any:
        layout, *addresses = key
        if len(self._bind_groups) >= _MOST_BIND_GROUPS:
            self._bind_groups.clear()
        buffers = [self._pools.buffers[address] for address in addresses]
        group = self._bind_groups[key] = self._binder.bind(layout, buffers)
        return group

    def _upload(self, upload: Upload, buffer: Any) -> None:
        try:
            for start in range(0, len(upload.data), _MOST_STAGED):
                piece = upload.data[start : start + _MOST_STAGED]
                self._device.queue.write_buffer(buffer, start, piece)
                self._staged += max(len(piece), 4096)
                if self._staged >= _MOST_STAGED:
                    self._wait()
        except wgpu.GPUError as error:
            if not upload.is_awaited:
                raise
            upload.error = error

    def _landing(self, size: int) -> Any:
        return self._device.create_buffer(size=size + 4, usage=wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ)

    def _wait(self) -> None:
        """Until the driver has finished what it was given."""
        landing = self._landing(0)
        self._send(self._encode([], lambda encoder: encoder.clear_buffer(landing)))
        self._mapped(landing)

    def _mapped(self, landing: Any) -> memoryview:
        mapped = landing.map_async("READ_NOSYNC")
        while not native.is_settled(mapped, _PULSE):  # wgpu only logs a loss, and would wait for ever.
            self._check_pulse()
        self._check_pulse()
        mapped.sync_wait()
        data: memoryview = landing.read_mapped()
        landing.destroy()
        self._in_flight = self._staged = 0
        return data

    def _check_pulse(self) -> None:
        """A write raises on a lost device. This one goes to a spare word."""
        self._device.queue.write_buffer(self._parameters, BATCH * SLOT_BYTES, bytes(4))
