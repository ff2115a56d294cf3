"""Top-k and top-p without a sort. Each drops a row's lowest scores, as long as their weight stays within a budget.

A score's *key* is an integer that orders as it does. The lowest key that is kept is found five bits to a launch: each
program takes a chunk of the row, and sums the weight up to each of the 32 ways in which the known bits can go on.
"""

import torch
import triton
import triton.language as tl

from .runtime import layout
from .runtime.builder import Builder, as_float

_BITS = 5
WAYS, CHUNKS, BLOCK = tl.constexpr(2**_BITS), tl.constexpr(64), tl.constexpr(256)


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
def hwsel_keep_top(
    out: tl.tensor,
    known_out: tl.tensor,
    scores: tl.tensor,
    largest: tl.tensor,
    sums: tl.tensor,
    known: tl.tensor,
    first_sums: tl.tensor,
    amount: tl.tensor,
    sizes: tl.tuple,
) -> None:
    """It gives the sums and the known bits for the next launch. The last one, without `known_out`, gives the scores.

    A score weighs 1, or with `largest` as in a softmax.
    """
    words, chunks, share, index_bits, shift = sizes
    row, chunk, way = tl.program_id(0) // chunks, tl.program_id(0) % chunks, tl.arange(0, WAYS)
    prefix, weights = tl.zeros((), tl.int64), tl.zeros((BLOCK, WAYS), tl.float32)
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
            weight = tl.where(at < words, 1.0 if largest is None else tl.exp(s - tl.load(largest + row)), 0.0)
            digit = tl.minimum(tl.maximum((keys >> shift) - prefix * WAYS, 0), WAYS).to(tl.int32)
            weights += tl.where(digit[:, None] <= way[None, :], weight[:, None], 0.0)
    if known_out is not None:
        tl.store(out + (row * chunks + chunk) * WAYS + way, tl.sum(weights, 0))
        tl.store(known_out + row, prefix, chunk == 0)


def plan(builder: Builder, scores: torch.Tensor, largest: torch.Tensor | None, amount: float) -> torch.Tensor:
    """It drops that many scores, sparing ties. Given each row's largest, it drops that share of the probability."""
    (rows, words), scores, largest = scores.shape, builder.contiguous(scores), builder.contiguous(largest)
    share = layout.cdiv(words, CHUNKS.value * BLOCK.value) * BLOCK.value
    chunks, index_bits = layout.cdiv(words, share), 0 if largest is None else (words - 1).bit_length()
    sums = known = first_sums = None

    def launch(out: torch.Tensor, known_out: torch.Tensor | None, shift: int) -> None:
        args = out, known_out, scores, largest, sums, known, first_sums, as_float(amount)
        builder.launch(hwsel_keep_top, rows * chunks, *args, (words, chunks, share, index_bits, shift), warps=8)

    for shift in reversed(range(0, 32 + index_bits, _BITS)):
        found = builder.empty((rows, chunks, WAYS.value), torch.float32), builder.empty((rows,), torch.int64)
        launch(*found, shift)
        sums, known = found
        first_sums = sums if first_sums is None and largest is not None else first_sums
    launch(out := builder.empty((rows, words), torch.float32), None, 0)
    return out
