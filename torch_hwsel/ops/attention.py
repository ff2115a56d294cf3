"""attention."""

import dataclasses
import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from .composite import Composite, Stage, StageBackward
from .op import Gradients, Op
from .registry import register
from .sum_to import sum_to
from .toolchain import covers, multiplies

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

    def twin(self) -> torch.Tensor:
        return F.scaled_dot_product_attention(
            self.query, self.key, self.value, self.attn_mask, self.dropout_p, self.is_causal,
            scale=self.scale, enable_gqa=self.enable_gqa,
        )  # fmt: skip

    def covered(self) -> bool:
        q, k, v, mask = self.query, self.key, self.value, self.attn_mask
        if not (q.dim() == k.dim() == v.dim() >= 2 + self.enable_gqa and all(t.numel() for t in (q, k, v))):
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
            x = x[(None,) * (3 - x.dim())]
            return x.expand(*batch, *x.shape[-3:]).reshape(-1, *x.shape[-3:])

        q, k, v = (in_four_dimensions(t) for t in (self.query, self.key, self.value))
        mask = self.attn_mask if self.attn_mask is None or len(batch) < 2 else in_four_dimensions(self.attn_mask)
        stage = self.replace(query=q, key=k, value=v, attn_mask=mask).stage(bool(q.stride(1) < q.stride(2)))
        return stage.call()[0].view(*self.query.shape[:-1], v.shape[-1])

    def stage(self, interleaved: bool) -> "AttentionStage":
        """For tensors of four dimensions, with one batch size. It draws the dropout's seeds."""
        q, seeds = self.query, None
        if self.dropout_p > 0:
            from hwsel_kernels import attention

            shape = (*q.shape[:2], attention.padded(q.shape[2]))
            seeds = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, device=q.device)
        return self.seeded(seeds, interleaved)

    def seeded(self, seeds: torch.Tensor | None, interleaved: bool) -> "AttentionStage":
        scale = 1 / math.sqrt(self.query.shape[-1]) if self.scale is None else self.scale
        tensors = self.query, self.key, self.value, self.attn_mask, seeds
        return AttentionStage(*tensors, self.dropout_p, scale, self.is_causal, interleaved)


def _reaches(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `full`."""
    return len(shape) <= len(full) and all(n == m or n == 1 for n, m in zip(shape[::-1], full[::-1], strict=False))


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? seeds, float dropout, float scale, bool causal"


@dataclasses.dataclass(eq=False, repr=False)
class _Inputs(Op):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None
    seeds: torch.Tensor | None
    dropout: float
    scale: float
    causal: bool

    def inputs(self) -> "attention.Inputs":
        from hwsel_kernels.attention import Inputs

        return Inputs(self.q, self.k, self.v, self.mask, self.seeds, float(self.dropout), float(self.scale))


@register(f"_attention({_INPUTS}, bool interleaved) -> (Tensor, Tensor)")
class AttentionStage(_Inputs, Stage):
    """Also gives the softmax's statistics. With `interleaved`, a position's heads lie side by side in the result."""

    interleaved: bool

    def reference(self) -> torch.Tensor:
        k, v = (t.repeat_interleave(self.q.shape[1] // t.shape[1], 1) for t in (self.k, self.v))
        scores = self.q @ k.mT * self.scale
        if self.mask is not None:
            scores = scores + (self.mask if self.mask.is_floating_point() else self.mask.float().log())
        if self.causal:
            scores = scores + scores.new_ones(scores.shape[2:]).tril().log()
        unseen = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(unseen, 0).softmax(-1).masked_fill(unseen, 0)
        return (weights if self.seeds is None else weights * self.kept(self.seeds) / (1 - self.dropout)) @ v

    def kept(self, seeds: torch.Tensor) -> torch.Tensor:
        """The scores that dropout keeps, by the kernels' hash."""
        low, keys = 2**32 - 1, torch.arange(self.k.shape[2], device=seeds.device)
        bits = ((seeds[:, :, : self.q.shape[2], None] ^ keys * 0x61C88647) & low) * 0x7FEB352D & low
        return (bits ^ bits >> 15) * 0x31848BAB & low >= math.floor(self.dropout * 2**32)

    def plan(self) -> "attention.Forward":
        from hwsel_kernels import attention

        self.rehearse()
        return attention.plan(self.inputs(), self.causal, self.interleaved)

    def rehearse(self, with_backward: bool = False, waits: bool = False) -> None:
        from hwsel_kernels import attention

        with_backward |= any(t.requires_grad for t in self.tensors())
        attention.rehearse(self.inputs(), self.causal, with_backward, waits)

    def run(self, plan: "attention.Forward") -> tuple[torch.Tensor, torch.Tensor]:
        return plan(self.inputs())

    def allocate(self) -> tuple[torch.Tensor, torch.Tensor]:
        from hwsel_kernels import attention

        q, shape = self.q, (*self.q.shape[:3], self.v.shape[3])
        stats = q.new_empty((*q.shape[:2], 2, attention.padded(q.shape[2])))
        return q.new_empty_strided(shape, attention.dense(shape, self.interleaved)), stats

    def keeps(self, results: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return results

    def gradients(self, needs: frozenset[str], grad: torch.Tensor, kept: tuple[torch.Tensor, ...]) -> Gradients:
        (out, stats), tensors = kept, (self.q, self.k, self.v, self.mask, self.seeds)
        backward = AttentionBackward(*tensors, self.dropout, self.scale, self.causal, grad, out, stats, "mask" in needs)
        grads: Gradients = dict(zip(("q", "k", "v", "mask"), backward.call(), strict=True))
        if self.mask is not None and "mask" in needs and (scores := grads["mask"]) is not None:
            grads["mask"] = sum_to(scores, self.mask.shape)
        return grads


@register(
    f"_attention_backward({_INPUTS}, Tensor grad, Tensor out, Tensor stats, bool of_scores) "
    "-> (Tensor, Tensor, Tensor, Tensor)"
)
class AttentionBackward(_Inputs, StageBackward):
    grad: torch.Tensor
    out: torch.Tensor
    stats: torch.Tensor
    of_scores: bool

    def plan(self) -> "attention.Backward":
        from hwsel_kernels import attention

        return attention.plan_backward(self.inputs(), self.causal, self.grad, self.out, self.of_scores)

    def run(self, plan: "attention.Backward") -> tuple[torch.Tensor, ...]:
        return plan(self.inputs(), self.grad, self.out, self.stats)

    def allocate(self) -> tuple[torch.Tensor, ...]:
        from hwsel_kernels import attention

        grads = [t.new_empty_strided(t.shape, attention.strides_like(t)) for t in (self.q, self.k, self.v)]
        return *grads, self.q.new_empty((*self.q.shape[:3], self.k.shape[2]) if self.of_scores else (0,))
