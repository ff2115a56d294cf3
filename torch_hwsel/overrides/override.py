"""What every override shares: replacing a kernel of torch's, judging a call once for each layout, and counting."""

import collections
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

ON: set[str] = set()  # the parts that the switch has on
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
    # Whether torch's kernel may take a call for which we run out of memory.
    falls_back: bool = True
    # Set where `take` goes only by what front.cpp puts in a key, so that the front may repeat it. It names `take`.
    repeats_as: str | None = None

    def install(self, aten: torch.library.Library, backend: str) -> None:
        keys = [backend, f"Autograd{backend}"][: 1 + self.composite]
        # All are fetched first, since a backend's kernel changes what its autograd key falls back on.
        originals = [torch.library.get_kernel(f"aten::{self.overload}", key) for key in keys]
        with front.before(self.overload, backend, self.repeats_as):
            for key, original in zip(keys, originals, strict=True):
                aten.impl(self.overload, self._kernel(original.call_boxed), key, with_keyset=True)
                _IN_USE.append(torch.library.get_kernel(f"aten::{self.overload}", key))

    def _kernel(self, original: Callable[..., Any]) -> Callable[..., Any]:
        take, name, repeats = self.take, self.overload.partition(".")[0], self.repeats_as is not None
        counts = COUNTS[name]

        @private.hidden_from_dynamo
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if (index := args[0].get_device()) not in cards.MET:
                cards.meet(index)
            try:
                if repeats and cards.MET.get(index) and front.asks(args[0]):
                    result = front.answer(f"aten::{self.overload}", lambda: take(keyset, *args, **kwargs), args, kwargs)
                else:
                    result = take(keyset, *args, **kwargs)
            except torch.OutOfMemoryError:
                if not self.falls_back:
                    raise
                result = NO_MEMORY
            if type(result) is str:
                counts[result] += 1
                return original(keyset, *args, **kwargs)
            counts[None] += 1
            return result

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
