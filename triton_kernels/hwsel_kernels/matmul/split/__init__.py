"""float32 matrix products on float16 tensor cores, at float32's accuracy.

With each operand split by `halving`, A @ B is hi @ hi + (hi @ lo + lo @ hi) / 2048, rescaled. An
entry that the split may have got wrong is written as NaN, and a last kernel recomputes every NaN
in plain float32. That also puts true NaNs and infinities where torch does. Nothing waits on the host.
Sizes are given at the launch, so they compile nothing.

The halves take as much memory as the operands. A *lean* plan stores none, and halves each block where it is used. That
is slower, and gives the same bits.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from ...blocks.epilogue import Epilogue
from ...runtime import layout, rehearsal, target, tuning
from ...runtime.launch import allocator, describer, shared_launch
from ...runtime.target import Target
from ...runtime.tuning import Split
from ..problem import Problem, describe
from . import halving, kernels
from .halving import DEPTH, Form, Job

_SIDE = kernels.BN.value
# Up to this many columns, halving A inside the product, once for each tile, beats a pass of its own.
_NARROW = 256
# In microseconds: the launches' own time on the GPU, and our host time beyond torch's.
_LAUNCHES, _HOST = 6, 20
_RIVALS_START = 48  # values of K that take cuBLAS as long as starting and storing a tile
_RIVALS_SHARE = 0.9  # of its rate on a large cube, which is about what it reaches on other shapes


class Plan(Protocol):
    def __call__(
        self, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None,
        alpha: float = 1.0, beta: float = 1.0, out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, ...]:  # fmt: skip
        """activation(alpha * a @ b + beta * bias), and the activation's input if it is kept. `out` aliases no input."""


class Cut(NamedTuple):
    """How a product is dealt out."""

    narrow: bool  # whether A is halved inside it
    height: int  # of a tile
    tiles: int
    splits: int  # parts of K
    steps: int  # blocks in a part
    duration: float  # in microseconds, with the passes over the operands

    @classmethod
    def of(cls, p: Problem, measured: Split, multiprocessors: int) -> "Cut":
        (matrices, m, n, k), blocks = p.sizes, layout.cdiv(p.k, DEPTH.value)
        narrow = n <= _NARROW and matrices * m >= 128 * multiprocessors and Form.of(p.a, k) == (True, 4)
        height = _SIDE // 2 if narrow else measured.tile.m  # two programs a multiprocessor hide each other's halving
        tiles, scale = matrices * layout.cdiv(m, height) * layout.cdiv(n, _SIDE), height / measured.tile.m

        def duration(splits: int) -> float:
            if narrow:  # halving nearly doubles a step
                return tiles * scale * (1.8 * measured.step * blocks + measured.overhead) / multiprocessors
            waves = layout.cdiv(tiles * splits, multiprocessors)
            joining = 0 if splits == 1 else 3 + tiles * splits * height * _SIDE * 4 / measured.bandwidth
            return waves * (measured.step * layout.cdiv(blocks, splits) + measured.overhead) + joining

        most = min(blocks, 32) if tiles < 4 * multiprocessors and not narrow else 1
        product, splits = min((duration(splits), splits) for splits in range(1, most + 1))
        steps = layout.cdiv(blocks, splits)
        # Halving reads and writes an operand, and reads it once more if K is not its inner axis.
        moved = sum(matrices * x.rows * k * (8 if Form.of(x, k).along_k else 12) for x in (p.b, p.a)[: 2 - narrow])
        total = _LAUNCHES + product + moved / measured.bandwidth
        return cls(narrow, height, tiles, layout.cdiv(blocks, steps), steps, total)


