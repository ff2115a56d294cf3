"""What has been captured, as data that can be printed.

A *region* is a run of partitions. Its *capture* for one set of sizes has a CUDA graph for the forward, and gets one for
the backward when the script first runs that. A graph uses fixed addresses, so tensors are copied in and out.

Graphs share a *pool* of memory, so each may overwrite what another has saved for its backward. A graph *spares* only
the captures that held their saved tensors while it was captured. A call is *pending* from its forward until its first
backward. A forward is replayed only if it spares every pending call. A backward that finds its saved tensors gone, as a
second one does, runs the forward again without graphs.
"""

import collections
import enum
import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from ..partition.metadata import GraphMetadata
from ..reasons import Reason
from ..runtime.comparison import Expectation
from ..runtime.recompute import Backups
from ..state.modes import Modes
from .buffers import Incoming, Outgoing
from .graph_pool import GraphPool

WINDOW = 12  # A region's arguments are judged by a specialization's latest calls.
_MOST_BUCKETS = 1024  # Weights that keep moving give a new key in every call.
numbers = itertools.count()  # of captures and of their calls


@dataclass(frozen=True, eq=False)
class Region:
    function: Callable[..., Sequence[Any]]  # runs it without graphs
    for_capture: Callable[..., Sequence[Any]]  # the same, without reading the generator or hooking a node
    meta: GraphMetadata
    static: Sequence[int]  # the tensors that a graph uses where they are: weights, buffers, and all that it mutates
    copied: Sequence[int]  # the other tensors
    numbers: Sequence[int]  # the inputs that are no tensors
    place: str
    pool_type: type[GraphPool]
    is_first: bool  # Nothing in its graph runs before it.
    is_whole: bool  # Nothing runs after it either.

    def addresses(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple([args[i].data_ptr() for i in self.static])

    def key(self, args: Sequence[Any]) -> Hashable:
        """All that a graph has built in, and that Dynamo's guards leave free."""
        layouts = [(args[i].shape, args[i].stride()) for i in self.meta.inputs.varying]
        switches = *private.precision_switches(), private.cudnn_is_deterministic()
        stream = self.pool_type.current_stream(self.meta.device)
        return self, stream, switches, self.addresses(args), *layouts, *[args[i] for i in self.numbers]


@dataclass(eq=False)
class Pool:
    memory: GraphPool
    lock: Any = field(default_factory=threading.RLock)
    pending: dict[int, int] = field(default_factory=dict)  # each capture's call, by their numbers
    holding: set[int] = field(default_factory=set)  # the captures whose backward is still to be captured

    def evict_all_but(self, spared: frozenset[int]) -> None:
        for number in self.pending.keys() - spared:
            self.pending.pop(number, None)


class Graph(NamedTuple):
    launch: Callable[[], None]
    inputs: dict[int, Incoming]  # by position
    outputs: Outgoing
    spares: frozenset[int]

    def replay(self, args: Sequence[Any]) -> list[Any]:
        for i, incoming in self.inputs.items():
            incoming.fill(args[i])
        self.launch()
        return self.outputs.copies()

    def __str__(self) -> str:
        return f"copies in {[*map(str, self.inputs.values())]}, and out {self.outputs}; spares {sorted(self.spares)}"


class State(enum.Enum):
    AWAITING_BACKWARD = "its backward is still to be captured"
    READY = "all of it is replayed"
    FAILED = "its backward could not be captured"


@dataclass(eq=False)
class AwaitedBackward:
    """What capturing and checking the backward will need."""

    result: torch.Tensor
    leaves: list[torch.Tensor]  # The autograd graph between these and the result holds the saved tensors.
    expected: Expectation
    random_state: str | None  # for which that is expected. None once the next call is no longer the captured one.
    calls: int = 0


@dataclass(eq=False)
class Capture:
    region: Region
    pool: Pool
    modes: Modes
    forward: Graph
    views: list[tuple[int, int, Callable[..., Any]]]  # an output, its input, and how to view the latter
    backups: Backups  # The forward copies these out too, after its outputs.
    addresses: tuple[int, ...]  # of its static inputs
    mutated: set[int]  # the addresses of the storages that it writes to
    wanted: list[int]  # the inputs that get gradients
    saved: list[int]  # those that the backward reads
    awaited: AwaitedBackward | None = None
    backward: Graph | None = None
    number: int = field(default_factory=numbers.__next__)

    @property
    def state(self) -> State:
        if self.awaited:
            return State.AWAITING_BACKWARD
        return State.READY if self.backward or self.region.meta.result is None else State.FAILED

    def spares_pending_calls(self) -> bool:
        """Whether its forward may be replayed. The answer holds while the pool is locked."""
        return self.pool.pending.keys() <= self.forward.spares

    def replay_forward(self, args: Sequence[Any]) -> tuple[list[Any], list[torch.Tensor]]:
        """The outputs, and the backups."""
        results = self.forward.replay(args)
        for position, i, view in self.views:
            results[position] = view(args[i])
        count = len(results) - len(self.backups.batches)
        return results[:count], results[count:]

    def __str__(self) -> str:
        lines = [f"capture {self.number} ({self.region.place}): {self.state.name}", f"forward {self.forward}"]
        return "\n  ".join([*lines, f"backward {self.backward}"] if self.backward else lines)


class CaptureTable:
    """One specialization's captures, which go when it does."""

    def __init__(self) -> None:
        self.captures: dict[Hashable, list[Capture]] = {}  # by `Region.key`
        self.refused: dict[Region | None, Reason] = {}  # None stands for every region.
        # Each call's keys, and whether their backward has run.
        self.window: collections.deque[dict[Any, bool]] = collections.deque(maxlen=WINDOW)
        self.buckets: dict[Any, bool] = {}  # the same for sizes that have been rounded, however long ago they came
        self.has_made_room = False
        self.head_starts: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # by compiled frame

    def seen(self, is_bucket: bool) -> dict[Any, bool]:
        """Where this call notes a key."""
        if len(self.buckets) > _MOST_BUCKETS:
            self.buckets = {}
        return self.buckets if is_bucket else self.window[-1]

    def all(self) -> list[Capture]:
        return [capture for found in [*self.captures.values()] for capture in found]

    def clear(self) -> None:
        self.captures = {}

    def keep_only(self, keeps: Callable[[Capture], bool]) -> None:
        self.captures = {key: kept for key, found in [*self.captures.items()] if (kept := [*filter(keeps, found)])}

    def __str__(self) -> str:
        return "\n".join([*map(str, self.all()), *map(str, self.refused.values())])
