"""What a partition does in eager mode, found by running it on fake tensors."""

import math
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ... import _torch_private as private
from .. import values
from ..reasons import Cause, Reason
from ..values import edge, tensors_in
from . import eager_graphs
from .metadata import GraphMetadata, Inputs, Layout

ALIASED = Reason(Cause.MUTATION, "it writes to a tensor that shares its memory with another")
_FEWEST_OPS = 2  # One op gains nothing from a compiler.
KNOWN = ("aten", "prim", "prims", "hwsel", "hwsel_wgpu")  # namespaces whose ops only launch kernels
_QUERIES = re.compile("size|dim|numel|stride|storage_offset|element_size|is_.*")
_SCATTERED = 4  # An input whose elements are spread over this many times their size is gathered first.
_ASSERTS = re.compile("assert|binary_cross_entropy$")
_TAKE_ANY_INTEGERS = ("_to_copy", "_unsafe_view", "cat", "clone", "stack", "_unsafe_index")  # beside pointwise ops
_SOLVER = re.compile("linalg_(?!vector_norm|cross)")  # These read an error code from the device.


class _Ops(private.DispatchMode):
    """Takes notes on each ATen op. Tensors are known by their storages."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self.is_random = self.draws_on_cpu = self.communicates = self.makes_constants = False
        self.has_sparse_gradient = self.may_assert = False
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
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(results)
        self.count += op.namespace != "prim" and not op.is_view and bool(outputs)
        self.communicates |= "c10d" in op.namespace
        self.may_assert |= _may_assert(op, inputs)
        self.makes_constants |= op is torch.ops.aten.lift_fresh.default
        tensors = [t for t in (*inputs, *outputs) if not t.is_meta]
        self.devices.update(t.device for t in tensors)
        if op.namespace not in KNOWN and tensors:
            self.foreign = self.foreign or str(op)
        if _needs_host(op, tensors):
            self.needs_host = self.needs_host or str(op)
        declared = private.op_schema(op).arguments
        given = dict(zip((a.name for a in declared), args, strict=False)) | kwargs
        self.has_sparse_gradient |= bool(given.get("sparse") or given.get("sparse_grad"))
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


def _may_assert(op: Any, inputs: list[torch.Tensor]) -> bool:
    """Any integers may be indices, unless the op only computes with them or copies them."""
    name = op.overloadpacket.__name__
    if op.is_view or op.namespace == "prim" or torch.Tag.pointwise in op.tags or name in _TAKE_ANY_INTEGERS:
        return False
    return bool(_ASSERTS.search(name)) or not all(t.is_floating_point() or t.dtype is torch.bool for t in inputs)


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


def _storages(tree: Any) -> set[int]:
    return set(map(private.storage_id, tensors_in(tree)))


def _is_counter(node: torch.fx.Node) -> bool:
    return all(user.target == "add_" and user.args[0] is node and not user.users for user in node.users)


def _layout(tensor: torch.Tensor) -> Layout | None:
    """None unless it is dense."""
    order = sorted(range(tensor.dim()), key=lambda axis: private.size_hint(tensor.stride(axis)))
    order = [axis for axis in order if private.size_hint(tensor.shape[axis]) != 1]
    steps = [math.prod(tensor.shape[inner] for inner in order[:i]) for i in range(len(order))]
    if not all(statically_known_true(tensor.stride(axis) == step) for axis, step in zip(order, steps, strict=True)):
        return None
    return Layout(tuple(order), None if values.varies(tensor) else tensor.stride())


def _is_scattered(tensor: torch.Tensor) -> bool:
    shape, strides = ([*map(private.size_hint, numbers)] for numbers in (tensor.shape, tensor.stride()))
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return extent > _SCATTERED * math.prod(shape) > 0


def input_names(nodes: Sequence[torch.fx.Node]) -> list[str]:
    """Dynamo's name for `self.norm.weight` is like `l_self_modules_norm_parameters_weight_`. No two are the same."""
    paths = [re.sub(r"_+(?:modules|parameters|buffers)_+", ".", node.name) for node in nodes]
    short = [re.sub("^[lg]_", "", path).strip("_") for path in paths]
    return [f"`{name}`" for name in (short if len(set(short)) == len(nodes) else (node.name for node in nodes))]


