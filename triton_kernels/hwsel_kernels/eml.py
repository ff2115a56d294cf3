"""eml's formulas, and one kernel that evaluates and differentiates any forest.

`torch_hwsel.eml.program` defines the instructions. A program is one warp, which walks one tree's
instructions over a block of rows at a time. Every branch is uniform. Only the first slots live in
registers; deep trees keep the rest in scratch memory.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .runtime import layout
from .runtime.builder import Builder
from .tuning import target

BLOCK = tl.constexpr(256)
_PIECES = 16  # of work for each program. With 8, ragged trees take an eighth longer, and with 32, few rows do.
_MOST_SCRATCH = 256 << 20
_EXP, _LOG, _ROOT = (tl.constexpr(role) for role in range(3))
_CONSTANT, _VARIABLE, _PREVIOUS, _SLOT = (tl.constexpr(source) for source in range(4))


@triton.jit
def _guarded_exp(x: tl.tensor) -> tl.tensor:
    x = tl.minimum(tl.maximum(x, -50.0, tl.PropagateNan.ALL), 50.0, tl.PropagateNan.ALL)
    if x.dtype == tl.float64:
        result = tl.exp(x)
    else:
        # The hardware's exp loses a bit for each doubling of x, so take a power of two out first.
        # Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
        shifted = x * 1.4426950408889634 + 12582912.0
        whole = shifted - 12582912.0
        rest = (x - whole * 0.693359375) + whole * 2.1219444005e-4
        result = tl.exp(rest) * ((shifted.to(tl.int32, bitcast=True) + 127) << 23).to(tl.float32, bitcast=True)
    return result


@triton.jit
def eml(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return _guarded_exp(x) - tl.log(tl.maximum(y, 1e-12, tl.PropagateNan.ALL))


@triton.jit
def x_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) <= 50, grad * _guarded_exp(x), 0.0)


@triton.jit
def y_backward(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y >= 1e-12, -grad / y, 0.0)


@triton.jit
def _term_and_slope(value: tl.tensor, role: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    term, slope = value, tl.full(value.shape, 1, value.dtype)
    if role == _EXP:
        term = _guarded_exp(value)
        slope = tl.where(tl.abs(value) <= 50, term, 0.0)
    elif role == _LOG:
        floor = tl.full((), 1e-12, value.dtype)
        guarded = tl.maximum(value, floor, propagate_nan=tl.PropagateNan.ALL)
        if FAST:  # The hardware's log is good to 2^-22, and a tenth of the library's instructions.
            term = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [guarded], tl.float32, True, 1)
            term *= 0.6931471805599453
        else:
            term = tl.log(guarded)
        slope = tl.where(value >= floor, -1 / guarded, 0.0)
    return term, slope


@triton.jit
def hwsel_eml_leaves(
    table: tl.tensor,
    leaves: tl.tensor,
    x: tl.tensor,
    constants: tl.tensor,
    roles: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    constant_stride: tl.tensor,
    count: tl.tensor,
    variables: tl.tensor,
    blocks: tl.tensor,
    rows: tl.tensor,
) -> None:
    """Take each leaf's exp or log once. `leaves` gets the constants' terms, a zero, and their slopes."""
    number, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if number < variables * blocks:
        variable, row = number // blocks, number % blocks * BLOCK + lane
        value = tl.load(x + row * row_stride + variable * column_stride, row < rows, 1.0)
        for role in tl.static_range(3):
            tl.store(table + (3 * variable + role) * blocks * BLOCK + row, _term_and_slope(value, role, False)[0])
    else:
        i = (number - variables * blocks) * BLOCK + lane
        constant, its_role = (
            tl.load(constants + i * constant_stride, i < count, 0.0),
            tl.load(roles + i, i < count, _ROOT),
        )
        for role in tl.static_range(3):
            term, slope = _term_and_slope(constant, role, False)
            tl.store(leaves + i, term, (its_role == role) & (i <= count))
            tl.store(leaves + count + 1 + i, slope, (its_role == role) & (i < count))


@triton.jit
def _keep(value: tl.tensor, slot: tl.tensor, slots: tl.tuple, spill: tl.tensor) -> tl.tuple:
    first, second, third = slots
    if slot == 0:
        first = value
    elif slot == 1:
        second = value
    elif slot == 2:
        third = value
    else:
        tl.store(spill + slot * BLOCK, value)
        tl.debug_barrier()
    return first, second, third


@triton.jit
def _kept(slot: tl.tensor, slots: tl.tuple, spill: tl.tensor) -> tl.tensor:
    if slot == 0:
        value = slots[0]
    elif slot == 1:
        value = slots[1]
    elif slot == 2:
        value = slots[2]
    else:
        value = tl.load(spill + slot * BLOCK)
    return value


@triton.jit
def _operand(
    source: tl.tensor, index: tl.tensor, previous: tl.tensor, leaves: tl.tensor, terms: tl.tensor, pitch: tl.tensor
) -> tl.tensor:
    value = previous
    if source == _CONSTANT:
        value = tl.load(leaves + index).broadcast_to(previous.shape)
    elif source == _VARIABLE:
        value = tl.load(terms + index * pitch)
    return value


@triton.jit
def _instruction(code: tl.tensor, at: tl.tensor) -> tl.tuple:
    """Its four numbers, in two loads."""
    pairs = code.to(tl.pointer_type(tl.int64)) + 2 * at
    first, second = tl.load(pairs), tl.load(pairs + 1)
    return first.to(tl.int32), (first >> 32).to(tl.int32), second.to(tl.int32), (second >> 32).to(tl.int32)


@triton.jit
def hwsel_eml_forest(
    out: tl.tensor,
    scratch: tl.tensor,
    table: tl.tensor,
    leaves: tl.tensor,
    code: tl.tensor,
    starts: tl.tensor,
    y: tl.tensor,
    grad: tl.tensor,
    trees: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    chunks: tl.tensor,
    slot_count: tl.tensor,
    scratch_blocks: tl.tensor,
    rows: tl.tensor,
    FAST: tl.constexpr,
) -> None:
    """Without `grad`, `out` gets the values or, given `y`, each chunk's sum of squared errors.

    With `grad`, which is that result's, `out` gathers each chunk's gradient for each constant's term.
    """
    trees, count, blocks, chunks = trees.to(tl.int32), count.to(tl.int32), blocks.to(tl.int32), chunks.to(tl.int32)
    lane, pitch = tl.arange(0, BLOCK), blocks.to(tl.int64) * BLOCK
    spill = scratch + tl.program_id(0).to(tl.int64) * scratch_blocks * BLOCK + lane
    tape = spill + slot_count * BLOCK
    zeros = tl.zeros((BLOCK,), table.dtype.element_ty)
    for item in range(tl.program_id(0), trees * chunks, tl.num_programs(0)):
        tree, chunk = (trees * 0 + item) // chunks, (trees * 0 + item) % chunks
        first, end = tl.load(starts + tree), tl.load(starts + tree + 1)
        errors = zeros
        for block in range(chunk, blocks, chunks):
            row = (pitch * 0 + block) * BLOCK + lane
            value, slots = zeros, (zeros, zeros, zeros)
            for at in range(first, end):
                left, right, flags, save = _instruction(code, at)
                if flags & 3 == _SLOT:
                    value = _kept(left, slots, spill) - value
                else:
                    minuend = _operand(flags & 3, left, value, leaves, table + row, pitch)
                    value = minuend - _operand(flags >> 2 & 3, right, value, leaves, table + row, pitch)
                value, slope = _term_and_slope(value, flags >> 4, FAST)
                if grad is not None:
                    tl.store(tape + (at - first) * BLOCK, slope)
                if save >= 0:
                    slots = _keep(value, save, slots, spill)

            if y is not None:
                value -= tl.load(y + row, row < rows, 0.0)
            if grad is None:
                if y is None:
                    tl.store(out + tree.to(tl.int64) * rows + row, value, row < rows)
                else:
                    errors += tl.where(row < rows, value * value, 0.0)
            else:
                if y is None:
                    flow = tl.load(grad + tree.to(tl.int64) * rows + row, row < rows, 0.0)
                else:
                    flow = value * (tl.load(grad + tree) * 2 / rows)
                sums = out + chunk.to(tl.int64) * (count + 1)
                tl.debug_barrier()
                # The same slots carry a gradient from a node to its left child, past the right subtree.
                for back in range(first, end):
                    at = first + end - 1 - back
                    left, right, flags, save = _instruction(code, at)
                    if save >= 0:
                        flow = _kept(save, slots, spill)
                    slope = tl.load(tape + (at - first) * BLOCK)
                    flow = tl.where((slope == 0) | (row >= rows), 0.0, flow * slope)
                    if flags & 3 == _SLOT:
                        slots = _keep(flow, left, slots, spill)
                    elif (flags & 3 == _CONSTANT) | (flags >> 2 & 3 == _CONSTANT):
                        # This warp alone adds to these sums, in order, so results repeat bit for bit.
                        total = tl.sum(flow)
                        tl.atomic_add(sums + left, total, flags & 3 == _CONSTANT, sem="relaxed")
                        tl.atomic_add(
                            sums + right, total, (flags >> 2 & 3 == _CONSTANT) & (right < count), sem="relaxed"
                        )
        if y is not None and grad is None:
            tl.store(out + chunk.to(tl.int64) * trees + tree, tl.sum(errors) / rows)


@triton.jit
def _mark_if_unequal(
    flag: tl.tensor, values: tl.tensor, copy: tl.tensor, stride: tl.tensor, length: tl.tensor, at: tl.tensor
) -> None:
    differs = tl.load(values + at * stride, at < length, 0) != tl.load(copy + at, at < length, 0)
    tl.store(flag + at * 0, 1, differs)


@triton.jit
def hwsel_eml_changes(
    flag: tl.tensor,
    program: tl.tensor,
    offsets: tl.tensor,
    old_program: tl.tensor,
    old_offsets: tl.tensor,
    program_stride: tl.tensor,
    offsets_stride: tl.tensor,
    tokens: tl.tensor,
    bounds: tl.tensor,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    _mark_if_unequal(flag, program, old_program, program_stride, tokens, at)
    _mark_if_unequal(flag, offsets, old_offsets, offsets_stride, bounds, at)


def plan_changes(
    builder: Builder,
    program: torch.Tensor,
    offsets: torch.Tensor,
    old_program: torch.Tensor,
    old_offsets: torch.Tensor,
    flag: torch.Tensor,
) -> torch.Tensor:
    """Set the flag, which may be in pinned memory, if the forest differs from its contiguous copy."""
    lengths, strides = (program.shape[0], offsets.shape[0]), (program.stride(0), offsets.stride(0))
    tensors = flag, program, offsets, old_program, old_offsets
    builder.launch(hwsel_eml_changes, layout.cdiv(max(lengths), BLOCK.value), *tensors, *strides, *lengths)
    return flag


class Grid(NamedTuple):
    """How the trees and the rows are dealt out."""

    programs: int
    chunks: int  # of the rows, for each tree
    slots: int
    scratch_blocks: int  # for each program

    @classmethod
    def of(cls, x: torch.Tensor, trees: int, slots: int, tape: int) -> "Grid":
        """`tape` is the instructions whose slopes a program must keep."""
        fitting = _MOST_SCRATCH // max((slots + tape) * BLOCK.value * x.itemsize, 1)
        programs = max(1, min(32 * target.of(x.device).multiprocessors, fitting))
        # There must be enough pieces of work to even out ragged trees.
        chunks = max(1, min(layout.cdiv(len(x), BLOCK.value), layout.cdiv(_PIECES * programs, trees)))
        return cls(min(programs, trees * chunks), chunks, slots, slots + tape)


def plan(
    builder: Builder,
    out: torch.Tensor,
    code: torch.Tensor,
    starts: torch.Tensor,
    roles: torch.Tensor,
    variables: int,
    constants: torch.Tensor,
    x: torch.Tensor,
    y: torch.Tensor | None,
    grad: torch.Tensor | None,
    grid: Grid,
) -> torch.Tensor:
    """It writes `out` and returns the `leaves`, as the kernels have them. A forest's size causes no compile."""
    rows, trees, count = x.shape[0], starts.shape[0] - 1, constants.shape[0]
    blocks = layout.cdiv(rows, BLOCK.value)
    table = builder.empty((3 * variables, blocks * BLOCK.value), x.dtype)
    leaves = builder.empty((2 * count + 1,), x.dtype)
    programs = variables * blocks + layout.cdiv(count + 1, BLOCK.value)
    numbers = *x.stride(), constants.stride(0), count, variables, blocks
    builder.launch(hwsel_eml_leaves, programs, table, leaves, x, constants, roles, *numbers, constants=(rows,))

    scratch = builder.empty((grid.programs, grid.scratch_blocks, BLOCK.value), x.dtype)
    fast = x.dtype == torch.float32 and target.of(builder.device).arch.startswith("sm_")
    tensors = out, scratch, table, leaves, code, starts, y, grad
    numbers = trees, count, blocks, grid.chunks, grid.slots, grid.scratch_blocks
    builder.launch(hwsel_eml_forest, grid.programs, *tensors, *numbers, constants=(rows, fast), warps=1)
    return leaves
