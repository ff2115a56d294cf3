"""One adapter's pipelines and queue."""

import contextlib
import functools
import operator
import os
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import wgpu

from . import _private, faults, launch_record, native
from .adapters import adapters
from .buffers import Block, Pools
from .launch_record import Launch

PARAMETER_WORDS = 128
FORKED = (
    "wgpu cannot be used in a process that was forked after it started, such as a DataLoader worker: "
    "keep the dataset on the CPU, and move each batch in the main process"
)
_SLOT_BYTES = 4 * PARAMETER_WORDS
_BATCH = 256  # launches in a submission, which costs as much as ten of them
_SMALL, _WEIGHT = 64, 4  # a launch of more workgroups counts as this many, so that the GPU does not wait for work
_MOST_IN_FLIGHT = 64  # submissions that the host may run ahead by
_MOST_STAGED = 32 << 20  # bytes of uploads that the driver may hold a copy of
_MOST_BIND_GROUPS = 16384
_PULSE = 1.0  # seconds between checks, during a wait, that the device is still there
_address = operator.attrgetter("address")


class _Refusal:
    """Takes the place of a lock, so that whatever would use the device raises, at no cost until then."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __enter__(self) -> NoReturn:
        raise RuntimeError(self.reason)

    def __exit__(self, *_: object) -> None: ...


class Runtime:
    def __init__(self, index: int) -> None:
        found = _adapters()
        if not 0 <= index < len(found):
            raise RuntimeError(f"there is no wgpu:{index}: this machine has {len(found)} adapters")
        adapter = found[index]
        self.index, self.name = index, adapter.info["device"]
        self.is_software = adapter.info["adapter_type"] == "CPU"
        limits = {
            name: value for name, value in adapter.limits.items() if "compute" in name or "storage-buffer" in name
        }
        limits["max-buffer-size"] = adapter.limits["max-buffer-size"]
        self.most_bindings: int = min(limits["max-storage-buffers-per-shader-stage"], 64)
        self.shared_bytes: int = limits["max-compute-workgroup-storage-size"]
        features = list(adapter.features & {"subgroup"})
        self._device = adapter.request_device_sync(required_features=features, required_limits=limits)
        self.has_subgroups = bool(features) and self._compiles("fn sum(x: f32) -> f32 { return subgroupAdd(x); }")
        # Kernels index with 32-bit signed integers.
        largest = min(limits["max-buffer-size"], limits["max-storage-buffer-binding-size"], 2**31 - 1) // 16 * 16
        self.pools = Pools(self._device, largest)
        self._lock: contextlib.AbstractContextManager[Any] = threading.RLock()
        self._pipelines: dict[Hashable, tuple[Any, Any]] = {}
        self._bind_groups: dict[Hashable, Any] = {}
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self._parameters = self._device.create_buffer(size=_BATCH * _SLOT_BYTES + 4, usage=usage)
        self._binder = native.Binder(self._device, self._parameters, _SLOT_BYTES, self.most_bindings)
        self._slots = native.offsets(_BATCH, _SLOT_BYTES)
        self._pending: list[tuple[Launch, Any, tuple[Any, ...]]] = []  # each with its bind group, and that group's key
        self._weight = self._in_flight = self._staged = 0
        self.pools.add(256)
        self.fault = self.pools.lend(self, 256)  # a kernel that meets a bad value writes why in its first word

    def __str__(self) -> str:
        return f"wgpu:{self.index} ({self.name})"

    def _compiles(self, code: str) -> bool:
        """The standard wants `enable subgroups` first. wgpu refuses that line for now, and may come to insist on it."""
        try:
            self._device.create_shader_module(code=code)
        except wgpu.GPUError:
            return False
        return True

    def refuse(self, reason: str) -> None:
        self._lock = _Refusal(reason)

    @contextlib.contextmanager
    def _explaining(self, work: str) -> Iterator[None]:
        try:
            yield
        except wgpu.GPUError as error:
            if "device is lost" in str(error).lower():
                self.refuse(
                    reason := f"{self} was lost, and its tensors with it: the driver reset it, or ran out of "
                    "memory. Start again from a checkpoint, in a new process"
                )
                raise RuntimeError(reason) from error
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in str(error).lower():
                raise torch.OutOfMemoryError(
                    f"{self} ran out of memory {work}: it holds {self.pools.reserved} bytes. Use a smaller batch"
                ) from error
            raise

    def allocate(self, size: int) -> Block:
        if size > self.pools.largest:
            raise torch.OutOfMemoryError(
                f"{self} cannot hold a tensor of {size} bytes: its limit for one is {self.pools.largest}. "
                "Use a smaller batch"
            )
        return self.take(self.pools.rounded(size))

    def take(self, size: int) -> Block:
        """A block of a size that `allocate` has given before."""
        with self._lock:
            if not self.pools.idle.get(size):
                self._add_buffer(size)
            block = self.pools.lend(self, size)
        if launch_record.thread.record:
            launch_record.thread.record.allocated(block)
        return block

    def _add_buffer(self, size: int) -> None:
        if self.pools.is_hoarding(size):
            self.empty_cache()
        with contextlib.suppress(wgpu.GPUError):
            return self.pools.add(size)
        self.empty_cache()
        with self._explaining(f"when {size} more bytes were asked for"):
            self.pools.add(size)

    def exchange(self, a: Block, b: Block) -> None:
        launch_record.mark_not_cacheable()
        with self._lock:
            self._submit()
            self._bind_groups.clear()
            self.pools.exchange(a, b)

    def empty_cache(self) -> None:
        with self._lock:
            self._fetch(self.fault, 0, 0)
            self._bind_groups.clear()
            self.pools.release_idle()

    def dispatch(
        self,
        source: Callable[..., str],
        form: Hashable,
        blocks: list[Block],
        writable: tuple[bool, ...],
        words: Sequence[int],
        groups: int,
    ) -> None:
        """Queue `groups` workgroups of the shader `source(form, writable)`, which compiles once."""
        with self._lock:
            if not (compiled := self._pipelines.get(key := (source, form, writable))):
                with self._explaining("compiling a kernel"):
                    compiled = self._pipelines[key] = self._compile(source(form, writable), writable)
        parameters = struct.pack(f"{len(words)}I", *words).ljust(_SLOT_BYTES, b"\0")
        down = -(-groups // 65535)  # That is the most that an axis takes.
        self.launch(Launch(*compiled, parameters, -(-groups // down), down), blocks)

    def launch(self, launch: Launch, blocks: Sequence[Block]) -> None:
        if launch_record.thread.record:
            launch_record.thread.record.launched(launch, blocks)
        key = (launch.layout, *map(_address, blocks))
        with self._lock:
            if (group := self._bind_groups.get(key)) is None:
                group = self._bind(key)
            self._pending.append((launch, group, key))
            self._weight += 1 if launch.across <= _SMALL else _WEIGHT
            if self._weight >= _BATCH:
                self._submit()
                if self._in_flight >= _MOST_IN_FLIGHT:
                    self._fetch(self.fault, 0, 0)

    @functools.cache  # noqa: B019  a runtime lasts as long as the process
    def _layouts(self, writable: tuple[bool, ...]) -> tuple[Any, Any]:
        kinds: list[dict[str, Any]] = [{"type": "uniform", "has_dynamic_offset": True}]
        kinds += [{"type": "storage" if flag else "read-only-storage"} for flag in writable]
        entries = [
            {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind} for i, kind in enumerate(kinds)
        ]
        layout = self._device.create_bind_group_layout(entries=entries)
        return layout, self._device.create_pipeline_layout(bind_group_layouts=[layout])

    def _compile(self, code: str, writable: tuple[bool, ...]) -> tuple[Any, Any]:
        layout, whole = self._layouts(writable)
        stage = {"module": self._device.create_shader_module(code=code), "entry_point": "main"}
        return self._device.create_compute_pipeline(layout=whole, compute=stage), layout

    def _bind(self, key: tuple[Any, ...]) -> Any:
        layout, *addresses = key
        if len(self._bind_groups) >= _MOST_BIND_GROUPS:
            self._bind_groups.clear()
        buffers = [self.pools.buffers[address] for address in addresses]
        group = self._bind_groups[key] = self._binder.bind(layout, buffers)
        return group

    def _submit(self, copies: Sequence[tuple[Any, ...]] = ()) -> None:
        pending, self._pending, self._weight = self._pending, [], 0
        with self._explaining("starting its work"):
            encoder = self._device.create_command_encoder()
            if pending:
                parameters = b"".join([each[0].parameters for each in pending])
                self._device.queue.write_buffer(self._parameters, 0, parameters)
                native.encode(compute := encoder.begin_compute_pass(), pending, self._slots)
                compute.end()
            for copy in copies:
                encoder.copy_buffer_to_buffer(*copy)
            self._device.queue.submit([encoder.finish()])
        self._in_flight += 1

    def _fetch(self, block: Block, offset: int, size: int) -> memoryview:
        """Finish all queued work. Returns `size` bytes of `block`, and then the fault word."""
        buffers = self.pools.buffers
        with self._explaining(f"reading {size} bytes"):
            self._check_pulse()
            usage = wgpu.BufferUsage.COPY_DST | wgpu.BufferUsage.MAP_READ
            landing = self._device.create_buffer(size=size + 4, usage=usage)
            copies = [(buffers[block.address], offset, landing, 0, size)] if size else []
            self._submit([*copies, (buffers[self.fault.address], 0, landing, size, 4)])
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
        self._device.queue.write_buffer(self._parameters, _BATCH * _SLOT_BYTES, bytes(4))

    def read(self, block: Block, offset: int, size: int) -> memoryview:
        launch_record.mark_not_cacheable()
        with self._lock:
            data = self._fetch(block, offset, size)
            if code := data[size]:
                self.write(self.fault, 0, memoryview(bytes(4)))
                raise faults.error(code, f"wgpu:{self.index}")
            return data[:size]

    def synchronize(self) -> None:
        self.read(self.fault, 0, 0)

    def write(self, block: Block, offset: int, data: memoryview) -> None:
        """`offset` and the number of bytes are multiples of 4."""
        launch_record.mark_not_cacheable()
        with self._lock, self._explaining(f"uploading {len(data)} bytes"):
            if any(block.address in key for _, _, key in self._pending):  # The write would overtake that launch.
                self._submit()
            for start in range(0, len(data), _MOST_STAGED):
                piece = data[start : start + _MOST_STAGED]
                self._device.queue.write_buffer(self.pools.buffers[block.address], offset + start, piece)
                self._staged += max(len(piece), 4096)
                if self._staged >= _MOST_STAGED:
                    self._fetch(self.fault, 0, 0)


_adapters = functools.cache(adapters)
OPEN: dict[int, Runtime] = {}
_opening: contextlib.AbstractContextManager[Any] = threading.Lock()


def of(index: int | None) -> Runtime:
    """The runtime of `wgpu:index`. Without an index, the first that was opened."""
    if index is None:
        index = next(iter(OPEN), 0)
    if index not in OPEN:
        with _opening:
            if index not in OPEN:
                OPEN[index] = Runtime(index)
    return OPEN[index]


def adapter_count() -> int:
    return len(_adapters())


def is_forked() -> bool:
    return isinstance(_opening, _Refusal)


def _refuse_after_fork() -> None:
    """The driver's threads are not copied, so even freeing its objects would hang."""
    global _opening
    if _adapters.cache_info().currsize:
        _opening = _Refusal(FORKED)
        _private.keep_for_good((_adapters(), *OPEN.values()))
        for runtime in OPEN.values():
            runtime.refuse(FORKED)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_refuse_after_fork)
