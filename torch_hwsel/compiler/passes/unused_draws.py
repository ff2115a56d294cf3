"""Random numbers that a graph draws on the CPU and never uses, as LayerDrop does in each layer when its chance is 0.

Each would end a CUDA graph. They are drawn before the graph runs instead, so the generator ends where it should.
"""

from collections.abc import Callable

import torch
from torch.fx import GraphModule

from ..partition import eager_graphs
from ..values import tensors_in
from . import dropout


def take_out(module: GraphModule) -> Callable[[], None] | None:
    """What draws them. It leaves them in place if that would change the numbers of anything but dropout."""
    unused = [
        node
        for node in module.graph.find_nodes(op="call_function", target=torch.rand)
        if not (node.users or node.all_input_nodes or node.kwargs) and node.meta["example_value"].is_cpu
    ]
    others = (node for node in eager_graphs.nodes(module) if dropout.may_draw(node) and not dropout.is_one(node))
    if not unused or any(t.is_cpu for n in others if n not in unused for t in tensors_in(n.meta.get("example_value"))):
        return None
    calls = [node.args for node in unused]
    for node in unused:
        module.graph.erase_node(node)
    module.recompile()

    def draw() -> None:
        for args in calls:
            torch.rand(*args, device="cpu")

    return draw
