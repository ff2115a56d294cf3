"""cross_entropy."""

import torch
import torch.nn.functional as F

from hwsel_kernels.runtime import layout

from .. import _torch_private as private
from .._dispatch import cache
from .._dispatch.call import Planned
from .._dispatch.composite import Composite, Stage, StageBackward
from .._dispatch.op import Context, Gradients
from .._dispatch.registry import register
from .._dispatch.toolchain import covers

REDUCTIONS = ("none", "mean", "sum")  # in the order that ATen numbers them


@register(
    "cross_entropy(Tensor input, Tensor target, Tensor? weight=None, int ignore_index=-100, "
    'str reduction="mean", float label_smoothing=0.0) -> Tensor'
)
class CrossEntropy(Composite):
    input: torch.Tensor
    target: torch.Tensor
    weight: torch.Tensor | None = None
    ignore_index: int = -100
    reduction: str = "mean"
    label_smoothing: float = 0.0

    def reference(self) -> torch.Tensor:
        return F.cross_entropy(
            self.input,
            self.target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )

    def dtype(self) -> torch.dtype:
        """Of the result. Autocast asks for float32, in which the kernel works anyway, so nothing is cast."""
        return torch.float32 if torch.is_autocast_enabled(self.input.device.type) else self.input.dtype

    def covered(self) -> bool:
        x, target, weight = self.input, self.target, self.weight
        if not (x.dim() and x.numel() and covers(x, weight) and target.layout == torch.strided):
            return False
        classes, rows = (x.shape[0], ()) if x.dim() == 1 else (x.shape[1], (x.shape[0], *x.shape[2:]))
        indices = (target.shape, target.dtype, target.device) == (rows, torch.int64, x.device)
        if weight is not None and (weight.shape != (classes,) or weight.dtype != self.dtype() or weight.requires_grad):
            return False
        return indices and self.reduction in REDUCTIONS and 0 <= self.label_smoothing <= 1

    def expand(self) -> torch.Tensor:
        logits, target = (self.input[None], self.target[None]) if self.input.dim() == 1 else (self.input, self.target)
        weight = self.weight
        if torch.is_grad_enabled() and logits.requires_grad:
            # torch saves its log-softmax, and at times copies of the others, so a program may change these afterwards.
            logits, target, weight = logits.clone(), target.clone(), None if weight is None else weight.clone()
        stage = CrossEntropyStage(logits, target, weight, self.ignore_index, self.reduction, self.label_smoothing)
        result = stage.call()[0].to(self.dtype())
        return result.squeeze() if self.input.dim() == 1 else result


_ARGUMENTS = "Tensor logits, Tensor target, Tensor? weight, int ignore_index"


@register(f"_cross_entropy({_ARGUMENTS}, str reduction, float smoothing) -> (Tensor, Tensor, Tensor)")
class CrossEntropyStage(Stage):
    """The loss in float32, then the kernel's numbers for each row, and the sums of the first three."""

    logits: torch.Tensor
    target: torch.Tensor
    weight: torch.Tensor | None
    ignore_index: int
    reduction: str
    smoothing: float

    backward_has_plan = False

    def first_result(self) -> torch.Tensor:
        weight = None if self.weight is None else self.weight.float()
        settings = REDUCTIONS.index(self.reduction), self.ignore_index, self.smoothing
        # By its parts, since accelerate() would bring the whole op back here.
        return torch.ops.aten.cross_entropy_loss.default.decompose(self.logits.float(), self.target, weight, *settings)

    def run(self) -> tuple[torch.Tensor, ...]:
        from hwsel_kernels import loss

        rows = cache.execute(
            Planned(loss.plan, self.logits, self.target, self.weight, self.ignore_index, self.smoothing)
        )
        sums = rows[:3].sum(1)
        total, weights, strays = sums.unbind()
        private.assert_on_device(strays == 0, "hwsel.cross_entropy: a target is neither a class nor ignore_index")
        if self.reduction == "none":
            return rows[0].view(self.target.shape).clone(), rows, sums
        return total / weights if self.reduction == "mean" else total.clone(), rows, sums

    def allocate(self) -> tuple[torch.Tensor, ...]:
        shapes = self.target.shape if self.reduction == "none" else (), (5, self.target.numel()), (3,)
        return tuple(self.logits.new_empty(shape, dtype=torch.float32) for shape in shapes)

    def gradients(self, ctx: Context) -> Gradients:
        (grad, *_), (_, rows, sums) = ctx.grads, ctx.results
        grad = (grad / sums[1] if self.reduction == "mean" else grad).expand(self.target.shape).reshape(-1)
        arguments = self.logits, self.target, self.weight, self.ignore_index, self.smoothing
        return {"logits": ctx.run(CrossEntropyBackward(*arguments, grad, rows))}


@register(f"_cross_entropy_backward({_ARGUMENTS}, float smoothing, Tensor grad, Tensor rows) -> Tensor")
class CrossEntropyBackward(StageBackward):
    logits: torch.Tensor
    target: torch.Tensor
    weight: torch.Tensor | None
    ignore_index: int
    smoothing: float
    grad: torch.Tensor
    rows: torch.Tensor

    def run(self) -> torch.Tensor:
        from hwsel_kernels import loss

        weight_sum = self.weight.sum(dtype=torch.float32) if self.smoothing and self.weight is not None else None
        arguments = self.logits, self.target, self.weight, self.ignore_index, self.smoothing
        return cache.execute(Planned(loss.plan_backward, *arguments, weight_sum, self.grad, self.rows))

    def allocate(self) -> torch.Tensor:
        return self.logits.new_empty_strided(self.logits.shape, layout.dense_like(self.logits))
