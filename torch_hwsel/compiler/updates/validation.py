"""`torch.distributions` checks its arguments on the host. A graph computes those checks, and they are read after it."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

# On a GPU, an invalid argument of these ends the process. Each has that argument's position, and a harmless value.
_ASSERTING = {torch.multinomial: (0, 1), torch.bernoulli: (0, 0), torch.poisson: (0, 0), "gather": (2, 0)}


class InvalidArgumentError(ValueError):
    """No action has run."""


def expect(valid: torch.Tensor, message: str) -> None:
    """The marker of a check."""


def _add(graph: Graph, function: Any, *args: Any, **options: Any) -> Node:
    node = graph.call_function(function, args, options)
    examples = map_arg(args, lambda each: each.meta["example_value"])
    with examples[0].fake_mode:
        node.meta["example_value"] = function(*examples, **options)
    return node


def take_out(graph: Graph) -> tuple[list[Node], list[str]]:
    """A node that counts the checks before the first that fails, if there are any, and each check's message."""
    passes: list[Node] = []  # for each check, whether all up to it pass
    messages: list[str] = []
    count: Any = 0
    for node in [*graph.nodes]:
        with graph.inserting_before(node):
            if node.target is expect:
                now = _add(graph, torch.all, node.args[0])
                passes.append(_add(graph, torch.logical_and, passes[-1], now) if passes else now)
                # It has the type of most results, so that one launch copies them all out of a replay.
                count = _add(graph, torch.add, _add(graph, torch.sum, passes[-1], dtype=torch.float32), count)
                messages.append(node.args[1])
            elif passes and node.target in _ASSERTING and len(node.args) > _ASSERTING[node.target][0]:
                at, harmless = _ASSERTING[node.target]
                node.update_arg(at, _add(graph, torch.where, passes[-1], node.args[at], harmless))
        if node.target is expect:
            graph.erase_node(node)
    return [count] if passes else [], messages


def verify(count: torch.Tensor, messages: list[str]) -> None:
    """It waits for the device, as eager mode's checks do."""
    if (passed := int(count)) < len(messages):
        raise InvalidArgumentError(messages[passed])
