"""Record what a plan allocates and launches, so that it can be repeated without Python. It needs no Triton.

A tape is 64-bit words. Tensors are numbered: the call's arguments, then those allocated. It has four lists, each
after its length:

- allocations: the type, the rank, the sizes and the strides;
- results: a tensor's number, or -1 for none;
- scalars: which word of the launches takes a float argument's value, and that argument's number;
- launches, after their length in words too: the kernel, its programs, and three more lists. The first has a slot
  for each parameter. The second says which slots hold the numbers of tensors, and the third which are descriptors,
  each with its map.

A tape serves every value of a float argument, other than 0, 1 and negative ones. So a plan must hand floats to its
launches as they are, or `spoil` the tape.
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
        self.room = (0, 0, False)  # see `depends_on_room`

    def packed(self, arguments: Sequence[Any], results: Sequence[torch.Tensor | None]) -> bytes | None:
        """None if the plan used a tensor from elsewhere, such as a copy, or if arguments share an address."""
        allocated = [*self.tensors, *(t for t in results if t is not None and not t.numel())]
        tensors = {at: t for at, t in enumerate([*arguments, *allocated]) if isinstance(t, torch.Tensor)}
        numbers = {t.data_ptr() or -id(t): at for at, t in tensors.items()}
        if len(numbers) < len(tensors) or self.is_spoilt:
            return None
        try:
            returned = [-1 if t is None else numbers[t.data_ptr() or -id(t)] for t in results]
            launches, scalars = _words(len(self.launches)), []
            for recipe, programs, args in self.launches:
                launch, floats = _launch(recipe, programs, args, numbers)
                for word, value in floats:
                    scalars += [
                        _words(len(launches) // 8 + word, at) for at, arg in enumerate(arguments) if arg is value
                    ]
                launches += launch
        except LookupError:
            return None
        for at, result in zip(returned, results, strict=True):
            if result is not None and at >= len(arguments):  # it may be a reshaped view of the allocation
                allocated[at - len(arguments)] = result
            elif result is not None and result is not arguments[at]:
                return None
        allocations = [_words(_TYPES.index(t.dtype), t.dim(), *t.shape, *t.stride()) for t in allocated]
        results_words = _words(len(returned), *returned)
        return _listed(allocations) + results_words + _listed(scalars) + _words(len(launches) // 8) + launches


def _launch(
    recipe: "Recipe | None", programs: int, args: tuple[Any, ...], numbers: dict[int, int]
) -> tuple[bytes, list[tuple[int, float]]]:
    """Its words, and where each float is among them."""
    from . import native

    if recipe is None:
        raise LookupError
    slots, pointers, maps = [], [], []  # type: list[bytes], list[bytes], list[bytes]
    floats, start = [], len(recipe.kernel) // 8 + 2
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
            if kind == "f":
                floats.append((start + len(slots), value))
            slots.append(native.slot(kind, value))
    parameters = _words(len(slots) + len(recipe.fixed) // 8) + b"".join(slots) + recipe.fixed
    return recipe.kernel + _words(programs) + parameters + _listed(pointers) + _listed(maps), floats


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


def depends_on_room(workspace: int, result: int, is_lean: bool) -> None:
    """For a call with two plans: one for when these bytes are to spare, and a lean one. This run is one of them."""
    if tape := RECORDING.get(threading.get_ident()):
        tape.room = workspace, result, is_lean


def spoil() -> None:
    """For a call that does more than allocate and launch, or depends on more than its arguments. The recording ends."""
    if tape := RECORDING.pop(threading.get_ident(), None):
        tape.is_spoilt = True
        tape.launches.clear()
        tape.tensors.clear()
