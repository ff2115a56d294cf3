"""Dropout whose mask is a hash of a key and each element's number.

Inductor fuses that into its neighbours, and a backward computes it again from the key. So a checkpoint need neither
keep a mask nor rewind the generator, which a CUDA graph cannot do.
"""

import collections
import itertools
import math
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from hwsel_kernels.blocks import hashing

from ... import _torch_private as private
from ..partition import splitting
from ..values import nbytes
from . import attention

_LARGE = 1 << 20  # bytes. A smaller tensor keeps the numbers that eager mode would draw.
_DRAWS = re.compile(
    "rand|dropout|bernoulli|normal_?$|uniform|multinomial|poisson|exponential|gumbel|rrelu|_sample|new_key"
)


def new_key(device: torch.device) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=device)


def next_key(key: torch.Tensor) -> torch.Tensor:
    """Inductor may put several draws in another order than eager mode's. So one is drawn, and the others follow it."""
    return key * 747796405 + 277803737


def far_key(key: torch.Tensor) -> torch.Tensor:
    """It starts another sequence of keys."""
    return (key ^ 0x2545F491) * 1664525 + 1013904223


def by_hash(x: torch.Tensor, chance: float, key: torch.Tensor, outermost: int = 0) -> torch.Tensor:
    """The mask at an index of the `outermost` axis does not depend on how long that axis is."""
    if not chance:
        return x
    rows = x.movedim(outermost, 0)
    first = torch.arange(rows.shape[0], dtype=torch.int32, device=x.device).view(-1, *[1] * (x.dim() - 1))
    rest = torch.arange(math.prod(rows.shape[1:]), dtype=torch.int32, device=x.device).view(rows.shape[1:])
    is_kept = hashing.bits(first * rest.numel() + rest, key[0], key[1]) >= hashing.threshold(chance)
    return x * is_kept.movedim(0, outermost) * (1 / (1 - chance))


private.PURE_FUNCTIONS.extend([new_key, next_key, far_key, by_hash])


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


def is_one(node: Node) -> bool:
    """Whether it is a plain dropout, or attention's."""
    return node.target in (F.dropout, F.scaled_dot_product_attention)


def _hashable(graph: Graph) -> list[Node]:
    return [n for n in graph.nodes if chance(n) and not (n.args[3:] == (True,) or n.kwargs.get("inplace"))]


def _replace(nodes: list[Node], key: Node) -> None:
    for node in nodes:
        with node.graph.inserting_before(node):
            key = node.graph.call_function(next_key, (key,))
        key.meta["nn_module_stack"] = node.meta.get("nn_module_stack", {})
        node.target, node.args, node.kwargs = by_hash, (node.args[0], chance(node), key), {}


def rewrite(graph: Graph) -> None:
    """Where a checkpoint has dropout, or some tensor is large. Each block gets a key, so that they stay alike."""
    calls = [node for node in graph.nodes if private.is_checkpoint(node.target)]
    bodies = {call: getattr(graph.owning_module, call.args[0].target).graph for call in calls}
    inner, outer = {call: found for call, body in bodies.items() if (found := _hashable(body))}, _hashable(graph)
    examples = [node.meta["example_value"] for node in itertools.chain(outer, *inner.values())]
    if not (inner or any(nbytes(each) >= _LARGE for each in examples)) or len({t.device for t in examples}) > 1:
        return
    blocks, by_block = splitting.blocks_of(graph), collections.defaultdict(list)
    for node in outer:
        by_block[blocks[node]].append(node)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        keys = [graph.call_function(new_key, (examples[0].device,))]
        for _ in (*by_block, *inner):
            keys.append(graph.call_function(far_key, (keys[-1],)))
    for nodes in by_block.values():
        _replace(nodes, keys.pop())
    for call, nodes in inner.items():
        call.args = (*call.args, keys.pop())
        with bodies[call].inserting_after(bodies[call].find_nodes(op="placeholder")[-1]):
            key = bodies[call].placeholder("dropout_key")
        _replace(nodes, key)
