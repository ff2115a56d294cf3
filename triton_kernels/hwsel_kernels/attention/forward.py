"""Attention's forward, and the kernel that measures the keys and values for it and for the backward.

`sizes` is the number of query heads in all, those in a sample, those that share a key head, and the two lengths.
`strides` has those of the query, key and value. `key_notes` has, for each key head, the scales of its keys, those of
its values, and their flags. `QK` and `V` are the two widths.
"""

import triton
import triton.language as tl

from ..blocks import formulas, indexing
from . import dropout, rows, scores
from .rows import BLOCK, SMALL


@triton.jit
def notes_of_keys(key_notes: tl.tensor, key_head: tl.tensor, keys: tl.tensor) -> tl.tuple:
    length = rows.padded(keys)
    start = key_notes + key_head.to(tl.int64) * (2 * length + tl.cdiv(length, 4 * BLOCK) * 4)
    return start, start + length, (start + 2 * length).to(tl.pointer_type(tl.int32))


@triton.jit
def keys_and_values(
    key: tl.tensor, value: tl.tensor, strides: tl.tuple, key_head: tl.tensor, sizes: tl.tuple, DENSE: tl.constexpr
) -> tl.tuple:
    heads, keys = sizes[1] // sizes[2], sizes[4]
    k = rows.head(key, strides[1], key_head, heads, keys, DENSE)
    return k, rows.head(value, strides[2], key_head, heads, keys, DENSE)


