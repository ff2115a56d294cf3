"""One call's way back to what it has skipped, and the autograd node through which its results leave.

That node passes gradients on to the work that was done. Once a skipped output has a gradient, or a hook, they go
through a second run of the call instead, which computes everything.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from .. import active_call
from ..partition.metadata import SMALL
from ..runtime import recompute
from ..state.modes import Modes
from ..state.random_state import RandomState, drawing_from
from . import weights
from .lazy import Late, Lazy
from .partial import Partial


class Output(NamedTuple):
    """A skipped one."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool


class Redo:
    """Make it before the call. `function` gives the call's differentiable results, and then its skipped outputs."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], random: RandomState) -> None:
        self._function, self._args, self._random = function, args, random
        self._modes, self._dispatch = Modes.current(), private.dispatch_state()
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        is_watched = [type(each) is torch.nn.Parameter or each.nbytes > SMALL for each in tensors]
        self._copies = {
            id(t): t.detach().clone() for t, watched in zip(tensors, is_watched, strict=True) if not watched
        }
        self._watched = [t for t, watched in zip(tensors, is_watched, strict=True) if watched]
        self.sources = [each for each in tensors if each.requires_grad] if self._modes.has_gradients else []
        self._outputs: Sequence[Output] = ()
        self._values: Sequence[torch.Tensor] | None = None
        self._graph: tuple[Sequence[torch.Tensor], list[torch.Tensor]] | None = None
        self._watch: Callable[[], weights.Watch | None] = lambda: None
        self.on_read: Callable[[], Any] = lambda: None
        self.is_hooked = False

    def _run(self, has_gradients: bool) -> tuple[Sequence[torch.Tensor], list[torch.Tensor]]:
        """Its results, and what stands for each of the `sources`."""
        if not (watch := self._watch()):
            raise weights.LostError("a skipped output has a gradient, though nothing has read it or holds it")
        self._watch = lambda: watch  # A backward may come when the script no longer holds what it has read.
        self.on_read()
        modes = self._modes._replace(has_gradients=has_gradients)
        with (
            private.dispatching_as(self._dispatch),
            modes.restored(),
            drawing_from(self._random),
            private.without_subclasses(),
        ):
            torch.clear_autocast_cache()
            old = watch.as_they_were() | self._copies
            old |= {id(each): recompute.with_values(each, old[id(each)]) for each in self.sources if has_gradients}
            results = active_call.during(None, self._function, *(old.get(id(each), each) for each in self._args))
            torch.clear_autocast_cache()
        return results, [old[id(each)] for each in self.sources]

    def values(self) -> Sequence[torch.Tensor]:
        if self._values is None:
            found = zip(self._run(has_gradients=False)[0][-len(self._outputs) :], self._outputs, strict=True)
            with private.dispatching_as(self._dispatch), torch.no_grad():
                self._values = [_laid_out(value, output) for value, output in found]
        return self._values

    def graph(self) -> tuple[Sequence[torch.Tensor], list[torch.Tensor]]:
        self._graph = self._graph or self._run(has_gradients=True)
        return self._graph

    def _hooked(self, position: int) -> torch.Tensor:
        self.is_hooked = True
        return self.graph()[0][position - len(self._outputs)]

    def _value(self, position: int, watch: weights.Watch) -> torch.Tensor:
        """The weights are watched for as long as a lazy tensor holds the `watch` here."""
        return self.values()[position]

    def leave(self, results: list[torch.Tensor], outputs: Sequence[Output], partial: tuple[int, Partial] | None) -> Any:
        """The differentiable results as the script gets them, and then the lazy outputs."""
        watch = weights.watch(self._watched, self.values)
        self._watch, self._outputs, lazies = weakref.ref(watch), outputs, []
        for i, output in enumerate(outputs):
            known = Partial(partial[1].values.detach(), partial[1].is_known) if partial and partial[0] == i else None
            lazies.append(lazy := Lazy.of(Late(functools.partial(self._value, i, watch), known), *output[:4]))
            lazy.watch = watch  # type: ignore[attr-defined]
            if output.requires_grad:
                lazy.in_full, lazy.anchor = functools.partial(self._hooked, i), self.sources[0]
        if not any(output.requires_grad for output in outputs):
            return *results, *lazies
        given = partial[1].values if partial else None
        return _Leave.apply(self, (lazies, outputs, partial, len(results)), given, *results, *self.sources)

    def gradients(self, given: Sequence[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
        """Of the sources."""
        results, inputs = self.graph()
        pairs = [(result, each) for result, each in zip(results, given, strict=True) if each is not None]
        ends, flows = zip(*pairs, strict=True) if pairs else ((), ())
        if not ends:
            return [None] * len(inputs)
        return torch.autograd.grad(ends, inputs, flows, True, torch.is_grad_enabled(), allow_unused=True)


def _laid_out(value: torch.Tensor, output: Output) -> torch.Tensor:
    if value.stride() == output.strides and not value.storage_offset():
        return value
    return value.new_empty_strided(output.shape, output.strides).copy_(value)


class _Leave(torch.autograd.Function):
    @staticmethod
    @private.hidden_from_dynamo
    def forward(ctx: Any, redo: Redo, notes: Any, partial: torch.Tensor | None, *tensors: torch.Tensor) -> Any:
        lazies, outputs, known, ctx.count = notes
        ctx.redo, ctx.weak, ctx.sources = redo, weakref.ref(redo), len(redo.sources)
        ctx.known = known and (known[0], known[1].is_known)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(lazy for lazy, each in zip(lazies, outputs, strict=True) if not each.requires_grad)
        )
        return *(each.detach() for each in tensors[: ctx.count]), *lazies

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        weights.arm()  # A compiled function may go on to change them.
        redo, direct, late, partial = ctx.weak(), [*gradients[: ctx.count]], [*gradients[ctx.count :]], None
        if not private.backward_keeps_graph():
            ctx.redo = None
        again: list[torch.Tensor | None] = [None] * ctx.count
        if redo and redo.is_hooked:
            direct, again = again, direct
        elif ctx.known and (each := late[ctx.known[0]]) is not None and Partial(each, ctx.known[1]).is_zero_elsewhere():
            partial, late[ctx.known[0]] = each, None
        if all(each is None for each in (*again, *late)):
            return None, None, partial, *direct, *[None] * ctx.sources
        if not redo:
            raise recompute.BackwardError(recompute.SECOND_TIME)
        return None, None, partial, *direct, *redo.gradients([*again, *late])
