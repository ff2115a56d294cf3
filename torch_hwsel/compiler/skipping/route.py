"""Chooses for each call of a graph whether work is skipped, and checks that it may be."""

import collections
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from ... import _torch_private as private
from .. import active_call, sources, values
from ..active_call import ActiveCall
from ..history import EAGER
from ..partition import analysis, eager_graphs
from ..partition.metadata import SMALL, GraphMetadata, Inputs
from ..passes import attention, dropout
from ..reasons import EAGER_PART, Cause, Reason, Unsupported, absorb, log
from ..runtime import check
from ..state.modes import without_cudnn
from ..state.random_state import RandomState
from . import buckets, flat, head, packing, variant
from .partial import Partial
from .redo import Redo
from .tokens import Tokens
from .variant import Variant

WINDOW, MOST_IN_VAIN = 12, 3  # Skipping stops once it was in vain for this many of the latest calls, or for the first.
_FULL = 0.85  # With fixed shapes, and this share of real positions, torch's attention gains more than packing would.
_LABELLED = 0.75  # With more labels than this, computing the logits twice costs more than the fused loss saves.
_MANY_LOGITS = 1 << 29  # From here on it is fused even so, for the memory.
_FIRST_CALL = Reason(Cause.WARM_UP, "it is compiled once the script has shown what it reads", effect=EAGER_PART)
_READ = Reason(Cause.NOT_SKIPPED, "the script reads the logits, or values at the padding", effect="no work is skipped")


class Compiled(Protocol):
    """A graph that is compiled when it is first called."""

    def __call__(self, *args: Any) -> Sequence[Any]: ...

    def op_by_op(self, *args: Any) -> Sequence[Any]: ...


def _attentions(graph: Graph) -> list[Node]:
    return graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)


def _may_have_padding(graph: Graph, static: Sequence[int]) -> bool:
    """Whether its lengths vary, or a mask comes from the batch."""
    placeholders = graph.find_nodes(op="placeholder")
    given = [each for i, each in enumerate(placeholders) if i not in static]
    from_batch = flat.descendants(graph, given)
    found = [attention.arguments(node) for node in _attentions(graph)]
    return (
        bool(found)
        and all(len(flat.shape(each["query"])) == 4 for each in found)
        and any(
            each.get("attn_mask") in from_batch or not isinstance(flat.shape(each["query"])[2], int) for each in found
        )
    )


