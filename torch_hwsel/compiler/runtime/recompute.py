"""A backward pass that asks for more than compiled code can give, such as second derivatives or batched gradients.

It runs the forward again, from the inputs and the random state that it had, and takes that run's gradients.
"""

import collections
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _torch_private as private
from ...errors import HwselError
from ..active_call import ActiveCall
from ..partition.metadata import SMALL, GraphMetadata
from ..reasons import Cause, Reason
from ..state import random_state
from ..state.modes import Modes
from . import copies

SECOND_DERIVATIVES = Reason(Cause.HIGHER_ORDER, "the script takes second derivatives, which compiled code lacks")
_BATCHED_GRADIENTS = Reason(Cause.HIGHER_ORDER, "the script takes batched gradients, which compiled code lacks")
SECOND_TIME = "Trying to backward through the graph a second time. Pass retain_graph=True to the first"
Gradients = Sequence[torch.Tensor | None]
_address, _data = torch.Tensor.data_ptr, operator.attrgetter("data")


class BackwardError(HwselError, RuntimeError):
    """Autograd raises a RuntimeError for the same mistakes."""


def _separate(gradients: Gradients) -> Gradients:
    """A compiler computes equal gradients once. Two parameters must not end up with one `.grad` between them."""
    starts = [_address(each) for each in gradients if each is not None]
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


