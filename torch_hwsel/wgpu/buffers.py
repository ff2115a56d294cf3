"""One adapter's memory: pools of buffers, each known by an address."""

import heapq
import itertools
import weakref
from typing import Any

import wgpu

_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
# Far enough apart that torch's overlap checks see separate storages, and never a mapped address.
_addresses = itertools.count(1 << 62, 1 << 32)
# Pickling reaches a storage through its bare address.
LOANS: dict[int, "weakref.ref[Block]"] = {}


class Block:
    """A pooled buffer, on loan to one storage."""

    __slots__ = ("__weakref__", "address", "pools", "runtime", "size")

    def __init__(self, runtime: Any, pools: "Pools", address: int, size: int) -> None:
        self.runtime, self.pools, self.address, self.size = runtime, pools, address, size
        LOANS[address] = weakref.ref(self)

    def __del__(self, push: Any = heapq.heappush) -> None:  # It is bound early, since a tensor may outlive the module.
        push(self.pools.idle[self.size], self.address)  # The queue keeps order, so the next user may have it at once.
        self.pools.in_use -= self.size


class Pools:
    """Each hands out its lowest address first. Every training step then binds the same buffers as the last one."""

    def __init__(self, device: Any, largest: int) -> None:
        self._device, self.largest = device, largest
        self.buffers: dict[int, Any] = {}
        self.idle: dict[int, list[int]] = {}
        self.in_use = self.reserved = self.peak_in_use = self.peak_reserved = self._most_in_use = 0

    def rounded(self, size: int) -> int:
        step = max(256, 1 << max(size.bit_length() - 4, 0))  # There are eight sizes for each doubling.
        return min(-(-max(size, 1) // step) * step, self.largest)

    def is_hoarding(self, size: int) -> bool:
        """Whether much is kept for sizes that no longer come up."""
        self._most_in_use = max(self._most_in_use, self.in_use + size)
        return self.reserved > 2 * self._most_in_use + (64 << 20)

    def add(self, size: int) -> None:
        self.buffers[address := next(_addresses)] = self._device.create_buffer(size=size, usage=_USAGE)
        heapq.heappush(self.idle.setdefault(size, []), address)
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def lend(self, runtime: Any, size: int) -> Block:
        self.in_use += size
        if self.in_use > self.peak_in_use:
            self.peak_in_use = self.in_use
        return Block(runtime, self, heapq.heappop(self.idle[size]), size)

    def exchange(self, a: Block, b: Block) -> None:
        """Give each block the other's buffer. Both keep their addresses."""
        self.buffers[a.address], self.buffers[b.address] = self.buffers[b.address], self.buffers[a.address]
        a.size, b.size = b.size, a.size

    def release_idle(self) -> None:
        for size, pool in self.idle.items():
            while pool:
                LOANS.pop(address := pool.pop(), None)
                self.buffers.pop(address).destroy()
                self.reserved -= size

    def reset_peaks(self) -> None:
        self.peak_in_use, self.peak_reserved = self.in_use, self.reserved
