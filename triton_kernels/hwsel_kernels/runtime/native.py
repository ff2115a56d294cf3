"""Launch on NVIDIA cards through launcher.c. Triton's own costs more a call, and is built for each kernel."""

import functools
import struct
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Any

from . import _private

# Takes the number of programs and the leading arguments. It returns False if it is not for such pointers.
Entry = Callable[[int, tuple[Any, ...]], bool]

_MOST_PARAMETERS, _MOST_MAPS, _MOST_RANK = 256, 8, 5  # as in launcher.c
_KINDS = {"*": "p", "i": "i", "u": "i", "f": "f", "t": "d", "c": "n"}  # by the first letter of Triton's type
_SCRATCH = bytes(16)  # every kernel ends with two pointers to scratch memory, which ours do not use


@functools.cache
def module() -> Any:
    return _private.build_module((resources.files(__package__) / "launcher.c").read_text("utf-8"), "hwsel_launcher")


def _leaves(values: Any) -> Iterator[Any]:
    for value in values:
        yield from _leaves(value) if isinstance(value, tuple) else (value,)


@functools.cache
def _loaded(compiled: Any, index: int) -> tuple[bytes, str, bytes] | None:
    """launcher.c's `Kernel`, a letter for each argument, and a `Map` for each descriptor."""
    binary = _private.plain_cubin(compiled)
    if binary is None:
        return None
    kinds = "".join(_KINDS[name[0]] for name in _leaves(binary.types))
    if len(binary.maps) > _MOST_MAPS or len(kinds) + 2 * _MOST_RANK * len(binary.maps) + 2 > _MOST_PARAMETERS:
        return None
    maps = [
        struct.pack(f"{4 + len(m.block)}I", m.type, m.itemsize, m.swizzle, len(m.block), *m.block[::-1])
        + bytes(4 * (_MOST_RANK - len(m.block)))
        for m in binary.maps
    ]
    function = module().load(index, binary.code, binary.name, binary.shared)
    return struct.pack("QII", function, binary.threads, binary.shared), kinds, b"".join(maps)


def entry(
    compiled: Any, index: int, stream: Callable[[int], int], fixed: tuple[Any, ...], aligned: bool
) -> Entry | None:
    """`aligned` says that it was compiled for pointers that all are. None if it needs Triton's own launcher."""
    loaded = _loaded(compiled, index)
    if loaded is None:
        return None
    (kernel, kinds, maps), values = loaded, list(_leaves(fixed))
    leading = len(kinds) - len(values)
    slots = [
        struct.pack("f4x" if kind == "f" else "q", value)
        for kind, value in zip(kinds[leading:], values, strict=True)
        if kind != "n"
    ]
    recipe = kernel, kinds[:leading].encode(), maps, b"".join(slots) + _SCRATCH
    return functools.partial(module().launch, *recipe, aligned, index, stream)
