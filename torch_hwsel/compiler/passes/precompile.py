"""Triton compiles a graph's kernels of ours on other threads, while Inductor works on the rest of it.

Otherwise each op's kernels would compile at its first launch, one op after another.
"""

from concurrent import futures
from typing import Any

import torch
from torch.fx import Graph

from ... import _torch_private as private
from ..._dispatch import cache, registry

_started: list[futures.Future[Any]] = []  # Dynamo compiles one graph at a time.


def _on_meta(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")


def start(graph: Graph) -> None:
    for op in registry.OPS.values():
        for node in graph.find_nodes(op="call_function", target=op.overload):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: private.concrete(n.meta["val"]))
            if (call := op(*args, **kwargs)).uses_triton():
                with private.without_fakes():
                    on_meta = op(*map(_on_meta, args), **kwargs)
                    _started.extend(cache.precompile(on_meta.kernels(), call.tensors()[0].device))


def finish() -> None:
    """The wait then counts as compiling, in the report and on the line of progress."""
    futures.wait(_started)
    _started.clear()
