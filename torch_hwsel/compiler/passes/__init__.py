"""Graph rewrites. `PASSES` has them all, in the order in which they run. The wgpu bridge adds its own at the end."""

import enum
import functools
import hashlib
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule

from ..partition import eager_graphs
from . import attention, channels_last, checkpoints, dropout, few_rows, kernels, precompile
from . import unused_draws as unused_draws


class Stage(enum.Enum):
    DYNAMO = "the whole graph, in torch's Python functions, before it is split"
    PARTITION = "one partition of that, as only its compiler will see it"
    JOINT = "a partition's forward and backward as one graph of ATen ops"
    ATEN = "that forward or backward alone, on a backend without Inductor"


class Pass(NamedTuple):
    stage: Stage
    rewrite: Callable[[Graph], None]  # It changes the graph in place.
    device_types: Collection[str] | None = None  # None stands for all.


PASSES = [
    Pass(Stage.DYNAMO, attention.rewrite),
    Pass(Stage.DYNAMO, channels_last.rewrite),
    Pass(Stage.DYNAMO, dropout.rewrite, ["cuda"]),
    Pass(Stage.PARTITION, few_rows.rewrite, kernels.DEVICE_TYPES),
    Pass(Stage.JOINT, checkpoints.rewrite, ["cpu", "cuda"]),
    Pass(Stage.JOINT, kernels.rewrite, kernels.DEVICE_TYPES),
    Pass(Stage.JOINT, precompile.start, kernels.DEVICE_TYPES),
]


def run(stage: Stage, device: torch.device, graph: Graph) -> None:
    for each in PASSES:
        if each.stage is stage and (each.device_types is None or device.type in each.device_types):
            each.rewrite(graph)


def run_on_module(device: torch.device, module: GraphModule) -> None:
    """Those of the first stage."""
    run(Stage.DYNAMO, device, module.graph)
    for each in eager_graphs.modules(module):
        each.recompile()


@functools.cache
def _hash(files: tuple[Path, ...]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@functools.cache
def _our_files() -> list[Path]:
    return sorted(Path(__file__).parents[2].rglob("*.py"))


def cache_key() -> str:
    """For the compiled graphs on disk: the passes in order, their files, and our ops and rules, which passes call."""
    listed = [(each.stage.name, each.rewrite.__name__, each.device_types) for each in PASSES]
    return f"{listed} {_hash((*(Path(inspect.getfile(each.rewrite)) for each in PASSES), *_our_files()))}"
