"""What a segment does in eager mode, found by running it on fake tensors."""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.fx import GraphModule

from .. import _torch_private as private
from . import targets

_FEWEST_OPS = 2  # One op gains nothing from a compiler.
KNOWN = ("aten", "prim", "prims", "hwsel", "hwsel_wgpu")  # namespaces whose ops only launch kernels
SMALL = 256 << 10  # bytes, which take no longer to copy than a launch does
_SCATTERED = 4  # An input whose elements are spread over this many times their size is gathered first.
_SOLVER = re.compile("linalg_(?!vector_norm|cross)")  # These read an error code from the device.


@dataclasses.dataclass
class Facts:
    """Inputs and outputs are known by their positions."""

    devices: set[torch.device]
    is_trivial: bool
    is_random: bool
    unsupported: str | None = None  # why it is not compiled
    not_captured: str | None = None  # why no graph can replay it
    has_hidden_effects: bool = False  # Running it twice would show, in more than its random numbers and its inputs.
    names: Sequence[str] = dataclasses.field(default=(), compare=False)  # of the inputs, for the report
    varying: Sequence[int] = ()  # the inputs whose sizes or values may differ between calls, as symbols
    tensors: Sequence[int] = ()
    scattered: Sequence[int] = ()  # those that are mostly gaps, such as a column. Compiled code gets dense copies.
    variables: Sequence[int] = ()  # the tensors among the inputs that are no parameters
    result: int | None = None  # the differentiable output
    unused: Sequence[int] = ()  # inputs that require a gradient, and get none from the result
    detached: Sequence[int] = ()  # those among them that an output would otherwise lead autograd back to
    written: Sequence[int] = ()
    statistics: Sequence[int] = ()  # those among them that a norm updates, which autograd does not count as a change
    bookkeeping: Sequence[int] = ()  # those among them that the result does not depend on: statistics and counters
    # Eager mode saves none of these for its backward, so the script is free to change them.
    free_inputs: Sequence[int] = ()
    free_outputs: Sequence[int] = ()
    overwritten: Sequence[int] = ()  # the free inputs that another segment of the graph does change
    # The free inputs that each call copies, in case its backward must repeat it. They are small, and the script's own.
    backed_up: Sequence[int] = dataclasses.field(default=(), compare=False)
    saves_tensors: bool = True  # whether eager mode saves any
    # The outputs that share their memory with nothing else, and the strides of those that are static and dense.
    own_outputs: dict[int, tuple[int, ...] | None] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def read_and_written(self) -> list[int]:
        """The inputs whose old values a recomputation would need."""
        return [] if self.result is None else [i for i in self.written if i not in self.bookkeeping]

    @property
    def device(self) -> torch.device:
        return next((device for device in self.devices if device.type != "cpu"), torch.device("cpu"))


