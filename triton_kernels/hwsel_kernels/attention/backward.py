"""Attention's backward: one kernel for the query's gradient, and then one for those of the key and the value.

Arguments are as in `forward`, and `strides` also has those of the result's gradient.

A float32 log-sum loses the count of its terms beside a huge score, as a mask of -1e9 gives. So the first kernel adds up
each query's probabilities, and both divide by that. It leaves the second `query_notes`: for each head, `VECTORS`
vectors and then the flags. It also leaves the high and low parts of the query and of the result's gradient.

A launch may cover only some heads, from `first_head` on, to save memory. `sizes` then counts those, and what the first
kernel leaves for the second starts with them.
"""

import triton
import triton.language as tl

from ..blocks import formulas, indexing
from . import dropout, rows, scores
from .forward import hi_lo_of_keys, keys_and_values, notes_of_keys
from .rows import BLOCK, SMALL

VECTORS = tl.constexpr(5)


@triton.jit
def _notes_of_queries(query_notes: tl.tensor, head: tl.tensor, queries: tl.tensor) -> tl.tuple:
    """The query's scales, the gradient's scales, the log-sums, the deltas, the inverse sums and the flags.

    A delta is a row of the result times its gradient. The deltas and the gradient's scales include the inverse sums.
    """
    length = rows.padded(queries)
    start = query_notes + head.to(tl.int64) * (VECTORS * length + tl.cdiv(length, 4 * BLOCK) * 4)
    flags = (start + VECTORS * length).to(tl.pointer_type(tl.int32))
    return start, start + length, start + 2 * length, start + 3 * length, start + 4 * length, flags


