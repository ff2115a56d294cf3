"""linear_cross_entropy. Rows whose label is ignored are skipped, and the backward computes the logits again."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from hwsel_kernels.runtime.plan import DynamicInt

from .. import _torch_private as private
from .._dispatch import cache
from .._dispatch.call import Planned
from .._dispatch.composite import Composite, Stage, StageBackward
from .._dispatch.op import Context, Gradients, Op
from .._dispatch.registry import register
from .._dispatch.toolchain import KERNEL_DTYPES, covers, multiplies
from .cross_entropy import REDUCTIONS

# Logits that exist at one time. Fewer would take less time to compute than their three launches do.
_AT_ONCE = 1 << 24
_FEWEST_CLASSES = 2048  # at one time. Each part reads and writes the input's whole gradient.


def _capped(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _has_kernel(x: torch.Tensor) -> bool:
    return covers(x) and multiplies(x.device)


@register(
    "linear_cross_entropy(Tensor input, Tensor linear_weight, Tensor target, *, Tensor? linear_bias=None, "
    'Tensor? weight=None, str reduction="mean", int? ignore_index=None, float label_smoothing=0.0, '
    "float? softcap=None, ScalarType? dtype=None) -> Tensor"
)
class LinearCrossEntropy(Composite):
    input: torch.Tensor
    linear_weight: torch.Tensor
    target: torch.Tensor
    linear_bias: torch.Tensor | None = None
    weight: torch.Tensor | None = None
    reduction: str = "mean"
    ignore_index: int | None = None
    label_smoothing: float = 0.0
    softcap: float | None = None
    dtype: torch.dtype | None = None

    def ignored(self) -> int:
        return -100 if self.ignore_index is None else self.ignore_index

    def check(self) -> None:
        if self.softcap is not None and not 0 < self.softcap < torch.inf:
            raise self.error(f"softcap must be positive and finite, or None, and it is {self.softcap}")
        if self.linear_weight.dim() != 2:
            raise self.error(f"linear_weight must be [classes, features], and it is {[*self.linear_weight.shape]}")

    def reference(self) -> torch.Tensor:
        logits = _capped(F.linear(self.input, self.linear_weight, self.linear_bias), self.softcap)
        logits, target = logits.to(self.dtype or logits.dtype), self.target
        if logits.dim() > 2:
            logits, target = logits.movedim(-1, 1), target.movedim(-1, 1) if target.is_floating_point() else target
        settings: Any = {"reduction": self.reduction, "label_smoothing": self.label_smoothing}
        return F.cross_entropy(logits, target, self.weight, ignore_index=self.ignored(), **settings)

    def is_autocast(self) -> bool:
        kind = self.input.device.type
        return kind != "meta" and torch.is_autocast_enabled(kind) and self.input.dtype in KERNEL_DTYPES

    def result_dtype(self) -> torch.dtype:
        return torch.float32 if self.is_autocast() else self.dtype or self.input.dtype

    def is_regular(self) -> bool:
        """Whether the arguments are good, and the targets are classes."""
        x, matrix, target, weight = self.input, self.linear_weight, self.target, self.weight
        layer = [t for t in (x, matrix, self.linear_bias) if t is not None]
        dtypes = KERNEL_DTYPES if self.is_autocast() else (x.dtype,)
        if any(t.layout != torch.strided or t.is_nested or t.device != x.device for t in self.tensors()):
            return False
        if not (x.dim() and x.is_floating_point() and all(t.numel() and t.dtype in dtypes for t in layer)):
            return False
        if any(t is not None and t.shape != matrix.shape[:1] for t in (self.linear_bias, weight)):
            return False
        if weight is not None and (weight.dtype != self.result_dtype() or weight.requires_grad):
            return False
        fits = (x.shape[-1], x.shape[:-1], target.dtype) == (matrix.shape[1], target.shape, torch.int64)
        is_wider = self.dtype is torch.float64 and x.dtype is not torch.float64
        return fits and not is_wider and self.reduction in REDUCTIONS and 0 <= self.label_smoothing <= 1

    def covered(self) -> bool:
        return self.is_regular() and _has_kernel(self.input)

    def expands(self) -> bool:
        return self.uses_triton() or (self.input.is_cpu and self.is_regular() and not private.forward_ad_active())

    def _layer(self, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Our backward reads all three. What torch's does not is copied, so that a program may still change it."""
        x, matrix, bias = self.input.reshape(-1, self.input.shape[-1]), self.linear_weight, self.linear_bias
        saves = torch.is_grad_enabled() and any(t.requires_grad for t in self.tensors())
        return (
            x.to(dtype, copy=saves and not matrix.requires_grad),
            matrix[...].to(dtype, copy=saves and not x.requires_grad),
            None if bias is None else bias.to(dtype, copy=saves),
        )

    def expand(self) -> torch.Tensor:
        target, weight = self.target.flatten(), self.weight
        dtype = torch.get_autocast_dtype(self.input.device.type) if self.is_autocast() else self.input.dtype
        counts = target != self.ignored()
        is_class = (target >= 0) & (target < len(self.linear_weight))
        private.assert_on_device(
            (is_class | ~counts).all(), "hwsel.linear_cross_entropy: a target is neither a class nor ignore_index"
        )
        labels = target.where(counts & is_class, -1)
        wide, smoothing = torch.promote_types(dtype, torch.float32), self.label_smoothing
        weights, shares = counts.to(wide) if weight is None else weight.to(wide)[labels] * counts, None
        if smoothing:
            shares = weights.new_ones(len(self.linear_weight)) if weight is None else weight.to(wide)
            shares = shares * (smoothing / len(shares))
        losses = Head(*self._layer(dtype), labels, shares, self.softcap, weights * (1 - smoothing)).call()[0]
        if self.reduction == "none":
            return losses.view(self.target.shape).to(self.result_dtype())
        return (losses.sum() / weights.sum() if self.reduction == "mean" else losses.sum()).to(self.result_dtype())


