"""PrivateUse1, torch's one slot for an outside backend, as the wgpu bridge fills it from Python."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from . import patching
from .dispatcher import ALWAYS_ON, plain_keys
from .transforms import forward_ad_active

_c: Any = torch._C
OpOverload = Any

_EXTERNAL_DEVICE = 12  # DLPack's kDLExtDev, which torch reads as the outside backend
_DLPACK_CODES = {torch.bool: 6, torch.bfloat16: 4, torch.uint8: 1}
# DLPack's DLManagedTensor after its first field, the address. The shape and the strides follow it.
_FIELDS, _RECORD_BYTES = struct.Struct("iiiBBHPPQPP"), 64
_AUTOCAST = _c.DispatchKeySet(_c.DispatchKey.AutocastPrivateUse1)
_CPU = _c.DispatchKeySet(_c.DispatchKey.CPU)
_PLAIN_KEYS = plain_keys("PrivateUse1")
is_deterministic: Callable[[], bool] = _c._get_deterministic_algorithms  # torch's public name costs a call more.


def keep_for_good(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


# One record serves every tensor, and lasts for good: torch looks for its deleter as each one dies.
_lock = threading.RLock()
_record = (ctypes.c_uint64 * (_RECORD_BYTES // 8 + 2 * 64))()
_record_at, _record_tail = ctypes.addressof(_record), memoryview(_record).cast("B")[8:]
keep_for_good(_record)
# Declaring its arguments' types would have ctypes convert them at each call.
_capsule = functools.partial(ctypes.pythonapi["PyCapsule_New"], ctypes.byref(_record), b"dltensor", None)
_capsule.func.restype = ctypes.py_object  # type: ignore[attr-defined]


class Description(NamedTuple):
    fields: bytes
    seen_as: torch.dtype | None  # for a dtype that DLPack lacks


def describe(index: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Description:
    plain = dtype in _DLPACK_CODES or (dtype.is_signed and (dtype.itemsize > 1 or dtype == torch.int8))
    code = _DLPACK_CODES.get(dtype, 5 if dtype.is_complex else 2 if dtype.is_floating_point else 0) if plain else 0
    rank, sizes = len(shape), _record_at + _RECORD_BYTES
    fields = _FIELDS.pack(_EXTERNAL_DEVICE, index, rank, code, 8 * dtype.itemsize, 1, sizes, sizes + 8 * rank, 0, 0, 0)
    return Description(fields + struct.pack(f"{2 * rank}q", *shape, *strides), None if plain else dtype)


def tensor_at(address: int, description: Description) -> torch.Tensor:
    """A plain tensor on wgpu. Its address is a label, which nothing may read through."""
    # The engine has a thread for device 0 alone, and for none if a backward ran before registration.
    # On the calling thread it needs neither. The switch is per thread, so each one sets it here.
    _c._set_multithreading_enabled(False)
    fields, seen_as = description
    with _lock:
        while True:
            _record[0], _record_tail[: len(fields)] = address, fields
            tensor: torch.Tensor = _c._from_dlpack(_capsule())
            is_intact, _record[0] = _record[0] == address, 0  # A signal handler may have made a tensor in between.
            if is_intact:
                break
    return tensor.view(seen_as) if seen_as else tensor


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    guard: contextlib.AbstractContextManager[Any] = _c._ExcludeDispatchKeyGuard(_AUTOCAST)
    return guard


@contextlib.contextmanager
def below_autograd() -> Iterator[None]:
    """As compiled code runs: autograd sees no op, no view and no change in place, and nothing is autocast."""
    with _c._AutoDispatchBelowADInplaceOrView(), _c._DisableAutocast():
        yield


def by_the_cpus_kernel(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For an op whose CPU kernel only calls other ops."""
    return op.redispatch(_CPU, *args, **kwargs)


def composed(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """By torch's own composition of other ops, which autograd follows."""
    return op._op_dk(_c.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def is_plain(*tensors: torch.Tensor) -> bool:
    """Whether these are ordinary tensors on wgpu, with no mode, tracer or transform that must see what runs on them."""
    if forward_ad_active() or _c._dispatch_tls_local_include_set().raw_repr() & ~ALWAYS_ON:
        return False
    for tensor in tensors:
        if _c._dispatch_keys(tensor).raw_repr() & ~_PLAIN_KEYS:
            return False
    return True


def answer_for_accelerator(**functions: Callable[..., Any]) -> None:
    """torch.accelerator asks a C++ allocator and a C++ stream, which a Python backend lacks."""
    for name, function in functions.items():
        setattr(_c, f"_accelerator_{name}", function)


def around_inductor(make: Callable[[Any], Any]) -> None:
    """Replace what `torch.compile` calls, by default, with each graph and its inputs."""
    patching.replace("torch:_TorchCompileInductorWrapper.__call__", make)


def slot_owner() -> str | None:
    name: str = _c._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def claim_slot(module: object, answering: Callable[[Any], property], around_backward: Callable[[Any], Any]) -> None:
    """`answering(value)` makes a method that returns the value."""
    from torch.utils import backend_registration

    class Guard(_c._acc.DeviceGuard):
        type_ = answering(_c._autograd.DeviceType.PrivateUse1)

    class Hooks(_c._acc.PrivateUse1Hooks):  # An interrupt while torch asks these would leak the caller's frames.
        is_available = is_built = has_primary_context = answering(True)

    backend_registration._setup_privateuseone_for_python_backend("wgpu", module, Hooks(), Guard())
    patching.replace("torch.autograd:_engine_run_backward", around_backward)


def before_printing(convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Pass every tensor through `convert` before torch formats its values."""
    patching.replace("torch._tensor_str:_tensor_str", lambda show: lambda tensor, indent: show(convert(tensor), indent))


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    import torch._decomp

    return dict(torch._decomp.decomposition_table)


def wait_for(work: Any) -> None:
    """A collective's, as its op returns it."""
    _c._distributed_c10d.Work.unbox(work).wait()


def finished_work(tensors: list[torch.Tensor]) -> Any:
    (future := torch.futures.Future[Any]()).set_result(tensors)
    return _c._distributed_c10d._create_work_from_future(future).boxed()
