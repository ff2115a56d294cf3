"""Attention over rows that lie end to end, for `hw.compile`. `hwsel_kernels/attention/packed.py` explains its spans."""

import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import Any

import torch

from hwsel_kernels.blocks import hashing
from hwsel_kernels.runtime.plan import DynamicInt

from .._dispatch import cache
from .._dispatch.call import Planned
from .._dispatch.composite import Stage, StageBackward
from .._dispatch.op import Context, Gradients, Op
from .._dispatch.registry import register
from .._dispatch.toolchain import covers, multiplies

_BLOCK = 256  # queries that ATen takes at a time
_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor spans, Tensor? seed, float dropout, float scale"


def has_kernel(query: torch.Tensor) -> bool:
    if not (covers(query) and multiplies(query.device)):
        return False
    from hwsel_kernels.attention import packed

    return bool(query.shape[-1] * query.itemsize <= packed.WIDEST)


@dataclasses.dataclass(eq=False, repr=False)
class _Inputs(Op):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    spans: torch.Tensor
    seed: torch.Tensor | None
    dropout: float
    scale: float

    always_own_backward = True

    def covered(self) -> bool:
        return has_kernel(self.q)

    def inputs(self) -> tuple[Any, ...]:
        numbers = DynamicInt(hashing.threshold(self.dropout)), 1 / (1 - self.dropout), self.scale
        return self.q, self.k, self.v, self.spans, self.seed, *numbers

    def run(self) -> Any:
        return cache.execute(self.kernels())

    def widened(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """As [heads, tokens, width], with the query's heads, in at least float32."""
        dtype, heads = torch.promote_types(self.q.dtype, torch.float32), self.q.shape[1]
        return [t.to(dtype).repeat_interleave(heads // t.shape[1], 1).transpose(0, 1) for t in tensors]

    def blocks(self, q: torch.Tensor, k: torch.Tensor) -> Iterator[tuple[slice, slice, torch.Tensor, Any]]:
        """Some queries, the keys that they see, their scores, and what dropout multiplies each weight by."""
        (heads, tokens, _), numbers = q.shape, torch.arange(max(q.shape[:2]), dtype=torch.int32, device=q.device)
        for top in range(0, tokens, _BLOCK):
            first, after = self.spans[:2, (queries := slice(top, min(top + _BLOCK, tokens)))]
            keys = slice(int(first.where(first < after, tokens).min()), int(after.where(first < after, 0).max()))
            j, gains = numbers[keys], 1.0
            if self.seed is not None:
                own = hashing.bits(numbers[queries, None] * heads + numbers[:heads, None, None], *self.seed)
                is_kept = hashing.bits(j, own, self.seed[1]) >= hashing.threshold(self.dropout)
                gains = is_kept.to(q.dtype) / (1 - self.dropout)
            is_seen = (j >= first[:, None]) & (j < after[:, None])
            yield queries, keys, (q[:, queries] @ k[:, keys].mT * self.scale).where(is_seen, -math.inf), gains


def _weights(scores: torch.Tensor) -> torch.Tensor:
    is_blind = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


@register(f"_packed_attention({_INPUTS}) -> (Tensor, Tensor)")
class PackedAttention(_Inputs, Stage):
    """The kernel also gives the logarithm of each query's sum of exponentials, for its backward."""

    backward_has_plan = False

    def first_result(self) -> torch.Tensor:
        q, k, v = self.widened(self.q, self.k, self.v)
        # A value that is not finite goes by its key, so that it spoils only the queries that see it.
        is_finite = v.isfinite().all(-1, keepdim=True)
        k, v = k.where(is_finite, math.nan), v.where(is_finite, 0)
        with torch.autocast(q.device.type, enabled=False):
            parts = [(_weights(scores) * gains) @ v[:, keys] for _, keys, scores, gains in self.blocks(q, k)]
        return torch.cat(parts, 1).transpose(0, 1).to(self.q.dtype).contiguous()

    def reference(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.first_result(), self.allocate()[1].zero_()

    def kernels(self) -> Planned:
        from hwsel_kernels.attention import packed

        return Planned(packed.plan, *self.inputs())

    def allocate(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.q.new_empty(self.q.shape), self.q.new_empty(self.q.shape[1::-1], dtype=torch.float32)

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        return *self.tensor_names, 0, 1

    def gradients(self, ctx: Context) -> Gradients:
        out, log_sums = ctx.results
        q, k, v = ctx.run(PackedAttentionBackward(**vars(self), grad=ctx.grads[0], out=out, log_sums=log_sums))
        if (key_heads := self.k.shape[1]) != q.shape[1]:
            k, v = (t.unflatten(1, (key_heads, -1)).sum(2) for t in (k, v))
        return {"q": q, "k": k, "v": v}


@register(
    f"_packed_attention_backward({_INPUTS}, Tensor grad, Tensor out, Tensor log_sums) -> (Tensor, Tensor, Tensor)"
)
class PackedAttentionBackward(_Inputs, StageBackward):
    """Each gradient has the query's heads."""

    grad: torch.Tensor
    out: torch.Tensor
    log_sums: torch.Tensor

    def reference(self) -> tuple[torch.Tensor, ...]:
        q, k, v, grad = self.widened(self.q, self.k, self.v, self.grad)
        of_q, of_k, of_v = map(torch.zeros_like, (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            for queries, keys, scores, gains in self.blocks(q, k):
                weights, of_weights = _weights(scores), grad[:, queries] @ v[:, keys].mT * gains
                of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * self.scale
                of_q[:, queries] = of_scores @ k[:, keys]
                of_k[:, keys] += of_scores.mT @ q[:, queries]
                of_v[:, keys] += (weights * gains).mT @ grad[:, queries]
        return tuple(t.transpose(0, 1).to(self.q.dtype).contiguous() for t in (of_q, of_k, of_v))

    def kernels(self) -> Planned:
        from hwsel_kernels.attention import packed

        return Planned(packed.plan_backward, self.grad, self.out, self.log_sums, *self.inputs())

    def allocate(self) -> tuple[torch.Tensor, ...]:
        return tuple(self.q.new_empty(self.q.shape) for _ in range(3))
