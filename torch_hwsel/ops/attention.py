"""attention."""

import dataclasses
import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from hwsel_kernels.runtime.builder import Builder

from .. import _torch_private as private
from .._dispatch import cache
from .._dispatch.call import Planned
from .._dispatch.composite import Composite, Stage, StageBackward
from .._dispatch.op import Context, Gradients, Op
from .._dispatch.registry import register
from .._dispatch.toolchain import covers, multiplies
from .sum_to import sum_to

if TYPE_CHECKING:
    from hwsel_kernels import attention


@register(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0, "
    "bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor"
)
class Attention(Composite):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    autocasts = True

    def reference(self) -> torch.Tensor:
        return F.scaled_dot_product_attention(
            self.query,
            self.key,
            self.value,
            self.attn_mask,
            self.dropout_p,
            self.is_causal,
            scale=self.scale,
            enable_gqa=self.enable_gqa,
        )

    def covered(self) -> bool:
        q, k, v, mask = self.query, self.key, self.value, self.attn_mask
        if not (q.dim() == k.dim() == v.dim() >= (3 if self.enable_gqa else 2) and all(t.numel() for t in (q, k, v))):
            return False
        if not (covers(q, k, v, dtypes=(torch.float32,)) and multiplies(q.device) and 0 <= self.dropout_p < 1):
            return False
        if q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1] or not _reaches(k.shape[:-3], q.shape[:-3]):
            return False
        if q.dim() > 2 and not (q.shape[-3] % k.shape[-3] == 0 if self.enable_gqa else k.shape[-3] in (1, q.shape[-3])):
            return False
        if mask is not None:
            usable = mask.dtype in (torch.bool, torch.float32) and (mask.device, mask.layout) == (q.device, q.layout)
            if not (usable and mask.dim() >= 2 and _reaches(mask.shape, (*q.shape[:-1], k.shape[-2]))):
                return False
        from hwsel_kernels import attention

        narrow = q.shape[-1] <= attention.WIDEST and v.shape[-1] <= attention.WIDEST
        return narrow and q.shape[-2] <= attention.LONGEST and k.shape[-2] <= attention.LONGEST

    def expand(self) -> torch.Tensor:
        batch = self.query.shape[:-3]

        def in_four_dimensions(x: torch.Tensor) -> torch.Tensor:
            x = x.unsqueeze(0) if x.dim() == 2 else x
            return x.expand(*batch, *x.shape[-3:]).reshape(-1, *x.shape[-3:])

        q, k, v = (in_four_dimensions(t) for t in (self.query, self.key, self.value))
        mask = self.attn_mask if self.attn_mask is None or len(batch) < 2 else in_four_dimensions(self.attn_mask)
        out = self.replace(query=q, key=k, value=v, attn_mask=mask).run_stage(self.torch_saves_copies(), as_math=False)
        return out.view(*self.query.shape[:-1], v.shape[-1])

    def torch_saves_copies(self) -> bool:
        """Whether the shapes send torch to its math backend, after which a program may change any of the tensors."""
        q, k, v = self.query, self.key, self.value
        is_regular = q.dim() == 4 and q.shape[:2] == k.shape[:2] and all(t.stride(-1) == 1 for t in (q, k, v))
        return not (is_regular and q.shape[-1] % 4 == 0 and v.shape[-1] % 4 == 0)

    def run_stage(self, saves_copies: bool, as_math: bool) -> torch.Tensor:
        """For tensors of four dimensions, with one batch size. `as_math` is to stand in for torch's math backend."""
        q, k, v, mask = self.query, self.key, self.value, self.attn_mask
        saves = torch.is_grad_enabled() and any(t.requires_grad for t in self.tensors())
        if saves and saves_copies:
            q, k, v = (t.clone(memory_format=torch.contiguous_format) for t in (q, k, v))
        # Every backend converts a bool mask, and pads one whose rows are not aligned.
        if saves and mask is not None and (saves_copies or mask.dtype == torch.bool or k.shape[2] % 8 != 0):
            mask = _compact_copy(mask)
        stage = self.replace(query=q, key=k, value=v, attn_mask=mask).stage(as_math)
        out = stage.call()[0]
        return out.clone() if saves and saves_copies else out

    def effective_scale(self) -> float:
        return 1 / math.sqrt(self.query.shape[-1]) if self.scale is None else self.scale

    def stage(self, as_math: bool = False) -> "AttentionStage":
        """It draws the dropout's seed."""
        q = self.query
        seed = torch.randint(2**63 - 1, (1,), device=q.device) if self.dropout_p > 0 else None
        return AttentionStage(
            q,
            self.key,
            self.value,
            self.attn_mask,
            seed,
            self.dropout_p,
            self.effective_scale(),
            self.is_causal,
            as_math,
        )


