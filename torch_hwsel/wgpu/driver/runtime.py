"""One adapter, as any thread uses it: memory, launches, reads and writes."""

import contextlib
import functools
import operator
import os
import struct
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import psutil
import torch
import wgpu

from ..._torch_private import privateuse
from . import adapters, faults, launch_record, vulkan, worker
from .buffers import LOANS, Block, Pools
from .commands import Command, Commands, Exchange, Upload
from .launch_record import SLOT_BYTES, Launch

_SMALL, _WEIGHT = 64, 16  # A launch weighs 1 or, with more workgroups than the first of these, the second.
# Work that is held back leaves the GPU idle, but each submission waits for the worker thread. So one has at least the
# lighter of these weights and, unless it has the heavier, comes a pause after the last.
_LIGHT, _HEAVY = 256, 4096
_PAUSE = 0.004  # seconds
_MOST_QUEUED_BYTES = 1 << 16  # A larger upload goes to the driver at once.
_address = operator.attrgetter("address")


class Runtime:
    def __init__(self, index: int) -> None:
        """This runs on the worker thread."""
        found = _adapters()
        if not 0 <= index < len(found):
            raise RuntimeError(f"there is no wgpu:{index}: this machine has {len(found)} adapters")
        adapter = found[index]
        self.index, self.name = index, adapter.info["device"]
        self._identity, self._kind = adapters.identities(found)[index], adapters.kind(adapter)
        self.is_software = self._kind == "software"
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
        self._commands = Commands(self._device, self.pools, self.most_bindings)
        self.refusal: str | None = None  # why the device can no longer be used
        self._pipelines: dict[Hashable, tuple[Any, Any]] = {}
        self._weight, self._due = 0, 0.0
        self.pools.add(256)
        self._fault_word = self.take(256)  # the main thread's

    def __str__(self) -> str:
        return f"wgpu:{self.index} ({self.name})"

    def _compiles(self, code: str) -> bool:
        """The standard wants `enable subgroups` first. wgpu refuses that line for now, and may come to insist on it."""
        try:
            self._device.create_shader_module(code=code)
        except wgpu.GPUError:
            return False
        return True

    def _on_worker(self, work: str, function: Callable[..., worker.Result], *args: Any) -> worker.Result:
        self._check()
        try:
            return worker.call(function, *args)
        except wgpu.GPUError as error:
            self._explain(error, work)

    def _explain(self, error: wgpu.GPUError, work: str) -> NoReturn:
        if "device is lost" in str(error).lower():
            self.refusal = (
                f"{self} was lost, and its tensors with it: the driver reset it, or ran out of memory. "
                "Start again from a checkpoint, in a new process"
            )
            raise RuntimeError(self.refusal) from error
        if isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in str(error).lower():
            raise torch.OutOfMemoryError(
                f"{self} ran out of memory {work}: it holds {self.pools.reserved} bytes. Use a smaller batch"
            ) from error
        raise error

    def _check(self) -> None:
        if self.refusal:
            raise RuntimeError(self.refusal)

    def allocate(self, size: int) -> Block:
        if size > self.pools.largest:
            raise torch.OutOfMemoryError(
                f"{self} cannot hold a tensor of {size} bytes ({size / 2**20:.0f} MiB): its limit for one tensor is "
                f"{self.pools.largest} bytes ({self.pools.largest / 2**20:.0f} MiB), however much memory is free. "
                "Use a narrower dtype, or split it: a weight into several layers, or an activation over more steps"
            )
        return self.take(self.pools.rounded(size))

    def take(self, size: int) -> Block:
        """A block of a size that `allocate` has given before."""
        if self.refusal:
            raise RuntimeError(self.refusal)
        while not (block := self.pools.lend(self, size)):
            self._add_buffer(size)
        if launch_record.thread.record:
            launch_record.thread.record.allocated(block)
        return block

    def _add_buffer(self, size: int) -> None:
        if self.pools.is_hoarding(size):
            self.empty_cache()
        with contextlib.suppress(wgpu.GPUError):
            return worker.call(self.pools.add, size)
        self.empty_cache()
        self._on_worker(f"when {size} more bytes were asked for", self.pools.add, size)

    def exchange(self, a: Block, b: Block) -> None:
        """Give each block the other's buffer. Both keep their addresses."""
        launch_record.mark_not_cacheable()
        command, first, second = (Exchange(), (None, a.address, b.address)), LOANS[a.address], LOANS[b.address]
        first.size, second.size = second.size, first.size
        self._commands.pending.append(command)

    def memory_info(self) -> tuple[int, int]:
        """The free bytes, and all of them."""

        def ask() -> Any:
            with contextlib.suppress(OSError), adapters.quietly():
                return vulkan.probe().get(self._identity)

        if facts := worker.call(ask):
            free, total = facts["free_memory"], facts["total_memory"]
            return max(0, total - self.pools.reserved) if free is None else free, total
        if self._kind == "discrete":
            raise NotImplementedError(
                f"only Vulkan reports a card's free and total memory, and it does not list {self}"
            )
        host = psutil.virtual_memory()
        return host.available, host.total

    def empty_cache(self) -> None:
        self.pools.retire_idle()
        self._on_worker("finishing its work", self._commands.release)

    def prepare(
        self,
        source: Callable[..., str],
        form: Hashable,
        writable: tuple[bool, ...],
        words: Sequence[int],
        groups: int,
        reports_faults: bool = False,
    ) -> Launch:
        """A launch of `groups` workgroups of the shader `source(form, writable)`, which compiles once."""
        if not (compiled := self._pipelines.get(key := (source, form, writable))):
            compiled = self._on_worker("compiling a kernel", self._compile, key, source(form, writable), writable)
        parameters = struct.pack(f"{len(words)}I", *words).ljust(SLOT_BYTES, b"\0")
        down = -(-groups // 65535)  # That is the most that an axis takes.
        return Launch(*compiled, parameters, -(-groups // down), down, reports_faults, writable, form)

    def launch(self, launch: Launch, blocks: Sequence[Block]) -> None:
        if self.refusal:
            raise RuntimeError(self.refusal)
        if launch_record.thread.record:
            launch_record.thread.record.launched(launch, blocks)
        key = (launch.layout, *map(_address, blocks))  # as in `command_for`, without a call
        if launch.reports_faults:
            if not _is_main_thread():
                return self._launch_and_check(launch, key)
            key += (self._fault_word.address,)
        self._commands.pending.append((launch, key))
        self._weight += 1 if launch.across <= _SMALL else _WEIGHT
        if self._weight >= _LIGHT and self._is_due():
            self.submit()

    def launch_together(self, launches: Sequence[tuple[Launch, Sequence[Block]]]) -> None:
        """An interrupt leaves all of them queued, or none. They report no faults."""
        self._check()
        launch_record.mark_not_cacheable()
        self._commands.pending += [command_for(launch, blocks) for launch, blocks in launches]
        self._weight += _WEIGHT * len(launches)
        if self._weight >= _LIGHT and self._is_due():
            self.submit()

    def _launch_and_check(self, launch: Launch, key: tuple[Any, ...]) -> None:
        """A thread other than the main one may never read from the device, so it hears of its fault at once."""
        while not (word := self.pools.lend(self, 256)):
            self._add_buffer(256)
        clearing: Command = (Upload(memoryview(bytes(4))), (None, word.address))
        self._commands.pending += [clearing, (launch, (*key, word.address))]
        if code := self._on_worker("checking an op", self._commands.read, word.address, 0, 4, None)[0]:
            raise faults.error(code, f"in an op on wgpu:{self.index}")

    def queue(self, commands: Sequence[Command]) -> None:
        """Each is a `command_for` a launch that reports no faults. The caller must `submit` them."""
        self._check()
        self._commands.pending += commands

    def _is_due(self) -> bool:
        return self._weight >= _HEAVY or time.monotonic() >= self._due

    def submit(self, waits: bool = False) -> None:
        self._weight = 0
        self._on_worker("starting its work", self._commands.submit, waits)
        self._due = time.monotonic() + _PAUSE

    def read(self, block: Block, offset: int, size: int) -> memoryview:
        """`offset` and `size` are multiples of 4. The main thread hears of its faults here."""
        launch_record.mark_not_cacheable()
        commands, word = self._commands, self._fault_word.address if _is_main_thread() else None
        self._weight, self._due = 0, 0.0
        data = self._on_worker(f"reading {size} bytes", commands.read, block.address, offset, size, word)
        if word and commands.fault:
            error = faults.error(commands.fault, f"in an op on wgpu:{self.index} since the last read from it")
            commands.fault = 0
            raise error
        return data

    def synchronize(self) -> None:
        self.read(self._fault_word, 0, 0)

    def write(self, block: Block, data: memoryview) -> None:
        """Fill the start of `block`. `data` has a multiple of 4 bytes, and nothing may change it afterwards."""
        self._check()
        launch_record.mark_not_cacheable()
        upload = Upload(data, is_awaited=len(data) > _MOST_QUEUED_BYTES)
        self._commands.pending.append((upload, (None, block.address)))
        self._weight += 1
        if upload.is_awaited or (self._weight >= _LIGHT and self._is_due()):
            self.submit(upload.is_awaited)
        if upload.error:
            self._explain(upload.error, f"uploading {len(data)} bytes")

    @functools.cache  # noqa: B019  a runtime lasts as long as the process
    def _layouts(self, writable: tuple[bool, ...]) -> tuple[Any, Any]:
        kinds: list[dict[str, Any]] = [{"type": "uniform", "has_dynamic_offset": True}]
        kinds += [{"type": "storage" if flag else "read-only-storage"} for flag in writable]
        entries = [
            {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind} for i, kind in enumerate(kinds)
        ]
        layout = self._device.create_bind_group_layout(entries=entries)
        return layout, self._device.create_pipeline_layout(bind_group_layouts=[layout])

    def _compile(self, key: Hashable, code: str, writable: tuple[bool, ...]) -> tuple[Any, Any]:
        """The pipeline is stored from here, so that it outlives an interrupt."""
        layout, whole = self._layouts(writable)
        stage = {"module": self._device.create_shader_module(code=code), "entry_point": "main"}
        if key not in self._pipelines:
            self._pipelines[key] = self._device.create_compute_pipeline(layout=whole, compute=stage), layout
        return self._pipelines[key]


def command_for(launch: Launch, blocks: Sequence[Block]) -> Command:
    return launch, (launch.layout, *map(_address, blocks))


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


_adapters = functools.cache(adapters.adapters)
OPEN: dict[int, Runtime] = {}
chosen_index = 0  # of the device for which the bridge was registered


def _open(index: int) -> Runtime:
    if index not in OPEN:
        OPEN[index] = Runtime(index)
    return OPEN[index]


def of(index: int | None) -> Runtime:
    """The runtime of `wgpu:index`. Without an index, the first that was opened, or else chosen."""
    if index is None:
        index = next(iter(OPEN), chosen_index)
    return OPEN.get(index) or worker.call(_open, index)


def adapter_count() -> int:
    return len(_adapters() if _adapters.cache_info().currsize else worker.call(_adapters))


def _refuse_after_fork() -> None:
    """The driver's threads are not copied, so even freeing its objects would hang."""
    if _adapters.cache_info().currsize:
        privateuse.keep_for_good((_adapters(), *OPEN.values()))
        for runtime in OPEN.values():
            runtime.refusal = worker.FORKED


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_refuse_after_fork)
