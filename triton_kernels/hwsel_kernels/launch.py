"""Launch a kernel on its tensors' device and that device's current stream, cheaply."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from . import _private

Plan = Callable[..., Any]
_NOT_TENSORS = frozenset({type(None), float, TensorDescriptor})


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
    index = device.index
    return lambda: empty(shape, strides, dtype) if current() == index else anywhere()


def describer(
    shape: Sequence[int], strides: Sequence[int], block: Sequence[int], dtype: torch.dtype
) -> Callable[[torch.Tensor], TensorDescriptor]:
    """A function that lays a TMA descriptor over a tensor's memory, which must be 16-byte aligned."""
    blank = torch.empty(0, dtype=dtype, device="cpu")
    fields = vars(TensorDescriptor(blank, list(shape), list(strides), list(block)))
    return lambda tensor: _private.rebase(fields, tensor)


class Launch:
    """One kernel with its grid and trailing arguments fixed. Call it with the leading ones.

    Those are tensors, descriptors, floats or None, of the same types on every call. The first call
    goes through Triton's JIT; later ones skip its argument binding, which costs more than the launch.
    The grid has one axis, since the other two stop at 65535.
    """

    def __init__(
        self, kernel: Any, device: torch.device, programs: int, *fixed: Any, warps: int = 4, stages: int = 1
    ) -> None:
        self.kernel, self.device, self.programs, self.fixed = kernel, device, programs, fixed
        self.options = {"num_warps": warps, "num_stages": stages}
        self._index = device.index
        self._entry: Callable[..., None] | None = None

    def __call__(self, *args: Any) -> None:
        low_bits = 0
        raw = []
        for arg in args:
            if type(arg) not in _NOT_TENSORS:  # isinstance on a tensor is several times slower
                arg = arg.data_ptr()
                low_bits |= arg
            raw.append(arg)
        # Triton specialises on 16-byte alignment, so the kept kernel serves aligned pointers only.
        aligned = not low_bits & 15
        if self._entry is not None and aligned and self._current() == self._index:
            self._entry(self.programs, 1, 1, self._stream(self._index), *self._handles, *raw, *self.fixed)
        elif self.programs:
            self._through_jit(args, keep=aligned)

    def for_four(self) -> Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None, float | None], None]:
        """The same call with its loop written out, for pointwise ops, whose cost is mostly the host's."""
        index, grid, fixed = self._index, (self.programs, 1, 1), self.fixed

        def call(out: torch.Tensor, a: torch.Tensor, b: torch.Tensor | None, scalar: float | None) -> None:
            left, right = a.data_ptr(), None if b is None else b.data_ptr()
            if self._entry is None or (left | (right or 0)) & 15 or self._current() != index:
                return self(out, a, b, scalar)
            self._entry(*grid, self._stream(index), *self._handles, out.data_ptr(), left, right, scalar, *fixed)

        return call

    def _through_jit(self, args: tuple[Any, ...], keep: bool) -> None:
        interpreted = triton.knobs.runtime.interpret
        guard: contextlib.AbstractContextManager[Any] = (
            np.errstate(all="ignore")  # the interpreter computes in NumPy, which warns where a GPU is silent
            if interpreted
            else torch.get_device_module(self.device).device(self.device)
        )
        with guard:
            compiled = self.kernel[(self.programs,)](*args, *self.fixed, **self.options)
        if keep and not interpreted and self.device.type == "cuda":
            self._current, self._stream, _ = _private.cuda_shortcuts()
            entry, self._handles = _private.direct_launch(compiled)
            self._entry = entry
