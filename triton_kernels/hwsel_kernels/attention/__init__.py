"""float32 attention on float16 tensor cores, which never stores the scores.

Tensors are [batch, heads, length, width], and a mask broadcasts to the scores. Lengths and counts are
given at the launch, so they compile nothing.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..runtime import layout, rehearsal, target, tuning
from ..runtime.launch import Launch, allocator
from ..runtime.tiles import ATTENTION, AttentionTile, AttentionTiles
from . import kernels, scores
from .rows import BLOCK, PADDING

WIDEST, LONGEST = 128, 2**22


class Inputs(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None  # bool or float32
    seeds: torch.Tensor | None  # for dropout: contiguous int32, one for each query of `padded` length
    dropout: float
    scale: float


Forward = Callable[[Inputs], tuple[torch.Tensor, torch.Tensor]]  # to the result and the stats
# From the inputs, the result's gradient, the result and the stats, those of the query, key, value and scores.
Backward = Callable[[Inputs, torch.Tensor, torch.Tensor, torch.Tensor], tuple[torch.Tensor, ...]]


def padded(length: int) -> int:
    return (length + PADDING.value - 1) // PADDING.value * PADDING.value


def dense(shape: Sequence[int], interleaved: bool) -> tuple[int, ...]:
    """The strides of a result. With `interleaved`, a position's heads lie side by side."""
    return layout.dense_strides(shape, (3, 1, 2, 0) if interleaved else (3, 2, 1, 0))


def strides_like(x: torch.Tensor) -> tuple[int, ...]:
    return dense(x.shape, bool(x.stride(1) < x.stride(2)))


