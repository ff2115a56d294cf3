"""Top-k and top-p without a sort, and the draw of a token. Each program takes a chunk of a row.

Top-k and top-p drop a row's lowest scores, as long as their weight stays within a budget. A score's *key* is an integer
that orders as it does. The lowest key that is kept is found five bits to a launch: each program sums its chunk's weight
up to each of the 32 ways in which the known bits can go on.
"""

import torch
import triton
import triton.language as tl

from .runtime import layout
from .runtime.builder import Builder, as_float

_BITS = 5
WAYS, CHUNKS, BLOCK = tl.constexpr(2**_BITS), tl.constexpr(64), tl.constexpr(2048)


@triton.jit
def hwsel_best_scores(best: tl.tensor, places: tl.tensor, scores: tl.tensor, noise: tl.tensor, sizes: tl.tuple) -> None:
    """Each chunk's largest score, over its noise as in a softmax, and where the first such is. NaN counts as inf."""
    words, chunks, share = sizes
    row, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    largest, place = tl.full((), -float("inf"), tl.float32), chunk * share
    for left in range(chunk * share, tl.minimum((chunk + 1) * share, words), BLOCK):
        at = left + tl.arange(0, BLOCK)
        s = tl.load(scores + row * words + at, at < words, -float("inf"))
        if noise is not None:
            s -= tl.log(tl.load(noise + row * words + at, at < words, 1.0))
        own, offset = tl.max(tl.where(s != s, float("inf"), s), 0, return_indices=True)
        largest, place = tl.maximum(largest, own), tl.where(own > largest, left + offset, place)
    tl.store(best + tl.program_id(0), largest)
    tl.store(places + tl.program_id(0), place)


