"""Python's side of csrc/dispatch.cpp, which makes a call without Python once Python has decided on its key.

A trip through Python costs as much as one of torch's ops. The library is built in the background once a call comes from
an NVIDIA GPU. Until then, or without a C++ compiler, every call goes through Python to the same plans.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from hwsel_kernels.runtime.plan import Pointer

from .. import _torch_private as private
from . import cache
from .build import Build
from .op import Op

if TYPE_CHECKING:
    from hwsel_kernels.runtime.executor import Executor

BACKEND = "CUDA"  # of our own ops' calls
# These three are as in csrc/decision.h.
_PYTHON, _TORCH, _PLAN, _NODE = range(4)
_NONE, _SLOT, _INT, _BOOL, _INTS, _BOOLS = range(6)
# In the order of c10::ScalarType, which torch's saved programs rely on.
_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8 quint8 qint32"
_DTYPES = [getattr(torch, name) for name in (*_NAMES.split(), "bfloat16")]

failure: str | None = None  # why it could not be built or loaded
_library: Any = None
_callbacks: list[Callable[[], None]] = []
_installed: list[int] = []


@functools.cache
def _build() -> Build:
    return Build("dispatch.cpp")


def load(waits: bool = False) -> None:
    """Start the build if need be, and use its result if that is there."""
    global _library, failure
    try:
        if _library or not (path := _build().result(waits)):
            return
        library = ctypes.PyDLL(str(path))
    except OSError as error:
        failure = str(error)
        return
    if _library:  # Another thread got here first.
        return
    library.take_key.restype = library.torchs_kernel.restype = library.install.restype = ctypes.c_void_p
    _library = library
    cache.when_cleared.append(library.clear)
    for callback in _callbacks:
        callback()


def load_for(tensor: torch.Tensor) -> None:
    if not (_library or failure) and tensor.is_cuda and torch.version.cuda and type(tensor) in private.PLAIN_TYPES:
        load()


def when_loaded(callback: Callable[[], None]) -> None:
    callback() if _library else _callbacks.append(callback)


def take_key() -> int | None:
    """The key that C++ did not find, if that is why this Python kernel was called. Ask first, before any other op."""
    return _library and _library.take_key()


def backward_name(op: type[Op]) -> str:
    return f"_{op.name.lstrip('_')}_node_backward"


def store(
    key: int, decision: "cache.Decision | Op", count: ctypes.c_int64 | None = None, is_lasting: bool = False
) -> bool:
    """Tell C++ what to do with such calls, each of which adds one to `count`. An `Op` asks for an autograd node.

    A reason `is_lasting` if it holds however torch's switches are set.

    It returns True if C++ will run our kernels for them. The caller then sends this call there too.
    """
    from hwsel_kernels.runtime import native

    entry: tuple[Any, ...] = (_PYTHON,)
    if isinstance(decision, str):
        entry = _TORCH, is_lasting
    elif isinstance(decision, Op):
        entry = _NODE, _node(decision)
    elif decision:
        executors = [decision, decision.lean] if decision.lean else [decision]
        if all(executor.packed() or not executor.plan.launches for executor in executors):
            _connect()
            entry = _PLAN, [_plan(executor) for executor in executors]
    counter = None if count is None else ctypes.byref(count)
    if _library.store(ctypes.c_void_p(key), native.pack(entry), counter) > cache.MOST:
        cache.clear()
        return False
    return entry[0] in (_PLAN, _NODE)


def _node(call: Op) -> tuple[Any, ...]:
    call = call.for_training()
    needs = frozenset(name for name, value in vars(call).items() if getattr(value, "requires_grad", False))
    saves = call.saves(needs)
    is_saved = [name in saves for name in (*vars(call), *range(call.result_count))]
    names = f"hwsel::{call.name}".encode(), f"hwsel::{backward_name(type(call))}".encode()
    return *names, is_saved, call.first_by_matmul or call.result_count


def _plan(executor: "Executor") -> tuple[Any, ...]:
    plan = executor.plan
    allocations = [
        (-1, _DTYPES.index(dtype), list(shape), list(strides)) if copy_of is None else (copy_of, 0, [], [])
        for shape, strides, dtype, copy_of in plan.allocations
    ]
    launches = memoryview(executor.packed() or b"").cast("q").tolist()
    aten_call = (
        (plan.aten_call.op.name().encode(), [*map(_tagged, plan.aten_call.args)]) if plan.aten_call else (b"", [])
    )
    outputs = [plan.outputs] if isinstance(plan.outputs, int) else [-1 if at is None else at for at in plan.outputs]
    index = -1 if plan.device.index is None else plan.device.index
    return index, plan.arguments, plan.nbytes, allocations, launches, aten_call, outputs


def _tagged(arg: Any) -> tuple[int, Any]:
    if isinstance(arg, list):
        return _BOOLS if isinstance(arg[0], bool) else _INTS, arg
    if isinstance(arg, int):
        return _BOOL if isinstance(arg, bool) else _INT, [arg]
    return (_SLOT, [arg.slot]) if isinstance(arg, Pointer) else (_NONE, [])


@functools.cache
def _connect() -> None:
    from hwsel_kernels.runtime import native

    _library.connect(private.current_stream_in_c(), ctypes.c_void_p(native.launcher().play_address()))


def serve(name: str, owner: type, autocasts: bool) -> None:
    """Put C++ before the Python kernels of one of our own ops, for good. The id of its class starts its keys."""
    _library.serve(f"hwsel::{name}".encode(), BACKEND.encode(), ctypes.c_int64(id(owner)), ctypes.c_bool(autocasts))


@contextlib.contextmanager
def before(overload: str, dispatch_key: str, owner: type) -> Iterator[None]:
    """Put C++ before the Python kernel that this block registers for one of ATen's ops."""
    if not _library:
        yield
        return
    op = [text.encode() for text in (*f"aten::{overload}".partition(".")[::2], dispatch_key)]
    torchs = ctypes.c_void_p(_library.torchs_kernel(*op))
    yield
    _installed.append(_library.install(*op, ctypes.c_int64(id(owner)), torchs))


def uninstall() -> None:
    """From ATen's ops."""
    while _installed:
        _library.uninstall(ctypes.c_void_p(_installed.pop()))