class _Shared:
    """What the forward and the backward work out alike."""

    def __init__(
        self, x: Inputs, causal: bool, out_strides: Sequence[int], grad: torch.Tensor | None,
        tiles: AttentionTiles | None,
    ) -> None:  # fmt: skip
        (batch, heads, queries, _), keys = x.query.shape, x.key.shape[2]
        self.device, self.causal, self.queries, self.keys = x.query.device, causal, queries, keys
        self.heads, self.key_heads = batch * heads, batch * x.key.shape[1]
        self.sizes = (self.heads, heads, heads // x.key.shape[1], queries, keys)
        self.scores = (batch, heads, queries, keys)
        steps = (0,) * 4 if x.mask is None else layout.broadcast_strides(x.mask.shape, x.mask.stride(), self.scores)
        self.mask_strides, self.mask_step = steps[:3], steps[3]
        self.strides = tuple(t.stride() for t in (x.query, x.key, x.value, grad) if t is not None)
        self.widths = (x.query.shape[3], x.value.shape[3])
        self.width = layout.power_of_two(max(self.widths), 32)
        width = max(self.width, 64)
        self.tiles = tiles or tuning.of(target.of(self.device)).attention.get(width, ATTENTION[width][-1])

        rows = (1 if grad is None else 2) * self.heads * padded(queries) + 2 * self.key_heads * padded(keys)
        self.blocks = rows // BLOCK.value
        self.splitter = Launch(
            kernels.hwsel_attention_split, self.device, self.strides, tuple(out_strides), self.widths, self.width
        )
        self.new_halves = allocator(self.device, (rows, 2 * self.width), torch.float16)
        self.new_scales = allocator(self.device, (rows,), torch.float32)
        self.new_flags = allocator(self.device, (self.blocks,), torch.int32)

    def launch(self, kernel: Any, tile: AttentionTile, out_strides: Any) -> Launch:
        return Launch(
            kernel, self.device, self.strides, out_strides, self.mask_step, self.widths, self.causal, self.width,
            tile.own, tile.step, warps=tile.warps, stages=tile.stages,
        )  # fmt: skip

    def split(self, x: Inputs, *backward: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        """Fill a workspace. Returns the arguments that every kernel starts with."""
        first = (self.new_halves(), self.new_scales(), self.new_flags(), x.query, x.key, x.value)
        self.splitter(self.blocks, *first, *backward, self.sizes)
        return first

    def last(self, x: Inputs) -> tuple[Any, ...]:
        """The arguments that the other three end with."""
        threshold = min(math.floor(x.dropout * 2**32), 2**32 - 1)
        return x.mask, x.seeds, self.sizes, self.mask_strides, x.scale, threshold, 1 / (1 - x.dropout)


def plan(x: Inputs, causal: bool, interleaved: bool, tiles: AttentionTiles | None = None) -> Forward:
    """`tiles` is for the tuner."""
    shape = (*x.query.shape[:3], x.value.shape[3])
    strides = dense(shape, interleaved)
    shared = _Shared(x, causal, strides, None, tiles)
    forward = shared.launch(kernels.hwsel_attention, shared.tiles.forward, strides)
    programs = shared.heads * layout.cdiv(shared.queries, shared.tiles.forward.own)
    new = allocator(shared.device, shape, torch.float32, strides)
    new_stats = allocator(shared.device, (*shape[:2], 2, padded(shared.queries)), torch.float32)

    def run(x: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        out, stats = new(), new_stats()
        forward(programs, *shared.split(x, None, None, None), out, stats, *shared.last(x))
        return out, stats

    return run


def plan_backward(
    x: Inputs, causal: bool, grad: torch.Tensor, out: torch.Tensor, of_scores: bool, interleaved: bool = False,
    tiles: AttentionTiles | None = None,
) -> Backward:  # fmt: skip
    """Two kernels, so that neither needs atomics. Without `of_scores`, that gradient is empty.

    Gradients are `interleaved` if that is asked, or if their tensors are.
    """
    shared = _Shared(x, causal, out.stride(), grad, tiles)
    tensors, tiles = (x.query, x.key, x.value), shared.tiles
    query_strides, *key_strides = strides = [dense(t.shape, True) if interleaved else strides_like(t) for t in tensors]
    for_queries = shared.launch(kernels.hwsel_attention_query_gradient, tiles.query_gradient, query_strides)
    for_keys = shared.launch(kernels.hwsel_attention_key_gradients, tiles.key_gradients, tuple(key_strides))
    query_programs = shared.heads * layout.cdiv(shared.queries, tiles.query_gradient.own)
    key_programs = shared.key_heads * layout.cdiv(shared.keys, tiles.key_gradients.own)
    news = [allocator(shared.device, t.shape, t.dtype, steps) for t, steps in zip(tensors, strides, strict=True)]
    new_deltas = allocator(shared.device, (shared.heads, padded(shared.queries)), torch.float32)
    new_scores = allocator(shared.device, shared.scores if of_scores else (0,), torch.float32)

    def run(x: Inputs, grad: torch.Tensor, out: torch.Tensor, stats: torch.Tensor) -> tuple[torch.Tensor, ...]:
        grad_query, grad_key, grad_value = (new() for new in news)
        deltas, grad_scores = new_deltas(), new_scores().zero_() if causal and of_scores else new_scores()
        first, last = shared.split(x, grad, out, deltas), shared.last(x)
        for_keys(key_programs, *first, grad, grad_key, grad_value, stats, deltas, *last)
        for_queries(query_programs, *first, grad, grad_query, grad_scores if of_scores else None, stats, deltas, *last)
        return grad_query, grad_key, grad_value, grad_scores

    return run


def seeds_from(seed: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    """The dropout's seeds, as a function of one int64."""
    seeds = query.new_empty((*query.shape[:2], padded(query.shape[2])), dtype=torch.int32)
    _seeder(seeds.device)(seeds.numel() // PADDING.value, seeds, seed)
    return seeds


@functools.cache
def _seeder(device: torch.device) -> Launch:
    return Launch(scores.hwsel_attention_seeds, device, warps=1)


def rehearse(x: Inputs, causal: bool, with_backward: bool, waits: bool = False) -> None:
    """Compile the kernels for such calls side by side. `x` needs no seeds."""
    device, mask = x.query.device, None if x.mask is None else (x.mask.dtype, x.mask.requires_grad)
    kind = (x.query.shape[3], x.value.shape[3], mask, x.dropout > 0, causal, with_backward)
    if not rehearsal.is_due(device, ("attention", kind)):
        return
    seeds = torch.empty(0, dtype=torch.int32, device=rehearsal.META) if x.dropout > 0 else None
    x = Inputs(*map(rehearsal.like, x))._replace(seeds=seeds)
    with rehearsal.on(device, "now, and wait" if waits else "now"):
        out, stats = plan(x, causal, True)(x)
        if with_backward:
            plan_backward(x, causal, out, out, mask is not None and mask[1])(x, out, out, stats)
