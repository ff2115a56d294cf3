"""Dynamo's graph as plain data flow, in which nodes can be moved or dropped, and the way back.

A flat graph changes no tensor in place, and has no subgraphs. Each node notes its own modes and its checkpoint.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ... import _torch_private as private
from .. import sources, values
from ..partition import splitting
from ..passes import dropout
from ..reasons import Cause, Unsupported

_MODES, _CHECKPOINT = "hwsel_modes", "hwsel_checkpoint"
_KEEP_STATE = ("batch_norm", "instance_norm")


class Settings(NamedTuple):
    has_gradients: bool
    autocasts: tuple[tuple[Any, ...], ...] = ()  # the arguments of each block that the graph has entered

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            for arguments in self.autocasts:
                stack.enter_context(torch.autocast(*arguments))
            yield


def settings(node: Node) -> Settings:
    return node.meta[_MODES]


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(example(value), torch.Tensor)


def shape(node: Node) -> tuple[Any, ...]:
    """Numbers and expressions, which can be compared without adding a guard."""
    return tuple(map(private.expression, example(node).shape))


def name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def named(node: Node, names: Sequence[str]) -> dict[str, Any]:
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def refusal(node: Node, problem: str) -> Unsupported:
    return Unsupported(Cause.NOT_SKIPPED, f"`{name(node)}` {problem}", sources.place_of_nodes([node]))


def ancestors(nodes: Iterable[Node], ends: Collection[Node] = ()) -> set[Node]:
    """With the nodes themselves. It does not look past the `ends`."""
    found, pending = set(), [*nodes]
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in ends else node.all_input_nodes
    return found


def descendants(graph: Graph, nodes: Iterable[Node]) -> set[Node]:
    """With the nodes themselves."""
    found = set(nodes)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def add(graph: Graph, like: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A call with the modes, the place and the example of another node. A string is a tensor's method."""
    node = graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)
    node.meta = like.meta.copy()
    return node


def outputs(graph: Graph) -> list[Node]:
    return [*graph.output_node().args[0]]  # type: ignore[misc]


class _Flattener:
    def __init__(self) -> None:
        self.graph, self.settings = Graph(), Settings(torch.is_grad_enabled())
        self._sizes: dict[Any, Node] = {}

    def inline(self, module: GraphModule, given: Sequence[Any] | None, checkpoint: Any) -> Any:
        """Its results. `given` stands for a subgraph's placeholders."""
        new: dict[Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), given or (), strict=False))
        for node in module.graph.nodes:
            if node in new or node.target is private.LOG_API_USAGE:
                continue
            args: Any = torch.fx.map_arg(node.args, new.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                new[node] = operator.attrgetter(node.target)(module)
                if not isinstance(new[node], GraphModule):
                    raise refusal(node, "is a constant")
            elif private.is_checkpoint(node.target):
                new[node] = self.inline(args[0], args[1:], checkpoint or (node, args[0].meta))
            elif node.target is operator.getitem and isinstance(args[0], tuple | list):
                new[node] = args[0][args[1]]
            elif node.target in (private.SET_GRAD_ENABLED, private.ENTER_AUTOCAST, private.EXIT_AUTOCAST):
                self._change_modes(node.target, args)
                new[node] = None
            else:
                new[node] = self._copy(node, new.__getitem__, checkpoint)
        return None

    def _change_modes(self, target: Any, args: Any) -> None:
        has_gradients, autocasts = self.settings
        if target is private.SET_GRAD_ENABLED:
            self.settings = Settings(args[0], autocasts)
        else:
            self.settings = Settings(
                has_gradients, (*autocasts, args) if target is private.ENTER_AUTOCAST else autocasts[:-1]
            )

    def _copy(self, node: Node, new: Callable[[Node], Any], checkpoint: Any) -> Any:
        """A size comes from the first node that has it, and so not from a tensor that may be packed."""
        copy = self.graph.node_copy(node, new)
        copy.meta |= {_MODES: self.settings, _CHECKPOINT: checkpoint}
        if isinstance(sizes := example(node), torch.Size):
            found = [n if isinstance(n := private.expression(size), int) else self._sizes.get(n) for size in sizes]
            return copy if None in found else tuple(found)
        if isinstance(size := example(node), torch.SymInt):
            size = private.expression(size)
            return size if isinstance(size, int) else self._sizes.setdefault(size, copy)
        return copy


def _set_item(tensor: torch.Tensor, index: Any, value: Any) -> torch.Tensor:
    tensor[index] = value
    return tensor


private.PURE_FUNCTIONS.append(_set_item)


def _stop_changing_in_place(graph: Graph) -> None:
    """Each such op gets a copy to change, and whatever read the tensor afterwards reads the op's result."""
    sharing: dict[int, list[Node]] = {}
    for node in [*graph.nodes]:
        if node.op.startswith("call"):
            if splitting.is_foreign(node) or name(node).endswith(_KEEP_STATE) or splitting.argument(node, "max_norm"):
                raise refusal(node, "may change something besides its result")
            if dropout.may_draw(node) and not (node.users or splitting.mutated(node)):
                raise refusal(node, "draws random numbers that nothing uses")
            for target in splitting.mutated(node):
                if node.target is operator.setitem:
                    node.target, node.meta["example_value"] = _set_item, example(target)
                aliases = sharing[private.storage_id(example(target))]
                readers = [(each, user) for each in aliases for user in each.users if user > node]
                is_simple = is_tensor(node) and node.args[:1] == (target,) and aliases[0].op != "placeholder"
                if not is_simple or any(example(each) is not example(target) for each, _ in readers):
                    raise refusal(node, "changes a tensor in place")
                with graph.inserting_before(node):
                    node.update_arg(0, add(graph, node, "clone", target))
                for each, user in readers:
                    user.replace_input_with(each, node)
        for tensor in values.tensors_in(example(node)):
            sharing.setdefault(private.storage_id(tensor), []).append(node)


def _drop_empty_caches(graph: Graph) -> None:
    """transformers appends the first keys to `torch.tensor([])`, which a CUDA graph could not copy from the host."""
    for node in graph.find_nodes(op="call_function", target=torch.cat):
        parts = (
            [part for part in named(node, ["tensors"])["tensors"] if shape(part) != (0,)]
            if isinstance(node.args[0], list | tuple)
            else []
        )
        if len(parts) == 1 and example(parts[0]).dtype is example(node).dtype:
            node.op, node.target, node.args = "call_method", "clone", (parts[0],)
            node.kwargs = {"memory_format": torch.contiguous_format}


def flatten(module: GraphModule) -> Graph:
    """It raises `Unsupported` for a graph that has effects besides its outputs and its random numbers."""
    flattener = _Flattener()
    graph, at_first = flattener.graph, flattener.settings
    results = flattener.inline(module, None, None)
    graph.output(tuple(results))
    private.forget_inputs(graph)
    if flattener.settings != at_first:
        raise Unsupported(Cause.NOT_SKIPPED, "it leaves grad mode or autocast changed")
    _stop_changing_in_place(graph)
    _drop_empty_caches(graph)
    return graph


def entering(nodes: Sequence[Node]) -> list[Node]:
    inside = set(nodes)
    return [*dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in inside)]


