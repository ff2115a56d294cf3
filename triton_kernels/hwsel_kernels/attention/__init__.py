"""float32 attention on float16 tensor cores, which never stores the scores.

Tensors are [batch, heads, length, width], and a mask broadcasts to the scores. Lengths, counts and strides are
given at the launch, so they compile nothing.

Each direction has a *lean* plan, which needs no more workspace than torch's kernel. It gives the same bits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from ..runtime import layout, rehearsal, target, tuning
from ..runtime.launch import Launch, allocator, shared_launch
from ..runtime.tiles import ATTENTION, AttentionTile, AttentionTiles
from . import backward, dropout, forward
from .rows import BLOCK, PADDING

WIDEST, LONGEST = 128, 2**22
# Which of torch's backends to follow where they differ. Its memory-efficient kernel passes over the keys that a causal
# mask hides, with any NaN in them. It also multiplies scores by log2(e), so a row of the lowest float overflows, and
# counts as masked. "plain" does the first of these, and not the second.
Style = Literal["math", "plain", "efficient"]


class Inputs(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor | None  # bool or float32
    scale: float
    causal: bool = False
    style: Style = "plain"
    dropout: float = 0.0
    seed: torch.Tensor | int | None = None  # for dropout: an int64, on the device or the host
    offset: int = 0  # of its first random number, a multiple of 4


Forward = Callable[[Inputs], tuple[torch.Tensor, torch.Tensor]]  # to the result and the log-sums
# From the inputs, the result's gradient, the result and the log-sums, those of the query, key, value and scores.
Backward = Callable[[Inputs, torch.Tensor, torch.Tensor, torch.Tensor], tuple[Any, ...]]


def _rounded(length: int, unit: int) -> int:
    return (length + unit - 1) // unit * unit


def log_sums_shape(query: torch.Tensor) -> tuple[int, ...]:
    """As torch's kernel pads it."""
    return *query.shape[:2], _rounded(query.shape[2], 32)


