"""Launch on NVIDIA cards through launcher.c. Triton's own costs more a call, and is built for each kernel."""

import functools
import struct
from collections.abc import Callable, Iterator
from importlib import resources
from typing import Any, NamedTuple

from . import _private

# Takes the number of programs and the leading arguments. It returns False if it is not for such pointers.
Entry = Callable[[int, tuple[Any, ...]], bool]

_MOST_PARAMETERS, _MOST_MAPS, _MOST_RANK = 256, 8, 5  # as in launcher.c
KERNEL = struct.Struct("QII")  # the function, its threads and its shared memory
MAP = struct.Struct("9I")  # the type, item size, swizzle, rank and block, last dimension first
_KINDS = {"*": "p", "i": "i", "u": "i", "f": "f", "t": "d", "c": "n"}  # by the first letter of Triton's type
_SCRATCH = bytes(16)  # every kernel ends with two pointers to scratch memory, which ours do not use


class Recipe(NamedTuple):
    kernel: bytes  # a `KERNEL`
    kinds: bytes  # a letter for each leading argument: a pointer, integer, float, descriptor or None
    maps: bytes  # a `MAP` for each descriptor
    fixed: bytes  # a `slot` for each other parameter


def slot(kind: str, number: float) -> bytes:
    return struct.pack("f4x" if kind == "f" else "q", number)


@functools.cache
def module() -> Any:
    return _private.build_module((resources.files(__package__) / "launcher.c").read_text("utf-8"), "hwsel_launcher")


def leaves(values: Any) -> Iterator[Any]:
    for value in values:
        yield from leaves(value) if isinstance(value, tuple) else (value,)


@functools.cache
def _loaded(compiled: Any, index: int) -> tuple[bytes, str, bytes] | None:
    binary = _private.plain_cubin(compiled)
    if binary is None:
        return None
    kinds = "".join(_KINDS[name[0]] for name in leaves(binary.types))
    if len(binary.maps) > _MOST_MAPS or len(kinds) + 2 * _MOST_RANK * len(binary.maps) + 2 > _MOST_PARAMETERS:
        return None
    maps = [MAP.pack(*m[:3], len(m.block), *m.block[::-1], *[0] * (_MOST_RANK - len(m.block))) for m in binary.maps]
    function = module().load(index, binary.code, binary.name, binary.shared)
    return KERNEL.pack(function, binary.threads, binary.shared), kinds, b"".join(maps)


def recipe(compiled: Any, index: int, fixed: tuple[Any, ...]) -> Recipe | None:
    """None if the kernel needs Triton's own launcher."""
    loaded = _loaded(compiled, index)
    if loaded is None:
        return None
    (kernel, kinds, maps), values = loaded, list(leaves(fixed))
    leading = len(kinds) - len(values)
    slots = [slot(kind, value) for kind, value in zip(kinds[leading:], values, strict=True) if kind != "n"]
    return Recipe(kernel, kinds[:leading].encode(), maps, b"".join(slots) + _SCRATCH)


def entry(recipe: Recipe, aligned: bool, index: int, stream: Callable[[int], int]) -> Entry:
    """`aligned` says that the kernel was compiled for pointers that all are."""
    return functools.partial(module().launch, *recipe, aligned, index, stream)
