"""Capturing CUDA graphs, and the bound on the memory that they keep."""

import collections
import contextlib
import ctypes
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from ..._platform import CUDA_DRIVER
from ..reasons import Cause, Unsupported
from ..state import collector, other_threads

_LARGEST_SHARE = 1 / 4  # of a card's memory, for all graphs together
_HEADROOM = 1.2  # An eager step must fit beside them: this many times the most that the script has ever allocated.
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING

_ALIVE: "weakref.WeakSet[GraphPool]" = weakref.WeakSet()
_spare_streams: "dict[torch.device, list[_CaptureStream]]" = collections.defaultdict(list)
_last_to_draw: dict[torch.device, Any] = {}  # the stream of the latest replay that drew random numbers
_drawing = threading.Lock()
_broken: list[torch.cuda.CUDAGraph] = []  # After a capture that failed, torch's host allocator still points at these.


class _CaptureStream(NamedTuple):
    """Where a pool's graphs are captured. It outlives the pool, and serves a later one."""

    stream: Any
    # cuBLAS keeps a workspace for each stream and thread, and a graph has its address built in. Anyone may make torch
    # drop all workspaces, as torch.compile does. This memory then stays reserved, and serves nothing else.
    workspaces: Any


def _own_stream(device: torch.device) -> _CaptureStream:
    """`torch.cuda.Stream()` takes turns among 32 streams, so the script might be using the same one."""
    if _spare_streams[device]:
        return _spare_streams[device].pop()
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()  # The driver's call needs this thread to have a context.
        if code := ctypes.CDLL(CUDA_DRIVER).cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            raise Unsupported(Cause.FAILURE, f"CUDA gave error {code} for a new stream")
        return _CaptureStream(torch.cuda.ExternalStream(handle.value, device), torch.cuda.MemPool())


def _retire(own: _CaptureStream, replayed_on: Any) -> None:
    """Before it unmaps expandable segments, the allocator waits only for the stream of the capture."""
    if not torch.cuda.is_current_stream_capturing():
        own.stream.wait_stream(replayed_on)
    _spare_streams[replayed_on.device].append(own)


class GraphPool:
    """A private pool of torch's allocator. It keeps all that its graphs ever allocated, until the last one is gone."""

    empty_cache = staticmethod(torch.cuda.empty_cache)  # Pools that have died keep their memory until then.

    def __init__(self, device: torch.device) -> None:
        if not torch.version.cuda or torch.cuda.get_allocator_backend() != "native":
            raise Unsupported(Cause.NO_GRAPHS, "CUDA graphs need an NVIDIA card and torch's own allocator")
        self.device, self.nbytes = device, 0
        self._own, self._handle = _own_stream(device), torch.cuda.graph_pool_handle()
        self._replayed_on = torch.cuda.current_stream(device)
        self._first: torch.cuda.CUDAGraph | None = None  # A pool that has lost all its graphs takes no more.
        weakref.finalize(self, _retire, self._own, self._replayed_on).atexit = False
        _ALIVE.add(self)

    @staticmethod
    def current_stream(device: torch.device) -> int:
        return private.current_cuda_stream(device)

    @contextlib.contextmanager
    def capturing(self, is_random: bool) -> Iterator[Callable[[], None]]:
        """It gives what will replay the block's kernels. None of those runs now."""
        self._set_up_cublas()
        self.empty_cache()  # The graph's memory takes the place of what earlier steps have cached.
        graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device)
        self._first = self._first or graph
        # The garbage collector might destroy another graph, which CUDA forbids during a capture.
        with collector.paused(), other_threads.held_back(), torch.cuda.stream(self._own.stream), self._alone():
            self._begin(graph, self._handle)
            try:
                yield self._in_turn(graph.replay) if is_random else graph.replay
            finally:
                self._end(graph)
                self.nbytes += torch.cuda.memory_reserved(self.device) - before

    def capture(self, function: Callable[[], None], is_random: bool) -> Callable[[], None]:
        with self.capturing(is_random) as launch:
            function()
        return launch

    def _set_up_cublas(self) -> None:
        """A product with a bias and one without give this thread both of its workspaces."""
        with torch.cuda.stream(self._own.stream), torch.no_grad():
            x, out = torch.empty(2, 16, 16, dtype=torch.float16, device=self.device)
            with torch.cuda.use_mem_pool(self._own.workspaces, self.device):
                torch.mm(x, x, out=out)
                torch.addmm(x[0], x, x, out=out)

    def _in_turn(self, replay: Callable[[], None]) -> Callable[[], None]:
        """For a graph that draws random numbers. All read the generator's offset from one place on the device."""
        device, stream = self.device, self._replayed_on

        def replay_in_turn() -> None:
            with _drawing:
                if (last := _last_to_draw.setdefault(device, stream)) is not stream:
                    stream.wait_stream(last)
                    _last_to_draw[device] = stream
                replay()

        return replay_in_turn

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """A capture starts by resetting the generator's offset on the device, which every graph's random ops read."""
        torch.cuda.synchronize(self.device)
        try:
            yield
        finally:
            self._own.stream.synchronize()

    def _begin(self, graph: torch.cuda.CUDAGraph, handle: Any) -> None:
        with torch.inference_mode(False):  # The generator makes tensors here, which every later graph writes to.
            graph.capture_begin(handle, "thread_local")  # A data loader's thread may go on pinning memory.

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                graph.capture_end()
            except RuntimeError:  # An op has waited for the device.
                _broken.append(graph)
                private.abandon_capture(self.device, self._handle)
                self._begin(empty := torch.cuda.CUDAGraph(), None)  # Only a capture's end frees the generator.
                empty.capture_end()
                raise

    def fits(self) -> bool:
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        kept = sum(memory.nbytes for memory in [*_ALIVE] if memory.device == self.device)
        beside = min(allowed, free + torch.cuda.memory_reserved(self.device)) - kept
        return kept <= _LARGEST_SHARE * allowed and beside >= _HEADROOM * torch.cuda.max_memory_allocated(self.device)
