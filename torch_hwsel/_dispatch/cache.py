"""The one cache of what to do with a call. dispatch.cpp keeps copies of its entries, and is emptied with it."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from hwsel_kernels.runtime.builder import Builder, NotPlannable, build
from hwsel_kernels.runtime.plan import Plan

from .call import Call

if TYPE_CHECKING:
    from hwsel_kernels.runtime.executor import Executor

MOST = 16384  # entries, after which the cache starts again
# A plan to run, or the reason to leave the call to torch, or None if the call's own `run` must make it.
Decision: TypeAlias = "Executor | str | None"

DECISIONS: dict[Hashable, Decision] = {}
when_cleared: list[Callable[[], None]] = []


def clear() -> None:
    DECISIONS.clear()
    for callback in when_cleared:
        callback()


def decide(call: Call) -> Decision:
    key = call.cache_key()
    try:
        return DECISIONS[key]
    except KeyError:
        pass
    decision = call.unsupported() or _executor(call)
    if len(DECISIONS) >= MOST:
        clear()
    DECISIONS[key] = decision
    return decision


def _plan(call: Call, device: torch.device | None = None) -> Plan:
    def outputs(builder: Builder, *placeholders: Any) -> Any:
        if (found := type(call)(*placeholders).plan(builder)) is NotImplemented:
            raise NotPlannable(f"{type(call).__name__} has neither a plan nor a `run`")
        return found

    return build(outputs, *call.arguments(), device=device)


def _executor(call: Call) -> "Executor | None":
    from hwsel_kernels.runtime.executor import Executor  # This loads Triton.

    try:
        return Executor(_plan(call))
    except NotPlannable:
        if type(call).run is Call.run:
            raise
        return None


def precompile(call: Call, device: torch.device) -> list[Future[Any]]:
    """Start on the kernels that this call, of meta tensors, would launch on `device`."""
    from hwsel_kernels.runtime import compiler

    try:
        return compiler.precompile(_plan(call, device))
    except NotPlannable:
        return []


def execute(call: Call, decision: Decision = None) -> Any:
    """The results, or the reason that there are none. `decision` saves a second lookup."""
    decision = decision or decide(call)
    if decision is None:
        return call.run()
    return decision if isinstance(decision, str) else decision(*call.arguments())
