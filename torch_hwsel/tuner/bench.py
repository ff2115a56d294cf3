"""What every step of the tuner works with: the card, a clock, the deadline and the report."""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
import triton

from hwsel_kernels.runtime.builder import build
from hwsel_kernels.runtime.executor import Executor
from hwsel_kernels.tuning import target

from ..errors import NoDeviceError

Key = TypeVar("Key", bound=Hashable)
Function = Callable[..., Any]
_CACHE_BYTES = 128 << 20  # more than any GPU's L2 cache
_BATCH = 1e-3  # seconds, at least, between two readings of the clock
_SLOWED = 1.7  # a card that is shared by turns takes at least twice as long, and a hot one less than this


def planned(function: Function, *args: Any) -> Function:
    """A function that runs the plan of `function(builder, *args)` on any such arguments."""
    return Executor(build(function, *args))


class OutOfTime(Exception):
    pass


def error(actual: torch.Tensor | Sequence[torch.Tensor], exact: torch.Tensor | Sequence[torch.Tensor]) -> float:
    """The relative Frobenius norm, or of several tensors the largest. NaN counts as infinite."""
    if isinstance(actual, torch.Tensor) and isinstance(exact, torch.Tensor):
        return float(((actual.to(exact.device, exact.dtype) - exact).norm() / exact.norm()).nan_to_num(torch.inf))
    return max(map(error, actual, exact))


class Bench:
    def __init__(self, device: torch.device, deadline: float) -> None:
        self.device, self.deadline, self.chip = device, deadline, target.of(device)
        self.notes: list[str] = []
        self._module, self._alone = torch.get_device_module(device), 0.0
        self._stream: torch.cuda.Stream | None = None
        self._graph: torch.cuda.CUDAGraph | None = None  # the latest, whose memory the next one shares

    @property
    def half(self) -> torch.dtype:
        return torch.bfloat16 if self.chip.has_bfloat16 else torch.float16

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """With the card current, and torch's switches at their defaults."""
        switches = torch.backends.cuda.matmul
        before, switches.fp32_precision = switches.fp32_precision, "ieee"
        try:
            with self._current():
                torch.manual_seed(0)
                self._alone = self._pace()
                yield
        finally:
            switches.fp32_precision = before

    def _current(self) -> Any:
        return contextlib.nullcontext() if self.device.type == "cpu" else self._module.device(self.device)

    def _pace(self) -> float:
        x = self.randn(torch.float32, *[min(2048, 16 * self.chip.multiprocessors)] * 2)
        return self.race({"torch": torch.mm}, (x, x), 20e-3)["torch"]

    def end_step(self) -> None:
        """Give memory back, and check that the card is still ours alone."""
        self._graph = None
        if self.device.type == "cpu":
            return
        self._module.empty_cache()
        if min(self._pace() for _ in range(2)) > _SLOWED * self._alone:
            raise NoDeviceError(
                f"{self.device} became busy while it was being timed, so nothing was stored. Try again when it is idle"
            )

    def check_time(self) -> None:
        if time.time() > self.deadline:
            raise OutOfTime

    def randn(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def exactly(self, tensor: torch.Tensor) -> torch.Tensor:
        """In float64, which most Intel cards lack."""
        return (tensor.cpu() if self.device.type == "xpu" else tensor).double()

    def attempt(self, jobs: Mapping[Key, Callable[[], Any]]) -> dict[Key, Any]:
        """Run these side by side, since they compile. One that does not compile or fit has no result."""

        def run(job: Callable[[], Any]) -> Any:
            self.check_time()
            try:
                with self._current(), torch.autograd.set_multithreading_enabled(False):
                    return job()
            except torch.OutOfMemoryError:
                raise
            except (triton.errors.TritonError, RuntimeError) as failure:
                return failure

        with ThreadPoolExecutor(1 if self.device.type == "cpu" else min(os.cpu_count() or 1, 16)) as pool:
            results = dict(zip(jobs, pool.map(run, jobs.values()), strict=True))
        self._module.synchronize()  # This raises if a kernel broke the context, after which nothing can be measured.
        for key, result in results.items():
            if isinstance(result, Exception):
                self.notes.append(f"{key}: left out, since it does not run: {str(result).strip()[-100:]}")
        return {key: result for key, result in results.items() if not isinstance(result, Exception)}

    def race(
        self, contenders: Mapping[Key, Function], args: Sequence[Any], seconds: float = _BATCH
    ) -> dict[Key, float]:
        """The microseconds that each takes on the card. They take turns, since its clock moves with the load."""
        size = sum(a.nbytes for a in args if isinstance(a, torch.Tensor))
        copies = 0 if self.device.type == "cpu" else min(_CACHE_BYTES // size, 7)  # With copies, they come from memory.
        sets = [args] + [[a.clone() if isinstance(a, torch.Tensor) else a for a in args] for _ in range(copies)]
        runs = {key: self._repeatable(function, sets) for key, function in contenders.items()}
        counts = {key: max(1, round(seconds / self._seconds(run, 1))) for key, run in runs.items()}
        turns = [{key: self._seconds(run, counts[key]) for key, run in runs.items()} for _ in range(3)]
        return {key: 1e6 * statistics.median(turn[key] for turn in turns) / len(sets) for key in runs}

    def _repeatable(self, function: Function, sets: Sequence[Sequence[Any]]) -> Callable[[], None]:
        """On CUDA and ROCm it is a graph's replay, which leaves out the host's time."""

        def run() -> None:
            for args in sets:
                function(*args)

        if self.device.type != "cuda":
            return run
        graph = torch.cuda.CUDAGraph()
        self._stream = self._stream or torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            function(*sets[0])  # cuBLAS sets up a workspace on a stream's first call.
            graph.capture_begin(self._graph.pool() if self._graph else None, capture_error_mode="thread_local")
            run()
            graph.capture_end()
        torch.cuda.synchronize()
        self._graph = graph
        return graph.replay

    def _seconds(self, run: Callable[[], None], count: int) -> float:
        if self.device.type == "cpu":
            start = time.perf_counter()
            run()
            return time.perf_counter() - start
        first, last = (self._module.Event(enable_timing=True) for _ in range(2))
        run()  # This keeps the card busy while the rest is queued.
        first.record()
        for _ in range(count):
            run()
        last.record()
        last.synchronize()
        return float(first.elapsed_time(last)) / 1e3 / count