def is_op_name(name: str) -> bool:
    """Whether a function or a method of torch's with this name computes something."""
    return not (name.startswith("__") or _QUERIES.fullmatch(name)) and hasattr(torch.ops.aten, name)


def weight(graph: GraphModule) -> int:
    """Its ops, counted as `frontend.eager_ops` counts those that Python runs."""
    targets = [node.target for node in eager_graphs.nodes(graph) if node.op.startswith("call")]
    return max(
        1, sum(is_op_name(t) if isinstance(t, str) else getattr(t, "__module__", "") != "_operator" for t in targets)
    )


def analyse(graph: GraphModule, args: Sequence[Any]) -> tuple[GraphMetadata, Sequence[Any]]:
    """Also returns the partition's fake outputs."""
    seen = _Observation(graph, args)
    ops, ins, outs, placeholders = seen.ops, seen.ins, seen.outs, graph.graph.find_nodes(op="placeholder")
    is_trivial, not_compiled = ops.count < _FEWEST_OPS and not ops.foreign, seen.not_compiled()
    variables = [i for i in ins if not isinstance(args[i], torch.nn.Parameter)]
    only_read = [i for i in variables if i not in seen.mutated and ins[i] not in outs.values()]
    result = seen.results[0] if seen.results else None
    found = set() if result is None else values.reached(seen.outputs[result], set(seen.edges.values()))
    unused = [i for i, own in seen.edges.items() if own not in found]
    held = _storages(seen.saved) | {ins[i] for i in seen.mutated}
    inputs = Inputs(
        input_names(placeholders),
        tensors=[*ins],
        variables=variables,
        varying=[i for i, value in enumerate(args) if values.varies(value)],
        scattered=[] if is_trivial or not_compiled else [i for i in only_read if _is_scattered(args[i])],
        mutated=seen.mutated,
        statistics=seen.statistics,
        bookkeeping=[i for i in seen.mutated if i in seen.statistics or _is_counter(placeholders[i])],
        unsaved=[i for i in ins if seen.results and ins[i] not in held and ins[i] not in outs.values()],
        unused=unused,
        detached=[i for i in unused if seen.results or ins[i] in outs.values()],
    )
    unaliased = {i: _layout(seen.outputs[i]) for i in outs if not seen.is_shared(outs[i])}
    meta = GraphMetadata(
        ops.devices,
        inputs,
        result,
        weight(graph),
        is_trivial,
        ops.is_random,
        saves_tensors=bool(seen.saved) or result is None,
        has_hidden_effects=bool(ops.foreign),
        may_assert=ops.may_assert,
        unsaved_outputs=[i for i in unaliased if seen.results and outs[i] not in held],
        unaliased_outputs=unaliased,
        not_compiled=not_compiled,
        not_captured=(seen.not_captured_eagerly() if is_trivial else not_compiled) or seen.not_captured(),
    )
    return meta, seen.outputs


def _geometry(args: Sequence[Any]) -> list[Any]:
    """To be compared as text, and only after a run, in which an op may find that two symbols are one."""
    return [(t.shape, t.stride(), t.storage_offset(), t.dtype) for t in args if isinstance(t, torch.Tensor)]


