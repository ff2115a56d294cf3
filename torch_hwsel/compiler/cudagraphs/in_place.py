"""Graphs of whole functions that have no arguments, no results and no gradients, and work on tensors that stay put."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from .. import active_call
from ..reasons import Cause, Unsupported, log, summary
from ..state import other_threads
from ..state.random_state import RandomState
from . import policy

MOST_GRAPHS = 32
_LARGEST_LOGIT = 1e4  # Larger values stand for infinity.
Tensors = Sequence[torch.Tensor]
Measure = Callable[[Tensors, Tensors, Tensors], float]  # of the values before, after a replay, and after the function


class Pool(Protocol):
    def __init__(self, device: torch.device) -> None: ...

    @staticmethod
    def current_stream(device: torch.device) -> Hashable: ...

    def capture(self, function: Callable[[], None], is_random: bool) -> Callable[[], None]:
        """It gives what launches the function's kernels. Those may or may not run now."""


def difference(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """Over the size of the latter. Integers are equal, or wholly different."""
    if not theirs.is_floating_point():
        return float(not torch.equal(ours, theirs))
    ours, theirs = (t.float().nan_to_num(_LARGEST_LOGIT) for t in (ours, theirs))
    size = theirs.where(theirs.abs() < _LARGEST_LOGIT, 0).norm().clamp(min=1e-30)
    return float(
        (ours.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT) - theirs.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)).norm() / size
    )


def largest_difference(before: Tensors, ours: Tensors, theirs: Tensors) -> float:
    return max(map(difference, ours, theirs))


class _FillingScalars(TorchFunctionMode):
    """`torch.tensor(0.0, device=...)` copies from the host, which no capture allows. transformers' masks use it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tensor and len(args) == 1 and type(args[0]) in (bool, int, float):
            return torch.full((), *args, **kwargs or {})
        return function(*args, **kwargs or {})


class Graphs:
    """They share one pool, since none leaves anything in it."""

    def __init__(self, pool_type: type[Pool], device: torch.device) -> None:
        self._pool_type, self._device = pool_type, device
        self._pool: Pool | None = None
        self._launches: dict[Hashable, Callable[[], None]] = {}

    def clear(self) -> None:
        self._launches, self._pool = {}, None

    def has(self, key: Hashable) -> bool:
        return key in self._launches

    def can_replay(self, key: Hashable) -> bool:
        """While other threads run compiled models, a capture would forbid their random ops."""
        return self.has(key) or not active_call.other_threads_call()

    def run(
        self,
        key: Hashable,
        function: Callable[[], None],
        changed: Sequence[torch.Tensor],
        tolerance: float,
        is_random: bool = False,
        measure: Measure = largest_difference,
        undo: Callable[[], None] = lambda: None,
    ) -> None:
        """A new key's function runs twice, with `changed` put back in between. An error leaves those as they were.

        `undo` puts back what is too large to be copied for that, and is not compared.
        """
        if launch := self._launches.get(key):
            return launch()
        if len(self._launches) == MOST_GRAPHS:
            self.clear()
        with other_threads.held_back_if(is_random):
            before, random = [each.clone() for each in changed], RandomState([self._device]) if is_random else None

            def rewind() -> None:
                for tensor, value in zip(changed, before, strict=True):
                    tensor.copy_(value)
                undo()
                if random:
                    random.restore()

            def outcome() -> tuple[list[torch.Tensor], str]:
                return [each.clone() for each in changed], RandomState([self._device]).fingerprint() if random else ""

            try:
                function()
                expected, drawn = outcome()
                launch = self._capture(function, is_random)
                rewind()
                launch()
                results, drawn_again = outcome()
                if not (off := measure(before, results, expected)) <= tolerance or drawn != drawn_again:
                    detail = f"its replay disagrees with the code that it captured, by {off:.2g} times its size"
                    raise Unsupported(Cause.MISMATCH, detail)
            except BaseException:
                self.clear()  # The pool may be in an unknown state.
                rewind()
                raise
        self._launches[key] = launch

    def _capture(self, function: Callable[[], None], is_random: bool) -> Callable[[], None]:
        policy.count += 1
        pool = self._pool = self._pool or self._pool_type(self._device)
        torch.clear_autocast_cache()  # The graph must make its own casts of the weights, and keep them to itself.
        try:
            with _FillingScalars():
                return pool.capture(function, is_random)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # It has just run, so this is something that no capture allows.
            log.info("a capture failed", exc_info=True)
            raise Unsupported(Cause.NEEDS_HOST, f"it cannot be captured: {summary(error)}") from None
        finally:
            torch.clear_autocast_cache()
