"""float32 attention on float16 tensor cores, which never stores the scores.

Tensors are [batch, heads, length, width], and a mask broadcasts to the scores. Lengths, counts and strides are
given at the launch, so they compile nothing.

Each direction has a *lean* plan, which needs no more workspace than torch's kernel. It gives the same bits.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from .. import tuning
from ..runtime import compiler, layout
from ..runtime.builder import Builder, as_float, build
from ..runtime.plan import DynamicInt
from ..tuning import target
from ..tuning.tiles import ATTENTION, AttentionTile, AttentionTiles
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
    # The rest is for dropout, and `with_dropout` fills it in.
    seed: torch.Tensor | int | None = None  # an int64, on the device or the host
    offset: int = 0  # of its first random number, a multiple of 4
    threshold: int = 0  # the least random word that keeps a score
    gain: float = 1.0  # of the scores that are kept

    def with_dropout(self, chance: float, seed: torch.Tensor | int, offset: int = 0) -> "Inputs":
        seed, threshold = DynamicInt(seed) if isinstance(seed, int) else seed, DynamicInt(dropout.threshold(chance))
        return self._replace(seed=seed, offset=DynamicInt(offset), threshold=threshold, gain=1 / (1 - chance))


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
    """The strides of dense tensors, as `rows.hi_lo_in` takes them."""
    return tuple(tuple(step // width for step in own[:3]) for own, width in zip(all_strides, widths, strict=True))


def _tiles_for(device: torch.device, x: Inputs) -> AttentionTiles:
    """The card's for this width, adjusted where the call needs less shared memory than the tuner's did, or more."""
    chip, width = target.of(device), max(x.query.shape[3], x.value.shape[3])
    full = layout.power_of_two(width, 64)
    tiles = tuning.of(chip).attention.get(full, ATTENTION[full][-1])
    if full == 128 and width <= 96 and x.mask is None and chip.shared_memory >= 200 << 10:
        return AttentionTiles(tiles.forward, tiles.forward, tiles.forward)  # The backward too can load a step ahead.
    if full == 64 and x.mask is not None and x.seed is not None:  # Two programs must still share a multiprocessor.
        return tiles._replace(key_gradients=tiles.key_gradients._replace(step=32))
    return tiles


class _Shared:
    """What the forward and the backward work out alike."""

    def __init__(self, builder: Builder, x: Inputs, tiles: AttentionTiles | None) -> None:
        (batch, heads, queries, _), keys = x.query.shape, x.key.shape[2]
        self.builder, self.x, self.queries, self.keys = builder, x, queries, keys
        self.heads, self.key_heads = batch * heads, batch * x.key.shape[1]
        self.sizes = (self.heads, heads, heads // x.key.shape[1], queries, keys)
        self.strides = tuple(t.stride() for t in (x.query, x.key, x.value))
        self.mask_strides: tuple[int, ...] = (0, 0, 0, 0)
        if x.mask is not None:
            self.mask_strides = layout.broadcast_strides(x.mask.shape, x.mask.stride(), (batch, heads, queries, keys))
        self.widths, self.tiles = (x.query.shape[3], x.value.shape[3]), tiles or _tiles_for(builder.device, x)
        # The arguments that all three main kernels have, from the mask to `skips`.
        self.settings = x.mask, x.seed, x.offset, x.threshold, as_float(x.scale), x.gain, int(x.style != "math")

    def empty(self, shape: Sequence[int], strides: Sequence[int] | None = None) -> torch.Tensor:
        return self.builder.empty(shape, torch.float32, strides)

    def empty_notes(self, heads: int, length: int, vectors: int) -> torch.Tensor:
        length = _rounded(length, PADDING.value)
        return self.empty((heads, vectors * length + _rounded(length // BLOCK.value, 4)))

    def split_keys(self, buffers: Sequence[torch.Tensor | None], buffer_strides: Any) -> torch.Tensor:
        """The notes on the keys and values. Their split rows go into the two `buffers`, unless those are None."""
        notes = self.empty_notes(self.key_heads, self.keys, 2)
        programs = self.key_heads * _rounded(self.keys, PADDING.value) // BLOCK.value
        args = notes, *buffers, self.x.key, self.x.value, self.sizes, self.strides, buffer_strides
        constants = *self.widths, _are_dense(*self.strides)
        self.builder.launch(forward.hwsel_attention_split, programs, *args, constants=constants)
        return notes

    def launch(self, kernel: Any, programs: int, tile: AttentionTile, more_strides: Any, *args: Any) -> None:
        """`more_strides` are those of the kernel's other tensors with rows."""
        are_dense = _are_dense(*self.strides, *more_strides), _are_dense(self.mask_strides)
        constants = self.x.causal, *self.widths, *are_dense, tile.own, tile.step
        self.builder.launch(kernel, programs, *args, constants=constants, warps=tile.warps, stages=tile.stages)