class _Observation:
    """One run on fake tensors. `ins` and `outs` have the storages of its inputs and outputs."""

    def __init__(self, graph: GraphModule, args: Sequence[Any]) -> None:
        tensors = {i: value for i, value in enumerate(args) if isinstance(value, torch.Tensor)}
        self._args, self.edges = args, {i: edge(t) for i, t in tensors.items() if t.requires_grad}
        self._layouts, interpreter = _geometry(args), _Interpreter(graph)
        saved: list[torch.Tensor] = []
        self.ins = values.storages(args)
        self._storages = [t.untyped_storage() for t in tensors.values()]  # Their numbers must stay in use.
        self._versions = dict(zip(tensors, private.versions([*tensors.values()]), strict=True))
        with saved_tensors_hooks(saved.append, lambda nothing: nothing), _Ops() as self.ops:
            self.outputs = interpreter.run(*args)
        self._checkpointed = interpreter.checkpointed
        self.saved = saved + self._checkpointed
        saved.clear()  # The autograd graph holds this list, in a cycle that the garbage collector cannot see.
        self.outs = values.storages(self.outputs)
        self.results = [i for i in self.outs if self.outputs[i].requires_grad]
        self.mutated = [i for i, storage in self.ins.items() if storage in self.ops.written | self.ops.statistics]
        self.statistics = [i for i in self.mutated if self.ins[i] not in self.ops.written]

    def is_shared(self, storage: int) -> bool:
        return [*self.ins.values(), *self.outs.values()].count(storage) > 1

    def _only_eager(self) -> Reason | None:
        """What neither a compiler nor a CUDA graph would do as eager mode does."""
        args = self._args
        if any(isinstance(value, torch.SymFloat | tuple | list) for value in (*args, *self.outputs)):
            return Reason(Cause.CHANGING_NUMBER, "it uses a Python number that changes")
        if self.ops.has_sparse_gradient and self.results:
            return Reason(Cause.UNSUPPORTED_OP, "it has a sparse gradient")
        if not self.ops.addressed.isdisjoint(self.ins.values()):  # A copy has other offsets, and other neighbours.
            return Reason(Cause.MUTATION, "it assigns to `.data`, or reads an input's memory by its offsets")
        counted = [i for i in self.mutated if i not in self.statistics and not args[i].is_inference()]
        if any(private.versions([args[i]]) == [self._versions[i]] for i in counted):
            return Reason(Cause.MUTATION, "it writes to a tensor through `.data`")
        if any(args[i].requires_grad for i in self.mutated) or str(self._layouts) != str(_geometry(args)):
            return Reason(Cause.MUTATION, "it changes a shape, or a tensor that has a gradient, in place")
        return None

    def not_compiled(self) -> Reason | None:
        if self.ops.communicates:
            return Reason(Cause.COLLECTIVE, "it communicates with other ranks, which must see the same calls in order")
        if foreign := self.ops.foreign:
            return Reason(
                Cause.UNSUPPORTED_OP, f"it calls {foreign}, which needs the host, and no check may call twice"
            )
        if reason := self._only_eager():
            return reason
        if any([*self.ins.values()].count(self.ins[i]) > 1 for i in self.mutated):
            return ALIASED
        if self.mutated and self._checkpointed:
            return Reason(Cause.CHECKPOINT, "it checkpoints and updates a buffer, which the backward updates again")
        if len(self.results) > 1 or any(self.is_shared(self.outs[i]) for i in self.results):
            return Reason(Cause.MUTATION, "its results share their memory or their gradient")
        return None

    def not_captured_eagerly(self) -> Reason | None:
        """A trivial partition is captured as it runs eagerly, where `torch.tensor` copies from the host."""
        copies = Reason(Cause.NEEDS_HOST, "it copies a constant from the host") if self.ops.makes_constants else None
        rewinds = Reason(Cause.CHECKPOINT, "its checkpoint rewinds the generator") if self._checkpointed else None
        return self._only_eager() or copies or rewinds

    def not_captured(self) -> Reason | None:
        if self.ops.needs_host:
            return Reason(Cause.NEEDS_HOST, f"it calls {self.ops.needs_host}, which needs the host")
        devices = {t.device for t in tensors_in((self._args, self.outputs))}
        devices |= {device for device in self.ops.devices if device.type != "cpu" or self.ops.draws_on_cpu}
        if len(devices) > 1:
            return Reason(Cause.NEEDS_HOST, "it has tensors on several devices")
        if any(self.outputs[i].is_leaf for i in self.results):
            return Reason(Cause.MUTATION, "it makes a tensor require a gradient")
        return None
