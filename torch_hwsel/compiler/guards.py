"""What a compiled frame has built in, and Dynamo may have no guard for: its classes' methods, and unset variables.

A notebook's autoreload replaces a method's code, and libraries patch `forward` on a class.
"""

import collections
import contextlib
import operator
import os
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .. import _torch_private as private
from .runs import LIBRARIES, Refusal


def _check_lookups(missed: Iterable[tuple[types.CodeType, int]]) -> None:
    """Nothing guards that a key or an attribute stays missing. Libraries and wrappers probe for many that do."""
    for code, line in missed:
        if not code.co_filename.startswith(LIBRARIES) and not code.co_name.startswith("__getattr"):
            raise Refusal(f"it catches a failed lookup ({code.co_filename}:{line}). Use `in`, `get` or `hasattr`")


def _paths(class_: type, codes: set[types.CodeType]) -> Iterator[tuple[type, str]]:
    """Where attribute lookups find those methods' code: from the class, and from the base that `super()` reaches."""
    for base in class_.__mro__:
        for name, value in vars(base).items():
            path = f"{name}.fget.__code__" if type(value) is property else f"{name}.__code__"
            if type(value) in (types.FunctionType, classmethod, property) and _read(base, path) in codes:
                yield from ((owner, path) for owner in (class_, base) if _read(owner, path))


def _read(owner: type, path: str) -> Any:
    with contextlib.suppress(AttributeError):
        return operator.attrgetter(path)(owner)


def for_calls(calls: Iterable[private.InlinedCall], tensor_methods: Iterable[str]) -> Callable[[], bool]:
    """It says whether all that they rest on is still as it is now."""
    codes: dict[type, set[types.CodeType]] = collections.defaultdict(set)
    variables: dict[str, str | None] = {}
    for code, (receiver, argument) in calls:
        if receiver is os.environ and isinstance(argument, str):
            variables[argument] = os.environ.get(argument)
        elif receiver is not None:
            codes[receiver if isinstance(receiver, type) else type(receiver)].add(code)
    paths: dict[type, set[str]] = collections.defaultdict(set)
    paths[torch.Tensor] = {name for name in tensor_methods if hasattr(torch.Tensor, name)}
    for class_, inlined in codes.items():
        for owner, path in _paths(class_, inlined):
            paths[owner].add(path)
    # Dynamo keeps a guard for as long as the function lives, and a local class may hold a model.
    readers = [(operator.attrgetter(*found), weakref.ref(class_)) for class_, found in paths.items() if found]
    values = [read(class_()) for read, class_ in readers]

    def holds() -> bool:
        try:
            now: list[Any] = [read(class_()) for read, class_ in readers]
        except AttributeError:
            return False
        return now == values and all(os.environ.get(name) == value for name, value in variables.items())

    return holds


def guarded(convert: Callable[[], Any]) -> Any:
    """`convert()`, which has Dynamo compile a frame, with our guard added."""
    calls: list[private.InlinedCall] = []
    tensor_methods: set[str] = set()
    missed: list[tuple[types.CodeType, int]] = []
    with private.noting_calls(calls, tensor_methods), private.noting_missed_lookups(missed):
        converted = convert()
    _check_lookups(missed)
    private.add_guard(converted, for_calls(calls, tensor_methods))
    return converted
