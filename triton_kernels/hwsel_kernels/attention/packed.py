"""Attention over rows of varying length that lie end to end, in any float type.

Tensors are [tokens, heads, width]. `spans` has four numbers for each token: the first key that it sees and the one
after the last, then the same for the queries that may see it. That covers causal, bidirectional and sliding masks, and
no launch depends on how many rows there are, or on how long they are. A query that sees nothing gets zeros.
"""

import types
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..blocks import formulas, hashing, indexing
from ..runtime import layout
from ..runtime.builder import Builder, as_float
from ..tuning import target

WIDEST = 512  # bytes of a head
# Triton's interpreter wants its language among a function's globals.
_bits = triton.jit(types.FunctionType(hashing.bits.__code__, globals()))


@triton.jit
def _head(x: tl.tensor, strides: tl.tuple, head: tl.tensor, ALIGN: tl.constexpr) -> tl.tuple:
    """Where a head starts, and the step between its tokens."""
    return x + head * indexing.multiple(strides[1], ALIGN), indexing.multiple(strides[0], ALIGN)


@triton.jit
def _load(head: tl.tuple, at: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, BD: tl.constexpr) -> tl.tensor:
    d = tl.arange(0, BD)[None, :]
    return tl.load(head[0] + at[:, None] * head[1] + d, (at < tokens)[:, None] & (d < WIDTH), 0.0)


