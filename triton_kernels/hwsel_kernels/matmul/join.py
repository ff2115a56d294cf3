"""Split-K: a product of few tiles cuts K into parts, and a second kernel adds their results."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from ..blocks import epilogue
from ..blocks.epilogue import Epilogue, Plan
from ..runtime import layout
from ..runtime.launch import allocator, shared_launch
from ..runtime.tiles import Tile
from .problem import Problem


@triton.jit
def hwsel_matmul_join(
    out: tl.tensor, pre: tl.tensor, parts: tl.tensor, bias: tl.tensor, numbers: tl.tuple,
    ACTIVATION: tl.constexpr, PARTS: tl.constexpr, BLOCK: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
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


def plan(p: Problem, finish: Epilogue, splits: int, product: Callable[..., None]) -> Plan:
    """`product(out, pre, a, b, bias)` writes the result, or with several `splits` a stack of float32 parts."""
    count, new = math.prod(p.shape), allocator(p.device, p.shape, p.dtype)
    new_parts = allocator(p.device, (splits, count), torch.float32)
    at_once, block = (4, 512) if splits <= 16 else (32, 64)
    types = p.dtype, finish.bias_stride is None, finish.keep_input
    join = shared_launch(
        hwsel_matmul_join, p.device, types, finish.formula(p.dtype), at_once, block, math.gcd(count, 4)
    )
    programs, numbers = layout.cdiv(count, block), (count, p.b.rows, splits, finish.bias_stride or 0)

    def run(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> tuple[torch.Tensor, ...]:
        out, pre = finish.outputs(new)
        if splits == 1:
            product(out, pre, a, b, bias)
        else:
            product(parts := new_parts(), None, a, b, None)
            join(programs, out, pre, parts, bias, numbers)
        return (out,) if pre is None else (out, pre)

    return run