class _Ops(private.DispatchMode):
    """Takes notes on each ATen op. Tensors are known by their storages."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.is_random = self.may_draw = self.draws_on_cpu = self.communicates = self.makes_constants = False
        self.has_sparse_gradient = False
        self.foreign: str | None = None  # an op that may do anything, such as another package's
        self.addressed: set[int] = set()  # the storages in which an op picks elements by their offsets
        self.needs_host: str | None = None  # an op that a graph could not replay
        self.devices: set[torch.device] = set()
        self.written: set[int] = set()
        self.statistics: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "as_strided" in op.name() or op.name().startswith("aten::set"):
            self.addressed |= _storages(args)
        results, kwargs = op(*args, **(kwargs or {})), kwargs or {}
        self.count += op.namespace != "prim" and not op.is_view and bool(tensors_in(results))
        self.communicates |= "c10d" in op.namespace
        self.makes_constants |= op is torch.ops.aten.lift_fresh.default
        tensors = [t for t in tensors_in((args, kwargs, results)) if not t.is_meta]
        self.devices.update(t.device for t in tensors)
        if op.namespace not in KNOWN and tensors:
            self.foreign = self.foreign or str(op)
        if _needs_host(op, tensors):
            self.needs_host = self.needs_host or str(op)
        declared = private.op_schema(op).arguments
        given = dict(zip((a.name for a in declared), args, strict=False)) | kwargs
        self.has_sparse_gradient |= bool(given.get("sparse") or given.get("sparse_grad"))
        self.may_draw |= torch.Tag.nondeterministic_seeded in op.tags
        has_no_dropout = "attention" in op.name() and not given.get("dropout_p")
        if torch.Tag.nondeterministic_seeded in op.tags and not has_no_dropout:
            self.is_random = True
            self.draws_on_cpu |= all(t.is_cpu for t in tensors)
        for argument in declared:
            if argument.name.startswith("running_") and given.get("training"):
                self.statistics |= _storages(given.get(argument.name))
            elif argument.alias_info and argument.alias_info.is_write:
                self.written |= _storages(given.get(argument.name))
        return results


def _needs_host(op: Any, tensors: list[torch.Tensor]) -> bool:
    """A graph replays kernels, and nothing that the host does. A constant number on the CPU is built into a kernel."""
    name, on_cpu = op.name(), [t for t in tensors if t.is_cpu]
    if op.namespace not in KNOWN or torch.Tag.cudagraph_unsafe in op.tags or _SOLVER.search(name):
        return True
    return len(on_cpu) < len(tensors) and any(t.dim() or "copy" in name for t in on_cpu)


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


def reached(result: torch.Tensor, ends: set[tuple[Any, int]]) -> set[tuple[Any, int]]:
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


def _dense_strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    if not all(type(number) is int for number in (*tensor.shape, *tensor.stride())):
        return None
    axes = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    is_dense = all(stride == math.prod(size for _, size in axes[:i]) for i, (stride, _) in enumerate(axes))
    return tensor.stride() if is_dense else None


def varies(value: Any) -> bool:
    numbers = (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)
    return any(isinstance(number, torch.SymInt) for number in numbers)


def nbytes(values: Any) -> int:
    """Of the tensors among them, at their present sizes."""
    return sum(math.prod(map(private.size_hint, t.shape)) * t.itemsize for t in tensors_in(values))


def _is_scattered(tensor: torch.Tensor) -> bool:
    shape, strides = ([*map(private.size_hint, numbers)] for numbers in (tensor.shape, tensor.stride()))
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return extent > _SCATTERED * math.prod(shape) > 0


def input_names(nodes: Sequence[torch.fx.Node]) -> list[str]:
    """Dynamo's name for `self.norm.weight` is like `l_self_modules_norm_parameters_weight_`. No two are the same."""
    paths = [re.sub(r"_+(?:modules|parameters|buffers)_+", ".", node.name) for node in nodes]
    short = [re.sub("^[lg]_", "", path).strip("_") for path in paths]
    return [f"`{name}`" for name in (short if len(set(short)) == len(nodes) else (node.name for node in nodes))]


def analyse(graph: GraphModule, args: Sequence[Any]) -> tuple[Facts, Sequence[Any]]:
    """Also returns the segment's fake outputs."""
    seen = _Observation(graph, args)
    is_trivial = seen.ops.count < _FEWEST_OPS and not seen.ops.foreign
    facts = Facts(seen.ops.devices, is_trivial, seen.ops.is_random, tensors=[*seen.ins])
    facts.variables = [i for i in seen.ins if not isinstance(args[i], torch.nn.Parameter)]
    facts.written = [i for i, storage in seen.ins.items() if storage in seen.ops.written | seen.ops.statistics]
    facts.statistics = [i for i in facts.written if seen.ins[i] not in seen.ops.written]
    placeholders = graph.graph.find_nodes(op="placeholder")
    facts.names = input_names(placeholders)
    facts.varying = [i for i, value in enumerate(args) if varies(value)]
    facts.has_hidden_effects = bool(seen.ops.foreign)
    facts.bookkeeping = [i for i in facts.written if i in facts.statistics or _is_counter(placeholders[i])]
    facts.unsupported = seen.unsupported(facts) or targets.unsupported(facts.device.type)
    facts.not_captured = seen.not_captured(facts)
    facts.own_outputs = seen.own_outputs()
    seen.add_gradients(facts)
    if not (facts.is_trivial or facts.unsupported):
        only_read = [i for i in facts.variables if i not in facts.written and seen.ins[i] not in seen.outs.values()]
        facts.scattered = [i for i in only_read if _is_scattered(args[i])]
    return facts, seen.outputs