@triton.jit
def _of_chunks(best: tl.tensor, row: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    return tl.load(best + row * chunks + tl.arange(0, CHUNKS), tl.arange(0, CHUNKS) < chunks, -float("inf"))


@triton.jit
def hwsel_winner(out: tl.tensor, best: tl.tensor, places: tl.tensor, chunks: tl.tensor) -> None:
    row = tl.program_id(0)
    largest, chunk = tl.max(_of_chunks(best, row, chunks), 0, return_indices=True)
    tl.store(out + row, tl.where(tl.abs(largest) < float("inf"), tl.load(places + row * chunks + chunk), -1))


@triton.jit
def _keys(scores: tl.tensor, at: tl.tensor, index_bits: tl.tensor) -> tl.tensor:
    """With bits for the index, equal scores are ordered as by a stable sort."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True)).to(tl.int64)
    return tl.where(bits < 0, -1 - bits, bits + 2**31) << index_bits | at & ((1 << index_bits) - 1)


@triton.jit
def _next_digit(sums: tl.tensor, first_sums: tl.tensor, amount: tl.tensor, chunks: tl.tensor) -> tl.tensor:
    """The budget is the amount. With the first launch's sums it is that share of the row, and spares the largest."""
    at, exists = tl.arange(0, CHUNKS) * WAYS, tl.arange(0, CHUNKS) < chunks
    budget = amount
    if first_sums is not None:
        whole = tl.sum(tl.load(first_sums + at + WAYS - 1, exists, 0.0))
        budget = tl.minimum(amount * whole, whole - 0.5)
    totals = tl.sum(tl.load(sums + at[:, None] + tl.arange(0, WAYS)[None, :], exists[:, None], 0.0), 0)
    return tl.minimum(tl.sum(tl.where(totals <= budget, 1, 0)), WAYS - 1)


@triton.jit
def _weight_up_to_each_way(digits: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """It visits only the digits that occur. After the first launches, few chunks have any above 0."""
    digits = tl.where(weights > 0, digits, WAYS)
    totals, digit = tl.zeros((WAYS,), tl.float32), tl.zeros((), tl.int32)
    while digit < WAYS:
        totals += tl.where(tl.arange(0, WAYS) >= digit, tl.sum(tl.where(digits == digit, weights, 0.0)), 0.0)
        digit = tl.min(tl.where(digits > digit, digits, WAYS))
    return totals


@triton.jit
def hwsel_keep_top(
    out: tl.tensor,
    known_out: tl.tensor,
    scores: tl.tensor,
    best: tl.tensor,
    sums: tl.tensor,
    known: tl.tensor,
    first_sums: tl.tensor,
    amount: tl.tensor,
    sizes: tl.tuple,
) -> None:
    """It gives the sums and the known bits for the next launch. The last one, without `known_out`, gives the scores.

    A score weighs 1, or with each chunk's `best` as in a softmax.
    """
    words, chunks, share, index_bits, shift = sizes
    row, chunk = tl.program_id(0) // chunks, tl.program_id(0) % chunks
    prefix, totals = tl.zeros((), tl.int64), tl.zeros((WAYS,), tl.float32)
    largest = None if best is None else tl.max(_of_chunks(best, row, chunks))
    if sums is not None:
        if first_sums is not None:
            first_sums += row * chunks * WAYS
        prefix = tl.load(known + row) * WAYS + _next_digit(sums + row * chunks * WAYS, first_sums, amount, chunks)
    for left in range(chunk * share, tl.minimum((chunk + 1) * share, words), BLOCK):
        at = left + tl.arange(0, BLOCK)
        s = tl.load(scores + row * words + at, at < words, 0.0)
        keys = _keys(s, at, index_bits)
        if known_out is None:
            tl.store(out + row * words + at, tl.where((keys >= prefix) | (s != s), s, -float("inf")), at < words)
        else:
            weights = tl.where(at < words, 1.0 if best is None else tl.exp(s - largest), 0.0)
            digits = tl.minimum(tl.maximum((keys >> shift) - prefix * WAYS, 0), WAYS).to(tl.int32)
            totals += _weight_up_to_each_way(digits, weights)
    if known_out is not None:
        tl.store(out + (row * chunks + chunk) * WAYS + tl.arange(0, WAYS), totals)
        tl.store(known_out + row, prefix, chunk == 0)


def _sizes(words: int) -> tuple[int, int, int]:
    """Those, the chunks of a row, and each one's share."""
    share = layout.cdiv(words, CHUNKS.value * BLOCK.value) * BLOCK.value
    return words, layout.cdiv(words, share), share


def _best(builder: Builder, scores: torch.Tensor, noise: torch.Tensor | None) -> list[torch.Tensor]:
    shape = len(scores), (sizes := _sizes(scores.shape[1]))[1]
    found = [builder.empty(shape, dtype) for dtype in (torch.float32, torch.int64)]
    builder.launch(hwsel_best_scores, shape[0] * shape[1], *found, scores, noise, sizes, warps=8)
    return found


def plan_race(builder: Builder, scores: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Where each row's softmax over its noise is largest, or -1 if the softmax is not a number."""
    best, places = _best(builder, builder.contiguous(scores), builder.contiguous(noise))
    out = builder.empty((len(scores),), torch.int64)
    builder.launch(hwsel_winner, len(scores), out, best, places, best.shape[1], warps=1)
    return out


def plan(builder: Builder, scores: torch.Tensor, amount: float, is_share: bool) -> torch.Tensor:
    """It drops that many scores, sparing ties, or that share of the probability."""
    (rows, words), scores = scores.shape, builder.contiguous(scores)
    sizes, index_bits = _sizes(words), (words - 1).bit_length() if is_share else 0
    best = _best(builder, scores, None)[0] if is_share else None
    sums = known = first_sums = None

    def launch(out: torch.Tensor, known_out: torch.Tensor | None, shift: int) -> None:
        args = out, known_out, scores, best, sums, known, first_sums, as_float(amount)
        builder.launch(hwsel_keep_top, rows * sizes[1], *args, (*sizes, index_bits, shift), warps=8)

    for shift in reversed(range(0, 32 + index_bits, _BITS)):
        found = builder.empty((rows, sizes[1], WAYS.value), torch.float32), builder.empty((rows,), torch.int64)
        launch(*found, shift)
        sums, known = found
        first_sums = sums if first_sums is None and is_share else first_sums
    launch(out := builder.empty((rows, words), torch.float32), None, 0)
    return out
