"""Launch a kernel on its tensors' device and that device's current stream, cheaply."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from . import _private, layout, native, rehearsal, tape
from .tape import RECORDING


def allocator(
    device: torch.device, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> Callable[[], torch.Tensor]:
    """A function that returns a new uninitialised tensor, contiguous unless `strides` is given."""
    shape = tuple(shape)
    strides = layout.dense_strides(shape, reversed(range(len(shape)))) if strides is None else tuple(strides)

    current, _, empty = _private.cuda_shortcuts() if device.type == "cuda" else (None, None, None)
    index = device.index

    def new() -> torch.Tensor:
        if empty and (current is None or current() == index):
            tensor = empty(shape, strides, dtype)
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        if RECORDING and device.type != "meta":
            tape.add_tensor(tensor)
        return tensor

    return new


def describer(
    shape: Sequence[int], strides: Sequence[int], block: Sequence[int], dtype: torch.dtype
) -> Callable[[torch.Tensor], TensorDescriptor]:
    """A function that lays a TMA descriptor over a tensor's memory, which must be 16-byte aligned."""
    blank = torch.empty(0, dtype=dtype, device="cpu")
    fields = vars(TensorDescriptor(blank, list(shape), list(strides), list(block)))
    return lambda tensor: _private.rebase(fields, tensor)


class Launch:
    """One kernel with its trailing arguments fixed. Call it with the number of programs, then the leading ones.

    Leading arguments have the same types on every call: tensors, descriptors, None, floats, integers or
    tuples of integers. Their values never cause a compile, and their integers arrive as int64. Triton
    compiles for the fixed ones as usual: for each integer that is 1, a multiple of 16, or neither.
    The grid has one axis, since the other two stop at 65535. On the meta device, a call is a `rehearsal`.
    """

    def __init__(self, kernel: Any, device: torch.device, *fixed: Any, warps: int = 4, stages: int = 1) -> None:
        self.kernel, self.device, self.fixed = kernel, device, fixed
        # Fused multiply-add is off by default from Triton 3.10.
        self.options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
        self._kept: native.Entry = lambda programs, args: False  # for pointers that are all aligned
        self._recipe: native.Recipe | None = None  # of that, if our launcher runs it

    def __call__(self, programs: int, *args: Any) -> None:
        if not self._kept(programs, args) and programs:  # Triton's binding of arguments costs more than the launch
            self._through_triton(programs, args)
        if RECORDING and programs and self.device.type != "meta":
            tape.add_launch(self._recipe, programs, args)

    def compile(self, *args: Any) -> Any:
        """The kernel for these leading arguments, on the current device."""
        return self.kernel.warmup(*map(_stand_in, args), *self.fixed, grid=(1,), **self.options)

    def _through_triton(self, programs: int, args: tuple[Any, ...]) -> None:
        if self.device.type == "meta":
            return rehearsal.start(self.kernel, self._variant(args), functools.partial(self.compile, *args))
        if triton.knobs.runtime.interpret:
            with np.errstate(all="ignore"):  # the interpreter computes in NumPy, which warns where a GPU is silent
                self.kernel[(programs,)](*args, *self.fixed, **self.options)
            return
        rehearsal.wait(self.kernel, self._variant(args), self.device.index)
        with torch.get_device_module(self.device).device(self.device):
            compiled = self.compile(*args)
            if self.device.type != "cuda":
                return compiled[programs, 1, 1](*args, *self.fixed)
            aligned = not any(arg.data_ptr() & 15 for arg in args if isinstance(arg, torch.Tensor))
            (current, stream, _), index = _private.cuda_shortcuts(), self.device.index
            recipe = native.recipe(compiled, index, self.fixed)
            entry = native.entry(recipe, aligned, index, stream) if recipe else self._tritons(compiled, aligned)
            entry(programs, args)
        if aligned:
            self._recipe = recipe
            self._kept = entry if current is None else lambda *call: current() == index and entry(*call)

    def _variant(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.fixed, *[arg.dtype if isinstance(arg, torch.Tensor) else type(arg) for arg in native.leaves(args)]

    def _tritons(self, compiled: Any, aligned: bool) -> native.Entry:
        (run, handles), stream = _private.tritons_launch(compiled), _private.cuda_shortcuts()[1]
        index, fixed = self.device.index, self.fixed

        def entry(programs: int, args: tuple[Any, ...]) -> bool:
            raw, low_bits = [*args], 0
            for at, arg in enumerate(args):
                if isinstance(arg, torch.Tensor):
                    raw[at] = address = arg.data_ptr()
                    low_bits |= address
            if aligned and low_bits & 15:
                return False
            run(programs, 1, 1, stream(index), *handles, *raw, *fixed)
            return True

        return entry


@functools.cache
def shared_launch(kernel: Any, device: torch.device, types: Any, *fixed: Any, **options: int) -> Launch:
    """Plans share it, so a new size costs no trip through Triton. `types` tells leading arguments' apart."""
    return Launch(kernel, device, *fixed, **options)


def _stand_in(arg: Any) -> Any:
    """For an integer, one that Triton can assume nothing about: it is odd, and needs 64 bits."""
    if type(arg) is tuple:
        return tuple(map(_stand_in, arg))
    return 2**32 + 1 if type(arg) is int else arg
