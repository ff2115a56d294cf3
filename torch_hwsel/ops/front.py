"""Keep Python out of calls whose layout it has seen before: each trip there costs as much as one of torch's ops.

front.cpp is built in the background once a call comes from an NVIDIA GPU, and kept in the cache directory. Until
then, or without a C++ compiler, every call goes through Python to the same kernels.
"""

import collections
import contextlib
import ctypes
import functools
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch_private as private
from .build import Build

when_loaded: list[Callable[[], None]] = []
failure: str | None = None  # why it could not be built or loaded
_library: Any = None
_installed: list[int] = []
# For each op, the calls left to torch by reason, and under None those taken.
_repeats: dict[str, dict[str | None, ctypes.c_int64]] = collections.defaultdict(dict)


@functools.cache
def _build() -> Build:
    return Build("front.cpp")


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
    library.torchs_kernel.restype = library.install.restype = ctypes.c_void_p
    library.is_asking.restype = ctypes.c_bool
    _library = library
    for callback in when_loaded:
        callback()


def _serves(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda and torch.version.cuda) and type(tensor) in private.PLAIN_TYPES


def asks(tensor: torch.Tensor) -> bool:
    """Whether the front waits to hear what becomes of this thread's call, whose first argument is `tensor`."""
    if _library:
        return bool(_library.is_asking())
    if not failure and _serves(tensor):
        load()
    return False


def answer(op: str, take: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`take` the call, and tell the front how to repeat that. Text for a result is the reason to leave it to torch."""
    from hwsel_kernels.runtime import tape

    with tape.recorded() as recording:
        result = take()
    reason, words = result if type(result) is str else None, b""
    if recording.is_spoilt:
        reason = None
    elif reason is None:
        arguments = [*args, *map(kwargs.get, private.argument_names(op)[len(args) :])]
        words = recording.packed(arguments, result if isinstance(result, tuple) else [result]) or b""
    if words:
        _connect()
    _remember(op if reason or words else None, reason, words, recording.room)
    return result


def answer_with_node(op: str, saves: int) -> None:
    """Tell the front to give such calls of a layer an autograd node of its own. `saves` is as in front.cpp."""
    _remember(op, None, struct.pack("q", saves))


def decline() -> None:
    """Tell the front that only Python can run such calls."""
    _remember(None, None, b"")


def _remember(op: str | None, reason: str | None, words: bytes, room: tuple[int, int, bool] = (0, 0, False)) -> None:
    count = op and ctypes.byref(_repeats[op.partition(".")[0]].setdefault(reason, ctypes.c_int64()))
    _library.remember(count, words, ctypes.c_size_t(len(words) // 8), *map(ctypes.c_int64, room))


@functools.cache
def _connect() -> None:
    from hwsel_kernels.runtime import native

    _library.connect(private.current_stream_in_c(), ctypes.c_void_p(native.module().player()))


def repeats(op: str) -> collections.Counter[str | None]:
    """`op` has its namespace, as in aten::mm."""
    return collections.Counter({reason: count.value for reason, count in _repeats[op].copy().items()})


@contextlib.contextmanager
def before(overload: str, backend: str, name: str | None) -> Iterator[None]:
    """Stand before the Python kernel that this block registers for one of ATen's ops, if it has a `name`."""
    if not (_library and name):
        yield
        return
    op = [text.encode() for text in (*f"aten::{overload}".partition(".")[::2], backend)]
    torchs = ctypes.c_void_p(_library.torchs_kernel(*op))
    yield
    _installed.append(_library.install(*op, name.encode(), torchs))


def uninstall() -> None:
    """From ATen's ops."""
    while _installed:
        _library.uninstall(ctypes.c_void_p(_installed.pop()))


def serve(name: str, backend: str, autocasts: bool) -> None:
    """Stand before one of our own ops, for good."""
    _library.serve(f"hwsel::{name}".encode(), backend.encode(), ctypes.c_bool(autocasts))
