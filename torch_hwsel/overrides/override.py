"""What every override shares: replacing a kernel of torch's, judging a call once for each layout, and counting."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _torch_private as private
from ..ops import front, plans, toolchain
from ..ops.op import Op
from . import cards

# Why a call is left to torch.
TOO_SMALL = "too small to win"
NO_KERNEL = "no kernel for these arguments"
UNMEASURED = "not measured to win on this card"
TRACED = "traced, transformed, or of a tensor subclass"
NO_MEMORY = "no memory for our workspace"
# A checkpoint's recomputation must save the tensors that its forward did, though the switch may have changed since.
HOOKED = "in a checkpoint, or under other hooks on saved tensors, where it would save other tensors than torch"

# For each op, the calls left to torch by reason, and under None those taken.
COUNTS: dict[str, collections.Counter[str | None]] = collections.defaultdict(collections.Counter)

# The dispatcher frees a kernel when it is unregistered, even if a call is inside it. These keep the latest alive.
_IN_USE: collections.deque[Any] = collections.deque(maxlen=256)


class Override(NamedTuple):
    """`take` gets the dispatcher's key set and the op's arguments. It returns the result, or the reason to decline."""

    overload: str
    take: Callable[..., Any]
    # True for an op that torch makes of other ops. Ours then stands above autograd, and brings its own backward.
    composite: bool = False
    # Set where `take` goes only by what front.cpp puts in a key, so that the front may repeat it. It names `take`.
    repeats_as: str | None = None
    # An op that torch's kernel may go on to. If we take the call there, it counts as taken here too.
    goes_on_to: str | None = None

    def install(self, aten: torch.library.Library, backend: str) -> None:
        key = f"Autograd{backend}" if self.composite else backend
        original = torch.library.get_kernel(f"aten::{self.overload}", key).call_boxed
        kernels = self._above_autograd(original, backend) if self.composite else {key: self._kernel(original)}
        with front.before(self.overload, backend, self.repeats_as):
            for key, kernel in kernels.items():
                aten.impl(self.overload, kernel, key, with_keyset=True, allow_override=True)
                _IN_USE.append(torch.library.get_kernel(f"aten::{self.overload}", key))

    def _above_autograd(self, original: Callable[..., Any], backend: str) -> dict[str, Callable[..., Any]]:
        """No kernel goes to the backend's own key, since tracers would then keep the op whole."""
        op = getattr(torch.ops.aten, self.overload).default
        onwards = functools.partial(private.past_backend_select, op)
        in_inference_mode = self._kernel(onwards)

        def torchs(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            traced = private.tracers_kernel(op)
            return traced(*args, **kwargs) if traced else original(keyset, *args, **kwargs)

        @private.hidden_from_dynamo
        def on_any_device(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            return (in_inference_mode if args[0].device.type == backend.lower() else onwards)(keyset, *args, **kwargs)

        return {f"Autograd{backend}": self._kernel(torchs), "BackendSelect": on_any_device}

    def _kernel(self, original: Callable[..., Any]) -> Callable[..., Any]:
        take, name, repeats = self.take, self.overload.partition(".")[0], self.repeats_as is not None
        counts, further_on = COUNTS[name], COUNTS[self.goes_on_to] if self.goes_on_to else collections.Counter()

        @private.hidden_from_dynamo
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if args[0] is None:  # a backward with no gradient
                return original(keyset, *args, **kwargs)
            if (index := args[0].get_device()) not in cards.MET:
                cards.meet(index)
            try:
                if repeats and cards.MET.get(index) and front.asks(args[0]):
                    result = front.answer(f"aten::{self.overload}", lambda: take(keyset, *args, **kwargs), args, kwargs)
                else:
                    result = take(keyset, *args, **kwargs)
            except torch.OutOfMemoryError:
                result = NO_MEMORY
            if type(result) is not str:
                counts[None] += 1
                return result
            taken_further_on = further_on[None]
            try:
                return original(keyset, *args, **kwargs)
            finally:
                counts[result if further_on[None] == taken_further_on else None] += 1

        return kernel


def judged(key: Any, judge: Callable[..., Any], *args: Any) -> Any:
    """`judge(*args)`, which is a plan or a reason, worked out once for each key."""
    try:
        return plans.CACHE[judge, key]
    except KeyError:
        return plans.keep((judge, key), judge(*args))


def objection(call: Op, gain: str) -> str | None:
    """Why no kernel of ours should run `call`, whatever its size. `gain` is the work's name in a tuning record."""
    if not call.covered():
        return NO_KERNEL
    return None if gain in toolchain.tuning_of(call.tensors()[0].device).tuning.gains else UNMEASURED