@triton.jit
def _probabilities(s: tl.tensor, log_sums: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    s -= log_sums
    if EXACT:  # The forward may have been split, and rounded a huge score the other way.
        s = tl.where(s > 1, 1.0, s)
    return formulas.exp(s)


@triton.jit
def _deltas(grad: tl.tuple, out: tl.tuple) -> tl.tensor:
    deltas = tl.sum(grad[0] * out[0], 1)
    if len(grad) > 1:
        deltas += tl.sum(grad[1] * out[1], 1)
    return deltas


@triton.jit
def _query_gradient(
    top: tl.tensor,
    q: tl.tuple,
    g: tl.tuple,
    grad_scales: tl.tensor,
    deltas: tl.tensor,
    out: tl.tuple,
    log_sums: tl.tensor,
    own_notes: tl.tuple,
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
    scale, amplify, skips = numbers
    queries, keys, i = out[3], k[3], top + tl.arange(0, BM)
    log_sum = tl.load(log_sums + i, i < queries, float("inf"))
    total, sums = rows.zeros(BM, QK), tl.zeros((BM,), tl.float32)
    for step in range(scores.key_steps(top + BM, keys, skips, BN, CAUSAL, EXACT)):
        left = (top * 0 + step) * BN
        j = left + tl.arange(0, BN)
        key_rows = rows.fetch(k, key_hi_lo, notes[0], left, BN, QK, DENSE, EXACT)
        value_rows = rows.fetch(v, value_hi_lo, notes[1], left, BN, V, DENSE, EXACT)
        s, grad_p = rows.inner(q, key_rows, scale, False, EXACT), rows.inner(g, value_rows, amplify, False, EXACT)
        if mask is not None:
            s = scores.with_mask(s, i[:, None], j[None, :], mask, keys, MASK_DENSE)
        if (tl.minimum(keys, top + 1) if CAUSAL else keys) < left + BN:
            s = scores.cut(s, i[:, None], j[None, :], keys, skips, CAUSAL, EXACT)
        p = _probabilities(s, log_sum[:, None], EXACT)
        sums += tl.sum(p, 1)
        if stream is not None:
            grad_p = tl.where(dropout.kept(stream, first_row + top, left, keys, BM, BN, False), grad_p, 0.0)
        grad_s = p * (grad_p - deltas[:, None])
        if EXACT:
            grad_s = tl.where((j < keys)[None, :], grad_s, 0.0)
        total = rows.add_weighted(total, grad_s, key_rows, EXACT)
    inverse = tl.where((sums == 0) | (i >= queries), 0.0, tl.div_rn(1.0, sums))
    rows.store(out, top, rows.scaled(total, inverse * rows.unit(scale, EXACT)), QK, DENSE)
    vectors = (grad_scales * inverse, log_sum, deltas * inverse, inverse)
    for n in tl.static_range(4):
        tl.store(own_notes[1 + n] + i, vectors[n], i < rows.padded(queries))


@triton.jit
def hwsel_attention_query_gradient(
    grad_query: tl.tensor,
    query_notes: tl.tensor,
    query_hi_lo: tl.tensor,
    grad_hi_lo: tl.tensor,
    grad: tl.tensor,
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
    grad_query_strides: tl.tuple,
    stored: tl.tensor,
    hi_lo_strides: tl.tuple,
    first_head: tl.tensor,
    CAUSAL: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    DENSE: tl.constexpr,
    MASK_DENSE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    sizes = indexing.narrowed(sizes)
    all_heads, heads, group, queries, keys = sizes
    blocks = tl.cdiv(rows.padded(queries), BM)
    slot, rank = scores.position(all_heads, blocks, BM * QK, CAUSAL)
    head = slot + first_head.to(tl.int32)
    top, first_row = (blocks - 1 - rank) * BM, head.to(tl.int64) * queries
    q = rows.head(query, strides[0], head, heads, queries, DENSE)
    g = rows.head(grad, strides[3], head, heads, queries, DENSE)
    o = rows.head(out, out_strides, head, heads, queries, DENSE)
    k, v = keys_and_values(key, value, strides, head // group, sizes, DENSE)
    notes, own_notes = notes_of_keys(key_notes, head // group, keys), _notes_of_queries(query_notes, slot, queries)
    result = rows.head(grad_query, grad_query_strides, head, heads, queries, DENSE)
    log_sums, numbers = log_sums + head.to(tl.int64) * stored, (scale, amplify, skips)
    its_mask = None if mask is None else rows.head(mask, mask_strides, head, heads, queries, MASK_DENSE)
    stream = None if seed is None else dropout.stream(seed, offset, threshold)
    k_hi_lo, v_hi_lo = hi_lo_of_keys(key_hi_lo, value_hi_lo, hi_lo_strides, head // group, sizes, QK, V)

    query_pieces, grad_pieces = rows.load(q, top, BM, QK, DENSE), rows.load(g, top, BM, V, DENSE)
    deltas = _deltas(grad_pieces, rows.load(o, top, BM, V, DENSE))
    query_rows, flags = rows.split(query_pieces)
    grad_rows, grad_flags = rows.split(grad_pieces)
    flags |= grad_flags
    i, block = top + tl.arange(0, BM), top // BLOCK + tl.arange(0, BM // BLOCK)
    tl.store(own_notes[0] + i, query_rows[2], i < rows.padded(queries))
    tl.store(own_notes[5] + block, flags, block * BLOCK < queries)
    q_hi_lo, g_hi_lo = (
        rows.packed_hi_lo(query_hi_lo, slot, rows.padded(queries), QK),
        rows.packed_hi_lo(grad_hi_lo, slot, rows.padded(queries), V),
    )
    rows.store_hi_lo(q_hi_lo, top, rows.padded(queries), query_rows, QK)
    rows.store_hi_lo(g_hi_lo, top, rows.padded(queries), grad_rows, V)
    tl.debug_barrier()

    if tl.sum(flags) + rows.flagged(notes[2], scores.reach(top + BM, keys, skips, CAUSAL)) == 0:
        # Triton multiplies an operand straight from shared memory only if it was loaded. Otherwise it takes registers.
        loaded_query = rows.load_hi_lo(q_hi_lo, top, queries, query_rows[2], QK)
        loaded_grad = rows.load_hi_lo(g_hi_lo, top, queries, grad_rows[2], V)
        _query_gradient(
            top,
            loaded_query,
            loaded_grad,
            grad_rows[2],
            deltas,
            result,
            log_sums,
            own_notes,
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
            few = rows.unsplit(g, start, V)
            _query_gradient(
                start,
                rows.unsplit(q, start, QK),
                few,
                rows.scales_of(few[0]),
                _deltas(few[0], rows.load(o, start, SMALL, V, False)),
                result,
                log_sums,
                own_notes,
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


@triton.jit
def _key_gradients(
    left: tl.tensor,
    k: tl.tuple,
    v: tl.tuple,
    outs: tl.tuple,
    grad_scores: tl.tensor,
    pitch: tl.tensor,
    first_head: tl.tensor,
    first_slot: tl.tensor,
    query: tl.tensor,
    grad: tl.tensor,
    query_notes: tl.tensor,
    query_hi_lo: tl.tensor,
    grad_hi_lo: tl.tensor,
    mask: tl.tensor,
    stream: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    mask_strides: tl.tuple,
    numbers: tl.tuple,
    CAUSAL: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    DENSE: tl.constexpr,
    MASK_DENSE: tl.constexpr,
    BM: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    """Blocks of scores are transposed here, keys by queries. It runs through every query head of the group."""
    BN: tl.constexpr = k[2].shape[0]
    scale, amplify, skips = numbers
    _, heads, group, queries, keys = sizes
    j = left + tl.arange(0, BN)
    grad_k, grad_v = rows.zeros(BN, QK), rows.zeros(BN, V)
    SKIPS: tl.constexpr = CAUSAL and grad_scores is None  # the gradients of masked scores must be written too
    if EXACT:
        first = scores.first_reader(left, skips, SKIPS)
    else:
        first = tl.minimum(left, queries - 1) // BM * BM if SKIPS else left * 0
    steps = tl.cdiv(queries - first, BM)
    if not EXACT:
        tl.assume(steps > 0)
    tl.assume(group > 0)
    for member in range(group):
        head, slot = first_head + member, first_slot + member
        q = rows.head(query, strides[0], head, heads, queries, False)
        g = rows.head(grad, strides[3], head, heads, queries, False)
        q_hi_lo = rows.packed_hi_lo(query_hi_lo, slot, rows.padded(queries), QK)
        g_hi_lo = rows.packed_hi_lo(grad_hi_lo, slot, rows.padded(queries), V)
        notes = _notes_of_queries(query_notes, slot, queries)
        its_mask = None if mask is None else rows.head(mask, mask_strides, head, heads, queries, MASK_DENSE)
        first_row = head.to(tl.int64) * queries
        for step in range(steps):
            top = first + step * BM
            i = top + tl.arange(0, BM)
            if EXACT:
                query_rows, grad_pieces = rows.unsplit(q, top, QK), rows.unsplit(g, top, V)[0]
                grad_rows = grad_pieces, grad_pieces, tl.load(notes[4] + i)
            else:
                query_rows = rows.load_hi_lo(q_hi_lo, top, None, tl.load(notes[0] + i), QK)
                grad_rows = rows.load_hi_lo(g_hi_lo, top, None, tl.load(notes[1] + i), V)
            s = rows.inner(query_rows, k, scale, True, EXACT)
            if mask is not None:
                s = scores.with_mask(s, i[None, :], j[:, None], its_mask, keys, MASK_DENSE)
            if CAUSAL:
                if left + BN > top + 1:
                    s = scores.cut(s, i[None, :], j[:, None], keys, skips, CAUSAL, EXACT)
            p = _probabilities(s, tl.load(notes[2] + i)[None, :], EXACT)  # The padding's log-sums are infinite.
            if EXACT:
                p = tl.where((i < queries)[None, :], p, 0.0)
            if stream is not None:
                kept = dropout.kept(stream, first_row + top, left, keys, BM, BN, True)
            grad_v = rows.add_weighted(grad_v, p if stream is None else tl.where(kept, p, 0.0), grad_rows, EXACT)
            grad_p = rows.inner(grad_rows, v, amplify, True, EXACT)
            if stream is not None:
                grad_p = tl.where(kept, grad_p, 0.0)
            grad_s = p * (grad_p - tl.load(notes[3] + i)[None, :])
            if EXACT:
                grad_s = tl.where((i < queries)[None, :], grad_s, 0.0)
            if grad_scores is not None:
                at = grad_scores + (first_row + i)[None, :] * pitch + j[:, None]
                tl.store(at, grad_s, (i < queries)[None, :] & (j < keys)[:, None])
            grad_k = rows.add_weighted(grad_k, grad_s, query_rows, EXACT)
    ones = tl.full((BN,), 1, tl.float32)
    rows.store(outs[0], left, rows.scaled(grad_k, ones * rows.unit(scale, EXACT)), QK, DENSE)
    rows.store(outs[1], left, rows.scaled(grad_v, ones * rows.unit(amplify, EXACT)), V, DENSE)


@triton.jit
def hwsel_attention_key_gradients(
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    grad_scores: tl.tensor,
    query_notes: tl.tensor,
    query_hi_lo: tl.tensor,
    grad_hi_lo: tl.tensor,
    grad: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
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
    pitch: tl.tensor,
    key_notes: tl.tensor,
    hi_lo_strides: tl.tuple,
    first_head: tl.tensor,
    CAUSAL: tl.constexpr,
    QK: tl.constexpr,
    V: tl.constexpr,
    DENSE: tl.constexpr,
    MASK_DENSE: tl.constexpr,
    BN: tl.constexpr,
    BM: tl.constexpr,
) -> None:
    """`out_strides` has those of all three gradients. `grad_scores`, if given, has rows that are `pitch` apart.

    A program reads its split keys and values from the very rows to which it then writes their gradients.
    """
    sizes = indexing.narrowed(sizes)
    all_heads, _, group, queries, keys = sizes
    key_slot, rank = scores.position(all_heads // group, tl.cdiv(keys, BN), BN * QK, CAUSAL)
    slot, left, numbers = key_slot * group, rank * BN, (scale, amplify, skips)
    head = slot + first_head.to(tl.int32)
    key_head = head // group
    k, v = keys_and_values(key, value, strides, key_head, sizes, DENSE)
    outs = keys_and_values(grad_key, grad_value, out_strides, key_head, sizes, DENSE)
    stream = None if seed is None else dropout.stream(seed, offset, threshold)
    notes = notes_of_keys(key_notes, key_head, keys)
    flags = rows.flagged(notes[2] + left // BLOCK, tl.minimum(keys - left, BN))
    for member in range(group):
        flags += rows.flagged(_notes_of_queries(query_notes, slot + member, queries)[5], queries)
    if flags == 0:
        j, hi_lo = (left + tl.arange(0, BN), hi_lo_of_keys(grad_key, grad_value, hi_lo_strides, key_head, sizes, QK, V))
        key_rows = rows.load_hi_lo(hi_lo[0], left, keys, tl.load(notes[0] + j, j < keys, 1.0), QK)
        value_rows = rows.load_hi_lo(hi_lo[1], left, keys, tl.load(notes[1] + j, j < keys, 1.0), V)
        _key_gradients(
            left,
            key_rows,
            value_rows,
            outs,
            grad_scores,
            pitch,
            head,
            slot,
            query,
            grad,
            query_notes,
            query_hi_lo,
            grad_hi_lo,
            mask,
            stream,
            sizes,
            strides,
            mask_strides,
            numbers,
            CAUSAL,
            QK,
            V,
            DENSE,
            MASK_DENSE,
            BM,
            False,
        )
    else:
        for part in range(BN // SMALL):
            start = left + part * SMALL
            _key_gradients(
                start,
                rows.unsplit(k, start, QK),
                rows.unsplit(v, start, V),
                outs,
                grad_scores,
                pitch,
                head,
                slot,
                query,
                grad,
                query_notes,
                query_hi_lo,
                grad_hi_lo,
                mask,
                stream,
                sizes,
                strides,
                mask_strides,
                numbers,
                CAUSAL,
                QK,
                V,
                False,
                False,
                SMALL,
                True,
            )