@triton.jit
def hi_lo_of_keys(
    key_hi_lo: tl.tensor,
    value_hi_lo: tl.tensor,
    strides: tl.tuple,
    key_head: tl.tensor,
    sizes: tl.tuple,
    QK: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    heads = sizes[1] // sizes[2]
    of_key = rows.hi_lo_in(key_hi_lo, strides[0], key_head, heads, QK)
    return of_key, rows.hi_lo_in(value_hi_lo, strides[1], key_head, heads, V)


@triton.jit
def hwsel_attention_split(
    key_notes: tl.tensor,
    key_hi_lo: tl.tensor,
    value_hi_lo: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    hi_lo_strides: tl.tuple,
    QK: tl.constexpr,
    V: tl.constexpr,
    DENSE: tl.constexpr,
) -> None:
    """The notes on one block of keys and values, and their high and low parts if there is room for those."""
    sizes = indexing.narrowed(sizes)
    keys, blocks = sizes[4], rows.padded(sizes[4]) // BLOCK
    key_head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    k, v = keys_and_values(key, value, strides, key_head, sizes, DENSE)
    key_scales, value_scales, flags = notes_of_keys(key_notes, key_head, keys)
    top = block * BLOCK
    key_pieces, value_pieces = rows.load(k, top, BLOCK, QK, DENSE), rows.load(v, top, BLOCK, V, DENSE)
    key_rows, key_flag = rows.split(key_pieces)
    value_rows, value_flag = rows.split(value_pieces)
    tl.store(key_scales + top + tl.arange(0, BLOCK), key_rows[2])
    tl.store(value_scales + top + tl.arange(0, BLOCK), value_rows[2])
    tl.store(flags + block + tl.arange(0, 1), key_flag | value_flag)
    if key_hi_lo is not None:
        hi_lo = hi_lo_of_keys(key_hi_lo, value_hi_lo, hi_lo_strides, key_head, sizes, QK, V)
        rows.store_hi_lo(hi_lo[0], top, keys, key_rows, QK)
        rows.store_hi_lo(hi_lo[1], top, keys, value_rows, V)


@triton.jit
def _forward(
    top: tl.tensor,
    q: tl.tuple,
    out: tl.tuple,
    log_sums: tl.tensor,
    k: tl.tuple,
    v: tl.tuple,
    key_hi_lo: tl.tuple,
    value_hi_lo: tl.tuple,
    notes: tl.tuple,
    mask: tl.tuple,
    stream: tl.tuple,
    first_row: tl.tensor,
    numbers: tl.tuple,
    CAUSAL: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    DENSE: tl.constexpr,
    MASK_DENSE: tl.constexpr,
    BN: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    BM: tl.constexpr = q[2].shape[0]
    scale, amplify, skips, floor, stored = numbers
    queries, keys, i = out[3], k[3], top + tl.arange(0, BM)
    largest, sums = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    total = rows.zeros(BM, V)
    for step in range(scores.key_steps(top + BM, keys, skips, BN, CAUSAL, EXACT)):
        left = (top * 0 + step) * BN
        j = left + tl.arange(0, BN)
        key_rows = rows.fetch(k, key_hi_lo, notes[0], left, BN, QK, DENSE, EXACT)
        value_rows = rows.fetch(v, value_hi_lo, notes[1], left, BN, V, DENSE, EXACT)
        s = rows.inner(q, key_rows, scale, False, EXACT)
        if mask is not None:
            s = scores.with_mask(s, i[:, None], j[None, :], mask, keys, MASK_DENSE)
        if (tl.minimum(keys, top + 1) if CAUSAL else keys) < left + BN:
            s = scores.cut(s, i[:, None], j[None, :], keys, skips, CAUSAL, EXACT)
        before, largest = largest, tl.maximum(largest, tl.max(s, 1))
        shift = tl.where(largest == -float("inf"), 0.0, largest)
        p, shrink = formulas.exp(s - shift[:, None]), formulas.exp(before - shift)
        sums = sums * shrink + tl.sum(p, 1)
        if stream is not None:
            p = tl.where(dropout.kept(stream, first_row + top, left, keys, BM, BN, False), p, 0.0)
        total = rows.add_weighted(rows.scaled(total, shrink), p, value_rows, EXACT)
    unseen = (largest <= floor) & (sums == sums)  # A fully masked query gets zeros.
    # As torch lays them out, so that its backward can take them.
    log_sum = tl.where(i < queries, tl.where(unseen, 0.0, largest + tl.log(sums)), float("inf"))
    tl.store(log_sums + i, log_sum, i < stored)
    factors = tl.where(unseen, 0.0, tl.div_rn(rows.unit(amplify, EXACT), sums))
    rows.store(out, top, rows.scaled(total, factors), V, DENSE)


@triton.jit
def hwsel_attention(
    out: tl.tensor,
    log_sums: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    key_notes: tl.tensor,
    key_hi_lo: tl.tensor,
    value_hi_lo: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    offset: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    amplify: tl.tensor,
    skips: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    mask_strides: tl.tuple,
    out_strides: tl.tuple,
    floor: tl.tensor,
    stored: tl.tensor,
    CAUSAL: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    DENSE: tl.constexpr,
    MASK_DENSE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """`log_sums` has `stored` numbers a head. A query whose scores are all at most `floor` counts as masked."""
    sizes = indexing.narrowed(sizes)
    all_heads, heads, group, queries, keys = sizes
    head, rank = scores.position(all_heads, tl.cdiv(queries, BM), BM * QK, CAUSAL)
    top, first_row = (tl.cdiv(queries, BM) - 1 - rank) * BM, head.to(tl.int64) * queries
    q = rows.head(query, strides[0], head, heads, queries, DENSE)
    k, v = keys_and_values(key, value, strides, head // group, sizes, DENSE)
    notes, numbers = notes_of_keys(key_notes, head // group, keys), (scale, amplify, skips, floor, stored)
    result, log_sums = rows.head(out, out_strides, head, heads, queries, DENSE), log_sums + head.to(tl.int64) * stored
    its_mask = None if mask is None else rows.head(mask, mask_strides, head, heads, queries, MASK_DENSE)
    stream = None if seed is None else dropout.stream(seed, offset, threshold)
    k_hi_lo = None if key_hi_lo is None else rows.packed_hi_lo(key_hi_lo, head // group, keys, QK)
    v_hi_lo = None if value_hi_lo is None else rows.packed_hi_lo(value_hi_lo, head // group, keys, V)
    query_rows, flags = rows.split(rows.load(q, top, BM, QK, DENSE))
    if tl.sum(flags) + rows.flagged(notes[2], scores.reach(top + BM, keys, skips, CAUSAL)) == 0:
        _forward(
            top,
            query_rows,
            result,
            log_sums,
            k,
            v,
            k_hi_lo,
            v_hi_lo,
            notes,
            its_mask,
            stream,
            first_row,
            numbers,
            CAUSAL,
            QK,
            V,
            DENSE,
            MASK_DENSE,
            BN,
            False,
        )
    else:
        for part in range(BM // SMALL):
            start = top + part * SMALL
            _forward(
                start,
                rows.unsplit(q, start, QK),
                result,
                log_sums,
                k,
                v,
                None,
                None,
                notes,
                its_mask,
                stream,
                first_row,
                numbers,
                CAUSAL,
                QK,
                V,
                False,
                False,
                SMALL,
                True,
            )
