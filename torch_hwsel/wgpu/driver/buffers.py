"""One adapter's memory: pools of buffers, each known by an address.

Python switches threads and runs signal handlers only at calls and loops. So where a buffer changes hands, no call comes
before the last step, and an interrupt finds the buffer either on loan or idle.
"""

import bisect
import collections
import itertools
import weakref
from typing import Any

import wgpu

_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
# Far enough apart that torch's overlap checks see separate storages, and never a mapped address.
_addresses = itertools.count(1 << 62, 1 << 32)


class Block:
    """A pooled buffer, on loan to one storage. It has no `__del__`, since that would swallow an interrupt."""

    __slots__ = ("__weakref__", "address", "runtime")
    address: int
    runtime: Any

    @property
    def size(self) -> int:
        return LOANS[self.address].size


class _Loan(weakref.ref[Block]):
    __slots__ = ("address", "size")
    address: int
    size: int


# Pickling reaches a storage through its bare address.
LOANS: dict[int, _Loan] = {}


class Pools:
    """Each hands out its lowest address first. Every training step then binds the same buffers as the last one."""

    def __init__(self, device: Any, largest: int) -> None:
        self._device, self.largest = device, largest
        self.buffers: dict[int, Any] = {}
        self._idle: dict[int, list[int]] = collections.defaultdict(list)  # sorted addresses, by size
        self._ended: collections.deque[_Loan] = collections.deque()  # loans whose blocks have died
        self._retired: list[dict[int, list[int]]] = []  # pools whose buffers are to be destroyed
        self._in_use = self.reserved = self.peak_in_use = self.peak_reserved = self._most_in_use = 0

    def rounded(self, size: int) -> int:
        step = max(256, 1 << max(size.bit_length() - 4, 0))  # There are eight sizes for each doubling.
        return min(-(-max(size, 1) // step) * step, self.largest)

    def _collect(self) -> None:
        """The queue keeps order, so a buffer's next user may have it at once."""
        ended = self._ended
        while ended:
            try:
                loan = ended[0]
                del ended[0], LOANS[loan.address]
                self._in_use -= loan.size
                bisect.insort(self._idle[loan.size], loan.address)
            except (AttributeError, IndexError):  # That block never got a buffer, or another thread was quicker.
                continue

    @property
    def in_use(self) -> int:
        self._collect()
        return self._in_use

    def is_hoarding(self, size: int) -> bool:
        """Whether much is kept for sizes that no longer come up."""
        self._most_in_use = max(self._most_in_use, self.in_use + size)
        return self.reserved > 2 * self._most_in_use + (64 << 20)

    def lend(self, runtime: Any, size: int) -> Block | None:
        """None if no buffer of that size is idle."""
        if self._ended:
            self._collect()
        block = Block()
        loan = _Loan(block, self._ended.append)
        try:
            idle = self._idle[size]
            block.address = loan.address = address = idle[0]
            del idle[0]
            block.runtime, loan.size, LOANS[address] = runtime, size, loan
            self._in_use += size
        except IndexError:
            return None
        if self._in_use > self.peak_in_use:
            self.peak_in_use = self._in_use
        return block

    def retire_idle(self) -> None:
        self._collect()
        fresh: dict[int, list[int]] = collections.defaultdict(list)
        retired, self._idle = self._idle, fresh
        self._retired.append(retired)

    def reset_peaks(self) -> None:
        self.peak_in_use, self.peak_reserved = self.in_use, self.reserved

    # The rest runs on the worker thread.

    def add(self, size: int) -> None:
        self.buffers[address := next(_addresses)] = self._device.create_buffer(size=size, usage=_USAGE)
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        self._idle[size].append(address)

    def destroy_retired(self, spared: set[int]) -> None:
        for pools in [self._retired.pop() for _ in range(len(self._retired))]:
            for size, addresses in pools.items():
                if kept := [address for address in addresses if address in spared]:
                    self._retired.append({size: kept})
                for address in set(addresses) - spared:
                    self.buffers.pop(address).destroy()
                    self.reserved -= size
