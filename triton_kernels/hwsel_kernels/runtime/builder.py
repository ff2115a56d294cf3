"""Make a `Plan` by calling a plan function on placeholders.

A placeholder is a meta tensor: it has a layout and no data. A view of one stands for the same memory, so plan functions
may transpose and reshape. Any other op of torch's makes a tensor that the builder does not know, and it says so.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import layout
from .plan import Allocation, AtenCall, Descriptor, DynamicInt, Launch, Plan, Pointer, Scalar


class NotPlannable(ValueError):
    """The function does something that a plan cannot hold."""


def build(function: Callable[..., Any], *args: Any, device: torch.device | None = None) -> Plan:
    """The plan of `function(builder, *args)`, which returns its outputs. The default device is the first tensor's."""
    device = device or next(arg.device for arg in args if isinstance(arg, torch.Tensor))
    builder = Builder(device, args, is_lean=False)
    plan = builder.finish(function(builder, *builder.arguments))
    if not builder.has_lean_plan:
        return plan
    builder = Builder(device, args, is_lean=True)
    lean = builder.finish(function(builder, *builder.arguments))
    return plan._replace(lean=lean) if lean.nbytes < plan.nbytes else plan


def as_float(number: Any) -> Any:
    """For a kernel's float parameter. torch's `Scalar` arguments may also be integers."""
    return number if isinstance(number, Scalar) else float(number)


class Builder:
    def __init__(self, device: torch.device, args: Sequence[Any], is_lean: bool) -> None:
        self.device, self.has_lean_plan, self._is_lean = device, False, is_lean
        self._known: dict[torch.UntypedStorage, tuple[Pointer, torch.Tensor]] = {}
        self._allocations: list[Allocation] = []
        self._launches: list[Launch] = []
        self._aten_call: AtenCall | None = None
        self._nbytes = 0
        self.when_compiling: Callable[[], None] | None = None  # for the plan
        self.arguments = [self._argument(slot, arg) for slot, arg in enumerate(args)]

    def _argument(self, slot: int, arg: Any) -> Any:
        if isinstance(arg, torch.Tensor):
            return self._placeholder(slot, arg.shape, arg.stride(), arg.dtype, arg.data_ptr() % 16 == 0)
        return Scalar(slot, arg) if isinstance(arg, float | DynamicInt) else arg

    def _placeholder(
        self, slot: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, is_aligned: bool = True
    ) -> torch.Tensor:
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        storage = tensor.untyped_storage()
        self._known[storage] = Pointer(slot, dtype, is_aligned, storage.nbytes() >= 2**31), tensor
        return tensor

    def _find(self, tensor: torch.Tensor) -> tuple[Pointer, torch.Tensor]:
        """Its pointer, and the placeholder that it is a view of."""
        if tensor.storage_offset() or (found := self._known.get(tensor.untyped_storage())) is None:
            raise NotPlannable("a plan can only use tensors that start where an argument or an allocation does")
        return found

    def _next_slot(self) -> int:
        if self._aten_call:
            raise NotPlannable("a plan's ATen call must be its last step")
        return len(self.arguments) + len(self._allocations)

    def empty(self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> torch.Tensor:
        """An uninitialised tensor, which is contiguous unless `strides` is given."""
        strides = layout.dense_strides(shape, reversed(range(len(shape)))) if strides is None else strides
        tensor = self._placeholder(self._next_slot(), shape, strides, dtype)
        self._allocations.append(Allocation(tuple(shape), tuple(strides), dtype))
        self._nbytes += tensor.untyped_storage().nbytes()
        return tensor

    def contiguous(self, argument: torch.Tensor | None) -> Any:
        if argument is None or argument.is_contiguous():
            return argument
        pointer, whole = self._find(argument)
        if whole is not argument or pointer.slot >= len(self.arguments):
            raise NotPlannable("a plan can only copy an argument as it was given")
        copy = self.empty(argument.shape, argument.dtype)
        self._allocations[-1] = self._allocations[-1]._replace(copy_of=pointer.slot)
        return copy

    def grouped(self, argument: torch.Tensor, counts: Sequence[int]) -> tuple[torch.Tensor, tuple[int, ...]]:
        """The tensor, and one stride for each run of `counts` dimensions. It is copied if a run steps unevenly."""
        strides = layout.grouped(argument, counts)
        return self.grouped(self.contiguous(argument), counts) if strides is None else (argument, strides)

    def is_aligned(self, tensor: torch.Tensor) -> bool:
        return self._find(tensor)[0].is_aligned

    def descriptor(
        self, tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], block: Sequence[int]
    ) -> Descriptor:
        """Over the tensor's memory, which must be aligned."""
        return Descriptor(self._find(tensor)[0], tuple(shape), tuple(strides), tuple(block))

    def offer_lean(self) -> bool:
        """Have the function called a second time, for a lean plan. It returns True during that call."""
        self.has_lean_plan = True
        return self._is_lean

    def launch(
        self, kernel: Any, programs: int, *args: Any, constants: Sequence[Any] = (), warps: int = 4, stages: int = 1
    ) -> None:
        """Integers among `args` arrive as int64, and their values cause no compile.

        Triton compiles again for each integer among the `constants` that is 1, a multiple of 16, or neither.
        """
        self._next_slot()
        args = tuple(self._find(arg)[0] if isinstance(arg, torch.Tensor) else arg for arg in args)
        if programs:
            self._launches.append(Launch(kernel, programs, args, tuple(constants), warps, stages))

    def call_aten(self, op: Any, *args: Any, results: int) -> list[torch.Tensor]:
        """End the plan with one of torch's ops. Its results can only be returned."""
        first, tensors = self._next_slot(), [arg for arg in args if isinstance(arg, torch.Tensor)]
        if any(self._find(tensor)[1] is not tensor for tensor in tensors):
            raise NotPlannable("a plan cannot pass a view to an ATen op")
        self._aten_call = AtenCall(op, tuple(self._find(a)[0] if isinstance(a, torch.Tensor) else a for a in args))
        return [self._placeholder(first + at, (), (), torch.uint8) for at in range(results)]

    def finish(self, results: Any) -> Plan:
        if isinstance(results, torch.Tensor):
            outputs: Any = self._output(results, [])
        else:
            tensors = [t for t in results if t is not None]
            outputs = tuple(None if t is None else self._output(t, tensors) for t in results)
        allocations, launches = tuple(self._allocations), tuple(self._launches)
        plan = Plan(self.device, len(self.arguments), allocations, self._nbytes, launches, self._aten_call, outputs)
        return plan._replace(when_compiling=self.when_compiling)

    def _output(self, tensor: torch.Tensor, all_outputs: list[torch.Tensor]) -> int:
        """A reshaped allocation is made in that shape to begin with, unless something else needs its first shape."""
        pointer, whole = self._find(tensor)
        if (tensor.shape, tensor.stride()) == (whole.shape, whole.stride()):
            return pointer.slot
        index = pointer.slot - len(self.arguments)
        is_shared = any(other is not tensor and self._find(other)[0] == pointer for other in all_outputs)
        is_passed = self._aten_call is not None and pointer in self._aten_call.args
        is_own = 0 <= index < len(self._allocations) and self._allocations[index].copy_of is None
        if is_shared or is_passed or not is_own or tensor.numel() != whole.numel() or 0 in tensor.stride():
            raise NotPlannable("a plan can only return a view of an allocation that nothing else returns")
        self._allocations[index] = Allocation(tuple(tensor.shape), tensor.stride(), tensor.dtype)
        return pointer.slot
