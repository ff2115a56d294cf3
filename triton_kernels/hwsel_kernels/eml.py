"""One kernel that evaluates and differentiates any forest. `torch_hwsel.eml.program` defines its instructions.

A program is one warp, which walks one tree's instructions over a block of rows at a time. Every
branch is uniform. Only the first slots live in registers; deep trees keep the rest in scratch memory.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from . import formulas, layout, target
from .launch import Launch, Plan, allocator

BLOCK = tl.constexpr(256)
_MOST_SCRATCH = 256 << 20
_EXP, _LOG, _ROOT = (tl.constexpr(role) for role in range(3))
_CONSTANT, _VARIABLE, _PREVIOUS, _SLOT = (tl.constexpr(source) for source in range(4))


@triton.jit
def _term_and_slope(value: tl.tensor, role: tl.tensor, FAST: tl.constexpr) -> tl.tuple:
    term, slope = value, tl.full(value.shape, 1, value.dtype)
    if role == _EXP:
        term = formulas.guarded_exp(value)
        slope = tl.where(tl.abs(value) <= 50, term, 0.0)
    elif role == _LOG:
        floor = tl.full((), 1e-12, value.dtype)
        guarded = tl.maximum(value, floor, propagate_nan=tl.PropagateNan.ALL)
        if FAST:  # the hardware's log is good to 2^-22, and a tenth of the library's instructions
            term = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [guarded], tl.float32, True, 1)
            term *= 0.6931471805599453
        else:
            term = tl.log(guarded)
        slope = tl.where(value >= floor, -1 / guarded, 0.0)
    return term, slope


@triton.jit(do_not_specialize=["count", "variables", "blocks"])
def hwsel_eml_leaves(
    table: tl.tensor, leaves: tl.tensor, x: tl.tensor, constants: tl.tensor, roles: tl.tensor,
    rows: tl.tensor, row_stride: tl.tensor, column_stride: tl.tensor, constant_stride: tl.tensor,
    count: tl.tensor, variables: tl.tensor, blocks: tl.tensor,
) -> None:  # fmt: skip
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
    source: tl.tensor,
    index: tl.tensor,
    previous: tl.tensor,
    leaves: tl.tensor,
    terms: tl.tensor,
    pitch: tl.tensor,
) -> tl.tensor:
    value = previous
    if source == _CONSTANT:
        value = tl.load(leaves + index).broadcast_to(previous.shape)
    elif source == _VARIABLE:
        value = tl.load(terms + index * pitch)
    return value


@triton.jit
def _instruction(code: tl.tensor, at: tl.tensor) -> tl.tuple:
    return (
        tl.load(code + 4 * at),
        tl.load(code + 4 * at + 1),
        tl.load(code + 4 * at + 2),
        tl.load(code + 4 * at + 3),
    )


@triton.jit(do_not_specialize=["trees", "count", "blocks", "chunks", "slot_count", "scratch_blocks"])
def hwsel_eml_forest(
    out: tl.tensor, scratch: tl.tensor, table: tl.tensor, leaves: tl.tensor, code: tl.tensor, starts: tl.tensor,
    y: tl.tensor, grad: tl.tensor, rows: tl.tensor,
    trees: tl.tensor, count: tl.tensor, blocks: tl.tensor, chunks: tl.tensor, slot_count: tl.tensor,
    scratch_blocks: tl.tensor, FAST: tl.constexpr,
) -> None:  # fmt: skip
    """Without `grad`, `out` gets the values or, given `y`, each chunk's sum of squared errors.

    With `grad`, which is that result's, `out` gathers each chunk's gradient for each constant's term.
    """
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
                            sums + right,
                            total,
                            (flags >> 2 & 3 == _CONSTANT) & (right < count),
                            sem="relaxed",
                        )
        if y is not None and grad is None:
            tl.store(out + chunk.to(tl.int64) * trees + tree, tl.sum(errors) / rows)


def plan(
    forest: Sequence[torch.Tensor], variables: int, slots: int, longest: int, constants: torch.Tensor,
    x: torch.Tensor, differentiates: bool,
) -> Plan:  # fmt: skip
    """Returns `run(constants, x, y, grad)`, where `y` and `grad` are contiguous or None.

    `forest` is the instructions, starts and roles.
    """
    code, starts, roles = forest
    trees, count, rows, device, dtype = len(starts) - 1, len(constants), len(x), x.device, x.dtype
    chip, blocks = target.of(device), layout.cdiv(rows, BLOCK.value)
    scratch_blocks = slots + longest * differentiates
    programs = max(
        1, min(32 * chip.multiprocessors, _MOST_SCRATCH // max(scratch_blocks * BLOCK.value * x.itemsize, 1))
    )
    chunks = max(1, min(blocks, layout.cdiv(8 * programs, trees)))  # enough pieces of work to even out ragged trees
    programs = min(programs, trees * chunks)
    prepare = Launch(
        hwsel_eml_leaves, device, variables * blocks + layout.cdiv(count + 1, BLOCK.value),
        rows, *x.stride(), constants.stride(0), count, variables, blocks,
    )  # fmt: skip
    fast = dtype == torch.float32 and chip.arch.startswith("sm_")
    walk = Launch(
        hwsel_eml_forest,
        device,
        programs,
        rows,
        trees,
        count,
        blocks,
        chunks,
        slots,
        scratch_blocks,
        fast,
        warps=1,
    )
    new_table = allocator(device, (3 * variables, blocks * BLOCK.value), dtype)
    new_leaves = allocator(device, (2 * count + 1,), dtype)
    new_scratch = allocator(device, (programs, scratch_blocks, BLOCK.value), dtype)

    def run(
        constants: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None, grad: torch.Tensor | None
    ) -> torch.Tensor:
        table, leaves = new_table(), new_leaves()
        prepare(table, leaves, x, constants, roles)
        if grad is not None:
            out = x.new_zeros(chunks, count + 1)
        else:
            out = x.new_empty((trees, rows) if y is None else (chunks, trees))
        walk(out, new_scratch(), table, leaves, code, starts, y, grad)
        if grad is None:
            return out if y is None else out.sum(0)
        slopes = leaves[count + 1 :]
        return torch.where(slopes == 0, 0, out[:, :count].sum(0) * slopes)

    return run
