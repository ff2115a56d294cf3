"""The compiler for wgpu. AOTAutograd makes graphs of ATen ops, and `passes` adapts them to the device.

A graph first runs op by op, through the same kernels as eager mode, and its launches are recorded. `fusion` merges
pointwise launches in that record, and `replay` sends the rest again for each later call with the same layouts.
"""

from typing import Any

import torch

from ... import _torch_private as private
from ..aten.attention import kept_whole
from . import passes
from .attention import Attention
from .replay import Graph


def compile_segment(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    passes.pad_in_convolutions(graph)
    with kept_whole(Attention):
        return private.aot_autograd(graph, inputs, lambda aten: Graph(passes.adapted(aten)), passes.prepared_joint)