def _compact_copy(mask: torch.Tensor) -> torch.Tensor:
    """What was expanded is copied once, unless each element needs a gradient of its own."""
    if mask.requires_grad:
        return mask.clone()
    return mask[tuple(slice(1) if step == 0 else slice(None) for step in mask.stride())].clone()


def _reaches(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `full`."""
    return len(shape) <= len(full) and all(n == m or n == 1 for n, m in zip(shape[::-1], full[::-1], strict=False))


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seed, float dropout, float scale, bool causal, bool as_math"
)


@dataclasses.dataclass(eq=False, repr=False)
class _Inputs(Op):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None
    seed: torch.Tensor | None
    dropout: float
    scale: float
    causal: bool
    as_math: bool

    def inputs(self) -> "attention.Inputs":
        from hwsel_kernels.attention import Inputs

        style: attention.Style = "math" if self.as_math else "plain"
        inputs = Inputs(self.q, self.k, self.v, self.mask, self.scale, self.causal, style)
        return inputs if self.seed is None else inputs.with_dropout(self.dropout, self.seed)

    def plan(self, builder: Builder) -> Any:
        """With dropout, Python must work out the threshold for each call."""
        return self.kernels().plan(builder) if self.seed is None else NotImplemented

    def run(self) -> Any:
        return cache.execute(self.kernels())


@register(f"_attention({_INPUTS}) -> (Tensor, Tensor)")
class AttentionStage(_Inputs, Stage):
    """Also gives the logarithm of each query's sum of exponentials."""

    def first_result(self) -> torch.Tensor:
        k, v = (t.repeat_interleave(self.q.shape[1] // t.shape[1], 1) for t in (self.k, self.v))
        scores = self.q @ k.mT * self.scale
        if self.mask is not None:
            scores = scores + (self.mask if self.mask.is_floating_point() else self.mask.float().log())
        if self.causal:
            scores = scores + scores.new_ones(scores.shape[2:]).tril().log()
        unseen = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(unseen, 0).softmax(-1).masked_fill(unseen, 0)
        if self.seed is not None:
            from hwsel_kernels.attention import dropout

            weights = weights * dropout.reference(weights.shape, self.seed, 0, self.dropout) / (1 - self.dropout)
        return weights @ v

    def uses_triton(self) -> bool:
        return not private.forward_ad_active()

    def unsupported(self) -> None:
        """It takes every call. This is the place to start compiling, since `plan` cannot see what needs gradients."""
        from hwsel_kernels import attention

        attention.precompile(self.inputs(), any(t.requires_grad for t in self.tensors()))

    def is_interleaved(self) -> bool:
        """Whether a position's heads lie side by side in the result. The math backend's is contiguous."""
        return not self.as_math and bool(self.q.stride(1) < self.q.stride(2))

    def kernels(self) -> Planned:
        from hwsel_kernels import attention

        return Planned(attention.plan, self.is_interleaved(), True, *self.inputs())

    def allocate(self) -> tuple[torch.Tensor, torch.Tensor]:
        from hwsel_kernels import attention

        q, shape = self.q, (*self.q.shape[:3], self.v.shape[3])
        out = q.new_empty_strided(shape, attention.dense(shape, self.is_interleaved()))
        return out, q.new_empty(attention.log_sums_shape(q))

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        return *self.tensor_names, 0, 1

    def gradients(self, ctx: Context) -> Gradients:
        (grad, _), (out, log_sums), of_scores = ctx.grads, ctx.results, "mask" in ctx.needs
        q, k, v, scores = ctx.run(
            AttentionBackward(**vars(self), grad=grad, out=out, log_sums=log_sums, of_scores=of_scores)
        )
        return {"q": q, "k": k, "v": v, "mask": sum_to(ctx, scores, ctx.shapes["mask"]) if of_scores else None}


@register(
    f"_attention_backward({_INPUTS}, Tensor grad, Tensor out, Tensor log_sums, bool of_scores) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
class AttentionBackward(_Inputs, StageBackward):
    grad: torch.Tensor
    out: torch.Tensor
    log_sums: torch.Tensor
    of_scores: bool

    def kernels(self) -> Planned:
        return Planned(_plan_backward, self.grad, self.out, self.log_sums, self.of_scores, False, *self.inputs())

    def allocate(self) -> tuple[torch.Tensor, ...]:
        from hwsel_kernels import attention

        grads = [t.new_empty_strided(t.shape, attention.strides_like(t)) for t in (self.q, self.k, self.v)]
        if not self.of_scores:
            return *grads, self.q.new_empty(0)
        return *grads, self.q.new_empty_strided(*attention.scores_layout(self.q, self.k))


def _plan_backward(builder: Builder, *args: Any) -> tuple[torch.Tensor, ...]:
    """An op's results cannot be None, so an empty tensor stands for a gradient of the scores that is not wanted."""
    from hwsel_kernels import attention

    *grads, scores = attention.plan_backward(builder, *args)
    return *grads, builder.empty((0,), torch.float32) if scores is None else scores
