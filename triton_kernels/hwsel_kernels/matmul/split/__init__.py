"""float32 matrix products on float16 tensor cores, at float32's accuracy.

With each operand split into a high and a low float16 part, A @ B is hi @ hi + (hi @ lo + lo @ hi) / 2048, rescaled. An
entry that the split may have got wrong is written as NaN, and a last kernel recomputes every NaN
in plain float32. That also puts true NaNs and infinities where torch does. Nothing waits on the host.
Sizes are given at the launch, so they compile nothing.

The split copies take as much memory as the operands. A *lean* plan stores none, and splits each block where it is used.
That is slower, and gives the same bits.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from ... import tuning
from ...blocks.epilogue import Epilogue, Results
from ...runtime import compiler, layout
from ...runtime.builder import Builder, as_float, build
from ...tuning import Split, target
from ...tuning.target import Target
from ..problem import Problem, Tensors, describe
from . import kernels, operands
from .operands import DEPTH, Form, Job

_SIDE = kernels.BN.value
# Up to this many columns, splitting A inside the matmul, once for each tile, beats a pass of its own.
_NARROW = 256
# In microseconds: the launches' own time on the GPU, and our host time beyond torch's.
_LAUNCHES, _HOST = 6, 20
_RIVALS_START = 48  # values of K that take cuBLAS as long as starting and storing a tile
_RIVALS_SHARE = 0.9  # of its rate on a large cube, which is about what it reaches on other shapes


class Addmm(NamedTuple):
    """What `torch.addmm` has beyond a linear layer: out = alpha * a @ b + beta * bias, with a bias of any shape."""

    alpha: Any = 1.0
    beta: Any = 1.0
    out: torch.Tensor | None = None  # It aliases no input.


class Cut(NamedTuple):
    """How a matmul is dealt out."""

    narrow: bool  # whether A is split inside it
    height: int  # of a tile
    tiles: int
    splits: int  # parts of K
    steps: int  # blocks in a part
    duration: float  # in microseconds, with the passes over the operands

    @classmethod
    def of(cls, p: Problem, measured: Split, multiprocessors: int) -> "Cut":
        (matrices, m, n, k), blocks = p.sizes, layout.cdiv(p.k, DEPTH.value)
        narrow = n <= _NARROW and matrices * m >= 128 * multiprocessors and Form.of(p.a, k) == (True, 4)
        height = _SIDE // 2 if narrow else measured.tile.m  # Two programs a multiprocessor hide each other's splitting.
        tiles, scale = matrices * layout.cdiv(m, height) * layout.cdiv(n, _SIDE), height / measured.tile.m

        def duration(splits: int) -> float:
            if narrow:  # Splitting nearly doubles a step.
                return tiles * scale * (1.8 * measured.step * blocks + measured.overhead) / multiprocessors
            waves = layout.cdiv(tiles * splits, multiprocessors)
            joining = 0 if splits == 1 else 3 + tiles * splits * height * _SIDE * 4 / measured.bandwidth
            return waves * (measured.step * layout.cdiv(blocks, splits) + measured.overhead) + joining

        most = min(blocks, 32) if tiles < 4 * multiprocessors and not narrow else 1
        matmul, splits = min((duration(splits), splits) for splits in range(1, most + 1))
        steps = layout.cdiv(blocks, splits)
        passes = [p.b] if narrow else [p.b, p.a]
        # Splitting reads and writes an operand, and reads it once more if K is not its inner axis.
        moved = sum(matrices * x.rows * k * (8 if Form.of(x, k).along_k else 12) for x in passes)
        total = _LAUNCHES + matmul + moved / measured.bandwidth
        return cls(narrow, height, tiles, layout.cdiv(blocks, steps), steps, total)


def wins(chip: Target, p: Problem, rival: float | None = None) -> bool:
    """Whether the split beats a `rival` kernel of ours that takes so many microseconds, or else torch."""
    (matrices, m, n, k), measured = p.sizes, tuning.of(chip).split
    if not measured or not matrices or min(m, n, k) < 64 or k >= operands.LONGEST or matrices * (m + n) >= 2**29:
        return False
    rival = (
        rival
        or matrices * m * n * (k + _RIVALS_START) / (_RIVALS_SHARE * measured.rival) / chip.multiprocessors - _HOST
    )
    return Cut.of(p, measured, chip.multiprocessors).duration < rival


def plan(
    builder: Builder,
    p: Problem,
    tensors: Tensors,
    finish: Epilogue,
    addmm: Addmm | None = None,
    trial: Split | None = None,
    lean: bool = False,
) -> Results:
    """`trial` is for the tuner."""
    (a, b, bias), (matrices, m, n, k), chip = tensors, p.sizes, target.of(builder.device)
    measured = trial or tuning.of(chip).split
    assert measured, "a split that was not measured never wins"
    if not trial:
        builder.when_compiling = functools.partial(
            _precompile_linear, builder.device, finish._replace(bias_stride=None)
        )
    narrow, height, tiles, splits, steps, _ = Cut.of(p, measured, chip.multiprocessors)
    a_form, b_form = Form.of(p.a, k), Form.of(p.b, k)
    a_job = Job.of(p.a, a_form, k, matrices, chip.multiprocessors)
    b_job = Job.of(p.b, b_form, k, matrices, chip.multiprocessors)
    if narrow:
        a_job = Job(a_job.all_rows, 0, 0, 1)

    # The workspace. B's rows come first, so that the rows that are stored split are the first in every case.
    all_rows, pitch = a_job.all_rows + b_job.all_rows, 2 * DEPTH.value * layout.cdiv(k, DEPTH.value)
    stored_rows = 0 if lean else b_job.all_rows if narrow else all_rows
    # A lean plan has the partial sums of one wave of programs at a time.
    at_once = min(tiles, max(1, chip.multiprocessors // splits)) if lean and splits > 1 else tiles
    slabs, partial = tiles * height // kernels.PATCH.value, splits * at_once * height * _SIDE if splits > 1 else 0
    regions = stored_rows * pitch // 2, 2 * all_rows, slabs, a_job.ranges, b_job.ranges, partial
    notes, flags, a_ranges, b_ranges, parts, words = itertools.accumulate(layout.cdiv(n, 32) * 32 for n in regions)

    alpha, beta, given = addmm or Addmm()
    out, pre = finish.allocate(builder, p.shape, p.dtype) if given is None else (given, None)
    work = builder.empty((2 * words,), torch.float16)  # It comes last, so that it takes no gap that a result needs.

    # First, measure the rows and split them. Long rows are measured in chunks, by a launch of their own.
    jobs = a_job.own(p.a, b_job.all_rows, a_ranges), b_job.own(p.b, 0, b_ranges)
    shared = *jobs, p.batch_sizes, p.a.batch_strides, p.b.batch_strides
    forms = *a_form, *a_form.tile(k), *b_form, *b_form.tile(k)
    a_measures, b_measures = (job.programs if job.chunks > 1 else 0 for job in (a_job, b_job))
    measuring, writing = (0, (k, notes, a_measures, 0)), (1, (k, notes, a_job.programs, int(not lean)))
    for programs, step in ((a_measures + b_measures, measuring), (a_job.programs + b_job.programs, writing)):
        builder.launch(operands.hwsel_split_operands, programs, work, a, b, *step, *shared, constants=forms)

    # Strides step over matrices, rows and columns.
    out_strides = (m * n, n, 1) if given is None else (0, *given.stride())[-3:]
    bias_strides: tuple[int, ...] = (0, 0, finish.bias_stride or 0)
    if addmm and bias is not None:
        bias_strides = (0, *bias.expand(p.shape).stride())[-3:]
    run = 0 if out_strides[2] != 1 else 1 if any(size % 4 for size in (n, *out_strides[:2])) else 4
    epilogue = finish.formula(p.dtype), bias_strides[1] == 0
    result = out, pre, out if bias is None else bias, as_float(alpha), as_float(beta), work
    numbers = (
        (m, n, k, matrices, splits, steps),
        (m if any(p.a.batch_strides) else 0, n if any(p.b.batch_strides) else 0, b_job.all_rows, stored_rows - 1),
        (notes, flags, parts),
        (*out_strides, *bias_strides, 0 if bias is None else n),
    )
    strides = p.a.strides, p.b.strides, p.batch_sizes

    # Then multiply. An operand that is not stored split is passed as it is, with its form.
    tile, stored = measured.tile, None
    if tile.tma and not lean:
        stored = builder.descriptor(work, (max(stored_rows, 1), pitch), (pitch, 1), (_SIDE, DEPTH.value))
    whole_a, whole_a_form = (a, a_form) if narrow or lean else (None, (None, None))
    whole_b, whole_b_form = (b, b_form) if lean else (None, (None, None))
    warps, stages = (4, 2) if narrow else (tile.warps, 2 if lean else tile.stages)
    constants = *epilogue, run, height, narrow, m == n, *whole_a_form, *whole_b_form
    args: tuple[Any, ...]
    for first in range(0, tiles, at_once):
        count = min(at_once, tiles - first)
        args = *result, stored, whole_a, whole_b, *numbers, measured.truncation, *strides, first
        builder.launch(
            kernels.hwsel_split_matmul, count * splits, *args, constants=constants, warps=warps, stages=stages
        )
        if splits > 1:
            programs, args = count * height // kernels.PATCH.value, (*result, *numbers, measured.truncation, first)
            builder.launch(kernels.hwsel_split_join, programs, *args, constants=(*epilogue, run, height), warps=8)

    # Last, recompute the entries that were left as NaN.
    programs = min(slabs * _SIDE // kernels.PATCH.value, 8 * chip.multiprocessors)
    args = *result, a, b, *numbers, height, *strides
    builder.launch(kernels.hwsel_split_repair, programs, *args, constants=(*epilogue, *a_form, *b_form), stages=2)
    return out, pre


@functools.cache
def _precompile_linear(device: torch.device, finish: Epilogue) -> None:
    """Start on the kernels of any linear layer's forward and backward, so that a later layer does not stall.

    Only a launch that must compile gets here, so a graph whose kernels were compiled ahead does not.
    """
    measured = tuning.of(target.of(device)).split

    def matmul(builder: Builder, a: torch.Tensor, b: torch.Tensor, has_lean: bool) -> Results:
        lean = has_lean and builder.offer_lean()
        return plan(builder, describe(a, b), Tensors(a, b), finish, trial=measured, lean=lean)

    def start(a: torch.Tensor, b: torch.Tensor, has_lean: bool = False) -> None:
        compiler.precompile(build(matmul, a, b, has_lean, device=device), later=True)

    new = functools.partial(torch.empty, dtype=torch.float32, device="meta")
    for width in (1024, 2048):  # The likeliest come first: a layer's three products, and then a square weight's.
        x, weight = new(2**16, width), new(1024, width)
        for a, b in ((x, weight.T), (x, new(width, 1024)), (x.T[:128], x), (x.T, x)):
            start(a, b)
    start(x, weight[:128].T)
    for a, b in ((x, weight.T), (x, new(2048, 1024)), (x.T[:1024], x), (x.T, x)):
        start(a, b, has_lean=True)