@triton.jit
def _store(
    x: tl.tensor, head: tl.tensor, at: tl.tensor, sizes: tl.tuple, values: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Into a contiguous tensor."""
    d, start = tl.arange(0, values.shape[1])[None, :], (at.to(tl.int64)[:, None] * sizes[1] + head) * WIDTH
    tl.store(x + start + d, values.to(x.dtype.element_ty), (at < sizes[0])[:, None] & (d < WIDTH))


@triton.jit
def _spans(spans: tl.tensor, at: tl.tensor, tokens: tl.tensor) -> tl.tuple:
    return tl.load(spans + at, at < tokens, 0), tl.load(spans + tokens + at, at < tokens, 0)


@triton.jit
def _reach(span: tl.tuple, tokens: tl.tensor) -> tl.tuple:
    """What holds all of a block's spans."""
    is_used = span[0] < span[1]
    return tl.min(tl.where(is_used, span[0], tokens)), tl.max(tl.where(is_used, span[1], 0))


@triton.jit
def _dropped(values: tl.tensor, dropout: tl.tuple, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """`i` and `j` broadcast to the values. A score's bits depend on its head, query and key alone."""
    if dropout is not None:
        seed, threshold, gain, head, heads = dropout
        first, second = tl.load(seed), tl.load(seed + 1)
        is_kept = _bits(j, _bits(i * heads + head, first, second), second) >= threshold.to(tl.int32)
        values = tl.where(is_kept, values * gain, 0.0)
    return values


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    return formulas.multiply(a, b, tl.zeros((a.shape[0], b.shape[1]), tl.float32), PRECISION)


@triton.jit
def _attend(
    q: tl.tensor,
    k: tl.tuple,
    v: tl.tuple,
    i: tl.tensor,
    span: tl.tuple,
    dropout: tl.tuple,
    scale: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BN: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> tl.tuple:
    """Zero times infinity is NaN, so a value could spoil a query that does not see it. `CAREFUL` prevents that."""
    BM: tl.constexpr = q.shape[0]
    BD: tl.constexpr = q.shape[1]
    largest, sums = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    total = tl.zeros((BM, BD), tl.float32)
    start, end = _reach(span, tokens)
    for left in range(start, end, BN):
        j = left + tl.arange(0, BN)
        is_seen, values = (
            (j[None, :] >= span[0][:, None]) & (j[None, :] < span[1][:, None]),
            _load(v, j, end, WIDTH, BD),
        )
        s = _dot(q, _load(k, j, end, WIDTH, BD).T, PRECISION) * scale
        if CAREFUL:
            is_finite = tl.abs(values.to(tl.float32)) < float("inf")
            s = tl.where(tl.min(is_finite.to(tl.int32), 1)[None, :] == 0, float("nan"), s)
            values = tl.where(is_finite, values, tl.zeros_like(values))
        s = tl.where(is_seen, s, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(s, 1))
        shift = tl.where(largest == -float("inf"), 0.0, largest)
        p, shrink = formulas.exp(s - shift[:, None]), formulas.exp(before - shift)
        sums = sums * shrink + tl.sum(p, 1)
        p = _dropped(p, dropout, i[:, None], j[None, :])
        total = formulas.multiply(p.to(values.dtype), values, total * shrink[:, None], PRECISION)
    sums = tl.where(sums == 0, 1.0, sums)
    return total * (1 / sums)[:, None], largest + tl.log(sums)


@triton.jit
def hwsel_packed_attention(
    out: tl.tensor,
    log_sums: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    spans: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    scale: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """`sizes` is the tokens, the query heads, and how many of those share a key head."""
    tokens, heads, group = indexing.narrowed(sizes)
    head, i = tl.program_id(0) % heads, tl.program_id(0) // heads * BM + tl.arange(0, BM)
    q, span = _load(_head(query, strides[0], head, ALIGN), i, tokens, WIDTH, BD), _spans(spans, i, tokens)
    k, v = _head(key, strides[1], head // group, ALIGN), _head(value, strides[2], head // group, ALIGN)
    dropout = None if seed is None else (seed, threshold, gain, head, heads)
    result, log_sum = _attend(q, k, v, i, span, dropout, scale, tokens, WIDTH, PRECISION, BN, False)
    if tl.max((result != result).to(tl.int32)) > 0:
        result, log_sum = _attend(q, k, v, i, span, dropout, scale, tokens, WIDTH, PRECISION, 16, True)
    _store(out, head, i, (tokens, heads), result, WIDTH)
    tl.store(log_sums + head.to(tl.int64) * tokens + i, log_sum, i < tokens)


@triton.jit
def hwsel_packed_attention_query_gradient(
    grad_query: tl.tensor,
    deltas: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    log_sums: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    spans: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    scale: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """It also stores `deltas`, each result times its gradient, for the next kernel."""
    tokens, heads, group = indexing.narrowed(sizes)
    head, i = tl.program_id(0) % heads, tl.program_id(0) // heads * BM + tl.arange(0, BM)
    q, span = _load(_head(query, strides[0], head, ALIGN), i, tokens, WIDTH, BD), _spans(spans, i, tokens)
    k, v = _head(key, strides[1], head // group, ALIGN), _head(value, strides[2], head // group, ALIGN)
    dropout, at = None if seed is None else (seed, threshold, gain, head, heads), head.to(tl.int64) * tokens + i
    flow = _load(_head(grad, strides[3], head, ALIGN), i, tokens, WIDTH, BD)
    result = _load(_head(out, strides[4], head, ALIGN), i, tokens, WIDTH, BD)
    delta, log_sum = tl.sum(flow.to(tl.float32) * result.to(tl.float32), 1), tl.load(log_sums + at, i < tokens, 0.0)
    tl.store(deltas + at, delta, i < tokens)
    total = tl.zeros((BM, BD), tl.float32)
    start, end = _reach(span, tokens)
    for left in range(start, end, BN):
        j = left + tl.arange(0, BN)
        is_seen, keys = (j[None, :] >= span[0][:, None]) & (j[None, :] < span[1][:, None]), _load(k, j, end, WIDTH, BD)
        p = formulas.exp(_dot(q, keys.T, PRECISION) * scale - log_sum[:, None])
        of_p = _dropped(_dot(flow, _load(v, j, end, WIDTH, BD).T, PRECISION), dropout, i[:, None], j[None, :])
        total = formulas.multiply(
            tl.where(is_seen, p * (of_p - delta[:, None]), 0.0).to(q.dtype), keys, total, PRECISION
        )
    _store(grad_query, head, i, (tokens, heads), total * scale, WIDTH)


@triton.jit
def hwsel_packed_attention_key_gradients(
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    deltas: tl.tensor,
    grad: tl.tensor,
    log_sums: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    spans: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    scale: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    WIDTH: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
) -> None:
    """Each query head gets a program, and gradients of its own: a few key heads would leave most of a chip idle."""
    tokens, heads, group = indexing.narrowed(sizes)
    head, j = tl.program_id(0) % heads, tl.program_id(0) // heads * BM + tl.arange(0, BM)
    keys = _load(_head(key, strides[1], head // group, ALIGN), j, tokens, WIDTH, BD)
    values = _load(_head(value, strides[2], head // group, ALIGN), j, tokens, WIDTH, BD)
    q, flows = _head(query, strides[0], head, ALIGN), _head(grad, strides[3], head, ALIGN)
    dropout, first = None if seed is None else (seed, threshold, gain, head, heads), head.to(tl.int64) * tokens
    of_keys, of_values = tl.zeros((BM, BD), tl.float32), tl.zeros((BM, BD), tl.float32)
    start, end = _reach(_spans(spans + 2 * tokens, j, tokens), tokens)
    for top in range(start, end, BN):
        i = top + tl.arange(0, BN)
        queries, flow, span = (
            _load(q, i, tokens, WIDTH, BD),
            _load(flows, i, tokens, WIDTH, BD),
            _spans(spans, i, tokens),
        )
        log_sum, delta = tl.load(log_sums + first + i, i < tokens, 0.0), tl.load(deltas + first + i, i < tokens, 0.0)
        is_seen = (j[:, None] >= span[0][None, :]) & (j[:, None] < span[1][None, :])
        p = tl.where(is_seen, formulas.exp(_dot(keys, queries.T, PRECISION) * scale - log_sum[None, :]), 0.0)
        gains = _dropped(1.0, dropout, i[None, :], j[:, None])
        of_values = formulas.multiply((p * gains).to(flow.dtype), flow, of_values, PRECISION)
        of_scores = tl.where(is_seen, p * (_dot(values, flow.T, PRECISION) * gains - delta[None, :]), 0.0)
        of_keys = formulas.multiply(of_scores.to(flow.dtype), queries, of_keys, PRECISION)
    _store(grad_key, head, j, (tokens, heads), of_keys * scale, WIDTH)
    _store(grad_value, head, j, (tokens, heads), of_values, WIDTH)


class Inputs(NamedTuple):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    spans: torch.Tensor  # int32
    seed: torch.Tensor | None  # two int32, for dropout
    threshold: int  # the least random bits that keep a score
    gain: float  # of the scores that are kept
    scale: float


def _with_dense_rows(builder: Builder, tensors: Any) -> list[torch.Tensor]:
    return [t if t.stride(2) == 1 else builder.contiguous(t) for t in tensors]


def _launcher(builder: Builder, x: Inputs, *more: torch.Tensor) -> Any:
    """It launches a kernel with these tensors first. `more` are the others whose strides the kernels need."""
    (tokens, heads, width), chip, tensors = x.query.shape, target.of(builder.device), _with_dense_rows(builder, x[:3])
    strides = tuple(t.stride()[:2] for t in (*tensors, *more))
    align = 8 if all(step % 8 == 0 for own in strides for step in own) else 1
    padded = layout.power_of_two(width, 16)
    # Rows are a few hundred tokens long, so larger blocks would mostly hold scores that are masked.
    row_bytes = padded * x.query.itemsize * (1 if chip.shared_memory >= 160 << 10 else 2)
    own, step = (64, 64) if row_bytes <= 128 else (64, 32) if row_bytes <= 256 else (32, 16)
    numbers = x.threshold, as_float(x.gain), as_float(x.scale), (tokens, heads, heads // x.key.shape[1]), strides
    args = *tensors, builder.contiguous(x.spans), x.seed, *numbers
    constants = width, align, chip.full_precision(x.query.dtype), padded, own, step

    def launch(kernel: Any, *first: torch.Tensor) -> None:
        stages = 2
        if x.query.itemsize == 2 and chip.shared_memory >= 160 << 10 and row_bytes <= 256:
            # With its largest blocks, the keys' kernel gains more from the registers than from loading ahead.
            stages = 1 if kernel is hwsel_packed_attention_key_gradients and step == 64 else 3
        builder.launch(kernel, layout.cdiv(tokens, own) * heads, *first, *args, constants=constants, stages=stages)

    return launch


def plan(builder: Builder, *inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """The result, and the logarithm of each query's sum of exponentials. `inputs` are the fields of an `Inputs`."""
    x = Inputs(*inputs)
    out, log_sums = builder.empty(x.query.shape, x.query.dtype), builder.empty(x.query.shape[1::-1], torch.float32)
    _launcher(builder, x)(hwsel_packed_attention, out, log_sums)
    return out, log_sums


def plan_backward(
    builder: Builder, grad: torch.Tensor, out: torch.Tensor, log_sums: torch.Tensor, *inputs: Any
) -> tuple[torch.Tensor, ...]:
    """The gradients of the query, key and value. All have the query's heads."""
    x, (grad, out), log_sums = Inputs(*inputs), _with_dense_rows(builder, (grad, out)), builder.contiguous(log_sums)
    of_query, of_key, of_value = (builder.empty(x.query.shape, x.query.dtype) for _ in range(3))
    deltas, launch = builder.empty(log_sums.shape, torch.float32), _launcher(builder, x, grad, out)
    launch(hwsel_packed_attention_query_gradient, of_query, deltas, grad, out, log_sums)
    launch(hwsel_packed_attention_key_gradients, of_key, of_value, deltas, grad, log_sums)
    return of_query, of_key, of_value
