"""Which calls of a span are captured and replayed. Each kind of call has its own recordings, which go when it does."""

import collections
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from . import runs
from .cuda_graphs import Memory
from .recordings import Pool, Recording
from .runs import Refusal
from .spans import Span

WINDOW = 12  # A span's arguments are judged by a kind's latest calls.
COMMON = 2  # They are captured once this many of those have had them, and have run their backward.
MOST_RECORDINGS = 128  # of a kind
MOST_POOLS = 4  # of a stream
LARGE = 256 << 20  # bytes of graphs
_TOO_LARGE = "its graphs would keep too much of the card's memory"

captures = 0  # in the whole process
_pools: "dict[Hashable, list[weakref.ref[Pool]]]" = collections.defaultdict(list)  # by device and stream
_ALL: "weakref.WeakSet[Replays]" = weakref.WeakSet()
_lock = threading.RLock()


class Replays:
    def __init__(self) -> None:
        self._recordings: dict[Hashable, list[Recording]] = {}
        self._spans: weakref.WeakKeyDictionary[Recording, Span] = weakref.WeakKeyDictionary()
        self._refused: dict[Span | None, str] = {}  # None stands for every span.
        self._window: collections.deque[set[Hashable]] = collections.deque(maxlen=WINDOW)  # each call's keys
        self._has_made_room = False
        _ALL.add(self)

    def begin_call(self) -> None:
        self._window.append(set())

    def clear(self) -> None:
        self._recordings = {}

    def memories(self) -> set[Memory]:
        return {recording.pool.memory for found in [*self._recordings.values()] for recording in found}

    def call(self, span: Span, args: Sequence[Any], run: runs.Run) -> Sequence[Any]:
        key, seen = span.key(args), self._window[-1]
        for recording in self._recordings.get(key, ()):
            if (outputs := recording.call(args, run)) is not None:
                seen.add(key)
                run.routes.add("replayed")
                return outputs
        if not (reason := self._why_not(span, key)):
            with _lock:
                reason = self._record(span, key, args)
            if not reason and (outputs := self._recordings[key][-1].call(args, run)) is not None:
                run.routes.add("replayed")
                return outputs
        if reason:
            run.reasons[f"a part is not replayed{span.place}: {reason}"] = None
        outputs = span.part.function(*args)
        if run.unfinished:
            return outputs
        # A kernel's first launch may compile, tune or allocate, which no capture allows. So the backward counts too.
        if (result := span.part.facts.result) is None:
            seen.add(key)
        elif node := outputs[result].grad_fn:
            node.register_hook(private.hidden_from_dynamo(lambda *gradients: seen.add(key)))
        return outputs

    def _why_not(self, span: Span, key: Hashable) -> str | None:
        if reason := self._refused.get(None) or self._refused.get(span):
            return reason
        if sum(key in keys for keys in [*self._window]) < COMMON:
            return "its sizes, or the addresses of its weights, are new or rare"
        if runs.other_threads_call():
            return "other threads run compiled models, and a capture would forbid their random ops"
        if len(self._spans) >= MOST_RECORDINGS:
            recent = set().union(*self._window)
            self._recordings = {key: found for key, found in self._recordings.items() if key in recent}
        return f"it has {MOST_RECORDINGS} graphs already" if len(self._spans) >= MOST_RECORDINGS else None

    def _record(self, span: Span, key: Hashable, args: Sequence[Any]) -> str | None:
        """The reason, if there is no new recording."""
        global captures
        pool = None
        try:
            if not (pool := _pool_for(span)):
                return "too many earlier calls are waiting for their backward"
            captures += 1
            if self._has_made_room:  # The check could not use the blocks that the eager step has left, of other sizes.
                self._has_made_room = False
                pool.memory.empty_cache()
            recording = Recording(span.part, args, pool, weakref.WeakMethod(self._captured_backward))
        except Exception as error:
            return self._refuse(span, pool, error)
        if not pool.memory.fits():
            return self._refuse(span, pool, None)
        self._recordings.setdefault(key, []).append(recording)
        self._spans[recording] = span
        return None

    def _captured_backward(self, recording: Recording, error: BaseException | None) -> None:
        if error or not recording.pool.memory.fits():
            self._refuse(self._spans[recording], recording.pool, error)
            items = [*self._recordings.items()]
            self._recordings = {key: found for key, found in items if recording not in found}

    def _refuse(self, span: Span, pool: Pool | None, error: BaseException | None) -> str:
        """Unless it is our own refusal, the pool is too large or in an unknown state. It goes, with all its graphs."""
        if error is None or isinstance(error, torch.OutOfMemoryError):
            reason = self._refused[None] = _TOO_LARGE
            self.clear()
        else:
            reason = self._refused[span] = runs.explain(error, "capturing")
        if pool and not isinstance(error, Refusal):
            for pools in [*_pools.values()]:
                pools[:] = [each for each in pools if each() is not pool]
            for replays in [*_ALL]:
                replays._drop(pool)
        return reason

    def _drop(self, pool: Pool) -> None:
        items = [*self._recordings.items()]
        self._recordings = {key: kept for key, found in items if (kept := [r for r in found if r.pool is not pool])}


def make_room(each_kinds: Sequence[Replays]) -> bool:
    """An eager step cannot use the graphs' memory, and needs as much again. So large graphs go, to be captured anew."""
    sizes = {id(memory): (type(memory), memory.nbytes) for replays in each_kinds for memory in replays.memories()}
    if sum(nbytes for _, nbytes in sizes.values()) < LARGE:
        return False
    for replays in each_kinds:
        replays.clear()
        replays._has_made_room = True
    for memory, _ in sizes.values():
        memory.empty_cache()
    return True


def _pool_for(span: Span) -> Pool | None:
    """A capture must not allocate what a pending call has saved. The allocator knows of that only while it is held."""
    memory: type[Memory] = span.memory
    references = _pools[span.device, memory.current_stream(span.device)]
    references[:] = map(weakref.ref, pools := [pool for each in references if (pool := each())])
    if found := next((pool for pool in pools if pool.pending.keys() <= pool.holding), None):
        return found
    if len(pools) == MOST_POOLS:
        return None
    references.append(weakref.ref(new := Pool(memory(span.device))))
    return new
