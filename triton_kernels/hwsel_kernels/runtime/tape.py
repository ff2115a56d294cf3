"""Record what a plan allocates and launches, so that it can be repeated without Python. It needs no Triton.

A tape is 64-bit words. Tensors are numbered: the call's arguments, then those allocated. It has three lists, each
after its length:

- allocations: the type, the rank, the sizes and the strides;
- results: a tensor's number, or -1 for none;
- launches: the kernel, its programs, and three more lists. The first has a slot for each parameter. The second
  says which slots hold the numbers of tensors, and the third which are descriptors, each with its map.
"""

import contextlib
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from .native import Recipe

_TYPES = (torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64)

RECORDING: dict[int, "Tape"] = {}  # by thread


def _words(*numbers: int) -> bytes:
    return struct.pack(f"{len(numbers)}q", *numbers)


def _listed(items: Sequence[bytes]) -> bytes:
    return _words(len(items)) + b"".join(items)


class Tape:
    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []  # held, so that no two have one address
        self.launches: list[tuple[Recipe | None, int, tuple[Any, ...]]] = []
        self.is_spoilt = False

    def packed(self, arguments: Sequence[Any], results: Sequence[torch.Tensor | None]) -> bytes | None:
        """None if the plan used a tensor from elsewhere, such as a copy, or if arguments share an address."""
        allocated = [*self.tensors, *(t for t in results if t is not None and not t.numel())]
        tensors = {at: t for at, t in enumerate([*arguments, *allocated]) if isinstance(t, torch.Tensor)}
        numbers = {t.data_ptr() or -id(t): at for at, t in tensors.items()}
        if len(numbers) < len(tensors) or self.is_spoilt:
            return None
        try:
            returned = [-1 if t is None else numbers[t.data_ptr() or -id(t)] for t in results]
            launches = [_launch(recipe, programs, args, numbers) for recipe, programs, args in self.launches]
        except LookupError:
            return None
        for at, result in zip(returned, results, strict=True):
            if result is not None and at >= len(arguments):  # it may be a reshaped view of the allocation
                allocated[at - len(arguments)] = result
            elif result is not None and result is not arguments[at]:
                return None
        allocations = [_words(_TYPES.index(t.dtype), t.dim(), *t.shape, *t.stride()) for t in allocated]
        return _listed(allocations) + _words(len(returned), *returned) + _listed(launches)


def _launch(recipe: "Recipe | None", programs: int, args: tuple[Any, ...], numbers: dict[int, int]) -> bytes:
    from . import native

    if recipe is None:
        raise LookupError
    slots, pointers, maps = [], [], []  # type: list[bytes], list[bytes], list[bytes]
    for kind, value in zip(recipe.kinds.decode(), native.leaves(args), strict=True):
        if kind == "p":
            if value.data_ptr() & 15:  # it ran another kernel than the recipe's
                raise LookupError
            pointers.append(_words(len(slots)))
            slots.append(_words(numbers[value.data_ptr()]))
        elif kind == "d":
            maps.append(_words(len(slots)) + recipe.maps[len(maps) * native.MAP.size :][: native.MAP.size] + bytes(4))
            slots += map(_words, (numbers[value.base.data_ptr()], *value.shape, *value.strides))
        elif kind != "n":
            slots.append(native.slot(kind, value))
    parameters = _words(len(slots) + len(recipe.fixed) // 8) + b"".join(slots) + recipe.fixed
    return recipe.kernel + _words(programs) + parameters + _listed(pointers) + _listed(maps)


@contextlib.contextmanager
def recorded() -> Iterator[Tape]:
    """Of this thread. A recording inside another spoils the outer one."""
    spoil()
    RECORDING[threading.get_ident()] = tape = Tape()
    try:
        yield tape
    finally:
        RECORDING.pop(threading.get_ident(), None)


def add_tensor(tensor: torch.Tensor) -> None:
    if tape := RECORDING.get(threading.get_ident()):
        tape.tensors.append(tensor)


def add_launch(recipe: "Recipe | None", programs: int, args: tuple[Any, ...]) -> None:
    if tape := RECORDING.get(threading.get_ident()):
        tape.launches.append((recipe, programs, args))


def spoil() -> None:
    """For a plan that changes tensors by other means than its launches. The recording ends, and holds nothing."""
    if tape := RECORDING.pop(threading.get_ident(), None):
        tape.is_spoilt = True
        tape.launches.clear()
        tape.tensors.clear()
