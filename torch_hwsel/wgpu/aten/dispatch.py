"""Where an ATen op on wgpu runs: in a kernel of ours, through torch's decomposition, or on the CPU."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _torch_private as private
from ..._switches import is_on
from ..._torch_private import privateuse
from ...errors import HwselWarning
from .. import fallbacks
from ..driver import launch_record
from ..replay import plans
from ..shaders.shader import Unsupported

OpOverload = Any
Optional = torch.Tensor | None
Kernel = Callable[..., Any]
KERNELS: dict[OpOverload, Kernel] = {}
UNPLANNED: set[OpOverload] = set()  # no two of their calls are alike, or none can be replayed
COMPOSITES: dict[OpOverload, Kernel] = {}  # written in other ops, which autograd then follows
aten: Any = torch.ops.aten
_IN_THE_DTYPE_OF_OUT = ("sum", "nansum", "prod", "mean", "cumsum", "cumprod")
_HALVES = (torch.float16, torch.bfloat16)
_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.decomposing: tuple[OpOverload, ...] = ()
        self.strict = False


_thread = _Thread()


class NoKernelError(NotImplementedError):
    pass


def kernel(*ops: OpOverload, planned: bool = True) -> Callable[[Kernel], Kernel]:
    """Mark a function as the kernel of these ops. It raises `Unsupported` to decline."""

    def mark(function: Kernel) -> Kernel:
        KERNELS.update(dict.fromkeys(ops, function))
        UNPLANNED.update(() if planned else ops)
        return function

    return mark


def entry(op: OpOverload) -> Kernel:
    """What to register for an op that has a kernel."""
    function = KERNELS[op]

    @private.hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Unsupported:
            pass
        return on_cpu(op, args, kwargs)

    return run if op in UNPLANNED else plans.planned(run)


@private.hidden_from_dynamo
def fallback(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Every op without a kernel."""
    return _indirect_entry(op)(*args, **kwargs)


@functools.cache
def _indirect_entry(op: OpOverload) -> Kernel:
    return plans.planned(functools.partial(_indirectly, op))


