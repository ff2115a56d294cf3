"""Launch a kernel on its tensors' device and that device's current stream, cheaply."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from . import _private


def allocator(
    device: torch.device, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> Callable[[], torch.Tensor]:
    """A function that returns a new uninitialised tensor, contiguous unless `strides` is given."""
    shape = tuple(shape)
    strides = torch.empty(shape, device="meta").stride() if strides is None else tuple(strides)

    def anywhere() -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if device.type != "cuda":
        return anywhere
    current, _, empty = _private.cuda_shortcuts()
    if current is None:
        return functools.partial(empty, shape, strides, dtype)
    index = device.index
    return lambda: empty(shape, strides, dtype) if current() == index else anywhere()


def describer(
    shape: Sequence[int], strides: Sequence[int], block: Sequence[int], dtype: torch.dtype
) -> Callable[[torch.Tensor], TensorDescriptor]:
    """A function that lays a TMA descriptor over a tensor's memory, which must be 16-byte aligned."""
    blank = torch.empty(0, dtype=dtype, device="cpu")
    fields = vars(TensorDescriptor(blank, list(shape), list(strides), list(block)))
    return lambda tensor: _private.rebase(fields, tensor)


class _Kept(NamedTuple):
    """A compiled kernel, for pointers that are all aligned."""

    entry: Callable[..., None]
    handles: tuple[Any, ...]
    pointers: tuple[int, ...]  # which arguments are tensors
    current_device: Callable[[], int] | None  # None where there is only one
    current_stream: Callable[[int], int]


class Launch:
    """One kernel with its trailing arguments fixed. Call it with the number of programs, then the leading ones.

    Leading arguments have the same types on every call: tensors, descriptors, None, floats, integers or
    tuples of integers. Their values never cause a compile, and their integers arrive as int64. Triton
    compiles for the fixed ones as usual: for each integer that is 1, a multiple of 16, or neither.
    The grid has one axis, since the other two stop at 65535.
    """

    def __init__(self, kernel: Any, device: torch.device, *fixed: Any, warps: int = 4, stages: int = 1) -> None:
        self.kernel, self.device, self.fixed = kernel, device, fixed
        # Fused multiply-add is off by default from Triton 3.10.
        self.options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        self._index = device.index
        self._kept: _Kept | None = None

    def __call__(self, programs: int, *args: Any) -> None:
        if self._kept:  # Triton's own binding of arguments costs more than the launch
            entry, handles, pointers, current_device, current_stream = self._kept
            raw, low_bits = [*args], 0
            for at in pointers:
                raw[at] = address = args[at].data_ptr()
                low_bits |= address
            if not low_bits & 15 and (current_device is None or current_device() == self._index):
                return entry(programs, 1, 1, current_stream(self._index), *handles, *raw, *self.fixed)
        if programs:
            self._through_triton(programs, args)

    def compile(self, *args: Any) -> Any:
        """The kernel for these leading arguments, on the current device."""
        return self.kernel.warmup(*map(_stand_in, args), *self.fixed, grid=(1,), **self.options)

    def _through_triton(self, programs: int, args: tuple[Any, ...]) -> None:
        if triton.knobs.runtime.interpret:
            with np.errstate(all="ignore"):  # the interpreter computes in NumPy, which warns where a GPU is silent
                self.kernel[(programs,)](*args, *self.fixed, **self.options)
            return
        with torch.get_device_module(self.device).device(self.device):
            compiled = self.compile(*args)
            compiled[programs, 1, 1](*args, *self.fixed)
        pointers = tuple(at for at, arg in enumerate(args) if isinstance(arg, torch.Tensor))
        if self.device.type == "cuda" and not any(args[at].data_ptr() & 15 for at in pointers):
            current_device, current_stream, _ = _private.cuda_shortcuts()
            self._kept = _Kept(*_private.direct_launch(compiled), pointers, current_device, current_stream)


def _stand_in(arg: Any) -> Any:
    """For an integer, one that Triton can assume nothing about: it is odd, and needs 64 bits."""
    if type(arg) is tuple:
        return tuple(map(_stand_in, arg))
    return 2**32 + 1 if type(arg) is int else arg
