"""Matrix products in which each row has the weight of its own expert.

`order` lists the rows by expert, and expert e has those from `bounds[e]` up to `bounds[e + 1]`. The kernels read and
write rows where they are, and no launch depends on how many each expert has.
"""

import torch
import triton
import triton.language as tl

from .blocks import formulas, indexing, matrices
from .runtime import layout
from .runtime.builder import Builder
from .tuning import target


@triton.jit
def hwsel_experts(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    expert_stride: tl.tensor,
    column_stride: tl.tensor,
    k_stride: tl.tensor,
    EXPERTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BE: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    """Each expert's rows start a new block. Those after the last bound have no expert, and get zeros."""
    block, n = tl.program_id(0) // tl.cdiv(COLUMNS, BN), tl.program_id(0) % tl.cdiv(COLUMNS, BN) * BN + tl.arange(0, BN)
    e = tl.arange(0, BE)
    starts, ends = tl.load(bounds + e, e <= EXPERTS, 0), tl.load(bounds + e + 1, e <= EXPERTS, 0)
    blocks = tl.cdiv(ends - starts, BM)
    after = tl.cumsum(blocks, 0)
    expert = tl.sum((after <= block).to(tl.int32))
    if expert <= EXPERTS:
        at = tl.sum(tl.where(e == expert, starts + (block - after + blocks) * BM, 0)) + tl.arange(0, BM)
        end, is_real = tl.sum(tl.where(e == expert, ends, 0)), (expert < EXPERTS).to(tl.int32)
        live = at < end
        row = tl.load(order + at, live, 0)
        columns = weight + expert.to(tl.int64) * expert_stride + n * column_stride, n < COLUMNS * is_real, k_stride
        total = matrices.product((x + row * WIDTH, at < end * is_real, 1), columns, WIDTH, PRECISION, BK)
        inside = live[:, None] & (n < COLUMNS)[None, :]
        tl.store(out + row[:, None] * COLUMNS + n[None, :], total.to(out.dtype.element_ty), inside)


@triton.jit
def hwsel_experts_weight_gradient(
    out: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    expert, down, across = indexing.tile_position(tl.program_id(0), tl.cdiv(COLUMNS, BM), tl.cdiv(WIDTH, BN))
    m, n = down * BM + tl.arange(0, BM), across * BN + tl.arange(0, BN)
    total, end = tl.zeros((BM, BN), tl.float32), tl.load(bounds + expert + 1)
    for top in range(tl.load(bounds + expert), end, BK):
        live = top + tl.arange(0, BK) < end
        row = tl.load(order + top + tl.arange(0, BK), live, 0)
        flows = tl.load(grad + row[None, :] * COLUMNS + m[:, None], live[None, :] & (m < COLUMNS)[:, None], 0.0)
        inputs = tl.load(x + row[:, None] * WIDTH + n[None, :], live[:, None] & (n < WIDTH)[None, :], 0.0)
        total = formulas.multiply(flows, inputs, total, PRECISION)
    at = out + (expert.to(tl.int64) * COLUMNS + m[:, None]) * WIDTH + n[None, :]
    tl.store(at, total.to(out.dtype.element_ty), (m < COLUMNS)[:, None] & (n < WIDTH)[None, :])


def plan(
    builder: Builder, x: torch.Tensor, weight: torch.Tensor, order: torch.Tensor, bounds: torch.Tensor
) -> torch.Tensor:
    """`x` is [rows, width], and `weight` is [experts, columns, width]. `bounds` ends with the number of rows."""
    (experts, columns, width), chip = weight.shape, target.of(builder.device)
    tile, out = matrices.tile_for(x.itemsize, chip.shared_memory), builder.empty((len(x), columns), x.dtype)
    programs = (len(x) // tile.m + experts + 1) * layout.cdiv(columns, tile.n)
    sizes = experts, columns, width, chip.full_precision(x.dtype), layout.power_of_two(experts + 1)
    args, constants = (out, builder.contiguous(x), weight, order, bounds), (*weight.stride(), *sizes, *tile[:3])
    builder.launch(hwsel_experts, programs, *args, constants=constants, warps=tile.warps, stages=tile.stages)
    return out


def plan_weight_gradient(
    builder: Builder, grad: torch.Tensor, x: torch.Tensor, order: torch.Tensor, bounds: torch.Tensor
) -> torch.Tensor:
    (experts, columns, width), chip = (len(bounds) - 2, grad.shape[1], x.shape[1]), target.of(builder.device)
    tile, out = matrices.tile_for(x.itemsize, chip.shared_memory), builder.empty((experts, columns, width), x.dtype)
    programs = experts * layout.cdiv(columns, tile.m) * layout.cdiv(width, tile.n)
    args = out, builder.contiguous(grad), builder.contiguous(x), order, bounds
    settings = {"warps": tile.warps, "stages": tile.stages}
    constants = columns, width, chip.full_precision(x.dtype), *tile[:3]
    builder.launch(hwsel_experts_weight_gradient, programs, *args, constants=constants, **settings)
    return out
