"""Matrix products, with an optional bias and activation: the choice among their kernels."""

import math

import torch

from .. import pointwise, tuning
from ..blocks import formulas
from ..blocks.epilogue import Epilogue, Results
from ..runtime import layout
from ..runtime.builder import Builder
from ..tuning import target
from ..tuning.tiles import Tile
from . import misaligned, portable, split, tma
from .problem import Problem, Tensors, describe, result_shape

__all__ = ["Tensors", "describe", "kind_of", "plan", "result_shape"]

# An operand is worth a transposed copy from this many elements, if each is used this many times.
_WORTH_TRANSPOSING, _USES = 2**14, {"ieee": 8, "tf32": 512}


def kind_of(p: Problem, finish: Epilogue, precision: str) -> str:
    """As in `tiles.CANDIDATES`."""
    if p.dtype == torch.float32:
        return "matmul ieee tn" if precision == "ieee" and p.a.k_stride != 1 else f"matmul {precision}"
    if finish.activation not in ("none", "relu"):
        return "matmul half activated"
    return "matmul half nt" if p.b.k_stride == 1 else "matmul half nn"


def plan(
    builder: Builder,
    tensors: Tensors,
    finish: Epilogue,
    allow_tf32: bool,
    tile: Tile | None = None,
    saves_memory: bool = False,
) -> Results:
    """`tile` is for the tuner. With `saves_memory`, a half type needs at most a tenth more memory than in torch."""
    (a, b, bias), chip = tensors, target.of(builder.device)
    p, precision = describe(a, b), chip.precision(a.dtype, allow_tf32)
    if tile is None and p.dtype == torch.float32:
        ours = tuning.fastest(chip, kind_of(p, finish, "ieee"), p.work)
        if precision == "ieee" and split.wins(chip, p, ours and ours[0]):
            return split.plan(builder, p, tensors, finish)
        # Plain multiply-adds are twice as fast if B's rows are dense, and TF32's tensor cores if K is in both operands.
        plain, uses = precision == "ieee", _USES[precision]
        if not plain and p.b.rows >= uses:
            a = _dense_along(builder, a, -1)
        if p.a.rows >= uses:
            b = _dense_along(builder, b, -1 if plain else -2)
        if a is not tensors.a or b is not tensors.b:
            return plan(builder, Tensors(a, b, bias), finish, allow_tf32)

    kind, copies = kind_of(p, finish, precision), (False, False)
    if tile is None:
        chosen = misaligned.choose(chip, kind, p)
        tile, copies = chosen or (tuning.tile_for(chip, kind, p.work, p.dtype.itemsize, tma.suits(p)), copies)
    if saves_memory:
        # Each part of a split K has a float32 result.
        entries = math.prod(p.shape)
        most = (p.work.read + entries * p.dtype.itemsize) // 11 // (4 * entries)
        tile = tile._replace(splits=max(1, min(tile.splits, most)))
        if tile.tma and builder.offer_lean():
            # Loads by pointers need no aligned copy. The sums run in the same order, and so give the same bits.
            return portable.plan(builder, p, tensors, finish, tile._replace(stages=min(tile.stages, 3)), precision)
    if tile.tma:
        return tma.plan(builder, p, tensors, finish, tile, precision, copies)
    return portable.plan(builder, p, tensors, finish, tile, precision)


def _dense_along(builder: Builder, x: torch.Tensor, inner: int) -> torch.Tensor:
    """A copy of `x` that is dense along `inner`, or `x` itself if a copy would not pay."""
    if x.dim() < 2 or x.stride(inner) == 1 or 0 in x.stride():
        return x
    if min(x.shape[-2:]) < 16 or x.numel() < _WORTH_TRANSPOSING:
        return x
    strides = layout.dense_strides(x.shape, [inner, -3 - inner, *reversed(range(x.dim() - 2))])
    return pointwise.plan(builder, formulas.identity, x, result_strides=strides)
