"""Attention of one query a head over a key-value cache. It is bound by reading the cache, which it does once.

A program takes all the query heads that share a key head. A small batch would leave most of the card idle, so the
filled slots are also divided into *splits*, whose results a second kernel merges. No launch depends on how many are
filled.
"""

import torch
import triton
import triton.language as tl

from ..blocks import formulas
from ..runtime import layout
from ..runtime.builder import Builder, as_float
from ..tuning import target

WIDEST = 512  # bytes of a head
LARGEST_GROUP = 64  # query heads for a key head
_FEW_SPLITS, _MOST_SPLITS = 16, 64  # The merge is compiled for each.
_BLOCK = 32  # slots. Each block waits for its mask and then for its keys, so many short programs are the fastest.
_PROGRAMS = 4  # for each multiprocessor


@triton.jit
def _rows(
    x: tl.tensor,
    strides: tl.tuple,
    at: tl.tuple,
    is_read: tl.tensor,
    WIDTH: tl.constexpr,
    BD: tl.constexpr,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """`at` has a sample, a head and a slot. One of them is a vector, for the rows."""
    offset = at[0] * strides[0] + at[1] * strides[1] + at[2] * strides[2]
    offset, d = offset // ALIGN * ALIGN, tl.arange(0, BD)[None, :]  # This changes nothing, and allows wide loads.
    return tl.load(x + offset[:, None] + d, is_read[:, None] & (d < WIDTH), 0.0)


@triton.jit
def hwsel_decode_attention(
    out: tl.tensor,
    stats: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    lengths: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    IS_BIAS: tl.constexpr,
    MASKED_HEADS: tl.constexpr,
    BG: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    """`out` is [samples, heads, splits, width]. With several splits, `stats` has each one's largest score and sum."""
    key_heads, filled, splits = sizes
    split, number = tl.program_id(0) % splits, tl.program_id(0) // splits
    sample, key_head, is_head = number // key_heads, number % key_heads, tl.arange(0, BG) < GROUP
    heads = key_head * GROUP + tl.arange(0, BG)
    if lengths is not None:
        filled = tl.minimum(tl.maximum(tl.load(lengths + sample * strides[3][0]).to(tl.int64), 0), filled)
    share = tl.cdiv(tl.cdiv(filled, BN), splits) * BN
    end = tl.minimum(filled, (split + 1) * share)
    q = _rows(query, strides[0], (sample, heads, 0), is_head, KEY_WIDTH, BK, ALIGN)
    largest, sums = tl.full((BG,), -float("inf"), tl.float32), tl.zeros((BG,), tl.float32)
    total = tl.zeros((BG, BV), tl.float32)
    for left in range(split * share, end, BN):
        slots = left + tl.arange(0, BN)
        is_read = slots < end
        own = tl.arange(0, MASKED_HEADS)[:, None]  # One mask mostly serves all heads.
        is_seen, s = (own < GROUP) & is_read[None, :], tl.zeros((MASKED_HEADS, BN), tl.float32)
        if mask is not None:
            at = sample * strides[4][0] + (key_head * GROUP + own) * strides[4][1] + slots[None, :] * strides[4][2]
            given = tl.load(mask + at, is_seen, 0)
            if IS_BIAS:
                s = given.to(tl.float32)
                is_seen &= s != -float("inf")
            else:
                is_seen &= given != 0
            is_read = tl.max(is_seen.to(tl.int32), 0) != 0
        keys = _rows(key, strides[1], (sample, key_head, slots), is_read, KEY_WIDTH, BK, ALIGN)
        values = _rows(value, strides[2], (sample, key_head, slots), is_read, VALUE_WIDTH, BV, ALIGN)
        product = formulas.multiply(q, keys.T, tl.zeros((BG, BN), tl.float32), PRECISION)
        s = tl.where(is_seen, s + product * scale, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(s, 1))
        shift = tl.where(largest == -float("inf"), 0.0, largest)
        p, shrink = formulas.exp(s - shift[:, None]), formulas.exp(before - shift)
        sums = sums * shrink + tl.sum(p, 1)
        total = formulas.multiply(p.to(values.dtype), values, total * shrink[:, None], PRECISION)
    rows, d = (number * GROUP + tl.arange(0, BG)) * splits + split, tl.arange(0, BV)[None, :]
    result = total * (1 / tl.where(sums == 0, 1.0, sums))[:, None]
    tl.store(
        out + rows[:, None] * VALUE_WIDTH + d, result.to(out.dtype.element_ty), is_head[:, None] & (d < VALUE_WIDTH)
    )
    if stats is not None:
        tl.store(stats + 2 * rows, largest, is_head)
        tl.store(stats + 2 * rows + 1, sums, is_head)


@triton.jit
def hwsel_decode_attention_merge(
    out: tl.tensor,
    parts: tl.tensor,
    stats: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    BS: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    row, is_split, d = tl.program_id(0).to(tl.int64), tl.arange(0, BS) < splits, tl.arange(0, BV)
    at = row * splits + tl.arange(0, BS)
    largest, sums = tl.load(stats + 2 * at, is_split, -float("inf")), tl.load(stats + 2 * at + 1, is_split, 0.0)
    shift = tl.max(largest)
    shares = sums * formulas.exp(largest - tl.where(shift == -float("inf"), 0.0, shift))
    values = tl.load(parts + at[:, None] * WIDTH + d[None, :], is_split[:, None] & (d < WIDTH)[None, :], 0.0)
    whole = tl.sum(shares)
    result = tl.sum(values * shares[:, None], 0) / tl.where(whole == 0, 1.0, whole)
    tl.store(out + row * WIDTH + d, result.to(out.dtype.element_ty), d < WIDTH)


def plan(
    builder: Builder,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    lengths: torch.Tensor | None,
    mask: torch.Tensor | None,
    scale: float,
) -> torch.Tensor:
    """The query is [samples, heads, 1, width], and the caches are [samples, key heads, slots, width]."""
    (samples, heads, _, key_width), (_, key_heads, slots, width) = query.shape, value.shape
    chip, tensors = (
        target.of(builder.device),
        [t if t.stride(3) == 1 else builder.contiguous(t) for t in (query, key, value)],
    )
    strides = [t.stride()[:3] for t in tensors]
    align = 8 if all(step % 8 == 0 for own in strides for step in own) else 1
    strides.append((0,) if lengths is None else lengths.expand(samples).stride())
    strides.append((0, 0, 0) if mask is None else mask.expand(samples, heads, 1, slots).squeeze(2).stride())
    padded = [layout.power_of_two(size, 16) for size in (heads // key_heads, key_width, width)]
    warps = 2 if max(padded[1:]) * query.itemsize <= 256 and padded[0] == 16 else 4
    # Three products in TF32 hold their operands twice, and then a small chip has no room to load ahead.
    stages = 1 if query.itemsize == 4 and chip.shared_memory < 160 << 10 else 2
    wanted = _PROGRAMS * chip.multiprocessors // max(samples * key_heads, 1)
    splits = max(min(wanted, slots // _BLOCK, _MOST_SPLITS), 1)
    out = builder.empty((samples, heads, 1, width), query.dtype)
    parts, stats = out, None
    if splits > 1:
        parts, stats = (builder.empty((samples, heads, splits, n), torch.float32) for n in (width, 2))
    args = parts, stats, *tensors, lengths, mask, as_float(scale), (key_heads, slots, splits), tuple(strides)
    is_bias = mask is not None and mask.is_floating_point()
    forms = heads // key_heads, key_width, width, align, chip.full_precision(query.dtype), is_bias
    constants = *forms, padded[0] if strides[4][1] else 1, padded[0], _BLOCK, *padded[1:]
    programs = samples * key_heads * splits
    builder.launch(hwsel_decode_attention, programs, *args, constants=constants, warps=warps, stages=stages)
    if splits > 1:
        constants = width, _FEW_SPLITS if splits <= _FEW_SPLITS else _MOST_SPLITS, padded[2]
        builder.launch(
            hwsel_decode_attention_merge, samples * heads, out, parts, stats, splits, constants=constants, warps=2
        )
    return out
