"""A backward pass that asks for more than compiled code can give, such as second derivatives or batched gradients.

It runs the forward again, from the inputs and the random state that it had, and takes that run's gradients.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from .. import _torch_private as private
from ..errors import HwselError
from . import analysis, buffers, runs
from .modes import Modes
from .random_state import RandomState, drawing_from

Gradients = Sequence[torch.Tensor | None]


class BackwardError(HwselError, RuntimeError):
    """Autograd raises a RuntimeError for the same mistakes."""


def _separate(gradients: Gradients) -> Gradients:
    """A compiler computes equal gradients once. Two parameters must not end up with one `.grad` between them."""
    starts = [each.data_ptr() for each in gradients if each is not None]
    if len(set(starts)) == len(starts):
        return gradients
    seen, separate = set(), []
    for each in gradients:
        separate.append(each.clone() if each is not None and each.data_ptr() in seen else each)
        seen.add(each is not None and each.data_ptr())
    return separate


class _WithValues(torch.autograd.Function):
    """Other values in a tensor's place. Their gradient goes to that tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, values: Callable[[], torch.Tensor]) -> torch.Tensor:
        return values()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return gradient, None


class Forward:
    """What one call keeps so that it can be repeated. Make it before the call, and call `keep` after."""

    def __init__(
        self,
        function: Callable[..., Any],
        facts: analysis.Facts,
        modes: Modes,
        args: Sequence[Any],
        run: runs.Run | None,
    ) -> None:
        self._function, self._facts, self._modes = function, facts, modes
        self._stay_eager = run.stay_eager if run else None
        self.random = RandomState(facts.devices) if facts.is_random else None
        self.old_values = {i: args[i].clone() for i in facts.read_and_written}
        self._is_spent = False  # whether a backward has freed what the compiled code saved

    def keep(self, inputs: Sequence[Any], saved: list[torch.Tensor], backed_up: Sequence[int]) -> None:
        self.inputs, self._saved = [*inputs], saved
        tensors = [inputs[i] for i in self._facts.tensors]
        self._memory = [*map(torch.Tensor.detach, tensors)]  # Assigning to `.data` leaves these as they are.
        self._versions, self._saved_versions = private.versions(tensors), private.versions(saved)
        if backed_up:
            self._back_up(backed_up)

    def _back_up(self, positions: Iterable[int]) -> None:
        by_dtype = collections.defaultdict(list)
        for i in positions:
            if type(value := self.inputs[i]) is torch.nn.Parameter:
                by_dtype[value.dtype].append(i)
            elif value.requires_grad:  # A change in place would also change its history, which the copy keeps.
                with torch.enable_grad():
                    self.old_values[i] = value.clone()
            else:
                self.old_values[i] = buffers.without_repeats(value).clone()
        with torch.no_grad():
            for batch in by_dtype.values():
                self.old_values.update(zip(batch, private.clone_all([self.inputs[i] for i in batch]), strict=True))

    def back_up_the_rest(self) -> None:
        """For a call whose next backward will have to repeat it."""
        self._back_up({*self._facts.free_inputs} - self.old_values.keys() - self.changed())

    def drop_unneeded_backups(self) -> None:
        """Those that `back_up_the_rest` has made of inputs that are still as they were."""
        for i in {*self._facts.free_inputs} - {*self._facts.backed_up} - self.changed():
            self.old_values.pop(i, None)

    def changed(self) -> set[int]:
        """The inputs that the script has since changed in place."""
        now = zip(self._facts.tensors, private.versions(self._memory), self._versions, strict=True)
        return {i for i, version, was in now if version != was and i not in self._facts.written}

    def _moved(self) -> list[int]:
        """The inputs that the script has since given other memory."""
        pairs = zip(self._facts.tensors, self._memory, strict=True)
        return [i for i, old in pairs if self.inputs[i].data_ptr() != old.data_ptr()]

    def backward(
        self, node: Any, gradient: torch.Tensor | None, wanted: Sequence[int], compiled: Callable[[], Gradients | None]
    ) -> Gradients:
        """The gradients of the `wanted` inputs: those of `compiled()`, if it can take this pass and gives any."""
        if gradient is None:
            return [None] * len(wanted)
        if not self.inputs:
            raise BackwardError(
                "Trying to backward through the graph a second time. Pass retain_graph=True to the first"
            )
        if self._saved and self._saved_versions != private.versions(self._saved):  # AOTAutograd checks only some.
            raise BackwardError(
                "a tensor that the backward needs was modified by an inplace operation after the forward"
            )
        is_plain = self._is_plain(gradient) and not self._is_spent and not self._moved()
        if not is_plain or (gradients := compiled()) is None:
            result, inputs = self._repeat(wanted)
            gradients = torch.autograd.grad(
                result, [inputs[i] for i in wanted], gradient, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
        if not private.backward_keeps_graph():
            self._is_spent = True
            # Eager mode frees only the saved tensors of the ops that this pass has run.
            if self._facts.saves_tensors and private.backward_runs_all_after(node):
                self.inputs, self._memory, self._saved, self.old_values = [], [], [], {}
        return gradients

    def _is_plain(self, gradient: torch.Tensor) -> bool:
        """A kind that takes second derivatives or batched gradients will again, so its later calls are eager."""
        if not (torch.is_grad_enabled() or private.is_batched(gradient)):
            return gradient.layout is torch.strided
        if self._stay_eager and (method := self._stay_eager()):
            method(runs.SECOND_DERIVATIVES if torch.is_grad_enabled() else runs.BATCHED_GRADIENTS)
        return False

    def _as_they_were(self, wanted: Sequence[int]) -> list[Any]:
        """Each is a new node for autograd. One input may come from another, and its gradient must stop here."""
        facts, inputs, changed = self._facts, [*self.inputs], self.changed()
        if lost := sorted(changed - self.old_values.keys()):
            raise BackwardError(
                f"{facts.names[lost[0]]} was modified by an inplace operation after the forward, which this backward "
                "must repeat. Change it after the backward, or call hw.compile(model, enabled=False) before the forward"
            )
        for i, memory in zip(facts.tensors, self._memory, strict=True):
            values, old = memory, self.old_values.get(i, memory)
            if i in changed or i in facts.written:
                values = buffers.laid_out_like(memory, old.detach())
            if i in wanted:
                source = old if i in changed and old.requires_grad else inputs[i]
                source = source if source.requires_grad else source.detach().requires_grad_()  # It has been frozen.
                values = _WithValues.apply(source, values.detach)
            inputs[i] = values.detach() if i not in wanted else values
        return inputs

    def _repeat(self, wanted: Sequence[int]) -> tuple[torch.Tensor, list[Any]]:
        with self._modes.restored(), private.outside_batched_backward(), drawing_from(self.random):
            torch.clear_autocast_cache()
            with torch.enable_grad():
                inputs = self._as_they_were(wanted)
            result = self._function(*inputs)[self._facts.result]
        for i in self._moved():  # An op that has saved the tensor itself, and no view of it, sees the new memory.
            inputs[i].data = self.inputs[i].data
        return result, inputs


def compiled_backward(node: Any, gradient: torch.Tensor | None, compiled: Callable[[], Gradients]) -> Gradients:
    """What AOTAutograd's node for a segment runs. Its inputs are the segment's."""
    if not (forward := getattr(node, "hwsel_forward", None)):  # It is being checked or captured.
        return compiled()
    needed = node.needs_input_grad
    wanted = [i for i, is_needed in enumerate(needed) if is_needed]

    def of_wanted() -> Gradients:
        gradients = compiled()
        return _separate([gradients[i] for i in wanted])

    found = iter(forward.backward(node, gradient, wanted, of_wanted))
    return tuple([next(found) if is_needed else None for is_needed in needed])