class _Observation:
    """One run on fake tensors. `ins` and `outs` have the storages of its inputs and outputs."""

    def __init__(self, graph: GraphModule, args: Sequence[Any]) -> None:
        tensors = {i: value for i, value in enumerate(args) if isinstance(value, torch.Tensor)}
        self._args, self._edges = args, {i: edge(t) for i, t in tensors.items() if t.requires_grad}
        self._layouts, interpreter = [*map(layout, args)], _Interpreter(graph)
        saved: list[torch.Tensor] = []
        self.ins = {i: private.storage_id(t) for i, t in tensors.items()}
        self._storages = [t.untyped_storage() for t in tensors.values()]  # Their numbers must stay in use.
        self._versions = dict(zip(tensors, private.versions([*tensors.values()]), strict=True))
        with saved_tensors_hooks(saved.append, lambda nothing: nothing), _Ops() as self.ops:
            self.outputs = interpreter.run(*args)
        self._saved = saved.copy()
        saved.clear()  # The autograd graph holds this list, in a cycle that the garbage collector cannot see.
        self._checkpointed = interpreter.checkpointed
        self.outs = {i: private.storage_id(t) for i, t in enumerate(self.outputs) if isinstance(t, torch.Tensor)}
        self._results = [i for i in self.outs if self.outputs[i].requires_grad]

    def _is_shared(self, storage: int) -> bool:
        return [*self.ins.values(), *self.outs.values()].count(storage) > 1

    def own_outputs(self) -> dict[int, tuple[int, ...] | None]:
        return {i: _dense_strides(self.outputs[i]) for i in self.outs if not self._is_shared(self.outs[i])}

    def _has_numbers(self) -> bool:
        return any(isinstance(value, torch.SymFloat | tuple | list) for value in (*self._args, *self.outputs))

    def _has_sparse_gradient(self) -> bool:
        return self.ops.has_sparse_gradient and bool(self._results)

    def _changes_more_than_values(self, facts: Facts) -> bool:
        return any(self._args[i].requires_grad for i in facts.written) or self._layouts != [*map(layout, self._args)]

    def _looks_behind_an_input(self) -> bool:
        """A copy of the input has other offsets, and other neighbours."""
        return not self.ops.addressed.isdisjoint(self.ins.values())

    def _writes_unseen(self, facts: Facts) -> bool:
        """As through `.data`. Autograd would count the change if compiled code made it."""
        changed = [i for i in facts.written if i not in facts.statistics and not self._args[i].is_inference()]
        return any(private.versions([self._args[i]]) == [self._versions[i]] for i in changed)

    def unsupported(self, facts: Facts) -> str | None:
        if self._has_numbers():
            return "it uses a Python number that changes"
        if self._has_sparse_gradient():
            return "it has a sparse gradient"
        if self.ops.communicates:
            return "it communicates with other ranks, which must see the same calls in the same order"
        if self.ops.foreign:
            return f"it calls {self.ops.foreign}, which needs the host, and may not be called again to check it"
        if self._looks_behind_an_input():
            return "it assigns to `.data`, or reads an input's memory by its offsets"
        if self._writes_unseen(facts):
            return "it writes to a tensor through `.data`"
        if self._changes_more_than_values(facts):
            return "it changes a shape, or a tensor that has a gradient, in place"
        if any([*self.ins.values()].count(self.ins[i]) > 1 for i in facts.written):
            return "it writes to a tensor that shares its memory with another"
        if facts.written and self._checkpointed:
            return "it checkpoints and updates a buffer, which eager mode would update again in the backward"
        if len(self._results) > 1 or any(self._is_shared(self.outs[i]) for i in self._results):
            return "its results share their memory or their gradient"
        return None

    def not_captured(self, facts: Facts) -> str | None:
        """A trivial segment is captured as it runs eagerly, where `torch.tensor` copies from the host."""
        eager = self._has_numbers() or self._changes_more_than_values(facts) or self.ops.makes_constants
        eager |= self._has_sparse_gradient() or self._looks_behind_an_input() or self._writes_unseen(facts)
        if eager if facts.is_trivial else facts.unsupported:
            return "it runs eagerly"
        if self.ops.needs_host:
            return f"it calls {self.ops.needs_host}, which needs the host"
        devices = {t.device for t in tensors_in((self._args, self.outputs))}
        devices |= {device for device in facts.devices if device.type != "cpu" or self.ops.draws_on_cpu}
        if len(devices) > 1:
            return "it has tensors on several devices"
        if self.ops.may_draw and self._checkpointed:
            return "it checkpoints dropout or attention, whose generator a graph cannot set back"
        return None

    def add_gradients(self, facts: Facts) -> None:
        ins, outs, edges = self.ins, self.outs, self._edges
        facts.result = self._results[0] if self._results else None
        found = set() if facts.result is None else reached(self.outputs[facts.result], set(edges.values()))
        facts.unused = [i for i in edges if edges[i] not in found]
        facts.detached = [i for i in facts.unused if self._results or ins[i] in outs.values()]
        if self._results:
            held = _storages((self._saved, self._checkpointed)) | {ins[i] for i in facts.written}
            facts.saves_tensors = bool(self._saved or self._checkpointed)
            facts.free_inputs = [i for i in ins if ins[i] not in held and ins[i] not in outs.values()]
            facts.free_outputs = [i for i in outs if outs[i] not in held and not self._is_shared(outs[i])]
