"""A graph that is compiled when it is first called, and not while Dynamo traces its function.

Its sizes are symbols of its own, so it also checks for itself what the compilers have assumed about them.
"""

import functools
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import _torch_private as private
from . import active_call, passes, sources, values
from .history import EAGER
from .partition import analysis, eager_graphs
from .reasons import EAGER_PART, Cause, Reason, absorb
from .skipping.stages import VARYING
from .state import compiling

_MOST_VERSIONS = 4
Function = Callable[..., Sequence[Any]]


def _varying_axes(placeholder: Node) -> Sequence[int] | None:
    """None if its layout is always the same. A size that varies has no axes."""
    if VARYING in placeholder.meta:
        return placeholder.meta[VARYING]
    value = placeholder.meta["example_value"]
    sizes, strides = (value.shape, value.stride()) if isinstance(value, torch.Tensor) else ((), (value,))
    if not any(isinstance(n, torch.SymInt) and not private.is_constant(n) for n in (*sizes, *strides)):
        return None
    return [axis for axis, size in enumerate(sizes) if not isinstance(private.expression(size), int)]


class Later:
    def __init__(self, compile: Callable[..., Function], device: torch.device, graph: GraphModule) -> None:
        """`compile` takes a graph that has had its passes, and its inputs."""
        self._compile, self._device, self._graph = compile, device, graph
        self._versions: list[tuple[Callable[[Sequence[Any]], bool], Function]] = []
        self._by_layouts: dict[Hashable, Function] = {}
        self._reason: Reason | None = None  # why it is not compiled again

    @functools.cached_property
    def _varying(self) -> dict[int, Sequence[int]]:
        found = enumerate(map(_varying_axes, self._graph.graph.find_nodes(op="placeholder")))
        return {i: axes for i, axes in found if axes is not None}

    @functools.cached_property
    def _rewritten(self) -> GraphModule:
        passes.run_on_module(self._device, self._graph)
        return self._graph

    @functools.cached_property
    def _eager(self) -> Function:
        return eager_graphs.eager(self._rewritten)

    def op_by_op(self, *args: Any) -> Sequence[Any]:
        """It draws the random numbers that compiled code does."""
        return self._eager(*args)

    def __call__(self, *args: Any) -> Sequence[Any]:
        layouts = tuple([values.layout(args[i]) for i in self._varying])
        if not (function := self._by_layouts.get(layouts)):
            function = next((each for holds, each in self._versions if holds(args)), None) or self._new_version(args)
            self._by_layouts = self._by_layouts if len(self._by_layouts) < 4096 else {}
            self._by_layouts[layouts] = function
        return function(*args)

    def _new_version(self, args: Sequence[Any]) -> Function:
        call, start = active_call.current(), time.perf_counter()
        assert call
        if len(self._versions) == _MOST_VERSIONS:
            self._reason = Reason(Cause.VARYING_SHAPES, f"its sizes have needed {_MOST_VERSIONS} compiles already")
        try:
            if not self._reason:
                graph = self._rewritten
                with (
                    compiling.shown(call.history.name),
                    compiling.alone(),
                    private.own_symbols(args, self._varying) as (inputs, guards),
                ):
                    function = self._compile(graph, inputs)
                    self._versions.append((guards(), function))
                return function
        except Exception as error:
            self._reason = absorb(error)
        finally:
            call.seconds_checking += time.perf_counter() - start
        reason = self._reason.at(EAGER_PART, sources.place_of_nodes(self._graph.graph.nodes))
        return functools.partial(_counted, self._eager, reason, analysis.weight(self._graph))


def _counted(function: Function, reason: Reason, ops: int, *args: Any) -> Sequence[Any]:
    if call := active_call.current():
        call.work[EAGER, reason] += ops
    return function(*args)
