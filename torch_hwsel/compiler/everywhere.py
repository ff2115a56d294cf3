"""`hwsel run --compile`: a module that the script calls is compiled, as if it had been given to `hw.compile`."""

import sys
import weakref
from typing import Any

import torch

from .. import _torch_private as private
from . import api, entries, report
from .generation import hook
from .routing.dispatcher import Dispatcher
from .state.fallback import fallback_reason

_reports: list[str] = []


def _keep_report(dispatcher: Dispatcher) -> None:
    """When the model dies, or at exit. One that was called only a few times has nothing to tell."""
    if (found := report.of(dispatcher)).kinds or sum(found.eager_calls.values()) > 2:
        _reports.append(str(found))


def _print_reports() -> None:
    for each in _reports:
        print(f"hwsel: {each}", file=sys.stderr)


def _adopt(module: torch.nn.Module) -> None:
    """The model is the module whose method makes the call, if the called one is a part of that."""
    frame = entries.calling_frame()
    outer = entries.receiver(frame) if frame else None
    is_part = outer is not None and any(each is module for each in outer.modules())
    model = outer if outer is not None and is_part else module
    if not isinstance(model, api.WRAPPERS) and next(model.parameters(), None) is not None:
        is_new = not entries.is_compiled(model)
        dispatcher = entries.install(model)
        if is_new:
            weakref.finalize(model, _keep_report, dispatcher)


@private.skipped_by_dynamo
def _call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Of every module that has no entry."""
    if not torch.compiler.is_compiling() and entries.is_outermost() and not fallback_reason():
        _adopt(module)
        if call := entries.call_of(module):
            return call(*args, **kwargs)
    return private.call_module(module, *args, **kwargs)


def _before_generating(model: torch.nn.Module) -> None:
    if not entries.call_of(model):
        _adopt(model)


def start() -> None:
    weakref.finalize(_print_reports, _print_reports)  # At exit, these run from the last to the first.
    private.replace(f"torch.nn:Module.{private.CALL_ATTRIBUTE}", lambda none: _call)
    hook.BEFORE.append(_before_generating)
    hook.install(entries.find_generate)
