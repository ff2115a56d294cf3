"""The base class of overrides, which replaces a kernel of torch's and counts the calls."""

import collections
import ctypes
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar, dataclass_transform

import torch

from .. import _torch_private as private
from .._dispatch import cache, cpp, toolchain
from .._dispatch.call import Call
from .._dispatch.op import Op
from . import cards

# Why a call is left to torch.
TOO_SMALL = "too small to win"
NO_KERNEL = "no kernel for these arguments"
UNMEASURED = "not measured to win on this card"
TRACED = "traced, transformed, or of a tensor subclass"
NO_MEMORY = "no memory for our workspace"
# These two are the only cached reasons that depend on torch's switches.
CHOSEN_PRECISION = "the program has chosen another precision for float32, such as TF32"
NO_CUDNN = "cuDNN is turned off, which changes the layout of torch's results"
# A checkpoint's recomputation must save the tensors that its forward did, though the switch may have changed since.
HOOKED = "in a checkpoint, or under other hooks on saved tensors, where it would save other tensors than torch"

# For each op, the calls left to torch by reason, and under None those taken. dispatch.cpp adds to these too.
COUNTS: dict[str, dict[str | None, ctypes.c_int64]] = collections.defaultdict(
    lambda: collections.defaultdict(ctypes.c_int64)
)

# The dispatcher frees a kernel when it is unregistered, even if a call is inside it. These keep the latest alive.
_IN_USE: collections.deque[Any] = collections.deque(maxlen=256)


class Override(Call):
    """A call of one of ATen's ops. Its `run`, like `unsupported`, may give a reason to leave the call to torch."""

    overload: ClassVar[str]
    # True for an op that torch makes of other ops. Ours then stands above autograd, and `run` brings its own backward.
    is_composite: ClassVar[bool] = False
    # An op that torch's kernel may go on to. If we take the call there, it counts as taken here too.
    goes_on_to: ClassVar[str | None] = None

    def unsupported_now(self, keyset: Any) -> str | None:
        """A reason that does not follow from the key. dispatch.cpp must not run a plan where there is one."""
        return TRACED if self.is_composite and not private.is_plain_eager(keyset) else None

    @classmethod
    def install(cls, aten: torch.library.Library, backend: str) -> None:
        key = f"Autograd{backend}" if cls.is_composite else backend
        original = torch.library.get_kernel(f"aten::{cls.overload}", key).call_boxed
        kernels = cls._above_autograd(original, backend) if cls.is_composite else {key: cls._kernel(original)}
        for key, kernel in kernels.items():
            with cpp.before(cls.overload, key, cls):
                aten.impl(cls.overload, kernel, key, with_keyset=True, allow_override=True)
                _IN_USE.append(torch.library.get_kernel(f"aten::{cls.overload}", key))

    @classmethod
    def _above_autograd(cls, original: Callable[..., Any], backend: str) -> dict[str, Callable[..., Any]]:
        """No kernel goes to the backend's own key, since tracers would then keep the op whole."""
        op = getattr(torch.ops.aten, cls.overload).default
        onwards = functools.partial(private.past_backend_select, op)
        in_inference_mode = cls._kernel(onwards)

        def torchs(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            traced = private.tracers_kernel(op)
            return traced(*args, **kwargs) if traced else original(keyset, *args, **kwargs)

        @private.hidden_from_dynamo
        def on_any_device(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if args[0].device.type == backend.lower():
                return in_inference_mode(keyset, *args, **kwargs)
            if key := cpp.take_key():
                cpp.store(key, "of another device")
            return onwards(keyset, *args, **kwargs)

        return {f"Autograd{backend}": cls._kernel(torchs), "BackendSelect": on_any_device}

    @classmethod
    def _kernel(cls, original: Callable[..., Any]) -> Callable[..., Any]:
        name, _, form = cls.overload.partition(".")
        op, counts = getattr(getattr(torch.ops.aten, name), form or "default"), COUNTS[name]
        further_on = COUNTS[cls.goes_on_to][None] if cls.goes_on_to else ctypes.c_int64()

        @private.hidden_from_dynamo
        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            key = cpp.take_key()
            if args[0] is None:  # It is a backward with no gradient.
                return original(keyset, *args, **kwargs)
            if cards.gains(args[0].get_device()):
                cpp.load_for(args[0])
            call = cls(*args, **kwargs)
            if not (result := call.unsupported_now(keyset)):
                decision = cache.decide(call)
                count = counts[decision if isinstance(decision, str) else None]
                if key and cpp.store(key, decision, count, is_lasting=decision not in (CHOSEN_PRECISION, NO_CUDNN)):
                    return op.redispatch(keyset, *args, **kwargs)
                try:
                    result = cache.execute(call, decision)
                except torch.OutOfMemoryError:
                    result = NO_MEMORY
            if not isinstance(result, str):
                counts[None].value += 1
                return result
            taken_further_on = further_on.value
            try:
                return original(keyset, *args, **kwargs)
            finally:
                counts[result if further_on.value == taken_further_on else None].value += 1

        return kernel


AnOverride = TypeVar("AnOverride", bound=Override)


@dataclass_transform(eq_default=False)
def override(overload: str) -> Callable[[type[AnOverride]], type[AnOverride]]:
    """Make a class the override of this op. It becomes a dataclass, whose fields must be the op's arguments."""

    def define(cls: type[AnOverride]) -> type[AnOverride]:
        cls.overload = overload
        return dataclasses.dataclass(cls, eq=False, repr=False)

    return define


def unsupported_op(call: Op, gain: str) -> str | None:
    """Why no kernel of ours should run `call`, whatever its size. `gain` is the work's name in a tuning record."""
    if not call.covered():
        return NO_KERNEL
    return None if gain in toolchain.tuning_of(call.tensors()[0].device).tuning.gains else UNMEASURED
