"""What a segment does in eager mode, found by running it on fake tensors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.fx import GraphModule

from .. import _torch_private as private
from . import targets

_FEWEST_OPS = 2  # One op gains nothing from a compiler.


@dataclasses.dataclass
class Facts:
    """Inputs and outputs are known by their positions."""

    devices: set[torch.device]
    is_trivial: bool
    is_random: bool
    unsupported: str | None = None
    tensors: Sequence[int] = ()
    variables: Sequence[int] = ()  # the tensors among the inputs that are no parameters
    result: int | None = None  # the differentiable output
    unused: Sequence[int] = ()  # inputs that require a gradient, and get none from the result
    written: Sequence[int] = ()
    statistics: Sequence[int] = ()  # those among them that a norm updates, which autograd does not count as a change
    bookkeeping: Sequence[int] = ()  # those among them that the result does not depend on: statistics and counters
    # Eager mode saves none of these for its backward, so the script is free to change them.
    free_inputs: Sequence[int] = ()
    free_outputs: Sequence[int] = ()
    overwritten: Sequence[int] = ()  # the free inputs that another segment of the graph does change

    @property
    def device_type(self) -> str:
        return next((device.type for device in self.devices if device.type != "cpu"), "cpu")


class _Ops(private.DispatchMode):
    """Takes notes on each ATen op. Tensors are known by their storages."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.is_random = self.communicates = False
        self.devices: set[torch.device] = set()
        self.written: set[int] = set()
        self.statistics: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results, kwargs = op(*args, **(kwargs or {})), kwargs or {}
        self.count += op.namespace != "prim" and not op.is_view and bool(tensors_in(results))
        self.is_random |= torch.Tag.nondeterministic_seeded in op.tags
        self.communicates |= "c10d" in op.namespace
        self.devices.update(t.device for t in tensors_in((args, results)))
        declared = private.op_schema(op).arguments
        given = dict(zip((a.name for a in declared), args, strict=False)) | kwargs
        for argument in declared:
            if argument.name.startswith("running_") and given.get("training"):
                self.statistics |= _storages(given.get(argument.name))
            elif argument.alias_info and argument.alias_info.is_write:
                self.written |= _storages(given.get(argument.name))
        return results


class _Interpreter(torch.fx.Interpreter):
    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self.checkpointed: list[torch.Tensor] = []  # the inputs of checkpoints

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not private.is_checkpoint(target):
            return super().call_function(target, args, kwargs)
        self.checkpointed += tensors_in(args[1:])
        return _Interpreter(args[0]).run(*args[1:])


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [value for value in private.leaves(tree) if isinstance(value, torch.Tensor)]


def _storages(tree: Any) -> set[int]:
    return set(map(private.storage_id, tensors_in(tree)))


def _is_counter(node: torch.fx.Node) -> bool:
    return all(user.target == "add_" and user.args[0] is node and not user.users for user in node.users)


def edge(tensor: torch.Tensor) -> tuple[Any, int]:
    """As autograd's `next_functions` lists it."""
    found = get_gradient_edge(tensor)
    return found.node, found.output_nr


def _reached(result: torch.Tensor, ends: set[tuple[Any, int]]) -> set[tuple[Any, int]]:
    """The edges that a backward pass from `result` goes along, if it stops at `ends`."""
    seen, pending = set(), [edge(result)]
    while pending:
        if (current := pending.pop()) not in seen and current[0] is not None:
            seen.add(current)
            pending += () if current in ends else current[0].next_functions
    return seen


def layout(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return f"{value.device} {value.dtype} {value.shape} {value.stride()} {value.storage_offset()}"


def analyse(graph: GraphModule, args: Sequence[Any]) -> tuple[Facts, Sequence[Any]]:
    """Also returns the segment's fake outputs."""
    tensors = {i: value for i, value in enumerate(args) if isinstance(value, torch.Tensor)}
    edges = {i: edge(t) for i, t in tensors.items() if t.requires_grad}
    layouts, interpreter = [*map(layout, args)], _Interpreter(graph)
    saved: list[torch.Tensor] = []
    with saved_tensors_hooks(saved.append, lambda nothing: nothing), _Ops() as ops:
        outputs = interpreter.run(*args)
    facts = Facts(ops.devices, ops.count < _FEWEST_OPS, ops.is_random, tensors=[*tensors])
    ins = {i: private.storage_id(t) for i, t in tensors.items()}
    outs = {i: private.storage_id(t) for i, t in enumerate(outputs) if isinstance(t, torch.Tensor)}
    results = [i for i in outs if outputs[i].requires_grad]
    facts.variables = [i for i, t in tensors.items() if not isinstance(t, torch.nn.Parameter)]
    facts.written = [i for i in ins if ins[i] in ops.written | ops.statistics]
    facts.statistics = [i for i in facts.written if ins[i] not in ops.written]
    placeholders = graph.graph.find_nodes(op="placeholder")
    facts.bookkeeping = [i for i in facts.written if i in facts.statistics or _is_counter(placeholders[i])]

    def is_shared(storage: int) -> bool:
        return [*ins.values(), *outs.values()].count(storage) > 1

    if any(isinstance(value, torch.SymFloat | tuple | list) for value in (*args, *outputs)):
        facts.unsupported = "it uses a Python number that changes"
    elif ops.communicates:
        facts.unsupported = "it communicates with other ranks, which must see the same calls in the same order"
    elif any(args[i].requires_grad for i in facts.written) or layouts != [*map(layout, args)]:
        facts.unsupported = "it changes a shape, or a tensor that has a gradient, in place"
    elif any([*ins.values()].count(ins[i]) > 1 for i in facts.written):
        facts.unsupported = "it writes to a tensor that shares its memory with another"
    elif facts.written and interpreter.checkpointed:
        facts.unsupported = "it checkpoints and updates a buffer, which eager mode would update again in the backward"
    elif len(results) > 1 or any(is_shared(outs[i]) for i in results):
        facts.unsupported = "its results share their memory or their gradient"
    else:
        facts.unsupported = targets.unsupported(facts.device_type)

    facts.result = results[0] if results else None
    reached = _reached(outputs[results[0]], set(edges.values())) if results else set()
    facts.unused = [i for i in edges if edges[i] not in reached]
    if results:
        held = _storages((saved, interpreter.checkpointed)) | ops.written & set(ins.values()) | ops.statistics
        # A weight that is being trained does not change before its backward, and copying each would cost every step.
        others = [i for i in ins if i in facts.variables or edges.get(i) not in reached]
        facts.free_inputs = [i for i in others if ins[i] not in held and ins[i] not in outs.values()]
        facts.free_outputs = [i for i in outs if outs[i] not in held and not is_shared(outs[i])]
    return facts, outputs
