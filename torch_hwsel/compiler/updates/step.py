"""A graph and its actions. A small net's are replayed as one CUDA graph, once its forward is replayed by itself."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ... import _torch_private as private
from .. import active_call, values
from ..active_call import ActiveCall
from ..cudagraphs import in_place
from ..cudagraphs.graph_pool import GraphPool
from ..history import EAGER, REPLAYED
from ..reasons import Cause, Reason, Unsupported, absorb
from ..runtime.copies import without_repeats
from ..skipping import weights
from . import markers, optimizers
from .markers import Update
from .plan import Function, Plan

LARGEST = 64 << 20  # bytes of a graph's inputs. The host does not bound a larger step, and the check would copy it all.
MOST_PLANS = 8
_TOLERANCE = 0.05
_EFFECT = "its backward and its optimizer are not replayed with it"
_CHANGING = Reason(Cause.CHANGING_NUMBER, "its sizes or its optimizer's settings keep changing")


def act(update: Update, outputs: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    """As the script has written it. It gives the script's results."""
    given: list[Any] = []
    for marker, owner, clipped, numbers in update.actions:
        if clip := markers.CLIPS.get(marker):
            given.append(clip([args[i] for i in clipped], *numbers))
        else:
            given.append(getattr(outputs[-1] if marker is markers.backward else owner(), marker.__name__)())
    return update.gather(outputs, given)


