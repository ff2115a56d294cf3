"""Which blocks of scores a program visits, and what happens to one: masks and the exponential.

`i` is a query, and `j` a key. `skips` is 1 if a causal mask hides a key's NaN, as in torch's memory-efficient kernel,
and 0 if the NaN shows through, as in its math backend.
"""

import triton
import triton.language as tl

_TORCHS_BLOCK = tl.constexpr(64)  # queries that read the same keys in torch's kernel, and so meet the same NaNs


@triton.jit
def position(heads: tl.tensor, blocks: tl.tensor, ELEMENTS: tl.constexpr, CAUSAL: tl.constexpr) -> tl.tuple:
    """This program's head, and its rank among that head's `blocks`, which have `ELEMENTS` each.

    Under a causal mask, rank 0 takes longest, and must not start last. So ranks run in order across a band
    of heads, as many as the L2 cache holds.
    """
    number = tl.num_programs(0) - 1 - tl.program_id(0)  # Count from the end, so that the last band is whole.
    band = tl.maximum(2**22 // ELEMENTS // blocks, 1) if CAUSAL else 1
    first = number // (band * blocks) * band
    within, count = number - first * blocks, tl.minimum(heads - first, band)
    return first + within % count, blocks - 1 - within // count


@triton.jit
def reach(end: tl.tensor, keys: tl.tensor, skips: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """How many keys the queries before `end` read."""
    if CAUSAL:
        keys = tl.where(skips != 0, tl.minimum(keys, tl.cdiv(end, _TORCHS_BLOCK) * _TORCHS_BLOCK), keys)
    return keys


@triton.jit
def first_reader(key: tl.tensor, skips: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """The first query that has this key within its `reach`."""
    return tl.where(skips != 0, key // _TORCHS_BLOCK * _TORCHS_BLOCK, 0) if CAUSAL else key * 0


@triton.jit
def key_steps(
    end: tl.tensor, keys: tl.tensor, skips: tl.tensor, BN: tl.constexpr, CAUSAL: tl.constexpr, EXACT: tl.constexpr
) -> tl.tensor:
    """The fast path has no NaN to pass on, so it leaves out every block that is masked."""
    steps = tl.cdiv(reach(end, keys, skips, CAUSAL) if EXACT else tl.minimum(keys, end) if CAUSAL else keys, BN)
    tl.assume(steps > 0)  # A path around the loop makes ptxas serialise its tensor-core instructions.
    return steps


@triton.jit
def with_mask(
    scores: tl.tensor, i: tl.tensor, j: tl.tensor, mask: tl.tuple, keys: tl.tensor, DENSE: tl.constexpr
) -> tl.tensor:
    """Masks are added, as in torch, so a NaN shows through them. `mask` is a head, as in `rows`."""
    start, pitch, step, queries = mask
    if DENSE:  # Store whole vectors. The part past the last key is cut off later.
        given = tl.load(start + i * (pitch // 4 * 4) + j, (i < queries) & (j < tl.cdiv(keys, 4) * 4), 0)
    else:
        given = tl.load(start + i * pitch + j.to(tl.int64) * step, (i < queries) & (j < keys), 0)
    return scores + (given if start.dtype.element_ty == tl.float32 else tl.where(given != 0, 0.0, -float("inf")))


@triton.jit
def cut(
    scores: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    keys: tl.tensor,
    skips: tl.tensor,
    CAUSAL: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """Hide the scores past the last key and, under a causal mask, those above the diagonal."""
    hidden = -float("inf")
    if EXACT:
        hidden = tl.where((skips == 0) & (j < keys), scores, 0.0) - float("inf")
    return tl.where(j < (tl.minimum(i + 1, keys) if CAUSAL else keys), scores, hidden)
