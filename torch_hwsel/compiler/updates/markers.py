"""Which calls a trace may put off until after its graph, and the nodes that stand for them meanwhile."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from . import optimizers, validation

_OWNER = "hwsel_owner"
_CHANGED = ("grad", "_grad", "state")  # attributes that actions change
_ZERO_GRADS = (torch.optim.Optimizer.zero_grad, torch.nn.Module.zero_grad)


def zero_grad() -> None:
    """Of an optimizer or a module, to None."""


def backward(loss: torch.Tensor) -> None:
    """With no arguments."""


def clip_norm(parameters: list[torch.Tensor], max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
    """Only a trace calls it, to learn what the norm looks like."""
    return parameters[0].new_empty(())


def clip_value(parameters: list[torch.Tensor], clip_value: float) -> None:
    """The arguments of both have torch's names, as a script may pass them by those."""


def step() -> None:
    """Of an optimizer."""


CLIPS: dict[Any, Any] = {clip_norm: torch.nn.utils.clip_grad_norm_, clip_value: torch.nn.utils.clip_grad_value_}
_ACTIONS = (zero_grad, backward, *CLIPS, step)
MARKERS = (*_ACTIONS, validation.expect)


def _is_torchs(owner: Any, name: str) -> bool:
    if name == "step":
        return optimizers.is_stock(owner)
    return getattr(type(owner), name, None) in _ZERO_GRADS and name not in vars(owner)


class Rules:
    """For one frame. Dynamo may start its trace again, with a new graph."""

    METHODS = ("zero_grad", "step")
    backward, clips = staticmethod(backward), CLIPS

    def __init__(self, conditions: list[Callable[[], bool]]) -> None:
        """The list gets what the frame's guards must also check."""
        self.is_on, self._conditions = True, conditions
        self._marked: dict[Graph, set[Any]] = {}

    def note(self, graph: Graph, marker: Any) -> None:
        self._marked.setdefault(graph, set()).add(marker)

    def has_backward(self, graph: Graph) -> bool:
        return backward in self._marked.get(graph, ())

    def reads_too_early(self, graph: Graph, name: str) -> bool:
        return graph in self._marked and name in _CHANGED

    def comes_too_late(self, graph: Graph, target: Any) -> str | None:
        is_harmless = target in MARKERS or target == "detach"
        return "it computes more after its backward" if self.has_backward(graph) and not is_harmless else None

    def breaks_at(self, owner: Any, name: str) -> str | None:
        """For a method that is not put off. Traced, a scheduler's count of steps would be a constant."""
        if isinstance(owner, torch.optim.lr_scheduler.LRScheduler):
            return "it steps a scheduler"
        is_a_step = name == "step" and isinstance(owner, torch.optim.Optimizer)
        return "it steps an optimizer that cannot follow its graph" if is_a_step else None

    def for_method(self, graph: Graph, owner: Any, name: str, arguments: list[Any]) -> Any:
        """Its marker, or None."""
        if not _is_torchs(owner, name):
            return None
        if name == "zero_grad":
            return zero_grad if arguments in ([], [True]) else None
        return step if self.has_backward(graph) and not arguments else None

    def attach(self, node: Node, owner: Any) -> None:
        node.meta[_OWNER] = reference = weakref.ref(owner)
        name = "step" if node.target is step else "zero_grad"
        self._conditions.append(lambda: _is_torchs(reference(), name))


class Action(NamedTuple):
    marker: Any
    owner: Callable[[], Any] = lambda: None  # an optimizer or a module, which the frame's guards keep the same
    weights: tuple[int, ...] = ()  # to be clipped, by their positions among the graph's inputs
    numbers: tuple[float, ...] = ()


class Update(NamedTuple):
    """The graph now returns the script's tensors, then any count of checks that pass, and last any loss."""

    actions: list[Action]
    results: list[tuple[bool, int]]  # for each of the script's results: whether an action gives it, and which of those
    has_spent: list[bool]  # for each of the graph's outputs: whether the backward passes through it
    messages: list[str]  # one for each check
    tally: int  # the position of their count among the outputs

    def verify(self, outputs: Sequence[Any]) -> None:
        if self.messages:
            validation.verify(outputs[self.tally], self.messages)

    def gather(self, outputs: Any, from_actions: Any) -> list[Any]:
        """The script's results."""
        return [(from_actions if is_an_actions else outputs)[i] for is_an_actions, i in self.results]


def _ancestors(node: Node) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        new = {*pending.pop().all_input_nodes} - found
        found |= new
        pending += [each for each in new if each.target != "detach"]
    return found


def take_out(module: GraphModule) -> Update | None:
    graph = module.graph
    if not any(node.target in MARKERS for node in graph.nodes):
        return None
    counts, messages = validation.take_out(graph)
    markers = [node for node in graph.nodes if node.target in _ACTIONS]
    inputs, (output,) = graph.find_nodes(op="placeholder"), graph.find_nodes(op="output")
    for node in [user for marker in markers for user in marker.users if user is not output]:
        node.replace_all_uses_with(node.args[0])  # It detaches a norm, which is detached already.
        graph.erase_node(node)
    returned: Any = output.args[0]
    losses: Any = [node.args[0] for node in markers if node.target is backward]
    kept = [node for node in returned if node not in markers]
    results = [(True, markers.index(node)) if node in markers else (False, kept.index(node)) for node in returned]
    output.args, actions = ((outputs := (*kept, *counts, *losses)),), []
    for node in markers:
        args: Any = node.args
        if node.target in CLIPS:
            actions.append(Action(node.target, weights=tuple(map(inputs.index, args[0])), numbers=args[1:]))
        else:
            actions.append(Action(node.target, node.meta[_OWNER]) if _OWNER in node.meta else Action(node.target))
        graph.erase_node(node)
    module.recompile()
    passed = _ancestors(losses[0]) if losses else set()
    return Update(actions, results, [node in passed for node in outputs], messages, len(kept))