def _shared_autocasts(found: Sequence[Settings]) -> tuple[tuple[Any, ...], ...]:
    levels = zip(*(each.autocasts for each in found), strict=False)
    return tuple(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


def common_settings(nodes: Sequence[Node]) -> Settings:
    found = [*map(settings, nodes)]
    return Settings(any(each.has_gradients for each in found), _shared_autocasts(found))


class _Emitter:
    def __init__(self, inputs: Sequence[Node], outer: Settings) -> None:
        self.graph, self.bodies, self._now = Graph(), dict[str, GraphModule](), outer
        self._entered: list[Node] = []
        self.new = {node: self.graph.placeholder(node.name) for node in inputs}
        for node, placeholder in self.new.items():
            placeholder.meta["example_value"] = example(node)

    def switch(self, wanted: Settings) -> None:
        now, call = self._now, self.graph.call_function
        kept = len(_shared_autocasts([now, wanted]))
        for _ in now.autocasts[kept:]:
            call(private.EXIT_AUTOCAST, (self._entered.pop(),))
        self._entered += [call(private.ENTER_AUTOCAST, arguments) for arguments in wanted.autocasts[kept:]]
        if wanted.has_gradients != now.has_gradients:
            call(private.SET_GRAD_ENABLED, (wanted.has_gradients,))
        self._now = wanted

    def copy(self, node: Node) -> None:
        self.switch(settings(node))
        self.new[node] = self.graph.node_copy(node, self.new.__getitem__)

    def checkpoint(self, nodes: list[Node], results: list[Node]) -> None:
        (original, notes), inputs = nodes[0].meta[_CHECKPOINT], entering(nodes)
        self.switch(outer := common_settings(nodes))
        body = self.bodies[title := f"wrap_body_{len(self.bodies)}"] = emit(nodes, inputs, results, outer, False)
        body.meta = notes.copy()
        args = self.graph.get_attr(title), *map(self.new.__getitem__, inputs)
        call = self.graph.call_function(original.target, args, original.kwargs)
        call.meta = original.meta | {"example_value": tuple(map(example, results))}
        for position, result in enumerate(results):
            self.new[result] = add(self.graph, call, operator.getitem, call, position)
            self.new[result].meta["example_value"] = example(result)


def emit(
    nodes: Sequence[Node], inputs: Sequence[Node], results: Sequence[Any], outer: Settings, checkpoints: bool = True
) -> GraphModule:
    """A graph like Dynamo's, of some flat nodes in this order. It is to be called under the `outer` settings."""
    emitter, kept = _Emitter(inputs, outer), {*nodes}
    for checkpoint, group in itertools.groupby(nodes, lambda node: checkpoints and node.meta[_CHECKPOINT]):
        run = [*group]
        if checkpoint and any(map(splitting.is_differentiable, run)):
            inside = {*run}
            emitter.checkpoint(
                run, [n for n in run if n in results or any(u in kept and u not in inside for u in n.users)]
            )
        else:
            for node in run:
                emitter.copy(node)
    emitter.switch(outer)
    emitter.graph.output(tuple(torch.fx.map_arg(tuple(results), emitter.new.__getitem__)))
    return GraphModule(emitter.bodies, emitter.graph)


def outside_checkpoints(node: Node) -> Node:
    node.meta[_CHECKPOINT] = None
    return node


def always_with_gradients(*nodes: Node) -> None:
    """For copies of a tensor, which must keep its gradient wherever in the program it was made."""
    for node in nodes:
        node.meta[_MODES] = settings(node)._replace(has_gradients=True)
