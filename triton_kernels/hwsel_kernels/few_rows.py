"""Up to three linear layers that share an input of a few rows, in one launch. Reading the weights bounds it.

A program takes a block of the weights' rows. Their results stand side by side. Under a gate the rows of two weights
alternate instead, so that a program has both factors of each result.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from .blocks import formulas, matrices
from .runtime import layout
from .runtime.builder import Builder, as_float
from .tuning import target

MOST_ROWS = 32
_BLOCK_BYTES = 16 << 10  # of weights, which a program loads at once for several rows
_WARP_BYTES, _MOST_WARPS = 512, 8  # For one row, each thread loads 16 bytes of two weights' rows at a time.
_MOST_PADDING = 1.2


@triton.jit
def _pick(
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    n: tl.tensor,
    STEP: tl.constexpr,
    ALIGN: tl.constexpr,
    ends: tl.tuple,
    GATE: tl.constexpr,
) -> tl.tensor:
    """The address of each row `n`, among those of three tensors. AMD's compiler can choose only among integers."""
    if GATE is not None:
        found = tl.where(n % 2 == 0, (first + n // 2 * STEP).to(tl.int64), (second + n // 2 * STEP).to(tl.int64))
    else:
        found = (first + n * STEP).to(tl.int64)
        if second is not None:
            found = tl.where(n < ends[0], found, (second + (n - ends[0]) * STEP).to(tl.int64))
        if third is not None:
            found = tl.where(n < ends[1], found, (third + (n - ends[1]) * STEP).to(tl.int64))
    return tl.multiple_of(found.to(first.dtype), ALIGN)


@triton.jit
def _one_row(
    x: tl.tensor, weights: tl.tuple, gain: tl.tensor, numbers: tl.tuple, WIDTH: tl.constexpr, BK: tl.constexpr
) -> tl.tensor:
    """A norm's divisor is the same for the whole row, so it comes last, and the weights need not wait for it."""
    starts, exists = weights
    total, squares = tl.zeros((starts.shape[0], BK), tl.float32), tl.zeros((1, BK), tl.float32)
    for left in tl.range(0, WIDTH, BK, loop_unroll_factor=4):
        k = left + tl.arange(0, BK)[None, :]
        block = tl.load(starts[:, None] + k, exists[:, None] & (k < WIDTH), 0.0, eviction_policy="evict_first")
        row = tl.load(x + k, k < WIDTH, 0.0).to(tl.float32)
        if gain is not None:
            squares += row * row
            row *= numbers[0] + tl.load(gain + k, k < WIDTH, 0.0).to(tl.float32)
        total += block.to(tl.float32) * row
    result = tl.sum(total, 1)
    if gain is not None:
        result *= tl.rsqrt(tl.sum(squares) / WIDTH + numbers[1])
    return result[None, :]


@triton.jit
def hwsel_few_rows_matmul(
    out: tl.tensor,
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    first_bias: tl.tensor,
    second_bias: tl.tensor,
    third_bias: tl.tensor,
    residual: tl.tensor,
    gain: tl.tensor,
    offset: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    FIRST_END: tl.constexpr,
    SECOND_END: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    ALIGN: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    block, m = tl.program_id(0).to(tl.int64), tl.arange(0, BM)
    n, ends = block * BN + tl.arange(0, BN), (FIRST_END, SECOND_END)
    starts, exists = _pick(first, second, third, n, WIDTH, ALIGN, ends, GATE), n < COLUMNS
    if BM == 1:
        total = _one_row(x, (starts, exists), gain, (offset, eps), WIDTH, BK)
    else:
        total = matrices.product((x + m * WIDTH, m < rows, 1), (starts, exists, 1), WIDTH, PRECISION, BK)
    if first_bias is not None:
        total += tl.load(_pick(first_bias, second_bias, third_bias, n, 1, 1, ends, GATE), exists, 0.0)[None, :]
    if GATE is not None:
        opening, passing = tl.split(total.reshape(BM, BN // 2, 2))
        total, n = GATE(opening) * passing, block * (BN // 2) + tl.arange(0, BN // 2)
    RESULTS: tl.constexpr = COLUMNS if GATE is None else FIRST_END
    at, inside = m[:, None] * RESULTS + n[None, :], (m < rows)[:, None] & (n < RESULTS)[None, :]
    if residual is not None:
        total += tl.load(residual + at, inside, 0.0)
    tl.store(out + at, total.to(out.dtype.element_ty), inside)


def _step_for_one_row(width: int, itemsize: int) -> int:
    """The longest that takes a row in two steps or more, and pads it little."""
    step = _MOST_WARPS * _WARP_BYTES // itemsize
    while step > 16 and (step >= width or layout.cdiv(width, step) * step > _MOST_PADDING * width):
        step //= 2
    return step


def plan(
    builder: Builder,
    x: torch.Tensor,
    weights: Sequence[torch.Tensor | None],
    biases: Sequence[torch.Tensor | None],
    gate: str | None,
    residual: torch.Tensor | None,
    norm: tuple[torch.Tensor | None, float, float],
) -> torch.Tensor:
    """Three weights and biases, of which the last may be None. The norm's gain, its offset and eps need one row."""
    chip, width, rows = target.of(builder.device), x.shape[-1], x.shape[:-1].numel()
    first, second, third = (0 if each is None else len(each) for each in weights)
    columns, block = first + second + third, _BLOCK_BYTES // x.itemsize
    if rows == 1:
        bm, bk, stages = 1, _step_for_one_row(width, x.itemsize), 1
        bn, warps = 2 * max(_WARP_BYTES // (bk * x.itemsize), 1), max(bk * x.itemsize // _WARP_BYTES, 1)
    else:
        bm, bn = layout.power_of_two(rows, 16), layout.power_of_two(layout.cdiv(columns, chip.multiprocessors), 16, 64)
        bk, warps, stages = min(block // bn, 256), 4, 4 if chip.shared_memory >= 160 << 10 else 2
    out = builder.empty((*x.shape[:-1], first if gate else columns), x.dtype)
    tensors = [*map(builder.contiguous, (x, *weights, *biases, residual, norm[0]))]
    is_aligned = width * x.itemsize % 16 == 0 and all(t is None or builder.is_aligned(t) for t in tensors[1:4])
    formula = formulas.activation(gate, x.itemsize) if gate else None
    constants = (
        first,
        first + second,
        columns,
        width,
        formula,
        16 if is_aligned else 1,
        chip.precision(x.dtype, False),
        bm,
        bn,
        bk,
    )
    args = out, *tensors, *map(as_float, norm[1:]), rows
    builder.launch(
        hwsel_few_rows_matmul, layout.cdiv(columns, bn), *args, constants=constants, warps=warps, stages=stages
    )
    return out
