"""Which scores dropout keeps: the same ones as in torch's memory-efficient attention.

The scores of a call are numbered in row-major order from the generator's offset. Score n gets word n % 4 of
Philox4x32-10 at counter n // 4, and is kept if that word is at least a threshold.
"""

import bisect
import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl


@functools.lru_cache(maxsize=64)
def threshold(chance: float) -> int:
    """The first word that cuRAND turns into a float32 above `chance`."""

    def is_kept(word: int) -> bool:
        return bool(np.float32(word) * np.float32(2**-32) + np.float32(2**-33) > np.float32(chance))

    return bisect.bisect_left(range(2**32 - 1), True, key=is_kept)


def reference(shape: Sequence[int], seed: torch.Tensor, offset: int, chance: float) -> torch.Tensor:
    """Which of all the scores are kept, in ATen. Words are held in int64, whose products wrap as unsigned ones do."""
    count, low = math.prod(shape), 2**32 - 1
    counter = torch.arange(-(-count // 4), device=seed.device) + offset // 4
    a, b, c, d = counter & low, counter >> 32, counter * 0, counter * 0
    for n in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = second >> 32 ^ b ^ seed + n * 0x9E3779B9, first >> 32 ^ d ^ (seed >> 32) + n * 0xBB67AE85
        a, b, c, d = a & low, second & low, c & low, first & low
    return (torch.stack([a, b, c, d], 1) >= threshold(chance)).flatten()[:count].view(*shape)


@triton.jit
def _four_bits(seed: tl.tensor, counter: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """`tl.philox` takes the two words of each product apart, which costs twice the multiplications."""
    a, b, key_a, key_b = (
        counter.to(tl.uint32),
        (counter >> 32).to(tl.uint32),
        seed.to(tl.uint32),
        (seed >> 32).to(tl.uint32),
    )
    c, d = a * 0, a * 0
    for _ in tl.static_range(10):
        first, second = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, c = (second >> 32).to(tl.uint32) ^ b ^ key_a, (first >> 32).to(tl.uint32) ^ d ^ key_b
        b, d = second.to(tl.uint32), first.to(tl.uint32)
        key_a, key_b = key_a + 0x9E3779B9, key_b + 0xBB67AE85
    words, bits = (a, b, c, d), a * 0
    for n in tl.static_range(4):
        bits |= (words[n] >= threshold.to(tl.uint32)).to(tl.uint32) << n
    return bits


@triton.jit
def stream(seed: tl.tensor, offset: tl.tensor, threshold: tl.tensor) -> tl.tuple:
    """The seed may come as a pointer, so that a CUDA graph can draw a new one."""
    if seed.dtype.is_ptr():
        seed = tl.load(seed)
    return seed.to(tl.int64), offset.to(tl.int64), threshold


@triton.jit
def kept(
    stream: tl.tuple,
    first_row: tl.tensor,
    left: tl.tensor,
    keys: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """For a block of scores. `first_row` counts through the queries of every head.

    A thread's own scores lie too far apart to share a draw. So each thread draws a run of bits, and they are dealt out.
    """
    seed, offset, threshold = stream
    RUN: tl.constexpr = 32 if QUERIES * KEYS >= 4096 else 16
    RUNS: tl.constexpr = KEYS // RUN
    run = tl.arange(0, QUERIES * RUNS)
    first = offset + (first_row + run // RUNS) * keys + (left + run % RUNS * RUN)
    each = tl.arange(0, RUN // 4)[:, None]
    bits = tl.sum(_four_bits(seed, (first >> 2)[None, :] + each, threshold) << (4 * each).to(tl.uint32), 0)
    if keys % 4 != 0:  # Rows then start in the middle of a draw.
        more = _four_bits(seed, (first >> 2) + RUN // 4, threshold)
        bits = ((bits.to(tl.uint64) | more.to(tl.uint64) << RUN) >> (first & 3).to(tl.uint64)).to(tl.uint32)
    bits, bit = bits.reshape(QUERIES, RUNS), (1 << tl.arange(0, RUN)).to(tl.uint32)
    if TRANSPOSED:
        result = (bits.T[:, None, :] & bit[None, :, None]).reshape(KEYS, QUERIES)
    else:
        result = (bits[:, :, None] & bit[None, None, :]).reshape(QUERIES, KEYS)
    return result != 0