_INPUTS = "Tensor x, Tensor matrix, Tensor? bias, Tensor labels, Tensor? shares, float? cap, Tensor weights"


@dataclasses.dataclass(eq=False, repr=False)
class _Inputs(Op):
    """A row's loss is its weight times its label's surprisal, plus each class's share times that one's."""

    x: torch.Tensor
    matrix: torch.Tensor
    bias: torch.Tensor | None
    labels: torch.Tensor  # -1 for a row that is skipped
    shares: torch.Tensor | None
    cap: float | None
    weights: torch.Tensor

    def inputs(self) -> tuple[Any, ...]:
        """As the kernels take them."""
        tensors = self.x, self.matrix, self.bias, self.labels, self.shares
        return *(None if t is None else t.contiguous() for t in tensors), self.cap

    def parts(self) -> Iterator[slice]:
        """Of the classes. An odd few come last and alone, since they would slow the products of a whole part."""
        classes, step = len(self.matrix), max(_AT_ONCE // max(len(self.x), 1) // 256 * 256, _FEWEST_CLASSES)
        even = classes // 16 * 16
        starts = [*range(0, even, step), *range(even, classes, 16)]
        return map(slice, starts, [*starts[1:], classes])

    def logits(self, part: slice) -> torch.Tensor:
        with torch.autocast(self.x.device.type, enabled=False):
            logits = F.linear(self.x, self.matrix[part], None if self.bias is None else self.bias[part])
        return _capped(logits.to(self.weights.dtype), self.cap)

    def of_rows(self, rows: torch.Tensor) -> Any:
        return self.replace(x=self.x[rows], labels=self.labels[rows], weights=self.weights[rows])


@register(f"_head({_INPUTS}) -> (Tensor, Tensor)")
class Head(_Inputs, Stage):
    """Each row's loss. Then its largest logit, and the logarithm of its sum of exponentials below that."""

    backward_has_plan = False

    def first_result(self) -> torch.Tensor:
        surprisals = -self.logits(slice(None)).log_softmax(1)
        losses = self.weights * surprisals.gather(1, self.labels.clamp(min=0)[:, None])[:, 0]
        return (losses if self.shares is None else losses + surprisals @ self.shares).where(self.labels >= 0, 0)

    def _partials_in_aten(self, counts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """What `hwsel_kernels.head.plan` gives."""
        own, found = self.of_rows(counts), []
        labels, picked = own.labels, torch.zeros_like(own.weights)
        for part in own.parts():
            logits, within = own.logits(part), labels - part.start
            picked = logits.gather(1, within.clamp(0, logits.shape[1] - 1)[:, None])[:, 0].where(within >= 0, picked)
            weighted = [] if self.shares is None else [(logits * self.shares[part]).sum(1)]
            largest = logits.amax(1)
            sums = logits.sub_(largest.nan_to_num(neginf=0)[:, None]).exp_().sum(1)
            found.append(torch.stack([largest, sums, *weighted]))
        partials = picked.new_zeros(len(found[0]), len(found), len(counts))
        partials[..., counts] = torch.stack(found, 1)
        return partials, torch.zeros_like(self.weights).masked_scatter_(counts, picked)

    def run(self) -> tuple[torch.Tensor, torch.Tensor]:
        counts = self.labels >= 0
        if _has_kernel(self.x):
            from hwsel_kernels import head

            order = counts.argsort(descending=True, stable=True)
            partials, picked = cache.execute(Planned(head.plan, *self.inputs(), order, counts.sum()))
        else:
            partials, picked = self._partials_in_aten(counts)
        largest = partials[0].amax(0)
        logarithm = partials[0].sub_(largest).exp_().mul_(partials[1]).sum(0).log_()
        losses = self.weights * (largest - picked + logarithm)
        if self.shares is not None:
            losses += self.shares.sum() * (largest + logarithm) - partials[2].sum(0)
        return losses.where(counts, 0), torch.stack([largest, logarithm]).where(counts, torch.inf)

    def allocate(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.weights.new_empty(self.labels.shape), self.weights.new_empty(2, *self.labels.shape)

    def gradients(self, ctx: Context) -> Gradients:
        names = "x", "matrix", "bias"
        needs = [name in ctx.needs for name in names]
        found = ctx.run(HeadBackward(**vars(self), grad=ctx.grads[0], statistics=ctx.results[1], needs=needs))
        return dict(zip(names, found, strict=True))


def _add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """`total` may be wider than the others."""
    if total.is_cuda and total.dtype != a.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype))


@register(f"_head_backward({_INPUTS}, Tensor grad, Tensor statistics, bool[] needs) -> (Tensor, Tensor, Tensor)")
class HeadBackward(_Inputs, StageBackward):
    """The gradients of the input, the matrix and the bias. One that is not needed is empty."""

    grad: torch.Tensor
    statistics: torch.Tensor
    needs: list[bool]

    def _slopes(self, part: slice, numbers: torch.Tensor, inputs: tuple[Any, ...]) -> torch.Tensor:
        """The gradient of a part's logits."""
        if _has_kernel(self.x):
            from hwsel_kernels import head

            columns = part.stop - part.start
            padded = cache.execute(Planned(head.plan_backward, *inputs, numbers, DynamicInt(part.start), columns))
            return padded[:, :columns]
        (largest, logarithm, for_all, for_label, for_each), logits = numbers[..., None], self.logits(part)
        is_label = self.labels[:, None] == torch.arange(part.start, part.stop, device=logits.device)
        slopes = (logits - largest).sub_(logarithm).exp_().mul_(for_all).sub_(is_label * for_label)
        if self.shares is not None:
            slopes -= for_each * self.shares[part]
        return (slopes if self.cap is None else slopes * (1 - (logits / self.cap).square())).to(self.x.dtype)

    def run(self) -> tuple[torch.Tensor, ...]:
        own, counts, rows = self, self.labels >= 0, None
        flow = self.grad.where(counts, 0)
        for_label = flow * self.weights
        for_all = for_label if self.shares is None else for_label + flow * self.shares.sum()
        numbers = torch.stack([*self.statistics, for_all, for_label, flow])
        # Counting the rows waits for the device, which a CUDA graph cannot. There the others get zeros.
        if not (self.x.is_cuda and torch.cuda.is_current_stream_capturing()):
            if len(found := counts.nonzero()[:, 0]) < len(counts):
                own, numbers, rows = self.of_rows(found), numbers[:, found].contiguous(), found
        _, of_matrix, of_bias = self.replace(needs=[False, *self.needs[1:]]).allocate()
        total, inputs = self.weights.new_zeros(own.x.shape if self.needs[0] else 0), own.inputs()
        with torch.autocast(self.x.device.type, enabled=False):
            for part in own.parts():
                slopes = own._slopes(part, numbers, inputs)
                if self.needs[0]:
                    _add_product(total, slopes, self.matrix[part])
                if self.needs[1]:
                    torch.mm(slopes.T, own.x, out=of_matrix[part])
                if self.needs[2]:
                    torch.sum(slopes, 0, out=of_bias[part])
                del slopes  # The next part's takes its memory.
        of_x = total.to(self.x.dtype)
        if rows is not None and self.needs[0]:
            del total, own, inputs
            of_x = self.x.new_zeros(self.x.shape).index_copy_(0, rows, of_x)
        return of_x, of_matrix, of_bias

    def allocate(self) -> tuple[torch.Tensor, ...]:
        shapes = self.x.shape, self.matrix.shape, self.matrix.shape[:1]
        return tuple(
            self.x.new_empty(shape if is_needed else 0) for shape, is_needed in zip(shapes, self.needs, strict=True)
        )