def _indirectly(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """By torch's decomposition, if it has one. In-place and `out=` forms go by way of their functional form."""
    functional, outs = _functional_form(op)
    function = KERNELS.get(functional) or _decompositions().get(functional)
    # A decomposition may end in a primitive that calls the same op again.
    if function is None or functional in _thread.decomposing or not (functional in KERNELS or _has_kernels_for(args)):
        return on_cpu(op, args, kwargs)
    targets = [kwargs[name] for name in outs] or ([args[0]] if functional is not op else [])
    for target in targets:
        check_writable(target)
    if len(starts := [target.data_ptr() for target in targets if target.numel()]) > len(set(starts)):
        raise RuntimeError(f"{op}: the out tensors must not overlap")
    inputs = {name: value for name, value in kwargs.items() if name not in outs}
    if outs and _name(op) in _IN_THE_DTYPE_OF_OUT and inputs.get("dtype") is None:
        inputs["dtype"] = targets[0].dtype
    outer = _thread.decomposing
    try:
        _thread.decomposing = (*outer, functional)
        results = function(*args, **inputs)
    except Unsupported:
        results = NotImplemented
    finally:
        _thread.decomposing = outer
    if results is NotImplemented:
        return on_cpu(op, args, kwargs)
    if functional is op:
        return results
    for target, result in zip(targets, results if len(targets) > 1 else [results], strict=True):
        if not torch.can_cast(result.dtype, target.dtype) or not (outs or target.shape == result.shape):
            raise RuntimeError(
                f"{op}: a {result.dtype} result of {result.shape} does not fit {target.dtype}, {target.shape}"
            )
        if target.dtype != result.dtype and outs:
            if len(outs) > 1:
                raise RuntimeError(f"{op}: expected an out tensor of {result.dtype}, but got {target.dtype}")
            _check_on_meta(op, args, kwargs)
        if target.device != result.device:
            raise RuntimeError(f"{op}: expected all tensors to be on one device, but found wgpu and {target.device}")
        _write(target, result)
    return tuple(targets) if len(targets) > 1 else targets[0]


def _check_on_meta(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Some ops convert their result for `out`, and others refuse."""
    args, kwargs = private.map_leaves(lambda v: v.to("meta") if isinstance(v, torch.Tensor) else v, (args, kwargs))
    with contextlib.suppress(NotImplementedError):
        op(*args, **kwargs)


def decomposed(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """torch's decomposition of `op`, for the cases that its kernel leaves out."""
    if not _has_kernels_for(args):
        raise Unsupported
    return _decompositions()[op](*args, **kwargs)


def in_float32(function: Kernel, *args: Any, **kwargs: Any) -> Any:
    """`function` with its half tensors widened, so that it rounds only once. Its first tensor decides the dtype."""
    dtype = next(value.dtype for value in args if isinstance(value, torch.Tensor))
    if dtype not in _HALVES:
        return function(*args, **kwargs)

    def converted(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
        return private.map_leaves(lambda v: v.to(new) if getattr(v, "dtype", None) == old else v, values)

    return converted(function(*converted(args, dtype, torch.float32), **kwargs), torch.float32, dtype)


def check_writable(target: torch.Tensor) -> None:
    if 0 in target.stride() and any(n > 1 and s == 0 for n, s in zip(target.shape, target.stride(), strict=True)):
        if target.numel():
            raise RuntimeError(
                "more than one element of the written-to tensor refers to one memory location: clone() it first"
            )


def _dtype_beside(tensor: torch.Tensor, number: complex) -> torch.dtype:
    return torch.bool if isinstance(number, bool) else torch.result_type(tensor, number)


def numbers_as_tensors(op: OpOverload, args: Sequence[Any]) -> list[Any]:
    """torch hands Python the tensors that it made from numbers as numbers again, which not every op takes back."""
    model = next((a for a in args if isinstance(a, torch.Tensor)), None)
    return [
        torch.tensor(value, dtype=_WIDEST[type(value)], device="cpu").to(_dtype_beside(model, value))
        if model is not None and type(value) in _WIDEST and str(argument.type) == "Tensor"
        else value
        for argument, value in zip(private.op_schema(op).arguments, args, strict=False)
    ]


def _has_kernels_for(args: tuple[Any, ...]) -> bool:
    return not any(isinstance(a, torch.Tensor) and (a.is_complex() or a.dtype == torch.float64) for a in args)


def _write(target: torch.Tensor, result: torch.Tensor) -> None:
    (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)


@functools.cache
def _decompositions() -> dict[OpOverload, Kernel]:
    unlike = aten._scaled_dot_product_flash_attention_for_cpu.default  # Its decomposition returns other values.
    return {op: f for op, f in privateuse.decompositions().items() if op.namespace == "aten" and op is not unlike}


def _name(op: OpOverload) -> str:
    return str(private.op_schema(op).name).partition("::")[2]


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in private.op_schema(op).arguments if not a.is_out]


@functools.cache
def _functional_form(op: OpOverload) -> tuple[OpOverload, tuple[str, ...]]:
    """The overload that returns new tensors, or failing that `op`, and the names of `op`'s outputs."""
    schema, name = private.op_schema(op), _name(op)
    outs = tuple(a.name for a in schema.arguments if a.is_out)
    in_place = name.endswith("_") and not name.endswith("__") and torch.Tag.inplace_view not in op.tags
    simple = all(str(result.type) == "Tensor" for result in schema.returns) and schema.returns
    if op.namespace == "aten" and simple and (outs or in_place) and hasattr(aten, name.removesuffix("_")):
        packet = getattr(aten, name.removesuffix("_"))
        for other in (getattr(packet, overload) for overload in packet.overloads()):
            if not private.op_schema(other).is_mutable and _inputs(other) == _inputs(op):
                return other, outs
    return op, ()


def on_cpu(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    launch_record.mark_not_cacheable()
    originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    devices: list[torch.device] = []

    def to_cpu(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == "wgpu":
            devices.append(value)
            return torch.device("cpu")
        if not isinstance(value, torch.Tensor) or value.device.type != "wgpu":
            return value
        devices.append(value.device)
        copy = value.detach().cpu()
        originals[id(copy)] = copy, value
        return copy

    def back(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return originals[id(value)][1] if id(value) in written else value.to(devices[0])

    cpu_args, cpu_kwargs = private.map_leaves(to_cpu, (args, kwargs))
    declared = private.op_schema(op).arguments
    cpu_args = numbers_as_tensors(op, cpu_args)
    results = op(*cpu_args, **cpu_kwargs)  # It comes first, so that bad arguments get torch's own error.

    name = f"{op.namespace}::{_name(op)}"
    dtypes = ", ".join(sorted({str(tensor.dtype) for tensor, _ in originals.values()})) or "these arguments"
    if _thread.strict or is_on("HWSEL_WGPU_STRICT"):
        raise NoKernelError(
            f"{name} has no wgpu kernel for {dtypes}, and HWSEL_WGPU_STRICT forbids running it on the CPU"
        )
    fallbacks.COUNTS[name] += 1
    if fallbacks.COUNTS[name] == 1:
        warnings.warn(f"{name} has no wgpu kernel for {dtypes}, so it runs on the CPU", HwselWarning, stacklevel=2)

    written: set[int] = set()
    given = dict(zip((a.name for a in declared), cpu_args, strict=False)) | cpu_kwargs
    for argument in declared:
        # Batch norm updates its running statistics without saying so in its schema.
        if (argument.alias_info and argument.alias_info.is_write) or argument.name.startswith("running_"):
            private.map_leaves(lambda value: written.add(id(value)), given.get(argument.name))
    written &= originals.keys()
    for key in written:
        _write(originals[key][1], originals[key][0])
    return private.map_leaves(back, results)


def runs_natively(function: Callable[[], Any]) -> bool:
    """Whether `function()` needs no CPU fallback, found by running it."""
    try:
        _thread.strict = True
        with torch.no_grad():
            function()
    except NoKernelError:
        return False
    finally:
        _thread.strict = False
    return True