def _variants(module: GraphModule, static: Sequence[int], notes: list[Reason]) -> Iterator[Variant]:
    """The one that skips most comes first."""
    for packs in (True, False):
        try:
            graph = flat.flatten(module)
            fused, tokens = head.fuse(graph), None
            if packs and _may_have_padding(graph, static):
                tokens = Tokens(graph, (attentions := _attentions(graph))[len(attentions) // 2])
                if 2 * len(tokens.packed.keys() & attentions) < len(attentions):
                    obstacle = tokens.obstacle or attentions[0]
                    raise flat.refusal(obstacle, "needs the padding, so that is computed")
            if tokens or (fused and not packs):
                yield Variant(graph, fused, tokens, static)
        except Unsupported as error:
            log.info("work is not skipped: %s", error.reason)
            notes.append(error.reason._replace(effect="some work is not skipped"))


def _drop_nothing(node: Node) -> None:
    if dropout.chance(node):
        node.args, node.kwargs = (node.args[0], 0.0), {}
    elif node.target is dropout.by_hash:
        node.update_arg(1, 0.0)
    elif node.target is dropout.new_key:
        node.target, node.args, node.kwargs = torch.zeros, (2,), {"dtype": torch.int32, "device": node.args[0]}
    elif node.target is packing.attend:
        node.update_arg(5, 0.0)
    elif node.target is F.scaled_dot_product_attention:
        node.args, node.kwargs = (), attention.arguments(node) | {"dropout_p": 0.0}


def _as_one_result(outputs: Sequence[Any]) -> list[Any]:
    """The check differentiates one output. A loss is compared alone too."""
    differentiable = [each.flatten().float() for each in values.tensors_in(outputs) if each.requires_grad]
    small = [each for each in outputs if values.nbytes(each) <= SMALL or not each.requires_grad]
    alone = private.map_tensors(lambda each: each.detach().clone(), small)
    return [torch.cat(differentiable) if differentiable else None, *alone]


class _Attempt:
    """A variant as it runs."""

    def __init__(self, own: Variant, later: Callable[[GraphModule], Compiled], has_graphs: bool) -> None:
        self.variant, self._later = own, later
        self._stages = [*own.stages, *own.after]
        self._compiled = [later(stage.module) for stage in self._stages]
        self.packs = any(stage.is_packed for stage in own.stages)
        self._rounding = (buckets.Buckets() if has_graphs else buckets.exactly) if self.packs else None
        self.in_vain: collections.deque[list[bool]] = collections.deque(maxlen=WINDOW)  # a flag for each call
        self.calls = 0
        symbols = enumerate(map(flat.example, own.placeholders))
        self._symbols = [(i, private.expression(each)) for i, each in symbols if isinstance(each, torch.SymInt)]

    def _inputs(self, args: Sequence[Any], rounding: Any) -> dict[Node, Any]:
        own = self.variant
        return dict(zip(own.inputs, (rounding, *args) if self.packs else args, strict=True))

    def _handed(self, args: Sequence[Any], known: dict[Node, Any]) -> dict[Node, Any]:
        own = self.variant
        return dict(zip((*own.placeholders, *own.handed), (*args, *map(known.get, own.results)), strict=False))

    def is_worthwhile(self, args: Sequence[Any]) -> bool:
        """Judged by this call."""
        own = self.variant
        if self.packs and self._symbols:
            return True
        known, stages = self._inputs(args, buckets.exactly), own.stages[:-2]
        with check.isolated(RandomState({each.device for each in values.tensors_in(args)})):
            if self.packs:
                variant.run(stages, [eager_graphs.eager(stage.module) for stage in stages], known)
                return bool(known[own.results[-1]].is_kept.float().mean() < _FULL)
            return not torch.is_grad_enabled() or any(
                logits >= _MANY_LOGITS or share < _LABELLED for logits, share in own.labels(args)
            )

    def check(self, original: GraphModule, args: Sequence[Any]) -> None:
        """Without dropout, against the graph as the script wrote it. It raises unless they agree."""
        own, count = self.variant, len(self.variant.stages)
        functions = [eager_graphs.eager(stage.module, edit=_drop_nothing) for stage in self._stages]
        whole, compared = eager_graphs.eager(original, edit=_drop_nothing), [*own.at_once, *filter(None, [own.partial])]
        masks: list[torch.Tensor] = []

        def candidate(*args: Any) -> list[Any]:
            variant.run(own.stages, functions[:count], known := self._inputs(args, buckets.Buckets()))
            variant.run(own.after, functions[count:], handed := self._handed(args, known))
            if own.partial:
                masks[:], handed[own.partial] = [known[own.results[-1]].is_kept[..., None]], known[own.results[-2]]
            return _as_one_result([handed[each] for each in compared])

        def reference(*args: Any) -> list[Any]:
            found = dict(zip(own.outputs, whole(*args), strict=True))
            if own.partial:
                found[own.partial] = found[own.partial].where(masks[0], 0)
            return _as_one_result([found[each] for each in compared])

        tensors = [i for i, each in enumerate(args) if isinstance(each, torch.Tensor)]
        variables = [i for i in tensors if not isinstance(args[i], torch.nn.Parameter)]
        inputs = Inputs(analysis.input_names(own.placeholders), tensors, variables, (), (), (), (), (), ())
        result = 0 if any(getattr(flat.example(each), "requires_grad", False) for each in compared) else None
        meta = GraphMetadata({args[i].device for i in tensors}, inputs, result, 0, False, True, True)
        with without_cudnn():
            with check.isolated(RandomState(meta.devices)):
                candidate(*args)  # It raises if this batch cannot be packed.
            check.compare(reference, candidate, meta, args)

    @functools.cached_property
    def _in_full(self) -> Callable[..., Any]:
        return self._later(self.variant.in_full()).op_by_op

    def _redo(self, *args: Any) -> Any:
        return self._in_full(*args)

    def __call__(self, call: ActiveCall, args: Sequence[Any], random: RandomState | None) -> Sequence[Any]:
        own, count, flag = self.variant, len(self.variant.stages), self.in_vain[-1]
        compiles = (stage.is_large and self.calls > 1 for stage in self._stages)
        functions = [each if does else each.op_by_op for each, does in zip(self._compiled, compiles, strict=True)]
        call.has_buckets = isinstance(self._rounding, buckets.Buckets)
        try:
            variant.run(own.stages, functions[:count], known := self._inputs(args, self._rounding))
        finally:
            call.has_buckets = False
        handed = self._handed(args, known)
        if own.skipped:
            redo, partial = Redo(self._redo, args, random), None
            redo.on_read = functools.partial(flag.__setitem__, 0, True)
            if own.partial:
                states, is_kept = known[own.results[-2]], known[own.results[-1]].is_kept[..., None]
                partial = (own.skipped.index(own.partial), Partial(states, is_kept.expand_as(states)))
            outputs = own.shapes(tuple((symbol, args[i]) for i, symbol in self._symbols))
            results = redo.leave([handed[each] for each in own.differentiable], outputs, partial)
            lazies = dict(zip(own.skipped, results[len(own.differentiable) :], strict=True))
            handed.update(zip(own.differentiable, results, strict=False))
        variant.run(own.after, functions[count:], handed)
        call.skipped.update(own.kinds)
        return [lazies[each] if each in own.skipped else handed.get(each, each) for each in own.outputs]


class Route:
    """What runs a graph in which work might be skipped. `plain` runs all of it."""

    def __init__(
        self, module: GraphModule, static: Sequence[int], later: Callable[[GraphModule], Compiled], has_graphs: bool
    ) -> None:
        self._notes: list[Reason] = []
        self._module, self._plain = module, later(eager_graphs.copy_of(module))
        self._ops, self._place = analysis.weight(module), sources.place_of_nodes(module.graph.nodes)
        self._devices = {each.device for each in values.tensors_in([*map(flat.example, module.graph.nodes)])}
        self._attempts = (_Attempt(each, later, has_graphs) for each in _variants(module, static, self._notes))
        self.attempt = next(self._attempts, None)

    def _give_up(self, reason: Reason | None, tries_next: bool) -> None:
        if reason:
            log.info("%s", reason := reason.at(reason.effect or "no work is skipped", self._place))
            self._notes.append(reason)
        self.attempt = next(self._attempts, None) if tries_next else None

    def _settle(self, args: Sequence[Any]) -> None:
        """Go on to the first attempt that may serve this call."""
        while attempt := self.attempt:
            if attempt.calls:
                flags = [flag[0] for flag in attempt.in_vain]
                if sum(flags) >= MOST_IN_VAIN or flags == [True]:
                    self._give_up(_READ, tries_next=False)
                return
            try:
                if attempt.is_worthwhile(args):
                    return attempt.check(self._module, args)
                self._give_up(None, tries_next=True)
            except Exception as error:
                self._give_up(absorb(error, "skipping"), tries_next=True)

    def __call__(self, *args: Any) -> Sequence[Any]:
        if not (call := active_call.current()):
            return self._plain.op_by_op(*args)
        start = time.perf_counter()
        self._settle(args)
        call.notes += self._notes
        if not (attempt := self.attempt):
            return self._plain(*args)
        attempt.calls += 1
        attempt.in_vain.append([False])
        if attempt.calls == 1:
            call.will_compile, call.seconds_checking = True, call.seconds_checking + time.perf_counter() - start
            call.work[EAGER, _FIRST_CALL] += self._ops
        random = RandomState(self._devices) if attempt.variant.is_random else None
        try:
            return attempt(call, args, random)
        except Unsupported as error:
            attempt.in_vain[-1][0] = True
            call.work[EAGER, error.reason.at(EAGER_PART, self._place)] += self._ops
        if random:
            random.restore()
        return self._plain.op_by_op(*args)


def may_skip(module: GraphModule) -> bool:
    """A quick look, which spares other graphs the analysis."""
    return any(node.target in (F.cross_entropy, F.scaled_dot_product_attention) for node in eager_graphs.nodes(module))