def plan(
    builder: Builder, interleaved: bool, keeps_sums: bool, *inputs: Any, tiles: AttentionTiles | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The result and the log-sums, which are empty without `keeps_sums`. `inputs` are the fields of an `Inputs`.

    The lean plan stores no split keys and values, and splits each block wherever it is used. `tiles` is for the tuner,
    and leaves that plan out.
    """
    x = Inputs(*inputs)
    shared, shape = _Shared(builder, x, tiles), (*x.query.shape[:3], x.value.shape[3])
    out = shared.empty(shape, dense(shape, interleaved))
    log_sums = shared.empty(log_sums_shape(x.query) if keeps_sums else (*shape[:2], 0))
    lean = not tiles and builder.offer_lean()
    buffers = [None if lean else shared.empty(t.shape) for t in (x.key, x.value)]
    notes = shared.split_keys(
        buffers, _in_rows(*(dense(t.shape, False) for t in (x.key, x.value)), widths=shared.widths)
    )

    tile = shared.tiles.forward
    floor = torch.finfo(torch.float32).min / math.log2(math.e) if x.style == "efficient" else -math.inf
    # An empty tensor has no address, so the result stands in where no log-sum is stored.
    tensors = out, log_sums if keeps_sums else out, x.query, x.key, x.value, notes, *buffers
    numbers = shared.sizes, shared.strides, shared.mask_strides, out.stride(), floor, log_sums.shape[2]
    programs = shared.heads * layout.cdiv(shared.queries, tile.own)
    shared.launch(forward.hwsel_attention, programs, tile, [out.stride()], *tensors, *shared.settings, *numbers)
    return out, log_sums


def plan_backward(
    builder: Builder,
    grad: torch.Tensor,
    out: torch.Tensor,
    log_sums: torch.Tensor,
    of_scores: bool,
    interleaved: bool,
    *inputs: Any,
    tiles: AttentionTiles | None = None,
) -> tuple[Any, ...]:
    """The gradients of the query, key and value, and of the scores or else None. With two kernels, none needs atomics.

    Gradients are `interleaved` if that is asked, or if their tensors are. The lean plan takes the heads in rounds, so
    that a round's split queries and gradients fit in about the memory of the whole query.
    """
    x = Inputs(*inputs)
    shared, tensors = _Shared(builder, x, tiles), (x.query, x.key, x.value)
    query_tile, key_tile, group = shared.tiles.query_gradient, shared.tiles.key_gradients, shared.sizes[2]
    rounds = layout.cdiv(sum(shared.widths), shared.widths[0]) if not tiles and builder.offer_lean() else 1
    at_once, padded = layout.cdiv(shared.key_heads, rounds) * group, _rounded(shared.queries, PADDING.value)

    strides = tuple(dense(t.shape, True) if interleaved else strides_like(t) for t in tensors)
    grad_query, grad_key, grad_value = (shared.empty(t.shape, own) for t, own in zip(tensors, strides, strict=True))
    scores_shape, scores_strides = scores_layout(x.query, x.key)
    grad_scores = shared.empty(scores_shape, scores_strides) if of_scores else None
    query_notes = shared.empty_notes(at_once, shared.queries, backward.VECTORS.value)
    handed_on = query_notes, *(shared.empty((at_once, padded, width)) for width in shared.widths)
    # Until the second kernel writes them, the gradients of the key and the value hold those tensors' split rows.
    buffer_strides = _in_rows(*strides[1:], widths=shared.widths)
    key_notes = shared.split_keys((grad_key, grad_value), buffer_strides)

    log_sums, input_strides = builder.contiguous(log_sums), ((*shared.strides, grad.stride()), shared.mask_strides)
    for first in range(0, shared.heads, at_once):
        heads = min(at_once, shared.heads - first)
        common = *shared.settings, (heads, *shared.sizes[1:]), *input_strides

        args = grad_query, *handed_on, grad, out, log_sums, *tensors, key_notes, grad_key, grad_value, *common
        numbers = out.stride(), strides[0], log_sums.shape[2], buffer_strides, first
        programs, own_strides = heads * layout.cdiv(padded, query_tile.own), (grad.stride(), out.stride(), strides[0])
        shared.launch(backward.hwsel_attention_query_gradient, programs, query_tile, own_strides, *args, *numbers)

        args = grad_key, grad_value, grad_scores, *handed_on, grad, *tensors, *common
        last = strides, scores_strides[2], key_notes, buffer_strides, first
        programs = heads // group * layout.cdiv(shared.keys, key_tile.own)
        shared.launch(backward.hwsel_attention_key_gradients, programs, key_tile, strides, *args, *last)
    return grad_query, grad_key, grad_value, grad_scores


_precompiled: set[tuple[Any, ...]] = set()


def precompile(x: Inputs, with_backward: bool, later: bool = False) -> None:
    """Start on the kernels for such calls, so that the backward's compile beside the forward's.

    With `later`, no call needs them yet.
    """
    device, of_scores = x.query.device, x.mask is not None and x.mask.requires_grad
    mask = None if x.mask is None else x.mask.dtype
    kind = device, x.query.shape[3], x.value.shape[3], mask, of_scores, type(x.seed), x.causal, with_backward, later
    if kind in _precompiled or not compiler.can_precompile(device):
        return
    _precompiled.add(kind)

    def step(builder: Builder, *inputs: Any) -> tuple[Any, ...]:
        out, log_sums = plan(builder, True, True, *inputs)
        return plan_backward(builder, out, out, log_sums, of_scores, True, *inputs) if with_backward else ()

    compiler.precompile(build(step, *x), later)
