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
        if not (torch.is_grad_enabled() or private.forward_ad_active() or private.functorch_active()):
            grads = call.gradients(ctx.needs, grad, kept)
            return {name: grads[name] for name in ctx.needs}
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            # Views, so that arguments which are one tensor, or come from one another, get a gradient each.
            views = {name: getattr(call, name)[...] for name in sorted(ctx.needs)}
            result = call.replace(**views).reference()
            found = torch.autograd.grad(result, [*views.values()], grad, create_graph=keeps_graph)
        return dict(zip(views, found, strict=True))


class StageBackward(Op):
    has_backward = False

    def covered(self) -> bool:
        return True
