"""Ops whose backward needs more than their arguments and their result: statistics, say, or a dropout's seeds.

The public op is a `Composite`, which calls a private `Stage` that returns those as well.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch_private as private
from .op import Gradients, Op


class Composite(Op):
    """Autograd and tracing see only the ops that it calls. What is not `covered`, bad input too, goes to torch."""

    def expand(self) -> torch.Tensor:
        """The op, through our kernels."""
        raise NotImplementedError


class Stage(Op):
    """Only its first result has a gradient. It runs only where its composite is covered, so it has no twin."""

    def reference(self) -> torch.Tensor:
        """The first result in ATen, which a second derivative goes through."""
        raise NotImplementedError

    def keeps(self, results: tuple[torch.Tensor, ...]) -> Sequence[torch.Tensor]:
        return results[1:]

    def gradients(self, needs: frozenset[str], grad: torch.Tensor, kept: tuple[torch.Tensor, ...]) -> Gradients:
        raise NotImplementedError

    def covered(self) -> bool:
        return True

    def forward(self, ctx: Any) -> tuple[torch.Tensor, ...]:
        results: tuple[torch.Tensor, ...] = self.call()
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)
        self.for_backward().save(ctx, *self.keeps(results))
        return results

    def for_backward(self) -> Op:
        """This call, without the arguments that its backward must not hold."""
        return self

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor | None, *others: None) -> Gradients:
        if grad is None:
            return {}
        call, kept = cls.restore(ctx)
        names = sorted(ctx.needs)
        if private.forward_ad_active() or private.functorch_active():  # these can follow only ATen's ops
            found = call.reference_gradients(names, grad, torch.is_grad_enabled())
        elif torch.is_grad_enabled():
            found = _Gradients.apply(call, names, kept, grad, *[getattr(call, name) for name in names])
        else:
            found = tuple(map(call.gradients(ctx.needs, grad, kept).get, names))
        return dict(zip(names, found, strict=True))

    def reference_gradients(self, names: list[str], grad: torch.Tensor, keeps_graph: bool) -> tuple[Any, ...]:
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            views = _views(self, names)
            result = self.replace(**views).reference()
            return torch.autograd.grad(result, [*views.values()], grad, create_graph=keeps_graph)


def _views(call: Op, names: list[str]) -> dict[str, torch.Tensor]:
    """So that arguments which are one tensor, or come from one another, get a gradient each."""
    return {name: _view(getattr(call, name)) for name in names}


def _view(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[...] if tensor.requires_grad else tensor.detach().requires_grad_()


class _Gradients(torch.autograd.Function):
    """A stage's backward under `create_graph=True`. Its reference, which keeps far more, runs only if that is used."""

    @staticmethod
    def forward(ctx: Any, call: Stage, names: list[str], kept: Any, grad: torch.Tensor, *tensors: torch.Tensor) -> Any:
        ctx.op, ctx.names = type(call), names
        call.save(ctx, grad)
        return tuple(map(call.gradients(frozenset(names), grad, kept).get, names))

    @staticmethod
    def backward(ctx: Any, *seconds: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (call, (grad,)), keeps_graph = ctx.op.restore(ctx), torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            views = _views(call, ctx.names)
            grad = _view(grad)
            firsts = call.replace(**views).reference_gradients(ctx.names, grad, True)
            found = torch.autograd.grad(
                firsts, [grad, *views.values()], seconds, create_graph=keeps_graph, allow_unused=True
            )
        return None, None, None, *found


class StageBackward(Op):
    has_backward = False

    def covered(self) -> bool:
        return True