def with_values(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A new node for autograd, whose gradient goes to the tensor, unless that has since been frozen."""
    source = tensor if tensor.requires_grad else tensor.detach().requires_grad_()
    return _WithValues.apply(source, values.detach)


class Backups:
    """How each call copies some of its inputs. Few ever read the copies, so small ones of a dtype share a launch."""

    def __init__(self, meta: GraphMetadata, args: Sequence[Any], positions: Sequence[int]) -> None:
        batches = collections.defaultdict(list)
        self.alone = []
        for i in positions:
            # A change in place would also change a tensor's history, which a copy of its own keeps.
            if (args[i].requires_grad and i in meta.inputs.variables) or args[i].nbytes > SMALL:
                self.alone.append(i)
            else:
                batches[args[i].dtype, args[i].device].append(i)
        # On wgpu, `cat` takes a launch for each tensor, and an op on a list does not.
        self.listed = [batches.pop(key) for key in [*batches] if key[1].type == "wgpu"]
        self.batches = [*batches.values()]

    def joined(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """One tensor for each batch."""
        values = ([args[i].data for i in batch] for batch in self.batches)
        return [torch.cat([t if t.ndim == 1 else t.reshape(-1) for t in batch]) for batch in values]


class Forward:
    """What one call keeps so that it can be repeated. Make it before the call, and call `keep` after."""

    def __init__(
        self,
        function: Callable[..., Any],
        meta: GraphMetadata,
        modes: Modes,
        args: Sequence[Any],
        call: ActiveCall | None,
    ) -> None:
        self._function, self._meta, self._modes = function, meta, modes
        self._history = weakref.ref(call.history) if call else None
        self.random = random_state.of(meta)
        self._old_values = {i: args[i].clone() for i in meta.read_and_mutated}
        self._joined: list[tuple[list[int], torch.Tensor]] = []
        self._is_spent = False  # whether a backward has freed what the compiled code saved

    def keep(
        self, inputs: Sequence[Any], saved: list[torch.Tensor], backups: Backups, joined: list[torch.Tensor]
    ) -> None:
        self.inputs, self._saved = inputs, saved
        self._tensors = tensors = [inputs[i] for i in self._meta.inputs.tensors]
        self._memory = [*map(_data, tensors)]  # Assigning to `.data` leaves these as they are.
        self._versions, self._saved_versions = private.versions(tensors), private.versions(saved)
        self._joined = [*zip(backups.batches, joined, strict=True)]
        for batch in backups.listed:
            self._old_values.update(zip(batch, private.clone_all([inputs[i].data for i in batch]), strict=True))
        for i in backups.alone:
            with torch.enable_grad():
                self._old_values[i] = inputs[i].clone()

    def old_values(self) -> dict[int, torch.Tensor]:
        """Of the inputs that have been backed up, and of those that the call itself has read and mutated."""
        found = self._old_values.copy()
        for batch, joined in self._joined:
            pieces = joined.split([self.inputs[i].numel() for i in batch])
            found |= {i: piece.view(self.inputs[i].shape) for i, piece in zip(batch, pieces, strict=True)}
        return found

    def back_up_the_rest(self) -> None:
        """For a call whose backward may have to run it again. These inputs are too large to copy on every call."""
        done = {i for batch, _ in self._joined for i in batch} | self._old_values.keys() | self.changed()
        with torch.enable_grad():
            self._old_values |= {i: self.inputs[i].clone() for i in self._meta.inputs.unsaved if i not in done}

    def drop_unneeded_backups(self) -> None:
        """Those that `back_up_the_rest` has made of inputs that are still as they were."""
        for i in {*self._meta.inputs.unsaved} - {*self._meta.inputs.backed_up} - self.changed():
            self._old_values.pop(i, None)

    def changed(self) -> set[int]:
        """The inputs that the script has since changed in place."""
        now = zip(self._meta.inputs.tensors, private.versions(self._tensors), self._versions, strict=True)
        return {i for i, version, was in now if version != was and i not in self._meta.inputs.mutated}

    def _has_moved(self) -> bool:
        """Whether the script has since given an input other memory."""
        return [*map(_address, self._tensors)] != [*map(_address, self._memory)]

    def backward(
        self, node: Any, gradient: torch.Tensor | None, wanted: Sequence[int], compiled: Callable[[], Gradients | None]
    ) -> Gradients:
        """The gradients of the `wanted` inputs: those of `compiled()`, if it can take this pass and gives any."""
        if gradient is None:
            return [None] * len(wanted)
        if not self.inputs:
            raise BackwardError(SECOND_TIME)
        if self._saved and self._saved_versions != private.versions(self._saved):  # AOTAutograd checks only some.
            raise BackwardError(
                "a tensor that the backward needs was modified by an inplace operation after the forward"
            )
        is_plain = self._is_plain(gradient) and not self._is_spent and not self._has_moved()
        if not is_plain or (gradients := compiled()) is None:
            result, inputs = self._repeat(wanted)
            gradients = torch.autograd.grad(
                result, [inputs[i] for i in wanted], gradient, create_graph=torch.is_grad_enabled(), allow_unused=True
            )
        if not private.backward_keeps_graph():
            self._is_spent = True
            # Eager mode frees only the saved tensors of the ops that this pass has run.
            if self._meta.saves_tensors and private.backward_runs_all_after(node):
                self.inputs = self._tensors = self._memory = self._saved = []
                self._old_values, self._joined = {}, []
        return gradients

    def _is_plain(self, gradient: torch.Tensor) -> bool:
        """A script that takes second derivatives or batched gradients will again, so such calls then stay eager."""
        if not (torch.is_grad_enabled() or private.is_batched(gradient)):
            return gradient.layout is torch.strided
        if history := self._history and self._history():
            history.stay_eager(SECOND_DERIVATIVES if torch.is_grad_enabled() else _BATCHED_GRADIENTS)
        return False

    def _as_they_were(self, wanted: Sequence[int]) -> list[Any]:
        """Each is a new node for autograd. One input may come from another, and its gradient must stop here."""
        meta, inputs, changed = self._meta, [*self.inputs], self.changed()
        old_values = self.old_values()
        if lost := sorted(changed - old_values.keys()):
            raise BackwardError(
                f"{meta.inputs.names[lost[0]]} was modified by an inplace operation after the forward, which this "
                "backward must repeat. Change it after the backward, or call hw.compile(model, enabled=False) first"
            )
        for i, memory in zip(meta.inputs.tensors, self._memory, strict=True):
            # Where it can, it shares the input's count of changes, so that a later backward refuses a stale one.
            values = inputs[i] if _address(inputs[i]) == _address(memory) else memory
            old = old_values.get(i, memory)
            if i in changed or i in meta.inputs.mutated:
                values = copies.laid_out_like(memory, old.detach())
            if i in wanted:
                values = with_values(old if i in changed and old.requires_grad else inputs[i], values)
            inputs[i] = values.detach() if i not in wanted else values
        return inputs

    def _repeat(self, wanted: Sequence[int]) -> tuple[torch.Tensor, list[Any]]:
        with self._modes.restored(), private.outside_batched_backward(), random_state.drawing_from(self.random):
            torch.clear_autocast_cache()
            with torch.enable_grad():
                inputs = self._as_they_were(wanted)
            result = self._function(*inputs)[self._meta.result]
        for i, memory in zip(self._meta.inputs.tensors, self._memory, strict=True):
            if _address(self.inputs[i]) != _address(memory):
                inputs[i].data = self.inputs[i].data  # An op that has saved the tensor, and no view of it, sees this.
        return result, inputs


def compiled_backward(node: Any, gradient: torch.Tensor | None, compiled: Callable[[], Gradients]) -> Gradients:
    """What AOTAutograd's node for a partition runs. Its inputs are the partition's."""
    if not (forward := getattr(node, "hwsel_forward", None)):  # It is being checked or captured.
        return compiled()
    needed = node.needs_input_grad
    wanted = [i for i, is_needed in enumerate(needed) if is_needed]

    def of_wanted() -> Gradients:
        gradients = compiled()
        return _separate([gradients[i] for i in wanted])

    with private.without_subclasses():  # Weights may be watched for changes, and this makes none.
        found = iter(forward.backward(node, gradient, wanted, of_wanted))
    return tuple([next(found) if is_needed else None for is_needed in needed])
