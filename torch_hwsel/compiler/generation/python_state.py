"""What a graph of eager kernels takes for granted: that the Python which launched them would do the same again.

That is assumed only of a few libraries' code, and only while the model's attributes and those functions stay the same.
"""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ... import _torch_private as private
from ..reasons import Cause, Unsupported
from ..state import collector
from ..state.modes import Modes
from ..state.random_state import RandomState

_PACKAGES = {"torch", "transformers", "peft", "accelerate"}  # Their objects' attributes are followed.
_TRUSTED = {*_PACKAGES, *sys.stdlib_module_names, "torch_hwsel", "kernels", "huggingface_hub", "trl"}
# What these call is not the model's code: an op's kernels, a module that is imported, or whatever prints a warning.
_OPAQUE = (
    *(f"torch_hwsel.{name}." for name in ("_dispatch", "overrides", "wgpu")),
    "importlib.",
    "logging.",
    "warnings.",
)
_VALUES = {bool, int, float, str, type(None), torch.dtype, torch.device}
_CONTAINERS = dict, list, tuple, set, frozenset
_HOOK_HOLDERS = {collections.OrderedDict, dict, set}
_DEEPEST = 6  # levels of containers and objects below a module


def _package(class_: type) -> str:
    return class_.__module__.partition(".")[0]


def is_trusted(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _TRUSTED or package.startswith("namedtuple_")


def is_plain_callback(callback: Any) -> bool:
    """Whether a logits processor or a stopping criterion runs no code of the script's, and no model."""
    return _package(type(callback)) in _PACKAGES and not any(map(callable, vars(callback).values()))


class Fingerprint(NamedTuple):
    """It keeps none of the objects alive."""

    values: Hashable  # with weights' addresses and functions' code
    # Tensors that are plain attributes, by their module's id and their name. A prompt may leave one that no step reads.
    loose: dict[tuple[int, str], Hashable]


def fingerprint(*roots: Any) -> Fingerprint:
    found: list[Any] = []
    loose: dict[tuple[int, str], Hashable] = {}
    seen: set[int] = set()

    def walk(values: Any, depth: int) -> None:
        for value in values:
            if (class_ := type(value)) in _VALUES:
                found.append(value)
            elif class_ in _HOOK_HOLDERS and not value:  # Most of a module's attributes are, so they come early.
                found.append(0)
            elif issubclass(class_, _CONTAINERS):
                found.append(len(value))
                if value and depth < _DEEPEST:
                    walk((*value, *value.values()) if isinstance(value, dict) else value, depth + 1)
            elif issubclass(class_, torch.nn.Module):
                found.extend((id(value), class_))
                if id(value) not in seen:
                    seen.add(id(value))
                    attributes: Any = vars(value).values()
                    if torch.Tensor in map(type, attributes):
                        loose.update({(id(value), name): _describe(t) for name, t in _loose_tensors(value)})
                        attributes = ["loose" if type(each) is torch.Tensor else each for each in attributes]
                    walk(attributes, 0)
            elif issubclass(class_, torch.Tensor):
                found.extend(_describe(value))
            elif class_ is types.FunctionType or class_ is types.MethodType:
                found.append(getattr(value, "__code__", None))
            elif class_ is functools.partial and depth < _DEEPEST:
                walk((value.func, value.args, value.keywords), depth + 1)
            elif class_ is RemovableHandle:  # No pass reads it, and its hook is found in the module.
                continue
            elif _package(class_) in _PACKAGES and hasattr(value, "__dict__") and id(value) not in seen:
                seen.add(id(value))
                walk([vars(value)], depth)
            else:
                found.append(id(value))

    walk(roots, 0)
    walk = None  # type: ignore[assignment]  # It refers to itself, and the cycle would keep the list.
    return Fingerprint(tuple(found), loose)


def of_model(model: torch.nn.Module) -> Fingerprint:
    modes = str(Modes.current()), private.precision_switches(), torch.is_inference_mode_enabled()
    return fingerprint(model, modes, dict(ALL_ATTENTION_FUNCTIONS))


def _loose_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(name, value) for name, value in vars(module).items() if type(value) is torch.Tensor]


