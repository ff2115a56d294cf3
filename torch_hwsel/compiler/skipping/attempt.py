"""A variant as it runs: whether it pays, its check, and one call."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node

from ... import _torch_private as private
from .. import active_call, values
from ..active_call import ActiveCall
from ..partition import analysis, eager_graphs
from ..partition.metadata import SMALL, GraphMetadata, Inputs
from ..passes import attention, dropout
from ..runtime import check
from ..state.modes import without_cudnn
from ..state.random_state import RandomState
from . import buckets, flat, packing, stages
from .partial import Partial
from .redo import Redo
from .variant import Variant

WINDOW = 12  # the latest calls, of which it notes whether skipping was in vain
_FULL = 0.85  # With this share of real positions, torch's attention gains more than packing would.
_LABELLED = 0.75  # With more labels than this, computing the logits twice costs more than the fused loss saves.
_MANY_LOGITS = 1 << 29  # From here on it is fused even so, for the memory.
# Skipping waits for the device, and costs the host a few milliseconds. Where a graph would replay the whole padded
# call, the multiply-adds that a forward saves must be worth that.
FEWEST_SAVED = 5e11


class Compiled(Protocol):
    """A graph that is compiled when it is first called."""

    def __call__(self, *args: Any) -> Sequence[Any]: ...

    def op_by_op(self, *args: Any) -> Sequence[Any]: ...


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


class Attempt:
    def __init__(self, own: Variant, later: Callable[[GraphModule], Compiled], has_graphs: bool) -> None:
        self.variant, self._later, self._has_graphs = own, later, has_graphs
        self._stages = [*own.stages, *own.after]
        self._compiled = [later(stage.module) for stage in self._stages]
        self.packs = any(stage.is_packed for stage in own.stages)
        self._rounding = self._to_bucket if has_graphs else buckets.exactly
        self._buckets = buckets.Buckets()
        self.in_vain: collections.deque[list[bool]] = collections.deque(maxlen=WINDOW)  # a flag for each call
        self.calls = 0
        symbols = enumerate(map(flat.example, own.placeholders))
        self._symbols = [(i, private.expression(each)) for i, each in symbols if isinstance(each, torch.SymInt)]

    def _to_bucket(self, kept: int, total: int) -> int:
        size = self._buckets(kept, total)
        if call := active_call.current():
            call.has_buckets = self._buckets.is_common(size)
        return size

    def _inputs(self, args: Sequence[Any], rounding: Any) -> dict[Node, Any]:
        own = self.variant
        return dict(zip(own.inputs, (rounding, *args) if self.packs else args, strict=True))

    def _handed(self, args: Sequence[Any], known: dict[Node, Any]) -> dict[Node, Any]:
        own = self.variant
        return dict(zip((*own.placeholders, *own.handed), (*args, *map(known.get, own.results)), strict=False))

    def is_worthwhile(self, args: Sequence[Any]) -> bool:
        """Judged by this call."""
        own = self.variant
        if "cache" in own.kinds or (self.packs and self._symbols and self._has_graphs):
            return True
        fewest = FEWEST_SAVED if self._has_graphs and not self._symbols else 0
        with check.isolated(RandomState({each.device for each in values.tensors_in(args)})):
            if self.packs:
                known, place = self._inputs(args, buckets.exactly), [each.is_packed for each in own.stages].index(True)
                first = own.stages[:place]
                stages.run(first, [eager_graphs.eager(stage.module) for stage in first], known)
                found, inside = known[own.results[-1]], [known[each] for each in own.stages[place].inputs]
                saved = (total := found.batch * found.length) - found.kept
                weights = sum(each.numel() for each in inside if isinstance(each, torch.nn.Parameter))
                return bool(found.kept < _FULL * total and saved * weights >= fewest)
            return any(
                logits >= _MANY_LOGITS
                or ((share < _LABELLED or not torch.is_grad_enabled()) and logits * width >= fewest)
                for logits, width, share in own.labels(args)
            )

    def check(self, original: GraphModule, args: Sequence[Any]) -> None:
        """Without dropout, against the graph as the script wrote it. It raises unless they agree."""
        own, count = self.variant, len(self.variant.stages)
        functions = [eager_graphs.eager(stage.module, edit=_drop_nothing) for stage in self._stages]
        whole, compared = eager_graphs.eager(original, edit=_drop_nothing), [*own.at_once, *filter(None, [own.partial])]
        masks: list[torch.Tensor] = []

        def candidate(*args: Any) -> list[Any]:
            stages.run(own.stages, functions[:count], known := self._inputs(args, buckets.Buckets()))
            stages.run(own.after, functions[count:], handed := self._handed(args, known))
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

    def __call__(self, call: ActiveCall, args: Sequence[Any], random: RandomState) -> Sequence[Any]:
        own, count, flag = self.variant, len(self.variant.stages), self.in_vain[-1]
        compiles = (stage.is_large and self.calls > 1 for stage in self._stages)
        functions = [each if does else each.op_by_op for each, does in zip(self._compiled, compiles, strict=True)]
        try:
            stages.run(own.stages, functions[:count], known := self._inputs(args, self._rounding))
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
        stages.run(own.after, functions[count:], handed)
        call.skipped.update(own.kinds)
        return [lazies[each] if each in own.skipped else handed.get(each, each) for each in own.outputs]
