"""The autograd node of every op. It saves what `Op.saves` names, and calls `Op.backward`.

csrc/node.h has the same node. That one reaches `backward` through a private op, so that it too can become a plan.
"""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import torch

from hwsel_kernels.runtime.builder import Builder, NotPlannable

from .. import _torch_private as private
from .call import Call
from .op import Context, Op

_call = operator.methodcaller("call")


def apply(call: Op) -> Any:
    results = Hwsel.apply(call.for_training(), *(getattr(call, name) for name in call.tensor_names))
    return results[0] if call.result_count == 1 else results


class Hwsel(torch.autograd.Function):
    """After the call come its tensors again, for autograd to see."""

    @staticmethod
    def forward(ctx: Any, call: Op, *tensors: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        named = dict(zip(call.tensor_names, tensors, strict=True))
        ctx.needs = frozenset(itertools.compress(named, ctx.needs_input_grad[1:]))
        saves, results = call.saves(ctx.needs), call.call()
        results = results if isinstance(results, tuple) else (results,)
        ctx.settings = call.replace(**dict.fromkeys(named))
        ctx.shapes = {name: t.shape for name, t in named.items() if t is not None}
        ctx.save_for_backward(*(t if name in saves else None for name, t in (*named.items(), *enumerate(results))))
        ctx.set_materialize_grads(False)
        if call.first_by_matmul:
            ctx.mark_non_differentiable(*results[call.first_by_matmul :])
        return results

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        names, found = ctx.settings.tensor_names, {}
        if any(grad is not None for grad in grads):
            saved = ctx.saved_tensors
            call = ctx.settings.replace(**dict(zip(names, saved, strict=False)))
            found = call.backward(Context(ctx.needs, ctx.shapes, grads, saved[len(names) :], _call))
        return None, *(found.get(name) if name in ctx.needs else None for name in names)


class Backward(Call):
    """The call that the C++ node makes. It gives a gradient, or None, for each of the op's arguments.

    After the op's own arguments come whether each needs a gradient, each one's rank and sizes, and then a gradient and
    a saved value for each result.
    """

    op: ClassVar[type[Op]]

    def __init__(self, *args: Any) -> None:
        self.args = args

    def arguments(self) -> Iterable[Any]:
        return self.args

    def gradients(self, run: Callable[[Any], Any]) -> tuple[torch.Tensor | None, ...]:
        count = len(self.args) - 2 - 2 * self.op.result_count
        call, (needs, sizes, *pairs) = self.op(*self.args[:count]), self.args[count:]
        numbers = iter(sizes)
        shapes = {name: tuple(itertools.islice(numbers, next(numbers))) for name in vars(call)}
        wanted = frozenset(itertools.compress(vars(call), needs))
        found = call.backward(Context(wanted, shapes, tuple(pairs[::2]), tuple(pairs[1::2]), run))
        return tuple(found.get(name) if name in wanted else None for name in vars(call))

    def plan(self, builder: Builder) -> Any:
        def add(call: Call) -> Any:
            if (outputs := call.plan(builder)) is NotImplemented:
                raise NotPlannable(f"{type(call).__name__} has no plan")
            return outputs

        with torch.no_grad():
            return self.gradients(add) if self.op.backward_has_plan else NotImplemented

    def run(self) -> Any:
        gradients = self.gradients(_call)
        return gradients if len(gradients) > 1 else gradients[0]