def _describe(tensor: torch.Tensor) -> tuple[Any, ...]:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        return (id(tensor),)
    if not tensor.dim() and tensor.is_cpu:  # A kernel on another device gets its value as a constant.
        return tensor.data_ptr(), str(tensor.item())
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        self.ids: set[int] = set()  # of the tensors that torch's functions are given

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, private.leaves((args, kwargs))))
        return function(*args, **kwargs or {})


class Calls:
    """The Python functions that ran in one pass, and the tensors that they read."""

    def __init__(self) -> None:
        self._globals: dict[types.CodeType, dict[str, Any]] = {}
        self._read: list[tuple[Mapping[str, Any], str, Any]] = []
        self._loose: dict[tuple[int, str], Hashable] = {}
        self.unread: set[str] = set()  # the arguments whose tensors they did not look at

    @contextlib.contextmanager
    def noting(self, model: Any, before: Fingerprint, arguments: Mapping[str, Any]) -> Iterator[None]:
        """No profiler may be running, since Python has room for only one."""
        found, opaque, reads = self._globals, None, _Reads()
        self._before = before, RandomState([model.device]).fingerprint()

        def on_event(frame: types.FrameType, event: str, argument: Any) -> None:
            nonlocal opaque
            if event == "return" and frame is opaque:
                opaque = None
            elif event == "call" and not opaque:
                if f"{frame.f_globals.get('__name__')}.".startswith(_OPAQUE):
                    opaque = frame
                else:
                    found[frame.f_code] = frame.f_globals

        # A finalizer is no part of the step.
        with collector.paused(), reads:
            try:
                sys.setprofile(on_event)
                yield
            finally:
                sys.setprofile(None)
        self.unread = {name for name, value in arguments.items() if id(value) not in reads.ids}
        unread = {(id(m), name) for m in model.modules() for name, t in _loose_tensors(m) if id(t) not in reads.ids}
        self._loose = {key: value for key, value in before.loose.items() if key not in unread}
        for code, space in found.items():
            self._note_functions(space, code.co_names, set())
        methods = {"__call__", "forward", *(code.co_name for code in found)} - {"__init__"}
        for class_ in {base for module in model.modules() for base in type(module).__mro__}:
            known = [name for name in methods if hasattr(class_, name)]
            self._read += [(vars(class_), name, vars(class_).get(name)) for name in known]

    def _note_functions(self, space: dict[str, Any], names: tuple[str, ...], seen: set[int]) -> None:
        seen.add(id(space))
        for name in names:
            if callable(value := space.get(name)):
                self._read.append((space, name, value))
            elif isinstance(value, types.ModuleType) and id(vars(value)) not in seen:
                self._note_functions(vars(value), names, seen)

    def has(self, *names: str) -> bool:
        return any(code.co_name in names for code in self._globals)

    def demand_replayable(self, model: Any, subject: str) -> None:
        """Right after the pass, which `subject` names."""
        for code, space in self._globals.items():
            if not is_trusted(space.get("__name__", "")):
                detail = f"{subject} runs `{code.co_qualname}`, which a graph would bypass"
                raise Unsupported(Cause.OWN_LOOP, detail, f"{code.co_filename}:{code.co_firstlineno}")
        python, drawn = self._before
        if RandomState([model.device]).fingerprint() != drawn:
            raise Unsupported(Cause.OWN_LOOP, "it draws random numbers, as dropout does in training mode")
        if of_model(model) != python:
            raise Unsupported(Cause.OWN_LOOP, f"{subject} changes the model's attributes")

    def are_unchanged(self, now: Fingerprint) -> bool:
        """Whether their names, in modules and in the model's classes, still stand for the same things."""
        return self._loose.items() <= now.loose.items() and all(
            space.get(name) is value for space, name, value in self._read
        )
