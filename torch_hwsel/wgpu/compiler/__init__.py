"""The compiler for wgpu. AOTAutograd makes graphs of ATen ops, and `passes` adapts them to the device.

A graph first runs op by op, through the same kernels as eager mode, and its launches are recorded. `fusion` merges
pointwise launches in that record, and a plan sends the rest again for each later call with the same layouts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule

from ... import _torch_private as private
from ...compiler import backends
from ...compiler import passes as all_passes
from ...compiler.history import REPLAYED
from ...compiler.passes import Pass, Stage
from ..aten.attention import kept_whole
from . import passes
from .attention import Attention
from .graph import Graph
from .recorder import Recorder


def _compile(graph: GraphModule, inputs: list[Any], device: torch.device) -> Any:
    def compile_aten(aten: GraphModule) -> Callable[..., Any]:
        all_passes.run(Stage.ATEN, device, aten.graph)
        aten.recompile()
        return Graph(aten)

    with kept_whole(Attention):
        return private.aot_autograd(
            graph, inputs, compile_aten, lambda joint: all_passes.run(Stage.JOINT, device, joint)
        )


def register() -> None:
    all_passes.PASSES += [
        Pass(Stage.PARTITION, passes.pad_in_convolutions, ["wgpu"]),
        Pass(Stage.JOINT, passes.choose_what_is_saved, ["wgpu"]),
        Pass(Stage.ATEN, passes.assume_no_strides, ["wgpu"]),
        Pass(Stage.ATEN, passes.update_in_place, ["wgpu"]),
    ]
    # A graph runs op by op, and then again to be recorded. Its replays are what a check must see.
    backend = backends.Backend(_compile, shares_blocks=False, route=REPLAYED, warm_up_runs=2, recorder=Recorder)
    backends.register("wgpu", backend)
