"""Dropout whose mask is a hash of a key and each element's number.

Inductor fuses that into its neighbours, and a backward computes it again from the key. So a checkpoint need neither
keep a mask nor rewind the generator, which a CUDA graph cannot do.
"""

import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from hwsel_kernels.blocks import hashing

from ... import _torch_private as private
from . import attention

_DRAWS = re.compile(
    "rand|dropout|bernoulli|normal_?$|uniform|multinomial|poisson|exponential|gumbel|rrelu|_sample|new_key"
)


def new_key(device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


def next_key(key: torch.Tensor) -> torch.Tensor:
    """Inductor may put several draws in another order than eager mode's. So one is drawn, and the others follow it."""
    return key * 747796405 + 277803737


def by_hash(x: torch.Tensor, chance: float, key: torch.Tensor, outermost: int = 0) -> torch.Tensor:
    """The mask at an index of the `outermost` axis does not depend on how long that axis is."""
    if not chance:
        return x
    rows = x.movedim(outermost, 0)
    first = torch.arange(rows.shape[0], dtype=torch.int32, device=x.device).view(-1, *[1] * (x.dim() - 1))
    rest = torch.arange(math.prod(rows.shape[1:]), dtype=torch.int32, device=x.device).view(rows.shape[1:])
    is_kept = hashing.bits(first * rest.numel() + rest, key[0], key[1]) >= hashing.threshold(chance)
    return x * is_kept.movedim(0, outermost) * (1 / (1 - chance))


private.PURE_FUNCTIONS.extend([new_key, next_key, by_hash])


def chance(node: Node) -> Any:
    """That with which a plain dropout drops an element. None for any other node."""
    if node.target is not F.dropout or not node.args:
        return None
    given = {"p": 0.5, "training": True} | dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    is_plain = isinstance(given["p"], int | float) and 0 <= given["p"] < 1 and node.args[0].meta["example_value"].dim()  # type: ignore[union-attr]
    return (given["p"] if given["training"] else 0.0) if is_plain else None


def may_draw(node: Node) -> bool:
    """By its name. The check finds any other op that draws, if moving it changes a result."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if node.target is F.scaled_dot_product_attention:
        return bool(attention.arguments(node).get("dropout_p"))
    return node.op != "placeholder" and chance(node) != 0 and bool(_DRAWS.search(name))


def rewrite(graph: Graph) -> None:
    """In checkpoints."""
    for call in graph.nodes:
        if private.is_checkpoint(call.target):
            body, key = getattr(graph.owning_module, call.args[0].target).graph, None
            for node in [*body.nodes]:
                if (found := chance(node)) and not (node.args[3:] == (True,) or node.kwargs.get("inplace")):
                    with body.inserting_before(node):
                        device = node.meta["example_value"].device
                        key = body.call_function(next_key, (key,)) if key else body.call_function(new_key, (device,))
                    node.target, node.args, node.kwargs = by_hash, (node.args[0], found, key), {}
