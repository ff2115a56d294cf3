"""The ways to run a graph op by op: as our passes have left it, and as the script wrote it.

A pass that changes what a node calls leaves the old call in its `meta`, so that the check can compare the two.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from ... import _torch_private as private
from ..state.modes import without_cudnn
from ..state.random_state import RandomState

Function = Callable[..., Sequence[Any]]
ORIGINAL = "hwsel_original"  # a function of the node's present arguments
# With this probability our attention drops nothing, and needs no other kernel than the one for dropout.
_NEVER = 1e-12


class EagerGraphs(NamedTuple):
    original: Function  # from before any pass
    rewritten: Function  # It draws the random numbers that compiled code does.
    reference: Function  # what compiled code is compared with
    # Where a pass has changed dropout's numbers, the reference is the rewritten graph. These check that one in turn.
    without_dropout: tuple[Function, Function] | None


def modules(graph: GraphModule) -> Iterator[GraphModule]:
    return (module for module in graph.modules() if isinstance(module, GraphModule))


def nodes(graph: GraphModule) -> Iterator[Node]:
    """With those of its subgraphs."""
    return (node for module in modules(graph) for node in module.graph.nodes)


def copy_of(graph: GraphModule) -> GraphModule:
    """Its nodes and subgraphs are its own, and any tensor that it holds is still the model's."""
    result = GraphModule(graph, copy.deepcopy(graph.graph))
    private.forget_inputs(result.graph)
    for name, child in [*result.named_children()]:
        if isinstance(child, GraphModule):
            setattr(result, name, own := copy_of(child))
            own.meta = child.meta.copy()
    return result


def _checkpoint(body: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Dynamo has made buffers into arguments too. A checkpoint would refuse to see those change."""
    differentiable = [value for value in args if isinstance(value, torch.Tensor) and value.requires_grad]
    return checkpoint(lambda *_: body(*args), *differentiable, use_reentrant=False)


def eager(
    graph: GraphModule, target_of: Callable[[Node], Any] | None = None, edit: Callable[[Node], None] | None = None
) -> Function:
    """`target_of` gives what to call in the place of each node that a pass has changed. `edit` may change any node."""
    graph = copy_of(graph)
    for module in modules(graph):
        for node in module.graph.nodes:
            # Dynamo's op only tags nodes for the compiler. Run eagerly, it would forget dropout's numbers.
            if private.is_checkpoint(node.target):
                node.target = _checkpoint
            elif target_of and ORIGINAL in node.meta:
                node.op, node.target = "call_function", target_of(node)
            elif edit:
                edit(node)
        module.recompile()
    return graph.forward


def _drops(node: Node) -> bool:
    return ORIGINAL in node.meta and bool(node.kwargs.get("dropout_p"))


def _dropping_nothing(function: Any) -> Callable[..., Any]:
    def attend(**arguments: Any) -> Any:
        random = RandomState([arguments["query"].device])
        with without_cudnn():
            result = function(
                **arguments | {"dropout_p": _NEVER if function is torch.ops.hwsel.attention.default else 0.0}
            )
        random.restore()  # Later ops draw the same numbers on both sides.
        return result

    return attend


def of(graph: GraphModule) -> EagerGraphs:
    rewritten = eager(graph)
    if not any(ORIGINAL in node.meta for node in nodes(graph)):
        return EagerGraphs(rewritten, rewritten, rewritten, None)
    original = eager(graph, lambda node: node.meta[ORIGINAL])
    if not any(map(_drops, nodes(graph))):
        return EagerGraphs(original, rewritten, original, None)

    def without_dropout(attention: Callable[[Node], Any]) -> Function:
        return eager(graph, lambda node: _dropping_nothing(attention(node)) if _drops(node) else node.meta[ORIGINAL])

    pair = without_dropout(lambda node: node.meta[ORIGINAL]), without_dropout(lambda node: node.target)
    return EagerGraphs(original, rewritten, eager(graph, lambda n: n.target if _drops(n) else n.meta[ORIGINAL]), pair)
