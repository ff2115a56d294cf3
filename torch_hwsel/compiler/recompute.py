"""A backward pass that asks for more than compiled code can give: second derivatives, or batched gradients.

Hooks on the compiled autograd node see such a request. They run the segment again eagerly, from the inputs and the
random state of its forward, and put that run's gradients in place of the compiled ones.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from .. import _torch_private as private
from ..errors import HwselError
from . import analysis, runs
from .modes import Modes, RandomState

Gradients = tuple[torch.Tensor | None, ...]
# Other dropout numbers move a gradient by about the square root of the probability. Rounding moves it far less.
_AGREEMENT = 0.05


def _refuse(cause: str) -> NoReturn:
    raise HwselError(f"{cause}. Call hw.compile(model, enabled=False) before this step's forward")


def _separate(gradients: Gradients) -> Gradients | None:
    """A compiler computes equal gradients once. Two parameters must not end up with one `.grad` between them."""
    starts = [each.data_ptr() for each in gradients if each is not None]
    if len(set(starts)) == len(starts):
        return None
    seen, separate = set(), []
    for each in gradients:
        separate.append(each.clone() if each is not None and each.data_ptr() in seen else each)
        seen.add(each is not None and each.data_ptr())
    return tuple(separate)


def _distance(ours: Gradients, theirs: Gradients) -> float:
    pairs = [(a.detach(), b.detach()) for a, b in zip(ours, theirs, strict=True) if a is not None and b is not None]
    difference = sum(float((a - b).abs().float().square().sum()) for a, b in pairs)
    size = sum(float(b.abs().float().square().sum()) for _, b in pairs)
    return float((difference / size) ** 0.5) if size else float(difference > 0)


def is_plain(gradient: torch.Tensor, stay_eager: runs.StayEager | None) -> bool:
    """Whether compiled code can take this backward pass. If not, later calls of the kind are eager."""
    if gradient.is_sparse:  # A hook may not put a dense one in its place.
        _refuse("a compiled backward cannot take a sparse gradient")
    if not (torch.is_grad_enabled() or private.is_batched(gradient)):
        return True
    if stay_eager and (method := stay_eager()):
        method(runs.SECOND_DERIVATIVES if torch.is_grad_enabled() else runs.BATCHED_GRADIENTS)
    return False


class Forward:
    """What one call keeps so that it can be repeated. Make it before the call, and call `keep` after."""

    def __init__(self, function: Callable[..., Any], facts: analysis.Facts, modes: Modes, args: Sequence[Any]) -> None:
        self._function, self.facts, self._modes = function, facts, modes
        self.random = RandomState(facts.devices) if facts.is_random else None
        self._old_values = {i: args[i].clone() for i in facts.read_and_written}

    def keep(self, inputs: Sequence[Any], saved: list[torch.Tensor]) -> None:
        self.inputs, self._saved = inputs, saved
        self._input_versions = private.versions([inputs[i] for i in self.facts.tensors])
        self._saved_versions = private.versions(saved)

    def check_saved(self) -> None:
        """AOTAutograd does not check every tensor that it saves, and a graph checks none."""
        if self._saved and self._saved_versions != private.versions(self._saved):
            _refuse("a tensor that the compiled backward needs was modified by an inplace operation after the forward")

    def finish(self) -> None:
        """At the end of each backward."""
        if not private.backward_keeps_graph():
            self.inputs, self._saved, self._old_values = [], [], {}

    def repeat(self) -> tuple[torch.Tensor, list[Any], bool]:
        """The result, the inputs to differentiate it by, and whether it has drawn random numbers."""
        facts, inputs = self.facts, [*self.inputs]
        if not inputs:
            _refuse("this backward must repeat a compiled forward, whose inputs an earlier backward has freed")
        versions = zip(facts.tensors, self._input_versions, strict=True)
        if any(private.versions([inputs[i]]) != [was] for i, was in versions if i not in facts.written):
            _refuse("this backward must repeat a compiled forward, whose inputs have since been changed in place")
        present = RandomState(facts.devices)
        try:
            with self._modes.restored(), private.outside_batched_backward():
                torch.clear_autocast_cache()
                for i in facts.written:
                    inputs[i] = self._old_values.get(i, inputs[i]).clone()
                with torch.enable_grad():
                    for i in facts.tensors:  # One input may come from another, and its gradient must stop here.
                        if inputs[i].requires_grad:
                            inputs[i] = inputs[i][...]  # `view_as` would change the strides of axes of size 1.
                if self.random:
                    self.random.restore()
                result = self._function(*inputs)[facts.result]
                return result, inputs, bool(self.random and not self.random.equals(RandomState(facts.devices)))
        finally:
            present.restore()


class Hooks:
    """Those on one call's compiled node."""

    def __init__(self, node: Any, forward: Forward, stay_eager: runs.StayEager | None) -> None:
        self._forward, self._stay_eager = forward, stay_eager
        self._gradient: torch.Tensor | None = None  # the result's, if the compiled code cannot take it
        self._is_unused = False
        node.register_prehook(self._before)
        node.register_hook(self._after)

    @private.hidden_from_dynamo
    def _before(self, gradients: Gradients) -> Gradients | None:
        self._forward.check_saved()
        gradient = next((each for each in gradients if each is not None), None)
        self._gradient, self._is_unused = None, gradient is None
        if gradient is None or is_plain(gradient, self._stay_eager):
            return None
        self._gradient = gradient
        # The compiled backward runs in any case, so it gets a plain gradient.
        if private.is_batched(gradient):
            plain = torch.ones(gradient.shape, dtype=gradient.dtype, device=gradient.device)
        else:
            plain = gradient.detach()
        return tuple(None if each is None else plain for each in gradients)

    @private.hidden_from_dynamo
    def _after(self, compiled: Gradients, given: Gradients) -> Gradients | None:
        gradient, self._gradient = self._gradient, None
        try:
            if self._is_unused:  # AOTAutograd has put zeros in the place of the missing gradient.
                return (None,) * len(compiled)
            if gradient is None:
                return _separate(compiled)
            return self._recompute(gradient, compiled, next(each for each in given if each is not None))
        finally:
            self._forward.finish()

    def _recompute(self, gradient: torch.Tensor, compiled: Gradients, plain_gradient: torch.Tensor) -> Gradients:
        forward = self._forward
        result, inputs, has_drawn = forward.repeat()
        edges = {i: analysis.edge(forward.inputs[i]) for i in forward.facts.tensors if inputs[i].requires_grad}

        def backward(gradient: torch.Tensor, create_graph: bool) -> Gradients:
            """In the order of the compiled node's edges."""
            wanted = [inputs[i] for i in edges]
            found = torch.autograd.grad(result, wanted, gradient, True, create_graph, allow_unused=True)
            by_edge: dict[Any, list[torch.Tensor]] = collections.defaultdict(list)
            for edge, value in zip(edges.values(), found, strict=True):
                by_edge[edge] += [] if value is None else [value]
            parts = [
                by_edge.pop(edge, []) if old is not None else []
                for edge, old in zip(private.current_autograd_node().next_functions, compiled, strict=True)
            ]
            return tuple(sum(each[1:], each[0]) if each else None for each in parts)

        if has_drawn and _distance(backward(plain_gradient, False), compiled) > _AGREEMENT:
            _refuse("this backward must repeat a compiled forward, whose random numbers eager mode draws differently")
        return backward(gradient, torch.is_grad_enabled())
