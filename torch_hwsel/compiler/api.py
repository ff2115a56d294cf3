"""`hw.compile`, and the objects that stand between a script and its model."""

import functools
import pkgutil
import types
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _torch_private as private
from .routing import Router

Model = TypeVar("Model", bound=Callable[..., Any])
_WRAPPERS = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)


class _ModuleCall:
    """A module holds this, and is called through it. A copy or a pickle of the module gets None in its place."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)  # A cycle would keep a deleted model's memory until the collector ran.
        self.router = Router(type(module).__name__, private.call_module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return private.call_module(self._module(), *args, **kwargs)
        return self.router.call(self._module(), args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict.get, ({}, None)  # So the pickle names nothing of ours.


def _call_function(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class _FunctionCall:
    """It binds, copies and pickles as the function would."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.router: Router | None = Router(getattr(function, "__name__", type(function).__name__), _call_function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self.router:
            return self.__wrapped__(*args, **kwargs)
        return self.router.call(self.__wrapped__, args, kwargs)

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


def _restore(module: torch.nn.Module) -> None:
    if isinstance(vars(module).get(private.CALL_ATTRIBUTE), _ModuleCall):
        del vars(module)[private.CALL_ATTRIBUTE]


@functools.cache
def _keep_replicas_eager() -> None:
    """Each would otherwise call the module that it was copied from."""
    private.after_replicating(_restore)


def compile(model: Model, enabled: bool = True) -> Model:
    """Run a model or a function by the fastest route that gives what eager mode would.

    A module is changed in place, and returned: its class, its keys and its pickles stay its own. A function is
    wrapped, so this is also a decorator. Calls start eagerly, and a kind of call that keeps coming is compiled.
    `enabled=False` goes back to eager, and `acceleration()` reports each route.

    >>> model = compile(torch.nn.Linear(4, 2))
    >>> type(model).__name__, model(torch.ones(4)).shape
    ('Linear', torch.Size([2]))
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"compile takes True or False for enabled, not {enabled!r:.40}")
    if isinstance(model, type) or not callable(model):
        found = f"the class {model.__name__}" if isinstance(model, type) else f"a {type(model).__name__}"
        raise TypeError(f"compile takes a torch.nn.Module or a function, not {found}")
    result: Any = model
    if isinstance(model, _WRAPPERS):
        compile(model.module, enabled)
    elif isinstance(model, torch.nn.Module):
        if not enabled:
            _restore(model)
        elif not isinstance(vars(model).get(private.CALL_ATTRIBUTE), _ModuleCall):
            _keep_replicas_eager()
            vars(model)[private.CALL_ATTRIBUTE] = _ModuleCall(model)
    elif isinstance(model, _FunctionCall):
        if not enabled:
            model.router, result = None, model.__wrapped__
        elif not model.router:
            result = _FunctionCall(model.__wrapped__)
    elif enabled:
        result = _FunctionCall(model)
    return result
