"""What happens to a block of scores: masks, the exponential and dropout. `i` is a query, and `j` a key."""

import triton
import triton.language as tl

from .rows import PADDING


@triton.jit
def masked(
    scores: tl.tensor, i: tl.tensor, j: tl.tensor, mask: tl.tensor, strides: tl.tuple, lengths: tl.tuple,
    at_edge: tl.tensor, CAUSAL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Masks are added, as in torch, so a NaN shows through them. `at_edge` is false well inside the scores."""
    if mask is not None:
        given = tl.load(mask + i * strides[0] + j.to(tl.int64) * strides[1], (i < lengths[0]) & (j < lengths[1]), 0)
        if mask.dtype.element_ty == tl.float32:
            scores += given
        else:
            scores += tl.where(given != 0, 0.0, -float("inf"))
    if at_edge:
        if CAUSAL:
            scores += tl.where(j <= i, 0.0, -float("inf"))
        scores = tl.where((i < lengths[0]) & (j < lengths[1]), scores, -float("inf"))
    return scores


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def dropped(values: tl.tensor, seeds: tl.tensor, j: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Zero where a hash of the query's seed and the key's number is below `threshold`.

    Philox would cost as much as the products. `torch_hwsel.ops.attention` has the same hash in ATen.
    """
    bits = (seeds.to(tl.uint32, bitcast=True) ^ j.to(tl.uint32) * 0x61C88647) * 0x7FEB352D
    bits = (bits ^ bits >> 15) * 0x31848BAB
    return tl.where(bits >= threshold.to(tl.uint32), values, 0.0)


@triton.jit
def hwsel_attention_seeds(seeds: tl.tensor, seed: tl.tensor) -> None:
    i = tl.program_id(0) * PADDING + tl.arange(0, PADDING)
    tl.store(seeds + i, tl.randint(tl.load(seed), i).to(tl.int32, bitcast=True))
