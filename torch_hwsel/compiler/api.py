"""`hw.compile`, and the objects that stand between a script and its model."""

import copy
import functools
import gc
import inspect
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import wrapt

from .._switches import is_on
from . import entries, reasons
from .routing.dispatcher import Dispatcher

Model = TypeVar("Model")
_DEEPEST = 3  # levels of containers and objects in which an object may hold its modules
WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


def _call_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _FunctionCall:
    """It binds, copies and pickles as the function would."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=functools.WRAPPER_UPDATES if _is_function(function) else ())
        name = getattr(function, "__name__", type(function).__name__)
        self.dispatcher: Dispatcher | None = Dispatcher(name, _call_function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.dispatcher:
            return self.__wrapped__(*args, **kwargs)
        return entries.dispatch(self.dispatcher, self.__wrapped__, args, kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, types.FunctionType)
        return types.MethodType(self, instance) if binds else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        name: str = getattr(self, "__qualname__", "")
        try:
            is_decorator = pkgutil.resolve_name(f"{self.__module__}:{name}") is self
        except (ImportError, AttributeError, ValueError):
            is_decorator = False
        return name if is_decorator else (dict.get, ({}, None, self.__wrapped__))


class _ObjectCall(wrapt.ObjectProxy):
    """A callable object that holds no module. Its attributes and its class stay its own."""

    def __init__(self, wrapped: Any) -> None:
        super().__init__(wrapped)
        self._self_call = _FunctionCall(wrapped)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_call(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict.get, ({}, None, self.__wrapped__)

    def __copy__(self) -> Any:
        return copy.copy(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial) or hasattr(value, "__wrapped__")


def _modules_in(holder: Any, depth: int = 0) -> Iterator[torch.nn.Module]:
    """The outermost ones."""
    if isinstance(holder, torch.nn.Module):
        yield holder
    elif depth < _DEEPEST and not (isinstance(holder, type | types.ModuleType) or inspect.isroutine(holder)):
        if isinstance(holder, dict):
            values = [*holder.values()]
        else:
            values = [*holder] if isinstance(holder, list | tuple) else [*getattr(holder, "__dict__", {}).values()]
        for value in values:
            yield from _modules_in(value, depth + 1)


def compile(model: Model, enabled: bool = True) -> Model:
    """Run a model or a function by the fastest route that gives what eager mode would.

    A module is changed in place, and returned: its class, its keys and its pickles stay its own. `generate`, its other
    methods and its blocks gain too. A function is wrapped, so this is also a decorator. Any other object that holds
    modules, such as a pipeline, stays itself, and has those changed in place. Calls start eagerly, and a kind of call
    that keeps coming is compiled and checked.
    `enabled=False` goes back to eager, and `acceleration()` reports each route.

    >>> model = compile(torch.nn.Linear(4, 2))
    >>> type(model).__name__, model(torch.ones(4)).shape
    ('Linear', torch.Size([2]))
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"compile takes True or False for enabled, not {enabled!r:.40}")
    is_on(reasons.STRICT)  # A mistyped value raises now, and not at the first failure.
    held = [] if isinstance(model, _ObjectCall) or _is_function(model) else [*_modules_in(model)]
    if isinstance(model, type) or not (callable(model) or held):
        found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"compile takes a torch.nn.Module, an object that holds some, or a function, not {found}")
    result: Any = model
    if isinstance(model, WRAPPERS):
        compile(model.module, enabled)
    elif isinstance(model, torch.nn.Module):
        if enabled:
            entries.install(model)
        elif entries.call_of(model):
            entries.uninstall(model)
            gc.collect()  # The compiler's remains hold graphs' memory, and weak references that `swap_tensors` refuses.
    elif held:
        for module in held:
            compile(module, enabled)
    elif isinstance(model, _ObjectCall):
        call = compile(model._self_call, enabled)
        model._self_call, result = (call, model) if enabled else (model._self_call, call)
    elif isinstance(model, _FunctionCall):
        if not enabled:
            model.dispatcher, result = None, model.__wrapped__
        elif not model.dispatcher:
            result = _FunctionCall(model.__wrapped__)
    elif enabled:
        result = _FunctionCall(result) if _is_function(model) else _ObjectCall(model)
    return result
