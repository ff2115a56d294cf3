"""What a compiled frame has built in, and Dynamo may have no guard for: methods, functions' code, and missing names.

A notebook's autoreload replaces a method's code, and libraries patch `forward` on a class.
"""

import builtins
import collections
import contextlib
import operator
import os
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ... import _torch_private as private
from .. import sources
from ..reasons import Cause, Unsupported


def check_lookups(missed: Iterable[tuple[types.CodeType, int]]) -> None:
    """Nothing guards that a key or an attribute stays missing. Libraries and wrappers probe for many that do."""
    for code, line in missed:
        if sources.is_script(code.co_filename) and not code.co_name.startswith("__getattr"):
            detail = "it catches a failed lookup, where `in`, `get` or `hasattr` could be compiled"
            raise Unsupported(Cause.GRAPH_BREAK, detail, f"{code.co_filename}:{line}")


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
        return now == values and (
            not variables or all(os.environ.get(name) == value for name, value in variables.items())
        )

    return holds


def _is_scripts(owner: Any) -> bool:
    """Of a class, a function or a module."""
    module = owner if isinstance(owner, types.ModuleType) else sys.modules.get(getattr(owner, "__module__", None) or "")
    if module and module.__name__ in sys.builtin_module_names:
        return False
    return sources.is_script(getattr(module, "__dict__", {}).get("__file__") or "")


def _state(value: types.FunctionType | collections.OrderedDict[Any, Any]) -> int:
    """A function's definition, or an OrderedDict's order."""
    if isinstance(value, types.FunctionType):
        return hash((id(value.__code__), id(value.__defaults__), id(value.__kwdefaults__)))
    return hash((*value,))


class Reads:
    """The classes, functions and modules that the script's code has read in a trace, and the names that it uses."""

    def __init__(self) -> None:
        self._codes: set[types.CodeType] = set()
        self._names: set[str] = set()
        self._globals: dict[int, dict[str, Any]] = {}
        self._owners: dict[int, Any] = {}
        self._ordered: dict[int, Any] = {}
        self.conditions: list[Callable[[], bool]] = []  # any others

    def note_code(self, code: types.CodeType, globals_: dict[str, Any]) -> None:
        if code not in self._codes:
            self._codes.add(code)
            self._names.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
            self._globals[id(globals_)] = globals_

    def note_value(self, value: Any) -> None:
        if type(value) is str:
            self._names.add(value)
        elif type(value) is collections.OrderedDict and len(value) > 1:
            self._ordered[id(value)] = value
        elif issubclass(type(value), types.ModuleType | types.FunctionType):
            self._owners[id(value)] = value
        else:
            self._owners.update(
                (id(base), base) for base in (value if issubclass(type(value), type) else type(value)).__mro__
            )

    def guard(self) -> Callable[[], bool]:
        """It says whether those names are still missing where they were, and each function and order is the same."""
        owners = [*filter(_is_scripts, self._owners.values())]
        missing = [(weakref.ref(owner), self._names - vars(owner).keys()) for owner in owners]
        builtin = self._names & vars(builtins).keys()
        unshadowed = [(space.keys(), names) for space in self._globals.values() if (names := builtin - space.keys())]
        functions = [each for each in owners if type(each) is types.FunctionType]
        states = [(weakref.ref(each), _state(each)) for each in (*functions, *self._ordered.values())]

        conditions = self.conditions

        def holds() -> bool:
            """What has died was made for one call, and Dynamo's guards cover the one in its place."""
            return (
                all((owner := each()) is None or vars(owner).keys().isdisjoint(names) for each, names in missing)
                and all(keys.isdisjoint(names) for keys, names in unshadowed)
                and all((value := each()) is None or _state(value) == was for each, was in states)
                and all(each() for each in conditions)
            )

        return holds if missing or unshadowed or states or conditions else lambda: True
