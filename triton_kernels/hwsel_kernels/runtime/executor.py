"""Run a plan from Python. torch_hwsel/csrc/dispatch.cpp does the same without it."""

import contextlib
from typing import Any

import numpy as np
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from . import _private, compiler, native
from .plan import Descriptor, Plan, Pointer, Scalar


def has_room(device: torch.device, fastest: int, lean: int) -> bool:
    """Whether the fastest plan's bytes fit below the peak so far, or make it at most a twentieth higher than lean ones.

    That keeps a program's peak memory within a tenth of what it is with torch's kernels.
    """
    if device.type != "cuda":
        return True
    try:
        allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]
    except RuntimeError:  # A pluggable allocator keeps no figures.
        return True
    current, peak = allocated["current"], allocated["peak"]
    return bool(current + fastest <= max(peak, (current + lean) * 21 // 20))


class Executor:
    """Call it with arguments that are laid out as those that the plan was built for."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.lean = plan, Executor(plan.lean) if plan.lean else None
        self._is_compiled = False
        self._packed: bytes | None = None
        self._kernels: list[Any] = []

    def packed(self) -> bytes | None:
        """The launches as launcher.c takes them, or None if Triton must launch. The first call compiles the kernels."""
        if not self._is_compiled:
            if compiler.precompile(self.plan) and self.plan.when_compiling:
                self.plan.when_compiling()
            self._packed = native.pack_launches(self.plan)
            if not (self._packed or triton.knobs.runtime.interpret):
                self._kernels = [compiler.compile(launch, self.plan.device) for launch in self.plan.launches]
            self._is_compiled = True
        return self._packed

    def __call__(self, *args: Any) -> Any:
        if self.lean is None:
            return self._run(self._allocate(args))
        values = None
        if has_room(self.plan.device, self.plan.nbytes, self.lean.plan.nbytes):
            with contextlib.suppress(torch.OutOfMemoryError):
                values = self._allocate(args)
        return self.lean(*args) if values is None else self._run(values)

    def _allocate(self, args: tuple[Any, ...]) -> list[Any]:
        """The value of each slot."""
        values, device = list(args), self.plan.device
        for shape, strides, dtype, copy_of in self.plan.allocations:
            if copy_of is None:
                values.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))
            else:
                values.append(values[copy_of].contiguous())
        return values

    def _run(self, values: list[Any]) -> Any:
        plan = self.plan
        with compiler.on(plan.device):
            if packed := self.packed():
                numbers = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in values]
                index = plan.device.index
                native.launcher().run(packed, numbers, index, _private.current_stream(index))
            else:
                self._launch_through_triton(values)
        if plan.aten_call:
            values += plan.aten_call.op(*(_resolve(arg, values) for arg in plan.aten_call.args))
        if isinstance(plan.outputs, int):
            return values[plan.outputs]
        return tuple([None if slot is None else values[slot] for slot in plan.outputs])

    def _launch_through_triton(self, values: list[Any]) -> None:
        for at, launch in enumerate(self.plan.launches):
            args = [_resolve(arg, values) for arg in launch.args]
            if triton.knobs.runtime.interpret:
                with np.errstate(all="ignore"):  # The interpreter computes in NumPy, which warns where a GPU is silent.
                    launch.kernel[(launch.programs,)](*args, *launch.constants, **compiler.options(launch))
            else:
                self._kernels[at][launch.programs, 1, 1](*args, *launch.constants)


def _resolve(arg: Any, values: list[Any]) -> Any:
    if isinstance(arg, Descriptor):
        return TensorDescriptor(values[arg.base.slot], list(arg.shape), list(arg.strides), list(arg.block))
    if isinstance(arg, Pointer | Scalar):
        value = values[arg.slot]
        return int(value) if isinstance(value, int) else value
    return arg
