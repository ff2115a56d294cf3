"""Split-K: a matmul of few tiles cuts K into parts, and a second kernel adds their results."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from ..blocks import epilogue
from ..blocks.epilogue import Epilogue, Results
from ..runtime import layout
from ..runtime.builder import Builder
from ..tuning.tiles import Tile
from .problem import Problem


@triton.jit
def hwsel_matmul_join(
    out: tl.tensor,
    pre: tl.tensor,
    parts: tl.tensor,
    bias: tl.tensor,
    numbers: tl.tuple,
    ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    """It adds in a fixed order, so that results repeat bit for bit."""
    count, N, splits = numbers[0].to(tl.int32) // RUN * RUN, numbers[1].to(tl.int32), numbers[2].to(tl.int32)
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    totals = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in range(0, splits, PARTS):
        part = tl.arange(0, PARTS)[:, None] + first
        totals += tl.load(parts + part * count + i[None, :], (part < splits) & (i < count)[None, :], 0.0)
    total = tl.sum(totals, 0)
    if bias is not None:
        total += tl.load(bias + i % N * numbers[3]).to(tl.float32)
    epilogue.store(out, pre, i, i < count, total, ACTIVATION)


def parts_of(p: Problem, tile: Tile) -> tuple[int, int]:
    """How many parts K has, and the blocks in each."""
    blocks = layout.cdiv(p.k, tile.k)
    if tile.splits == 1 or not blocks or layout.needs_int64(counts=[math.prod(p.shape) * (tile.splits + 32)]):
        return 1, blocks
    steps = layout.cdiv(blocks, tile.splits)
    return layout.cdiv(blocks, steps), steps


def targets(builder: Builder, p: Problem, results: Results, bias: torch.Tensor | None, splits: int) -> tuple[Any, ...]:
    """The `out`, `pre` and `bias` of the matmul kernel. With several `splits`, it writes a stack of float32 parts."""
    if splits == 1:
        return *results, bias
    return builder.empty((splits, math.prod(p.shape)), torch.float32), None, None


def plan(
    builder: Builder, p: Problem, results: Results, parts: torch.Tensor, bias: torch.Tensor | None, finish: Epilogue
) -> None:
    splits, count = parts.shape
    at_once, block = (4, 512) if splits <= 16 else (32, 64)
    numbers = count, p.b.rows, splits, finish.bias_stride or 0
    constants = finish.formula(p.dtype), at_once, block, math.gcd(count, 4)
    builder.launch(hwsel_matmul_join, layout.cdiv(count, block), *results, parts, bias, numbers, constants=constants)
