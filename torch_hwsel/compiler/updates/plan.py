"""What one CUDA graph of a whole step reads and writes, and what is left to the host."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from ... import _torch_private as private
from .. import values
from ..reasons import Cause, Unsupported
from ..runtime.copies import without_repeats
from ..runtime.recompute import SECOND_TIME, BackwardError
from . import markers, optimizers
from .markers import Update

Function = Callable[..., Sequence[Any]]


class _Spent(torch.autograd.Function):
    """A result that the backward has passed through."""

    @staticmethod
    def forward(ctx: Any, weight: torch.Tensor, values: list[torch.Tensor]) -> torch.Tensor:
        return values[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        raise BackwardError(SECOND_TIME)


class Plan:
    """The buffers of one graph. `arrange` makes them."""

    def __init__(self, update: Update, args: Sequence[Any], copied: Sequence[int]) -> None:
        self._update = update
        self.inputs = {
            i: torch.empty_strided(args[i].shape, args[i].stride(), dtype=args[i].dtype, device=args[i].device)
            for i in copied
        }
        self._places = [*map(without_repeats, self.inputs.values())]
        self.outputs: list[Any] = []
        self.is_spent: list[bool] = []
        self.norms: dict[int, torch.Tensor] = {}  # by their actions' numbers
        self.gradients: dict[int, torch.Tensor] = {}  # by their weights' positions among the inputs
        self.groups: dict[int, list[optimizers.Group]] = {}  # by their actions' numbers
        self.kept: list[int] = []  # the gradients that outlast the actions
        self.added: list[int] = []  # those that do so as part of an earlier one, as a critic's do in an actor's step
        self.cleared: list[int] = []  # the involved weights that end with none, by their positions
        self.stepped: list[int] = []  # likewise, those that change

    def arrange(
        self, outputs: Sequence[Any], got: list[int], args: Sequence[Any], involved: list[torch.Tensor]
    ) -> None:
        """From a real call's outputs, and the inputs that its backward reaches. It raises if no graph can serve."""
        tensors, storages = values.tensors_in(outputs), {*values.storages(args).values()}
        if len(tensors) < len(outputs) or any(private.storage_id(each) in storages for each in tensors):
            raise Unsupported(Cause.MUTATION, "it returns a number, or a view of an input")
        self.is_spent = [each.requires_grad for each in outputs]
        if any(needs and not has for needs, has in zip(self.is_spent, self._update.has_spent, strict=True)):
            raise Unsupported(Cause.NO_BACKWARD, "it returns a tensor that a later backward could use")
        self.outputs = [torch.zeros_like(each) for each in outputs]
        self.gradients = {i: torch.zeros_like(args[i]) for i in got}
        old, new, stepped = {id(each) for each in involved if each.grad is not None}, set[int](), set[int]()
        for number, (marker, owner, clipped, _) in enumerate(self._update.actions):
            used = optimizers.weights_of(owner()) if owner() is not None else [args[i] for i in clipped or got]
            if marker is markers.zero_grad:
                old, new = old - {*map(id, used)}, new - {*map(id, used)}
            elif marker is markers.backward:
                new = {*map(id, used)}
            elif not old.isdisjoint(map(id, used)):
                raise Unsupported(Cause.NO_BACKWARD, "it clips or steps with gradients from an earlier call")
            elif marker in markers.CLIPS:
                if marker is markers.clip_norm:
                    self.norms[number] = used[0].new_zeros(())
            elif not stepped.isdisjoint(map(id, used)):
                raise Unsupported(Cause.OPTIMIZER, "it steps a weight twice")
            else:
                own = ([w for w in group["params"] if id(w) in new] for group in owner().param_groups)
                self.groups[number] = [optimizers.Group(owner(), i, each) for i, each in enumerate(own) if each]
                stepped |= new & {*map(id, used)}
        self.kept = [i for i in got if id(args[i]) in new - old]
        self.added = [i for i in got if id(args[i]) in new & old]
        if any(args[i].grad.layout != torch.strided for i in self.added):
            raise Unsupported(Cause.UNSUPPORTED_OP, "it adds to a sparse gradient")
        self.cleared = [i for i, each in enumerate(involved) if id(each) not in old | new]
        self.stepped = [i for i, each in enumerate(involved) if id(each) in stepped]

    def copy_in(self, args: Sequence[Any]) -> None:
        with torch.no_grad():
            private.copy_all(self._places, [without_repeats(args[i]) for i in self.inputs])

    def each_group(self) -> list[tuple[Any, optimizers.Group]]:
        return [(self._update.actions[n].owner(), group) for n, groups in self.groups.items() for group in groups]

    def run(self, forward: Function, args: Sequence[Any]) -> None:
        """It changes the weights, the optimizers' state and its own buffers, and nothing on the host."""
        leaves = [self.inputs.get(i, each) for i, each in enumerate(args)]
        # The script's autograd nodes belong to its own stream, so these are all new leaves.
        leaves = [t.detach().requires_grad_(t.requires_grad) if isinstance(t, torch.Tensor) else t for t in leaves]
        outputs, live = forward(*leaves), dict[int, torch.Tensor]()
        # A capture has set up cuBLAS for this thread alone, and holds the other threads' random ops back.
        with torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
            for buffer, output in zip(self.outputs, outputs, strict=True):
                buffer.copy_(output)
            checks = len(self._update.messages)
            skips = (outputs[self._update.tally] < checks).float() if checks else None
            for number, (marker, owner, clipped, numbers) in enumerate(self._update.actions):
                if marker is markers.backward:
                    found = torch.autograd.grad(outputs[-1], [leaves[i] for i in self.gradients])
                    private.copy_all([*self.gradients.values()], [*found])
                    live = {id(args[i]): gradient for i, gradient in self.gradients.items()}
                elif clip := markers.CLIPS.get(marker):
                    for i in clipped:
                        leaves[i].grad = live.get(id(args[i]))
                    if (norm := clip([leaves[i] for i in clipped], *numbers)) is not None:
                        self.norms[number].copy_(norm)
                elif marker is markers.step:
                    for group in self.groups[number]:
                        group.run(owner(), live, skips)
                else:
                    for weight in optimizers.weights_of(owner()):
                        live.pop(id(weight), None)

    def finish(self, args: Sequence[Any], involved: list[torch.Tensor]) -> list[Any]:
        """What the host does of a call, after the graph. It queues the copies before it waits for any checks."""
        results = self._update.results
        copies = dict(zip(results, _copies(self._update.gather(self.outputs, self.norms)), strict=True))
        gradients = _copies([self.gradients[i] for i in self.kept])
        self._update.verify(self.outputs)
        for i in self.cleared:
            involved[i].grad = None
        for i, gradient in zip(self.kept, gradients, strict=True):
            args[i].grad = gradient
        if self.added:
            with torch.no_grad():
                private.add_to_all([args[i].grad for i in self.added], [self.gradients[i] for i in self.added])
        increment_version([involved[i] for i in self.stepped])
        for optimizer, group in self.each_group():
            group.after(optimizer)
        for (is_an_actions, i), copy in copies.items():
            if not is_an_actions and self.is_spent[i]:
                copies[False, i] = _Spent.apply(args[next(iter(self.gradients))], [copy])
        return [copies[each] for each in results]


def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [*private.clone_all(tensors)] if len({t.dtype for t in tensors}) == 1 else [t.clone() for t in tensors]