def scores_layout(query: torch.Tensor, key: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides of the scores' gradient, as torch's kernel pads it."""
    shape = (*query.shape[:3], key.shape[2])
    return shape, layout.dense_strides((*shape[:3], _rounded(shape[3], 16)), (3, 2, 1, 0))


def dense(shape: Sequence[int], interleaved: bool) -> tuple[int, ...]:
    """The strides of a result. With `interleaved`, a position's heads lie side by side."""
    return layout.dense_strides(shape, (3, 1, 2, 0) if interleaved else (3, 2, 1, 0))


def strides_like(x: torch.Tensor) -> tuple[int, ...]:
    return dense(x.shape, bool(x.stride(1) < x.stride(2)))


def _are_dense(*all_strides: Sequence[int]) -> bool:
    """As `rows.head` means it."""
    return all(s[3] == 1 and s[2] < 2**23 and not any(step % 4 for step in s[:3]) for s in all_strides)


def _in_rows(*all_strides: Sequence[int], widths: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """The strides of dense tensors, as `rows.halves_in` takes them."""
    return tuple(tuple(step // width for step in own[:3]) for own, width in zip(all_strides, widths, strict=True))


def _tiles_for(x: Inputs) -> AttentionTiles:
    """The card's for this width, adjusted where the call needs less shared memory than the tuner's did, or more."""
    chip, width = target.of(x.query.device), max(x.query.shape[3], x.value.shape[3])
    full = layout.power_of_two(width, 64)
    tiles = tuning.of(chip).attention.get(full, ATTENTION[full][-1])
    if full == 128 and width <= 96 and x.mask is None and chip.shared_memory >= 200 << 10:
        return AttentionTiles(*[tiles.forward] * 3)  # the backward too then has room to load a step ahead
    if full == 64 and x.mask is not None and x.seed is not None:  # so that two programs still share a multiprocessor
        return tiles._replace(key_gradients=tiles.key_gradients._replace(step=32))
    return tiles


class _Shared:
    """What the forward and the backward work out alike."""

    def __init__(self, x: Inputs, tiles: AttentionTiles | None) -> None:
        (batch, heads, queries, _), keys = x.query.shape, x.key.shape[2]
        self.device, self.queries, self.keys = x.query.device, queries, keys
        self.heads, self.key_heads = batch * heads, batch * x.key.shape[1]
        self.sizes = (self.heads, heads, heads // x.key.shape[1], queries, keys)
        self.strides = tuple(t.stride() for t in (x.query, x.key, x.value))
        self.mask_strides: tuple[int, ...] = (0,) * 4
        if x.mask is not None:
            self.mask_strides = layout.broadcast_strides(x.mask.shape, x.mask.stride(), (batch, heads, queries, keys))
        self.causal, self.widths = x.causal, (x.query.shape[3], x.value.shape[3])
        self.types = (None if x.mask is None else x.mask.dtype, isinstance(x.seed, torch.Tensor), x.seed is None)
        self.tiles = tiles or _tiles_for(x)
        self.new_key_notes = self.notes_allocator(self.key_heads, keys, 2)

    def allocator(self, shape: Sequence[int], strides: Sequence[int] | None = None) -> Callable[[], torch.Tensor]:
        return allocator(self.device, shape, torch.float32, strides)

    def notes_allocator(self, heads: int, length: int, vectors: int) -> Callable[[], torch.Tensor]:
        length = _rounded(length, PADDING.value)
        return self.allocator((heads, vectors * length + _rounded(length // BLOCK.value, 4)))

    def splitter(self, stores_halves: bool, halves_strides: Any) -> Callable[..., None]:
        is_dense = _are_dense(*self.strides)
        launch = shared_launch(forward.hwsel_attention_split, self.device, stores_halves, *self.widths, is_dense)
        programs = self.key_heads * _rounded(self.keys, PADDING.value) // BLOCK.value
        return lambda *tensors: launch(programs, *tensors, self.sizes, self.strides, halves_strides)

    def launch(self, kernel: Any, tile: AttentionTile, types: Any, *more_strides: Sequence[int]) -> Launch:
        dense_flags = _are_dense(*self.strides, *more_strides), _are_dense(self.mask_strides)
        return shared_launch(
            kernel, self.device, (self.types, types), self.causal, *self.widths, *dense_flags, tile.own, tile.step,
            warps=tile.warps, stages=tile.stages,
        )  # fmt: skip

    def settings(self, x: Inputs) -> tuple[Any, ...]:
        """The arguments that all three main kernels have, from the mask to `skips`."""
        threshold = 0 if x.seed is None else dropout.threshold(x.dropout)
        return x.mask, x.seed, x.offset, threshold, x.scale, 1 / (1 - x.dropout), int(x.style != "math")


def plan(
    x: Inputs, interleaved: bool, keeps_sums: bool = True, lean: bool = False, tiles: AttentionTiles | None = None
) -> Forward:
    """Without `keeps_sums`, the log-sums are empty. `tiles` is for the tuner.

    A lean plan stores no halves of the keys and values, and splits each block wherever it is used.
    """
    shared, shape = _Shared(x, tiles), (*x.query.shape[:3], x.value.shape[3])
    strides, sums_shape = dense(shape, interleaved), log_sums_shape(x.query) if keeps_sums else (*shape[:2], 0)
    split = shared.splitter(
        not lean, _in_rows(*(dense(t.shape, False) for t in (x.key, x.value)), widths=shared.widths)
    )
    launch = shared.launch(forward.hwsel_attention, shared.tiles.forward, lean, strides)
    programs = shared.heads * layout.cdiv(shared.queries, shared.tiles.forward.own)
    new, new_sums = shared.allocator(shape, strides), shared.allocator(sums_shape)
    new_halves = [shared.allocator(t.shape) for t in (x.key, x.value)]
    floor = torch.finfo(torch.float32).min / math.log2(math.e) if x.style == "efficient" else -math.inf
    last = shared.sizes, shared.strides, shared.mask_strides, strides, floor, sums_shape[2]

    def run(x: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        out, log_sums = new(), new_sums()
        keys = shared.new_key_notes(), *(None if lean else allocate() for allocate in new_halves)
        split(*keys, x.key, x.value)
        # An empty tensor has no address, so the result stands in where no log-sum is stored.
        launch(programs, out, log_sums if keeps_sums else out, *x[:3], *keys, *shared.settings(x), *last)
        return out, log_sums

    return run


def plan_backward(
    x: Inputs, grad: torch.Tensor, out: torch.Tensor, of_scores: bool, interleaved: bool = False, lean: bool = False,
    tiles: AttentionTiles | None = None,
) -> Backward:  # fmt: skip
    """Two kernels, so that neither needs atomics. Without `of_scores`, that gradient is None.

    Gradients are `interleaved` if that is asked, or if their tensors are. A lean plan takes the heads in rounds, so
    that the halves of a round's queries and gradients fit in about the memory of the whole query.
    """
    shared, tensors = _Shared(x, tiles), x[:3]
    tiles, group = shared.tiles, shared.sizes[2]
    strides = tuple(dense(t.shape, True) if interleaved else strides_like(t) for t in tensors)
    halves_strides = _in_rows(*strides[1:], widths=shared.widths)
    split = shared.splitter(True, halves_strides)
    for_queries = shared.launch(
        backward.hwsel_attention_query_gradient, tiles.query_gradient, None, grad.stride(), out.stride(), strides[0]
    )
    for_keys = shared.launch(backward.hwsel_attention_key_gradients, tiles.key_gradients, of_scores, *strides)
    padded = _rounded(shared.queries, PADDING.value)
    query_blocks = layout.cdiv(padded, tiles.query_gradient.own)
    key_blocks = layout.cdiv(shared.keys, tiles.key_gradients.own)
    rounds = layout.cdiv(sum(shared.widths), shared.widths[0]) if lean else 1
    at_once = layout.cdiv(shared.key_heads, rounds) * group

    new_grads = [shared.allocator(t.shape, steps) for t, steps in zip(tensors, strides, strict=True)]
    new_query_notes = shared.notes_allocator(at_once, shared.queries, backward.VECTORS.value)
    new_halves = [shared.allocator((at_once, padded, width)) for width in shared.widths]
    scores_shape, scores_strides = scores_layout(x.query, x.key)
    new_scores = shared.allocator(scores_shape, scores_strides)
    inputs = (*shared.strides, grad.stride()), shared.mask_strides
    last_for_queries = *inputs, out.stride(), strides[0], log_sums_shape(x.query)[2], halves_strides
    last_for_keys = *inputs, strides, scores_strides[2]

    def run(x: Inputs, grad: torch.Tensor, out: torch.Tensor, log_sums: torch.Tensor) -> tuple[Any, ...]:
        grad_query, grad_key, grad_value = (new() for new in new_grads)
        grad_scores, handed_on = (
            new_scores() if of_scores else None,
            (new_query_notes(), *(new() for new in new_halves)),
        )
        # Until the second kernel writes them, the gradients of the key and the value hold those tensors' halves.
        keys = shared.new_key_notes(), grad_key, grad_value
        split(*keys, x.key, x.value)
        to_queries = grad_query, *handed_on, grad, out, log_sums, *x[:3], *keys, *shared.settings(x)
        to_keys = grad_key, grad_value, grad_scores, *handed_on, grad, *x[:3], *shared.settings(x)
        for first in range(0, shared.heads, at_once):
            heads = min(at_once, shared.heads - first)
            sizes = (heads, *shared.sizes[1:])
            for_queries(heads * query_blocks, *to_queries, sizes, *last_for_queries, first)
            for_keys(heads // group * key_blocks, *to_keys, sizes, *last_for_keys, keys[0], halves_strides, first)
        return grad_query, grad_key, grad_value, grad_scores

    return run


def rehearse(x: Inputs, with_backward: bool, waits: bool = False) -> None:
    """Compile the kernels for such calls side by side."""
    device, mask = x.query.device, None if x.mask is None else (x.mask.dtype, x.mask.requires_grad)
    kind = (x.query.shape[3], x.value.shape[3], mask, x.seed is None, isinstance(x.seed, int), x.causal, with_backward)
    if not rehearsal.is_due(device, ("attention", kind)):
        return
    x = Inputs(*map(rehearsal.like, x))
    with rehearsal.on(device, "now, and wait" if waits else "now"):
        out, log_sums = plan(x, True)(x)
        plan(x, True, lean=True)(x)
        if with_backward:
            plan_backward(x, out, out, mask is not None and mask[1])(x, out, out, log_sums)
