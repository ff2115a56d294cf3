"""When a region is captured, which pool it gets, and when captures are dropped."""

import collections
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from .. import active_call
from ..reasons import NOT_REPLAYED, Cause, Reason, Unsupported, absorb, log
from . import recording
from .capture import Capture, CaptureTable, Pool, Region

COMMON = 2  # Arguments are captured once this many of the latest calls have had them, and have run their backward.
MOST_CAPTURES = 128  # of a specialization
MOST_POOLS = 4  # of a stream
LARGE = 256 << 20  # bytes of graphs
_TOO_LARGE = Reason(Cause.MEMORY, "its graphs would keep too much of the card's memory")

count = 0  # of captures, in the whole process
_pools: "dict[Hashable, list[weakref.ref[Pool]]]" = collections.defaultdict(list)  # by device and stream
_tables: "weakref.WeakSet[CaptureTable]" = weakref.WeakSet()  # those that have had a capture
_lock = threading.RLock()


def _too_rare(table: CaptureTable, region: Region, key: Hashable) -> Reason | None:
    *earlier, _ = window = [*table.window]
    if table.buckets.get(key) or sum(keys.get(key, False) for keys in window) >= COMMON:
        return None
    if key in table.buckets or sum(key in keys for keys in earlier) >= COMMON:
        return Reason(Cause.NO_BACKWARD, "its calls have gradients, and no backward has followed")
    latest = next((keys for keys in reversed(earlier) if any(other[0] is region for other in [*keys])), None)
    if latest is None or key in latest:
        return Reason(Cause.WARM_UP, "it is captured once its sizes have come twice")
    if region.meta.inputs.varying or region.numbers:
        return Reason(Cause.VARYING_SHAPES, "its sizes seldom come twice, and a CUDA graph serves only one set")
    return Reason(Cause.MOVING_WEIGHTS, "its weights, or the tensors that it changes in place, keep moving")


def _why_not(table: CaptureTable, region: Region, key: Hashable) -> Reason | None:
    if reason := table.refused.get(None) or table.refused.get(region) or _too_rare(table, region, key):
        return reason
    if active_call.other_threads_call():
        return Reason(Cause.THREADS, "other threads run compiled models, and a capture would forbid their random ops")
    if len(table.all()) >= MOST_CAPTURES:
        recent = set().union(*table.window, table.buckets)
        table.captures = {key: found for key, found in table.captures.items() if key in recent}
    return Reason(Cause.MEMORY, f"it has {MOST_CAPTURES} graphs already") if len(table.all()) >= MOST_CAPTURES else None


def _pool_for(region: Region) -> Pool | None:
    """A capture must not allocate what a pending call has saved. The allocator knows of that only while it is held."""
    device = region.meta.device
    references = _pools[device, region.pool_type.current_stream(device)]
    references[:] = map(weakref.ref, pools := [pool for each in references if (pool := each())])
    if found := next((pool for pool in pools if pool.pending.keys() <= pool.holding), None):
        return found
    if len(pools) == MOST_POOLS:
        return None
    references.append(weakref.ref(new := Pool(region.pool_type(device))))
    return new


def capture_if_due(table: CaptureTable, region: Region, key: Hashable, args: Sequence[Any]) -> Capture | Reason:
    global count
    if reason := _why_not(table, region, key):
        return reason
    with _lock:
        pool = None
        try:
            if not (pool := _pool_for(region)):
                return Reason(Cause.NO_BACKWARD, "too many earlier calls are waiting for their backward")
            count += 1
            if table.has_made_room:  # The check could not use the blocks that the eager step has left, of other sizes.
                table.has_made_room = False
                pool.memory.empty_cache()
            capture = recording.record_forward(region, args, pool)
        except Exception as error:
            return _refuse(table, region, pool, error)
        if not pool.memory.fits():
            return _refuse(table, region, pool, None)
        table.captures.setdefault(key, []).append(capture)
        _tables.add(table)
    log.info("%s", capture)
    return capture


def settle(table: CaptureTable, capture: Capture, error: BaseException | None) -> None:
    """Once a capture no longer awaits its backward. It stays only if that has gone well, and the graphs still fit."""
    log.info("%s", capture)
    if error or not capture.pool.memory.fits():
        table.keep_only(lambda other: other is not capture)
        _refuse(table, capture.region, capture.pool, error)


def _refuse(table: CaptureTable, region: Region, pool: Pool | None, error: BaseException | None) -> Reason:
    """Unless we declined the region ourselves, the pool is too large or in an unknown state. All its graphs go."""
    if pool and not isinstance(error, Unsupported):
        for pools in [*_pools.values()]:
            pools[:] = [each for each in pools if each() is not pool]
        for each in [*_tables]:
            each.keep_only(lambda capture: capture.pool is not pool)
    if error is None or isinstance(error, torch.OutOfMemoryError):
        table.captures, table.refused[None] = {}, _TOO_LARGE
        return _TOO_LARGE
    reason = table.refused[region] = absorb(error, "capturing").at(NOT_REPLAYED, region.place)
    return reason


def make_room(tables: Sequence[CaptureTable]) -> bool:
    """An eager step cannot use the graphs' memory, and needs as much again. So large graphs go, to be captured anew."""
    sizes = {id(c.pool): (c.region.pool_type, c.pool.memory.nbytes) for table in tables for c in table.all()}
    if sum(nbytes for _, nbytes in sizes.values()) < LARGE:
        return False
    log.info("dropping graphs, to make room for an eager step")
    for table in tables:
        table.captures, table.has_made_room = {}, True
    for pool_type, _ in sizes.values():
        pool_type.empty_cache()
    return True
