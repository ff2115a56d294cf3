"""Inductor. It takes seconds to import, so each function imports its own part."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import patching
from .fx import PURE_FUNCTIONS


def compile_with_inductor(graph: torch.fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
    from torch._inductor.compile_fx import compile_fx

    settings["unsafe_marked_cacheable_functions"] = {f"{f.__module__}.{f.__name__}": "" for f in PURE_FUNCTIONS}
    # Dropout draws in the order of its input's memory, which Inductor would be free to change.
    constraints = patching.find("torch._inductor.lowering:_maybe_layout_constraints")
    dropout, in_order = torch.ops.aten.native_dropout.default, "torch._inductor.lowering:constrain_to_fx_strides"
    before, constraints[dropout] = constraints.get(dropout), patching.find(in_order)
    try:
        return compile_fx(graph, inputs, config_patches=settings)
    finally:
        constraints[dropout] = before


def start_inductors_workers() -> None:
    """They take seconds to start, and until then Inductor compiles one Triton kernel at a time."""
    patching.find("torch._inductor.async_compile:maybe_warm_pool")()


@contextlib.contextmanager
def overlapping_compiles() -> Iterator[list[Callable[[], None]]]:
    """Inductor returns while its workers still compile a graph's kernels. The list gets what waits for them."""
    thread = threading.get_ident()
    waits: list[Callable[[], None]] = []

    def later(wait: Any, self: Any, scope: dict[str, Any]) -> None:
        if threading.get_ident() == thread:
            waits.append(lambda: wait(self, scope))
        else:
            wait(self, scope)

    with patching.wrapping("torch._inductor.async_compile:AsyncCompile.wait", later):
        yield waits


def inductor_pass(change: Callable[[torch.fx.Graph], None], key: str) -> Any:
    """Inductor caches what it compiles by `key`, among other things."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            change(graph)

        def uuid(self) -> str:
            return key

    return Pass()
