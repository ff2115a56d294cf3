"""The matmul engine: which kernel multiplies, and in how many parts of K."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hwsel_kernels.runtime import layout

from ..device import tensors
from ..driver.runtime import Runtime
from . import reduction, shader, thin, tiled
from .access import Access, Form
from .folds import Team
from .pointwise import Formula
from .shader import THREADS
from .thin import Strip
from .tiled import Tile

# Along K, in one workgroup. Short runs keep sums accurate, and software adapters cut long loops off.
_LONGEST, _MOST_RUNS = 8192, 48
_SHORTEST = 256  # part of K that is worth a workgroup of its own
_FEW, _RUN, _MOST_UNROLLED = 8, 4, 80  # a strip's rows, its run, and its multiply-adds if it has no loop
_ENOUGH = 512  # workgroups, to fill a GPU


class _Cut(NamedTuple):
    generate: Callable[..., str]
    shape: Tile | Strip
    groups: int  # for each part
    steps: int  # in all the parts
    parts: int


def _in_tiles(access: Access, owner: Runtime, matrices: int, m: int, n: int, k: int) -> _Cut:
    large = not owner.is_software and matrices * m * n * k >= 2**27
    large &= Tile(128, 128).shared_bytes <= owner.shared_bytes
    sides = [128 if large and size >= 128 else 64 for size in (m, n)]
    divides_k = large and k % tiled.DEPTH == 0
    tile = Tile(sides[0], sides[1], 2 if min(sides) == 128 and (access.gathers or not divides_k) else 1, divides_k)
    tiles, steps = matrices * layout.cdiv(m, tile.m) * layout.cdiv(n, tile.n), layout.cdiv(k, tile.depth)
    parts = max(layout.cdiv(k, _LONGEST), min((4 if owner.is_software else _ENOUGH) // tiles, k // _SHORTEST))
    # No part may start past the end of K.
    return _Cut(tiled.generate, tile, tiles, steps, layout.cdiv(steps, layout.cdiv(steps, parts)))


def _in_strips(access: Access, b: torch.Tensor, matrices: int, m: int, n: int, k: int) -> _Cut:
    """Where B runs along K, many lanes read it together. Otherwise they only make up for few columns or a long K."""
    down = layout.cdiv(m, _FEW)
    rows = layout.power_of_two(m) if down == 1 else layout.cdiv(m, down)
    is_whole = access.fixed_k and k * rows <= _MOST_UNROLLED
    lanes, run = layout.power_of_two(k // (4 * _RUN), 1, THREADS), _RUN
    if is_whole:
        lanes, run = 1, k
    elif not access.b_along_k:
        most = min(lanes, THREADS // layout.power_of_two(n, 1, 16))
        wanted = max(_ENOUGH * THREADS // (matrices * n), layout.cdiv(k, _RUN * _MOST_RUNS))
        lanes = layout.power_of_two(wanted, 1, most)
    team, steps = Team.on(b, lanes, interleaved=not access.b_along_k), layout.cdiv(k, run * lanes)
    groups, parts = matrices * down * layout.cdiv(n, team.seats), layout.cdiv(steps, _MOST_RUNS)
    return _Cut(thin.generate, Strip(rows, team, run, is_whole), groups, steps, parts)


def matmul(
    access: Access,
    a: torch.Tensor,
    b: torch.Tensor,
    shape: Sequence[int],
    sizes: Sequence[int],
    bias: torch.Tensor | None = None,
    finish: str = "a",
    dtype: torch.dtype | None = None,
    /,
    **settings: int,
) -> torch.Tensor:
    """A new contiguous tensor of `shape`. `sizes` is (matrices, M, N, K). A `bias` or `finish` needs K to be positive.

    `finish` is an expression of `a`, the float32 sum with its bias. The result has `dtype`, or else the operands'.
    """
    if a.dtype != b.dtype or shader.letter(a.dtype) != "f" or a.is_cpu or b.is_cpu:
        raise shader.Unsupported
    dtype, (matrices, m, n, k) = dtype or a.dtype, sizes
    if 0 in sizes:
        return a.new_zeros(shape, dtype=dtype)
    is_thin = min(m, n) <= _FEW
    # The few become the rows, so that the other operand is read once. A small result over a long K, such as a depthwise
    # weight's gradient, has its longer side as the rows, which then share each k's address.
    is_small = max(m, n) <= 64 and k >= 4096 and access.a_along_k and access.b_along_k
    if is_thin and (m < n if is_small else n < m):
        access, a, b, m, n = access.transposed(), b, a, n, m
    owner = tensors.block_of(a).runtime
    cut = _in_strips(access, b, matrices, m, n, k) if is_thin else _in_tiles(access, owner, matrices, m, n, k)
    whole = cut.parts == 1
    out = tensors.empty(a.device, *((shape, dtype) if whole else ((cut.parts, *shape), torch.float32)))
    read = [a, b] if bias is None else [a, b, bias]
    settings |= {
        "matrices": matrices,
        "M": m,
        "N": n,
        "K": k,
        "parts": cut.parts,
        "steps": layout.cdiv(cut.steps, cut.parts),
        "count": math.prod(shape),
        "a_start": int(a.storage_offset()),
        "b_start": int(b.storage_offset()),
        "bias_start": int(read[-1].storage_offset()),
    }
    form = Form(access, tuple(settings), (out.dtype, *(t.dtype for t in read)), finish if whole else "a")
    shader.run(cut.generate, (form, cut.shape), [out], read, list(settings.values()), cut.groups * cut.parts)
    if whole:
        return out
    return reduction.reduce("sum", [0], dtype, Formula("a", "f", "f"), out, keepdim=False, finish=finish)
