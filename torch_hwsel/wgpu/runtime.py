"""One adapter's buffers, pipelines and queue."""

import array
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import wgpu

from .adapters import adapters

PARAMETER_WORDS = 128
_SLOT_BYTES = 4 * PARAMETER_WORDS
_BATCH = 64  # dispatches in a submission: enough to hide its cost, few enough to keep the GPU fed
_MOST_IN_FLIGHT = 64  # submissions that the host may run ahead by
_MOST_BIND_GROUPS = 8192
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


class Block:
    """A pooled buffer, on loan to one storage."""

    __slots__ = ("__weakref__", "buffer", "pool", "runtime")

    def __init__(self, runtime: "Runtime", buffer: Any, pool: list[Any]) -> None:
        self.runtime, self.buffer, self.pool = runtime, buffer, pool

    def __del__(self) -> None:
        self.pool.append(self.buffer)  # the queue keeps order, so the next user may have it at once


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
        self._device = adapter.request_device_sync(required_limits=limits)
        # Kernels index with 32-bit signed integers.
        self._largest = min(limits["max-buffer-size"], limits["max-storage-buffer-binding-size"], 2**31 - 1) // 16 * 16
        self._lock = threading.RLock()
        self._pools: dict[int, list[Any]] = {}
        self.reserved = self._peak_in_use = 0
        self._pipelines: dict[Hashable, tuple[Any, Any]] = {}
        self._bind_groups: dict[Hashable, Any] = {}
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
        self._parameters = self._device.create_buffer(size=_BATCH * _SLOT_BYTES, usage=usage)
        self._words = array.array("I", bytes(_BATCH * _SLOT_BYTES))
        self._pending: list[tuple[Any, Any, int]] = []
        self._touched: set[Any] = set()
        self._in_flight = 0
        self.fault = self.allocate(4)  # kernels set its first word when an index is out of range
        self._may_have_fault = False

    @property
    def in_use(self) -> int:
        return self.reserved - sum(size * len(pool) for size, pool in self._pools.items())

    def allocate(self, size: int) -> Block:
        if size > self._largest:
            raise torch.OutOfMemoryError(
                f"wgpu:{self.index} ({self.name}) cannot hold a tensor of {size} bytes: "
                f"its limit for one is {self._largest}. Use a smaller batch"
            )
        step = max(256, 1 << max(size.bit_length() - 4, 0))  # eight sizes an octave
        size = min(-(-max(size, 1) // step) * step, self._largest)
        with self._lock:
            pool = self._pools.setdefault(size, [])
            return Block(self, pool.pop() if pool else self._new_buffer(size), pool)

    def _new_buffer(self, size: int) -> Any:
        self._peak_in_use = max(self._peak_in_use, self.in_use + size)
        if self.reserved > 2 * self._peak_in_use + (64 << 20):  # sizes that no longer come up
            self.empty_cache()
        for last_try in (False, True):
            try:
                buffer = self._device.create_buffer(size=size, usage=_USAGE)
                break
            except wgpu.GPUError as error:
                if last_try:
                    raise torch.OutOfMemoryError(
                        f"wgpu:{self.index} ({self.name}) is out of memory: it holds {self.reserved} bytes, "
                        f"and {size} more were asked for"
                    ) from error
                self.empty_cache()
        self.reserved += size
        return buffer

    def empty_cache(self) -> None:
        with self._lock:
            idle = [pool.pop() for pool in self._pools.values() for _ in range(len(pool))]
            self._wait()
            self._bind_groups.clear()
            for buffer in idle:
                self.reserved -= buffer.size
                buffer.destroy()

    def dispatch(
        self, source: Callable[..., str], form: Hashable, blocks: Sequence[Block], writable: tuple[bool, ...],
        words: Sequence[int], groups: int,
    ) -> None:  # fmt: skip
        """Queue `groups` workgroups of the shader `source(form, writable)`, which compiles once."""
        buffers = [block.buffer for block in blocks]
        with self._lock:
            key = (source, form, writable)
            if key not in self._pipelines:
                self._pipelines[key] = self._compile(source(form, writable), writable)
            pipeline, layout = self._pipelines[key]
            bind_group = self._bind_groups.get((layout, *buffers)) or self._bind(layout, buffers)
            start = len(self._pending) * PARAMETER_WORDS
            self._words[start : start + len(words)] = array.array("I", words)
            self._pending.append((pipeline, bind_group, groups))
            self._touched.update(buffers)
            self._may_have_fault |= blocks[-1] is self.fault
            if len(self._pending) == _BATCH:
                self._submit()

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

    def _bind(self, layout: Any, buffers: list[Any]) -> Any:
        if len(self._bind_groups) >= _MOST_BIND_GROUPS:
            self._bind_groups.clear()
        parts = [(self._parameters, _SLOT_BYTES), *((buffer, buffer.size) for buffer in buffers)]
        entries = [{"binding": i, "resource": {"buffer": b, "offset": 0, "size": n}} for i, (b, n) in enumerate(parts)]
        group = self._bind_groups[(layout, *buffers)] = self._device.create_bind_group(layout=layout, entries=entries)
        return group

    def _submit(self) -> None:
        pending, self._pending = self._pending, []
        self._touched.clear()
        if not pending:
            return
        self._device.queue.write_buffer(self._parameters, 0, self._words, 0, len(pending) * _SLOT_BYTES)
        encoder = self._device.create_command_encoder()
        compute, current = encoder.begin_compute_pass(), None
        for slot, (pipeline, bind_group, groups) in enumerate(pending):
            if pipeline is not current:
                compute.set_pipeline(current := pipeline)
            compute.set_bind_group(0, bind_group, [slot * _SLOT_BYTES])
            rows = -(-groups // 65535)  # the most that an axis takes
            compute.dispatch_workgroups(-(-groups // rows), rows, 1)
        compute.end()
        self._device.queue.submit([encoder.finish()])
        self._in_flight += 1
        if self._in_flight >= _MOST_IN_FLIGHT:
            self._wait()

    def _wait(self) -> bool:
        """Finish all queued work. Returns whether any of it met a bad index."""
        self._submit()
        self._in_flight = 0
        return any(self._device.queue.read_buffer(self.fault.buffer, 0, 4))

    def synchronize(self) -> None:
        with self._lock:
            self._may_have_fault = False
            if self._wait():
                self.write(self.fault, 0, bytes(4))
                raise IndexError(
                    f"an index was out of range, in an op on wgpu:{self.index} since the last read from it"
                )

    def write(self, block: Block, offset: int, data: Any) -> None:
        """`offset` and the size of `data` are multiples of 4."""
        with self._lock:
            if block.buffer in self._touched:  # the write would overtake work that is not submitted yet
                self._submit()
            self._device.queue.write_buffer(block.buffer, offset, data)

    def read(self, block: Block, offset: int, size: int) -> memoryview:
        with self._lock:
            if self._may_have_fault:
                self.synchronize()
            self._submit()
            self._in_flight = 0
            data: memoryview = self._device.queue.read_buffer(block.buffer, offset, size)
            return data


_adapters = functools.cache(adapters)
_runtimes: dict[int, Runtime] = {}
_opening = threading.Lock()


def of(index: int | None) -> Runtime:
    """The runtime of `wgpu:index`. Without an index, the first that was opened."""
    if index is None:
        index = next(iter(_runtimes), 0)
    if index not in _runtimes:
        with _opening:
            if index not in _runtimes:
                _runtimes[index] = Runtime(index)
    return _runtimes[index]


def adapter_count() -> int:
    return len(_adapters())
