"""Attention's four kernels: one splits the operands, one is the forward, and two are the backward.

They share their leading arguments. `tensors` is the query, key, value and the result's gradient, and
`sizes` is the number of query heads in all, those in a sample, those that share a key head, and the two
lengths. `stats` has, for each query, its largest score and then the inverse of its sum of exponentials.
"""

import triton
import triton.language as tl

from ..blocks import indexing
from . import rows, scores
from .rows import BLOCK, PADDING

_SMALL = tl.constexpr(16)  # side of the exact path's tiles, which must cost the fast path no registers


@triton.jit
def _padded(length: tl.tensor) -> tl.tensor:
    return tl.cdiv(length, PADDING) * PADDING


@triton.jit
def _source(
    WHICH: tl.constexpr, head: tl.tensor, x: tl.tensor, strides: tl.tuple, sizes: tl.tuple, widths: tl.tuple
) -> tl.tuple:
    """Operand `WHICH` of a query head, as `rows.load` takes it. The workspace has the operands in order."""
    all_heads, heads, group, queries, keys = sizes
    query_rows, key_rows = all_heads.to(tl.int64) * _padded(queries), (all_heads // group).to(tl.int64) * _padded(keys)
    if WHICH == 0 or WHICH == 3:
        start, length = rows.matrix(x, strides[WHICH], head, heads), queries
        first = head.to(tl.int64) * _padded(queries) + (query_rows + 2 * key_rows) * (WHICH // 3)
    else:
        start, length = rows.matrix(x, strides[WHICH], head // group, heads // group), keys
        first = (head // group).to(tl.int64) * _padded(keys) + query_rows + key_rows * (WHICH - 1)
    return start, strides[WHICH], first, length, widths[WHICH // 2]


@triton.jit
def hwsel_attention_split(
    halves: tl.tensor, scales: tl.tensor, flags: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor,
    grad: tl.tensor, out: tl.tensor, deltas: tl.tensor, sizes: tl.tuple,
    strides: tl.tuple, out_strides: tl.tuple, widths: tl.tuple, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """One block of the workspace. With a gradient, `deltas` gets each of its rows times the result's."""
    sizes, tensors = indexing.narrowed(sizes), (query, key, value, grad)
    all_heads, heads, group, queries, keys = sizes
    number = tl.program_id(0)
    for which in tl.static_range(3 if grad is None else 4):
        blocks, step = _padded(queries if which % 3 == 0 else keys) // BLOCK, 1 if which % 3 == 0 else group
        if (number >= 0) & (number < all_heads // step * blocks):
            head, index = number // blocks * step, number % blocks * BLOCK + tl.arange(0, BLOCK)
            source = _source(which, head, tensors[which], strides, sizes, widths)
            values = rows.original(source[0], source[1], index, source[3], source[4], WIDTH)
            rows.split(values, (halves, scales, flags), tl.program_id(0))
            if which == 3:
                start = rows.matrix(out, out_strides, head, heads)
                results = rows.original(start, out_strides, index, queries, widths[1], WIDTH)
                tl.store(deltas + number.to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.sum(values * results, 1))
        number -= all_heads // step * blocks


@triton.jit
def _store(
    x: tl.tensor, strides: tl.tuple, index: tl.tensor, length: tl.tensor, width: tl.tensor, values: tl.tensor
) -> None:
    at, inside = rows.pointers(x, strides, index, length, width, values.shape[1])
    tl.store(at, values, inside)


@triton.jit
def _key_steps(top: tl.tensor, keys: tl.tensor, BM: tl.constexpr, BN: tl.constexpr, SKIPS: tl.constexpr) -> tl.tensor:
    steps = tl.cdiv(tl.minimum(keys, top + BM) if SKIPS else keys, BN)
    tl.assume(steps > 0)  # a path around the loop makes ptxas serialise its tensor-core instructions
    return steps


@triton.jit
def _forward(
    top: tl.tensor, out: tl.tensor, out_strides: tl.tuple, stats: tl.tensor, work: tl.tuple, sources: tl.tuple,
    mask: tl.tensor, mask_strides: tl.tuple, seeds: tl.tensor, numbers: tl.tuple, CAUSAL: tl.constexpr,
    WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    scale, threshold, amplify = numbers
    lengths, i = (sources[0][3], sources[1][3]), top + tl.arange(0, BM)
    q = rows.load(sources[0], work, i, WIDTH, EXACT)
    if seeds is not None:
        own_seeds = tl.load(seeds + i)[:, None]
    largest, sums = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, WIDTH), tl.float32)
    for step in range(_key_steps(top, lengths[1], BM, BN, CAUSAL and not EXACT)):
        j = tl.arange(0, BN) + step * BN
        s = rows.inner(q, rows.load(sources[1], work, j, WIDTH, EXACT), scale, False, EXACT)
        at_edge = (tl.minimum(lengths[1], top + 1) if CAUSAL else lengths[1]) < (step + 1) * BN
        s = scores.masked(s, i[:, None], j[None, :], mask, mask_strides, lengths, at_edge, CAUSAL)
        before, largest = largest, tl.maximum(largest, tl.max(s, 1))
        shift = tl.where(largest == -float("inf"), 0.0, largest)
        p, shrink = scores.exp(s - shift[:, None]), scores.exp(before - shift)
        sums = sums * shrink + tl.sum(p, 1)
        if seeds is not None:
            p = scores.dropped(p, own_seeds, j[None, :], threshold)
        total = rows.add_weighted(total * shrink[:, None], p, rows.load(sources[2], work, j, WIDTH, EXACT), EXACT)
    unseen = (sums == 0) | (i >= lengths[0])  # a fully masked query gets zeros
    inverse = tl.where(unseen, 0.0, tl.div_rn(1.0, sums))
    tl.store(stats + i, tl.where(unseen, 0.0, largest))
    tl.store(stats + _padded(lengths[0]) + i, inverse)
    _store(out, out_strides, i, lengths[0], sources[2][4], total * (inverse * rows.unit(amplify, EXACT))[:, None])


@triton.jit
def _position(heads: tl.tensor, blocks: tl.tensor, ELEMENTS: tl.constexpr, CAUSAL: tl.constexpr) -> tl.tuple:
    """This program's head, and its rank among that head's `blocks`, which have `ELEMENTS` each.

    Under a causal mask, rank 0 takes longest, and must not start last. So ranks run in order across a band
    of heads, as many as the L2 cache holds.
    """
    number = tl.num_programs(0) - 1 - tl.program_id(0)  # from the end, so that the last band is whole
    band = tl.maximum(2**22 // ELEMENTS // blocks, 1) if CAUSAL else 1
    first = number // (band * blocks) * band
    within, count = number - first * blocks, tl.minimum(heads - first, band)
    return first + within % count, blocks - 1 - within // count


@triton.jit
def _keys_flagged(work: tl.tuple, k: tl.tuple, v: tl.tuple) -> tl.tensor:
    return rows.flagged(work, k[2], _padded(k[3])) + rows.flagged(work, v[2], _padded(v[3]))


@triton.jit
def hwsel_attention(
    halves: tl.tensor, scales: tl.tensor, flags: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor,
    out: tl.tensor, stats: tl.tensor, mask: tl.tensor, seeds: tl.tensor,
    sizes: tl.tuple, mask_strides: tl.tuple, scale: tl.tensor, threshold: tl.tensor, amplify: tl.tensor,
    strides: tl.tuple, out_strides: tl.tuple, mask_step: tl.tensor, widths: tl.tuple,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    sizes, work, numbers = indexing.narrowed(sizes), (halves, scales, flags), (scale, threshold, amplify)
    head, rank = _position(sizes[0], tl.cdiv(sizes[3], BM), BM * WIDTH, CAUSAL)
    top = (tl.cdiv(sizes[3], BM) - 1 - rank) * BM
    q = _source(0, head, query, strides, sizes, widths)
    k = _source(1, head, key, strides, sizes, widths)
    v = _source(2, head, value, strides, sizes, widths)
    out, stats, steps = rows.matrix(out, out_strides, head, sizes[1]), stats + 2 * q[2], (mask_strides[2], mask_step)
    if mask is not None:
        mask = rows.matrix(mask, mask_strides, head, sizes[1])
    if seeds is not None:
        seeds += q[2]
    if rows.flagged(work, q[2], _padded(q[3])) + _keys_flagged(work, k, v) == 0:
        _forward(
            top, out, out_strides, stats, work, (q, k, v), mask, steps, seeds, numbers, CAUSAL, WIDTH, BM, BN, False
        )
    else:
        for part in range(BM // _SMALL):
            start = top + part * _SMALL
            _forward(
                start, out, out_strides, stats, work, (q, k, v), mask, steps, seeds, numbers,
                CAUSAL, WIDTH, _SMALL, _SMALL, True,
            )  # fmt: skip


@triton.jit
def _probabilities(s: tl.tensor, largest: tl.tensor, inverse: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    s -= largest
    if EXACT:  # the forward may have been split, and rounded a huge score the other way
        s = tl.where(s > 0, 0.0, s)
    return scores.exp(s) * inverse


@triton.jit
def _query_gradient(
    top: tl.tensor, out: tl.tensor, out_strides: tl.tuple, grad_mask: tl.tensor, stats: tl.tensor, deltas: tl.tensor,
    work: tl.tuple, sources: tl.tuple, mask: tl.tensor, mask_strides: tl.tuple, seeds: tl.tensor, numbers: tl.tuple,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    scale, threshold, amplify = numbers
    lengths, i = (sources[0][3], sources[1][3]), top + tl.arange(0, BM)
    q, g = rows.load(sources[0], work, i, WIDTH, EXACT), rows.load(sources[3], work, i, WIDTH, EXACT)
    live = i < lengths[0]
    largest, inverse = tl.load(stats + i, live, 0.0), tl.load(stats + _padded(lengths[0]) + i, live, 0.0)
    delta = tl.load(deltas + i)
    if seeds is not None:
        own_seeds = tl.load(seeds + i)[:, None]
    total = tl.zeros((BM, WIDTH), tl.float32)
    for step in range(_key_steps(top, lengths[1], BM, BN, CAUSAL and not EXACT)):
        j = tl.arange(0, BN) + step * BN
        k = rows.load(sources[1], work, j, WIDTH, EXACT)
        s = rows.inner(q, k, scale, False, EXACT)
        grad_p = rows.inner(g, rows.load(sources[2], work, j, WIDTH, EXACT), amplify, False, EXACT)
        at_edge = (tl.minimum(lengths[1], top + 1) if CAUSAL else lengths[1]) < (step + 1) * BN
        s = scores.masked(s, i[:, None], j[None, :], mask, mask_strides, lengths, at_edge, CAUSAL)
        if seeds is not None:
            grad_p = scores.dropped(grad_p, own_seeds, j[None, :], threshold)
        grad_s = _probabilities(s, largest[:, None], inverse[:, None], EXACT) * (grad_p - delta[:, None])
        if EXACT:
            grad_s = tl.where((j < lengths[1])[None, :], grad_s, 0.0)
        if grad_mask is not None:
            at = grad_mask + i.to(tl.int64)[:, None] * lengths[1] + j[None, :]
            tl.store(at, grad_s, live[:, None] & (j < lengths[1])[None, :])
        total = rows.add_weighted(total, grad_s, k, EXACT)
    _store(out, out_strides, i, lengths[0], sources[0][4], total * rows.unit(scale, EXACT))


@triton.jit
def hwsel_attention_query_gradient(
    halves: tl.tensor, scales: tl.tensor, flags: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor,
    grad: tl.tensor, out: tl.tensor, grad_mask: tl.tensor, stats: tl.tensor, deltas: tl.tensor,
    mask: tl.tensor, seeds: tl.tensor,
    sizes: tl.tuple, mask_strides: tl.tuple, scale: tl.tensor, threshold: tl.tensor, amplify: tl.tensor,
    strides: tl.tuple, out_strides: tl.tuple, mask_step: tl.tensor, widths: tl.tuple,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    """`grad_mask`, if given, gets the gradient of every score."""
    sizes, work, numbers = indexing.narrowed(sizes), (halves, scales, flags), (scale, threshold, amplify)
    head, rank = _position(sizes[0], tl.cdiv(sizes[3], BM), BM * WIDTH, CAUSAL)
    top = (tl.cdiv(sizes[3], BM) - 1 - rank) * BM
    q = _source(0, head, query, strides, sizes, widths)
    k = _source(1, head, key, strides, sizes, widths)
    v = _source(2, head, value, strides, sizes, widths)
    g = _source(3, head, grad, strides, sizes, widths)
    out, steps = rows.matrix(out, out_strides, head, sizes[1]), (mask_strides[2], mask_step)
    stats, deltas = stats + 2 * q[2], deltas + q[2]
    if mask is not None:
        mask = rows.matrix(mask, mask_strides, head, sizes[1])
    if grad_mask is not None:
        grad_mask += head.to(tl.int64) * q[3] * k[3]
    if seeds is not None:
        seeds += q[2]
    if rows.flagged(work, q[2], _padded(q[3])) + rows.flagged(work, g[2] + top, BM) + _keys_flagged(work, k, v) == 0:
        _query_gradient(
            top, out, out_strides, grad_mask, stats, deltas, work, (q, k, v, g), mask, steps, seeds, numbers,
            CAUSAL, WIDTH, BM, BN, False,
        )  # fmt: skip
    else:
        for part in range(BM // _SMALL):
            start = top + part * _SMALL
            _query_gradient(
                start, out, out_strides, grad_mask, stats, deltas, work, (q, k, v, g), mask, steps, seeds, numbers,
                CAUSAL, WIDTH, _SMALL, _SMALL, True,
            )  # fmt: skip


@triton.jit
def _key_gradients(
    left: tl.tensor, first_head: tl.tensor, outs: tl.tuple, out_strides: tl.tuple, stats: tl.tensor,
    deltas: tl.tensor, work: tl.tuple, tensors: tl.tuple, strides: tl.tuple, sizes: tl.tuple, widths: tl.tuple,
    mask: tl.tensor, mask_strides: tl.tuple, mask_step: tl.tensor, seeds: tl.tensor, numbers: tl.tuple,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, BN: tl.constexpr, BM: tl.constexpr, EXACT: tl.constexpr,
) -> None:  # fmt: skip
    """Blocks of scores are transposed here, keys by queries. It runs through every query head of the group."""
    scale, threshold, amplify = numbers
    _, heads, group, queries, keys = sizes
    j = left + tl.arange(0, BN)
    k = rows.load(_source(1, first_head, tensors[1], strides, sizes, widths), work, j, WIDTH, EXACT)
    v = rows.load(_source(2, first_head, tensors[2], strides, sizes, widths), work, j, WIDTH, EXACT)
    grad_k, grad_v = tl.zeros((BN, WIDTH), tl.float32), tl.zeros((BN, WIDTH), tl.float32)
    first = tl.minimum(left, queries - 1) // BM * BM if CAUSAL and not EXACT else left * 0
    steps = tl.cdiv(queries - first, BM)
    tl.assume(steps > 0)
    tl.assume(group > 0)
    for member in range(group):
        head = first_head + member
        q_source = _source(0, head, tensors[0], strides, sizes, widths)
        g_source = _source(3, head, tensors[3], strides, sizes, widths)
        its_mask = None if mask is None else rows.matrix(mask, mask_strides, head, heads)
        for step in range(steps):
            top = first + step * BM
            i = top + tl.arange(0, BM)
            q, g = rows.load(q_source, work, i, WIDTH, EXACT), rows.load(g_source, work, i, WIDTH, EXACT)
            s, grad_p = rows.inner(q, k, scale, True, EXACT), rows.inner(g, v, amplify, True, EXACT)
            # Without an edge, the padding's scores are zero, and so are its inverses.
            at_edge = True if EXACT else left + BN > top + 1 if CAUSAL else False
            s = scores.masked(
                s, i[None, :], j[:, None], its_mask, (mask_strides[2], mask_step), (queries, keys), at_edge, CAUSAL
            )
            its_stats = stats + 2 * q_source[2] + i
            p = _probabilities(s, tl.load(its_stats)[None, :], tl.load(its_stats + _padded(queries))[None, :], EXACT)
            kept = p
            if seeds is not None:
                its_seeds = tl.load(seeds + q_source[2] + i)[None, :]
                kept = scores.dropped(p, its_seeds, j[:, None], threshold)
                grad_p = scores.dropped(grad_p, its_seeds, j[:, None], threshold)
            grad_s = p * (grad_p - tl.load(deltas + q_source[2] + i)[None, :])
            if EXACT:
                grad_s = tl.where((i < queries)[None, :], grad_s, 0.0)
            grad_v = rows.add_weighted(grad_v, kept, g, EXACT)
            grad_k = rows.add_weighted(grad_k, grad_s, q, EXACT)
    for which in tl.static_range(2):
        start = rows.matrix(outs[which], out_strides[which], first_head // group, heads // group)
        values = grad_k * rows.unit(scale, EXACT) if which == 0 else grad_v * rows.unit(amplify, EXACT)
        _store(start, out_strides[which], j, keys, widths[which], values)


@triton.jit
def hwsel_attention_key_gradients(
    halves: tl.tensor, scales: tl.tensor, flags: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor,
    grad: tl.tensor, grad_key: tl.tensor, grad_value: tl.tensor, stats: tl.tensor, deltas: tl.tensor,
    mask: tl.tensor, seeds: tl.tensor,
    sizes: tl.tuple, mask_strides: tl.tuple, scale: tl.tensor, threshold: tl.tensor, amplify: tl.tensor,
    strides: tl.tuple, out_strides: tl.tuple, mask_step: tl.tensor, widths: tl.tuple,
    CAUSAL: tl.constexpr, WIDTH: tl.constexpr, BN: tl.constexpr, BM: tl.constexpr,
) -> None:  # fmt: skip
    sizes, work, numbers = indexing.narrowed(sizes), (halves, scales, flags), (scale, threshold, amplify)
    tensors, outs = (query, key, value, grad), (grad_key, grad_value)
    key_head, rank = _position(sizes[0] // sizes[2], tl.cdiv(sizes[4], BN), BN * WIDTH, CAUSAL)
    head, left = key_head * sizes[2], rank * BN
    q = _source(0, head, query, strides, sizes, widths)
    k = _source(1, head, key, strides, sizes, widths)
    v = _source(2, head, value, strides, sizes, widths)
    g = _source(3, head, grad, strides, sizes, widths)
    count = sizes[2] * _padded(sizes[3])
    if rows.flagged(work, q[2], count) + rows.flagged(work, g[2], count) + _keys_flagged(work, k, v) == 0:
        _key_gradients(
            left, head, outs, out_strides, stats, deltas, work, tensors, strides, sizes, widths,
            mask, mask_strides, mask_step, seeds, numbers, CAUSAL, WIDTH, BN, BM, False,
        )  # fmt: skip
    else:
        for part in range(BN // _SMALL):
            start = left + part * _SMALL
            _key_gradients(
                start, head, outs, out_strides, stats, deltas, work, tensors, strides, sizes, widths,
                mask, mask_strides, mask_step, seeds, numbers, CAUSAL, WIDTH, _SMALL, _SMALL, True,
            )  # fmt: skip
