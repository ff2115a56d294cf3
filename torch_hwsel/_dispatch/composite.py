"""Ops whose backward needs more than their arguments and their result: statistics, say, or a dropout's seeds.

The public op is a `Composite`, which calls a private `Stage` that returns those as well.
"""

import itertools
from collections.abc import Collection, Iterable
from typing import Any

import torch

from .. import _torch_private as private
from .op import Context, Gradients, Op


class Composite(Op):
    """Autograd and tracing see only the ops that it calls. What is not `covered`, bad input too, goes to torch."""

    def expands(self) -> bool:
        return self.uses_triton()

    def expand(self) -> torch.Tensor:
        """The op, through our kernels."""
        raise NotImplementedError


class Stage(Op):
    """Only its first result has a gradient. It runs only where its composite is covered, so it has no `reference`."""

    first_by_matmul = 1

    def first_result(self) -> torch.Tensor:
        """In ATen. A second derivative goes through this."""
        raise NotImplementedError

    def gradients(self, ctx: Context) -> Gradients:
        """By our kernels."""
        raise NotImplementedError

    def covered(self) -> bool:
        return True

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        return *self.tensor_names, *range(1, self.result_count)

    def backward(self, ctx: Context) -> Gradients:
        is_followed = private.forward_ad_active() or private.functorch_active()  # These can follow only ATen's ops.
        if not (is_followed or torch.is_grad_enabled()):
            return self.gradients(ctx)
        # No gradient depends on an argument that was not saved, so zeros may stand in for it.
        missing = [name for name in ctx.needs if getattr(self, name) is None]
        call = self.replace(**{name: self.tensors()[-1].new_zeros(ctx.shapes[name]) for name in missing})
        names = sorted(ctx.needs)
        if is_followed:
            found = call.aten_gradients(names, ctx.grads[0], torch.is_grad_enabled())
        else:
            found = _Gradients.apply(call, ctx, ctx.grads[0], *(getattr(call, name) for name in call.tensor_names))
        return dict(zip(names, found, strict=True))

    def aten_gradients(self, names: list[str], grad: torch.Tensor, keeps_graph: bool) -> tuple[Any, ...]:
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            views = _views(self, names)
            result = self.replace(**views).first_result()
            return torch.autograd.grad(result, [*views.values()], grad, create_graph=keeps_graph)


def _views(call: Op, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """So that arguments which are one tensor, or come from one another, get a gradient each."""
    return {name: _view(getattr(call, name)) for name in names}


def _view(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[...] if tensor.requires_grad else tensor.detach().requires_grad_()


class _Gradients(torch.autograd.Function):
    """A stage's backward under `create_graph=True`. ATen's, which keeps far more, runs only if that graph is used."""

    @staticmethod
    def forward(ctx: Any, call: Stage, first: Context, grad: torch.Tensor, *tensors: torch.Tensor | None) -> Any:
        ctx.settings, ctx.names = call.replace(**dict.fromkeys(call.tensor_names)), sorted(first.needs)
        ctx.save_for_backward(grad, *tensors)
        return tuple(map(call.gradients(first).get, ctx.names))

    @staticmethod
    def backward(ctx: Any, *seconds: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (grad, *tensors), names, keeps_graph = ctx.saved_tensors, ctx.settings.tensor_names, torch.is_grad_enabled()
        call = ctx.settings.replace(**dict(zip(names, tensors, strict=True)))
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            views, grad = _views(call, itertools.compress(names, ctx.needs_input_grad[3:])), _view(grad)
            firsts = call.replace(**views).aten_gradients(ctx.names, grad, True)
            inputs = [grad, *views.values()]
            of_grad, *found = torch.autograd.grad(firsts, inputs, seconds, create_graph=keeps_graph, allow_unused=True)
        return None, None, of_grad, *map(dict(zip(views, found, strict=True)).get, names)


class StageBackward(Op):
    has_backward = False

    def covered(self) -> bool:
        return True