def _off(before: in_place.Tensors, ours: in_place.Tensors, theirs: in_place.Tensors) -> float:
    """The upper quartile, over the tensors' changes. One whose gradient is only rounding changes at random."""
    changes = (
        (a.float() - old.float(), b.float() - old.float()) for old, a, b in zip(before, ours, theirs, strict=True)
    )
    found = sorted(in_place.difference(a, b) for a, b in changes if a.any() or b.any())
    return found[len(found) * 3 // 4] if found else 0.0


def _has_hooks(node: Any) -> bool:
    """Libraries that reduce or offload gradients hook the nodes that accumulate them. Only a handle shows those."""
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *gradients: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


class WholeStep:
    def __init__(
        self,
        update: Update,
        forward: Function,
        inputs: Sequence[Any],
        is_random: bool,
        pool_type: type[GraphPool],
        ops: int,
        place: str,
    ) -> None:
        self._update, self._forward, self._is_random, self._ops, self._place = update, forward, is_random, ops, place
        tensors = {i: each for i, each in enumerate(inputs) if isinstance(each, torch.Tensor)}
        self._device, self._pool_type = values.main_device(t.device for t in tensors.values()), pool_type
        self._static = [i for i, t in tensors.items() if t.requires_grad or private.has_fixed_address(t)]
        self._learning = [i for i, t in tensors.items() if t.requires_grad]
        self._copied = [i for i in tensors if i not in self._static]
        self._numbers = [i for i in range(len(inputs)) if i not in tensors]
        self._graphs = in_place.Graphs(pool_type, self._device)
        self._plans: dict[Hashable, tuple[Plan, list[int]]] = {}  # with the inputs that the forward writes to
        self._refused: dict[Hashable, Reason] = {}
        self._latest: collections.deque[Hashable] = collections.deque(maxlen=MOST_PLANS)

    def _involved(self, args: Sequence[Any]) -> list[torch.Tensor]:
        owners = dict.fromkeys(owner for action in self._update.actions if (owner := action.owner()) is not None)
        return [weight for owner in owners for weight in optimizers.weights_of(owner)] + [args[i] for i in self._static]

    def _key(self, args: Sequence[Any], involved: list[torch.Tensor]) -> Hashable:
        found: list[Any] = [self._pool_type.current_stream(self._device), private.precision_switches()]
        found += [(t.data_ptr(), getattr(t.grad, "layout", None)) for t in involved]
        found += [(args[i].shape, args[i].stride()) for i in self._copied] + [args[i] for i in self._numbers]
        found += [optimizers.key(each.owner()) for each in self._update.actions if each.marker is markers.step]
        return *found, private.cudnn_is_deterministic()

    def replay(self, call: ActiveCall, args: Sequence[Any]) -> list[Any] | None:
        """The script's results, or None if nothing has run."""
        if not self._plans or weights.are_watched():  # Those are copied when an optimizer touches them.
            return None
        involved = self._involved(args)
        if not (found := self._plans.get(key := self._key(args, involved))) or not self._graphs.can_replay(key):
            return None
        (plan, written), changed = found, list[torch.Tensor]()
        plan.copy_in(args)
        for optimizer, group in plan.each_group():
            group.before(optimizer)
        if not self._graphs.has(key):
            changed = [without_repeats(args[i].data) for i in self._static] + [*plan.outputs, *plan.norms.values()]
            changed += [tensor for optimizer, group in plan.each_group() for tensor in group.changed(optimizer)]
        try:
            self._graphs.run(key, lambda: plan.run(self._for_capture, args), changed, _TOLERANCE, self._is_random, _off)
        except Exception as error:
            if not changed:
                raise
            self._plans.clear()
            self._refused[None] = absorb(error, "capturing").at(_EFFECT, self._place)
            return None
        call.work[REPLAYED, None] += self._ops
        increment_version([args[i] for i in written])
        return plan.finish(args, involved)

    def _for_capture(self, *args: Any) -> Sequence[Any]:
        call = ActiveCall(False, None, None)  # type: ignore[arg-type]
        call.is_captured_whole = True
        return active_call.during(call, self._forward, *args)

    def run(self, call: ActiveCall, args: Sequence[Any]) -> Sequence[Any]:
        """Only the graph, whose actions are to follow. A later call like this one may then be replayed."""
        tensors = [*self._static, *self._copied]
        work, versions = call.work.copy(), private.versions([args[i] for i in tensors])
        outputs = self._forward(*args)
        routes = {route for (route, reason), ops in call.work.items() if ops != work.get((route, reason))}
        if routes != {REPLAYED}:  # Its parts have said why.
            return outputs
        if not (reason := self._refused.get(None)):
            now = private.versions([args[i] for i in tensors])
            written = [i for i, before, after in zip(tensors, versions, now, strict=True) if before != after]
            reason = self._prepare(args, outputs, written)
        if reason:
            call.work[EAGER, reason] += len(self._update.actions)
        return outputs

    def _prepare(self, args: Sequence[Any], outputs: Sequence[Any], written: list[int]) -> Reason | None:
        involved = self._involved(args)
        if (key := self._key(args, involved)) in self._plans or key in self._refused:
            return self._refused.get(key)
        self._latest.append(key)
        if self._latest.count(key) < 2:
            return None if len(self._latest) < MOST_PLANS else _CHANGING.at(_EFFECT, self._place)
        if len(self._plans) + len(self._refused) >= MOST_PLANS:
            self._plans, self._refused = {}, {}
            self._graphs.clear()
        try:
            is_elsewhere = any(t.device != self._device for t in values.tensors_in(args))
            if is_elsewhere or not {*written}.isdisjoint(self._copied):
                raise Unsupported(Cause.MUTATION, "it changes an input in place, or takes one from the CPU")
            edges = {i: values.edge(args[i]) for i in self._learning}
            if any(_has_hooks(node) for node, _ in edges.values()):
                raise Unsupported(Cause.TRANSFORM, "a hook waits for a weight's gradient")
            reached = values.reached(outputs[-1], {*edges.values()})
            plan = Plan(self._update, args, self._copied)
            plan.arrange(outputs, [i for i in edges if edges[i] in reached], args, involved)
            self._plans[key] = plan, written
        except Exception as error:
            self._refused[key] = absorb(error, "capturing").at(_EFFECT, self._place)
        return self._refused.get(key)