def wins(chip: Target, p: Problem, rival: float | None = None) -> bool:
    """Whether the split beats a `rival` kernel of ours that takes so many microseconds, or else torch."""
    (matrices, m, n, k), measured = p.sizes, tuning.of(chip).split
    if not measured or not matrices or min(m, n, k) < 64 or k >= halving.LONGEST or matrices * (m + n) >= 2**29:
        return False
    rival = (
        rival
        or matrices * m * n * (k + _RIVALS_START) / (_RIVALS_SHARE * measured.rival) / chip.multiprocessors - _HOST
    )
    return Cut.of(p, measured, chip.multiprocessors).duration < rival


def saved_by_lean(p: Problem) -> int:
    """In bytes."""
    chip = target.of(p.device)
    measured = tuning.of(chip).split
    assert measured, "a split that was not measured never wins"
    cut = Cut.of(p, measured, chip.multiprocessors)
    operands = p.bytes_of(p.b) + (0 if cut.narrow else p.bytes_of(p.a))
    partial_tiles = max(cut.tiles * cut.splits - chip.multiprocessors, 0) if cut.splits > 1 else 0
    return operands // p.k * layout.cdiv(p.k, DEPTH.value) * DEPTH.value + partial_tiles * cut.height * _SIDE * 4


def plan(
    p: Problem, finish: Epilogue, bias_strides: Sequence[int] | None = None, out_strides: Sequence[int] | None = None,
    trial: Split | None = None, lean: bool = False,
) -> Plan:  # fmt: skip
    """Strides step over matrices, rows and columns. The result is contiguous by default. `trial` is for the tuner."""
    if not trial and rehearsal.is_due(p.device, ("split", *finish[1:])):
        first = plan(dataclasses.replace(p, device=rehearsal.META), finish, bias_strides, out_strides, lean=lean)
        _rehearse(p.device, first, finish)
    (matrices, m, n, k), chip = p.sizes, target.of(p.device)
    measured = trial or tuning.of(chip).split
    assert measured, "a split that was not measured never wins"
    narrow, height, tiles, splits, steps, _ = Cut.of(p, measured, chip.multiprocessors)
    tile, blocks = measured.tile, layout.cdiv(k, DEPTH.value)
    forms = Form.of(p.a, k), Form.of(p.b, k)
    a_job, b_job = (Job.of(x, f, k, matrices, chip.multiprocessors) for x, f in zip((p.a, p.b), forms, strict=True))
    a_job = Job(a_job.all_rows, 0, 0, 1) if narrow else a_job

    # B's rows come first, so that those with halves are the first in every case.
    all_rows, pitch = a_job.all_rows + b_job.all_rows, 2 * DEPTH.value * blocks
    halved_rows = 0 if lean else b_job.all_rows if narrow else all_rows
    # A lean plan has the partial sums of one wave of programs at a time.
    at_once = min(tiles, max(1, chip.multiprocessors // splits)) if lean and splits > 1 else tiles
    slabs, partial = tiles * height // kernels.PATCH.value, splits * at_once * height * _SIDE if splits > 1 else 0
    regions = halved_rows * pitch // 2, 2 * all_rows, slabs, a_job.ranges, b_job.ranges, partial
    notes, flags, a_ranges, b_ranges, parts, words = itertools.accumulate(layout.cdiv(n, 32) * 32 for n in regions)
    new, new_work = allocator(p.device, p.shape, p.dtype), allocator(p.device, (2 * words,), torch.float16, (1,))
    by_tma = tile.tma and not lean
    halves = describer((max(halved_rows, 1), pitch), (pitch, 1), (_SIDE, DEPTH.value), torch.float16)

    has_bias = bias_strides is not None or finish.bias_stride is not None
    out_strides, bias_strides = out_strides or (m * n, n, 1), bias_strides or (0, 0, finish.bias_stride or 0)
    run_length = 0 if out_strides[2] != 1 else 1 if any(size % 4 for size in (n, *out_strides[:2])) else 4
    shared, types = (finish.formula(p.dtype), bias_strides[1] == 0), (len(p.batch_sizes), finish.keep_input)
    tilings = [value for form in forms for value in (*form, *form.tile(k))]
    halve = shared_launch(halving.hwsel_halve, p.device, types[0], *tilings)
    options = {"warps": 4, "stages": 2} if narrow else {"warps": tile.warps, "stages": 2 if lean else tile.stages}
    inside = narrow or lean, lean  # which operands the product halves itself
    inside_forms = [
        value for form, used in zip(forms, inside, strict=True) for value in (form if used else (None, None))
    ]
    product = shared_launch(
        kernels.hwsel_split_matmul, p.device, (types, by_tma), *shared, run_length, height, narrow, m == n,
        *inside_forms, **options,
    )  # fmt: skip
    join = shared_launch(kernels.hwsel_split_join, p.device, types[1], *shared, run_length, height, warps=8)
    repair = shared_launch(kernels.hwsel_split_repair, p.device, types, *shared, *forms[0], *forms[1], stages=2)

    operands = a_job.own(p.a, b_job.all_rows, a_ranges), b_job.own(p.b, 0, b_ranges)
    ends = p.batch_sizes, p.a.batch_strides, p.b.batch_strides
    a_measures, b_measures = (job.programs * (job.chunks > 1) for job in (a_job, b_job))
    measuring = (0, (k, notes, a_measures, 0), *operands, *ends) if a_measures or b_measures else None
    writing = (1, (k, notes, a_job.programs, int(not lean)), *operands, *ends)
    numbers = (
        (m, n, k, matrices, splits, steps),
        (m * any(p.a.batch_strides), n * any(p.b.batch_strides), b_job.all_rows, halved_rows - 1),
        (notes, flags, parts),
        (*out_strides, *bias_strides, n * has_bias),
    )
    for_product = (*numbers, measured.truncation, p.a.strides, p.b.strides, p.batch_sizes)
    for_repair = (*numbers, height, p.a.strides, p.b.strides, p.batch_sizes)
    measurers, writers = a_measures + b_measures, a_job.programs + b_job.programs
    repairers = min(slabs * _SIDE // kernels.PATCH.value, 8 * chip.multiprocessors)
    keeps_input = finish.keep_input

    def run(
        a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None,
        alpha: float = 1.0, beta: float = 1.0, out: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, ...]:  # fmt: skip
        out, pre = new() if out is None else out, new() if keeps_input else None
        work = new_work()  # last, so that it takes no gap in memory that a result needs
        if measuring:
            halve(measurers, work, a, b, *measuring)
        halve(writers, work, a, b, *writing)
        result = (out, pre, out if bias is None else bias, alpha, beta, work)
        sources = halves(work) if by_tma else None, a if inside[0] else None, b if inside[1] else None
        for first in range(0, tiles, at_once):
            count = min(at_once, tiles - first)
            product(count * splits, *result, *sources, *for_product, first)
            if splits > 1:
                join(count * height // kernels.PATCH.value, *result, *numbers, measured.truncation, first)
        repair(repairers, *result, a, b, *for_repair)
        return (out,) if pre is None else (out, pre)

    return run


def _rehearse(device: torch.device, first: Plan, finish: Epilogue) -> None:
    """Compile for the first product, and then for the forward and backward of any linear layer."""
    new = functools.partial(torch.empty, dtype=torch.float32, device=rehearsal.META)
    with rehearsal.on(device, "now, and wait"):
        first(new(0), new(0))
    with rehearsal.on(device, "later"):
        for x, weight in ((new(2**16, width), new(1024, width)) for width in (1024, 2048)):
            for a, b in ((x, weight.T), (x, weight.T.contiguous()), (x.T[:128], x), (x, weight[:128].T)):
                plan(describe(a, b), finish)(a, b)
        x, weight = new(2**16, 2048), new(1024, 2048)
        for a, b in ((x, weight.T), (x, weight.T.contiguous()), (x.T[:1024], x), (x.T, x)):
            for lean in (False, True):
                plan(describe(a, b), finish, lean=lean)(a, b)
