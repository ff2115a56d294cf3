"""The ways into a compiled module: its own call, its blocks' calls, its other methods, and `generate`.

Only the outermost entry is dispatched. The report counts them all for the model.
"""

import dis
import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch_private as private
from . import active_call, reasons, report, sources
from .frontend import libraries
from .generation import hook
from .routing.dispatcher import Dispatcher, call_method
from .state.fallback import fallback_reason

_left_eager: "weakref.WeakKeyDictionary[torch.nn.Module, Dispatcher]" = weakref.WeakKeyDictionary()  # for the report


def dispatch(dispatcher: Dispatcher, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if active_call.current() or active_call.stays_eager():  # The Dynamo of a compiled call sees it as a part of that.
        return dispatcher.entry(model, *args, **kwargs)
    result = dispatcher.call(model, args, kwargs)
    if dispatcher.calls == report.MANY_CALLS:
        report.warn_if_nothing_is_compiled(dispatcher)
    return result


@private.skipped_by_dynamo
def is_outermost() -> bool:
    return not (active_call.is_dispatched() or private.dynamo_is_on())


class _Call:
    """A module holds this, and is called through it. A copy or a pickle of the module gets None in its place."""

    def __init__(self, module: torch.nn.Module, owner: Dispatcher, path: str) -> None:
        self._module = weakref.ref(module)  # A cycle would keep a deleted model's memory until the collector ran.
        self.owner, self.path = weakref.ref(owner), path  # the model's dispatcher, and the module's name in the model

    __call__: Callable[..., Any]

    def name_of(self, method: str) -> str:
        return f"{self.path}.{method}" if self.path else method

    def __reduce__(self) -> tuple[Any, ...]:
        return dict.get, ({}, None)  # So the pickle names nothing of ours.


class _ModelCall(_Call):
    def __init__(self, module: torch.nn.Module) -> None:
        self.dispatcher = Dispatcher(type(module).__name__, private.call_module)
        super().__init__(module, self.dispatcher, "")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return private.call_module(self._module(), *args, **kwargs)
        return dispatch(self.dispatcher, self._module(), args, kwargs)


class _BlockCall(_Call):
    """Of a module inside the model. A backward pass that recomputes a block is no entry, and has a fallback reason."""

    @private.skipped_by_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if torch.compiler.is_compiling() or not is_outermost() or fallback_reason() or not (owner := self.owner()):
            return private.call_module(module, *args, **kwargs)
        return self._enter(owner, module, args, kwargs)

    def _enter(self, owner: Dispatcher, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return dispatch(owner.part(self.path, private.call_module), module, args, kwargs)


class _LayerCall(_BlockCall):
    """Of one of torch's layers, which gains nothing alone. The method that calls it may become an entry."""

    _callers: frozenset[types.CodeType] = frozenset()

    def _enter(self, owner: Dispatcher, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (frame := calling_frame()) and frame.f_code not in self._callers:
            self._callers |= {frame.f_code}
            _make_an_entry(frame)
        return private.call_module(module, *args, **kwargs)


class _Method:
    """It stands in the class, so that no copy or pickle of a module has it. All but compiled ones get the function."""

    def __init__(self, function: Any, name: str) -> None:
        self._function = function

        @functools.wraps(function)
        def enter(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = None if torch.compiler.is_compiling() or not is_outermost() else call_of(module)
            if not (call and (owner := call.owner())):
                return function(module, *args, **kwargs)
            return dispatch(owner.part(call.name_of(name), call_method), module, (function, *args), kwargs)

        self._enter = enter

    @private.skipped_by_dynamo
    def __get__(self, module: Any, owner: Any = None) -> Any:
        if module is None:
            return self._function
        if torch.compiler.is_compiling():  # Dynamo cannot make a bound method.
            return functools.partial(self._function, module)
        return types.MethodType(self._enter if is_outermost() and call_of(module) else self._function, module)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict.get, ({}, None, self._function)  # cloudpickle stores a script's classes whole.


def calling_frame() -> types.FrameType | None:
    """The innermost that is not torch's or ours."""
    frame: types.FrameType | None = sys._getframe()
    while frame and sources.is_torchs_or_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def receiver(frame: types.FrameType) -> torch.nn.Module | None:
    """The module whose method runs in this frame."""
    first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
    return first if isinstance(first, torch.nn.Module) else None


def _make_an_entry(frame: types.FrameType) -> None:
    """Not of a method with a loop, which may be all of training, nor of one whose blocks are entries themselves."""
    code, name, module = frame.f_code, frame.f_code.co_name, receiver(frame)
    if module is None or not call_of(module) or name == "forward" or name.startswith("__"):
        return
    if any("JUMP_BACKWARD" in each.opname or each.opname == "FOR_ITER" for each in dis.get_instructions(code)):
        return
    if any(type(call_of(child)) is _BlockCall for key, child in module.named_children() if key in code.co_names):
        return
    for class_ in type(module).__mro__:
        if inspect.isfunction(function := vars(class_).get(name)):
            if getattr(inspect.unwrap(function), "__code__", None) is code:
                setattr(class_, name, _Method(function, name))


def call_of(module: torch.nn.Module) -> _Call | None:
    call = vars(module).get(private.CALL_ATTRIBUTE)
    return call if isinstance(call, _Call) else None


def is_compiled(module: torch.nn.Module) -> bool:
    """As a model of its own."""
    return isinstance(call_of(module), _ModelCall)


def _blocks(module: torch.nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, torch.nn.Module]]:
    """The modules inside it that have weights, up to those that are compiled by themselves, or by torch."""
    for name, child in module.named_children():
        call = vars(child).get(private.CALL_ATTRIBUTE)
        is_taken = isinstance(child, torch.jit.ScriptModule) or not isinstance(call, _BlockCall | None)
        if id(child) not in seen and not is_taken and next(child.parameters(), None) is not None:
            seen.add(id(child))
            yield path + name, child
            yield from _blocks(child, f"{path}{name}.", seen)


def _is_layer(module: torch.nn.Module) -> bool:
    code = getattr(type(module).forward, "__code__", None)
    return next(module.children(), None) is None and bool(code and sources.is_torchs_or_ours(code.co_filename))


def _remove_call(module: torch.nn.Module) -> None:
    if call_of(module):
        del vars(module)[private.CALL_ATTRIBUTE]


@functools.cache
def _keep_replicas_eager() -> None:
    """Each of DataParallel's would otherwise call the module that it was copied from."""
    private.after_replicating(_remove_call)


def find_generate(model: torch.nn.Module) -> tuple[Dispatcher, str] | None:
    call = call_of(model)
    return (owner, call.name_of("generate")) if call and (owner := call.owner()) else None


def install(model: torch.nn.Module) -> Dispatcher:
    """A model that has its entries already gets those of any new blocks."""
    call = found if isinstance(found := call_of(model), _ModelCall) else _ModelCall(model)
    try:
        _keep_replicas_eager()
    except private.PatchError as error:
        call.dispatcher.history.stay_eager(reasons.absorb(error))
        _left_eager[model] = call.dispatcher
        return call.dispatcher
    hook.install(find_generate)
    libraries.keep_hooks_from_piling_up(call_of)
    vars(model)[private.CALL_ATTRIBUTE] = call
    for path, block in _blocks(model, "", set()):
        class_: Callable[..., _Call] = _LayerCall if _is_layer(block) else _BlockCall
        vars(block)[private.CALL_ATTRIBUTE] = class_(block, call.dispatcher, path)
    return call.dispatcher


def uninstall(model: torch.nn.Module) -> None:
    for module in (model, *(block for _, block in _blocks(model, "", set()))):
        _remove_call(module)
