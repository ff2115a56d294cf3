"""Gathers and scatters. Each first turns its indices into offsets, and one kernel then moves the data.

An index out of range touches no memory. It raises an IndexError at the next read from the device.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .. import tensors
from ..dispatch import KERNELS, aten, kernel
from ..shaders import pointwise, shader
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported
from .memory import check_writable
from .reductions import wrapped

# Offset `a`, moved by index `b` along a dimension of size `c` and stride `d`. `e` is the lowest index allowed.
_STEP = Formula(
    """if negative(a) || long_less(b, e) || long_at_most(c, b) { fault(); return long(-1); }
    return Long(a.x + (b.x + select(0u, c.x, negative(b))) * d.x, 0u);""",
    "iiiii", "i",
)  # fmt: skip
_GATHER = Formula("if negative(a) { return Long(); } return read0(i32(a.x));", "i", "r", "r")


def _offsets(x: torch.Tensor, indices: Sequence[torch.Tensor], from_end: bool) -> torch.Tensor:
    """Where `x[indices]` lies. There is one index for each dimension, and they broadcast together."""
    offsets: Any = 0
    for index, size, stride in sorted(zip(indices, x.shape, x.stride(), strict=True), key=lambda each: each[0].numel()):
        if index.dtype not in (torch.int64, torch.int32):
            raise Unsupported
        offsets = pointwise.new(torch.int32, _STEP, offsets, index.to(x.device), size, stride, -size * from_end)
    return offsets


def _counting(x: torch.Tensor, size: int, dim: int, rank: int) -> torch.Tensor:
    return torch.arange(size, dtype=torch.int32, device=x.device).view(size, *[1] * (rank - dim - 1))


def _along(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    """The offsets of `gather` and `scatter`."""
    (dim,), x, index = wrapped(x, dim) or [0], torch.atleast_1d(x), torch.atleast_1d(index)
    if index.dim() != x.dim() or any(n > x.shape[d] for d, n in enumerate(index.shape) if d != dim):
        raise Unsupported
    indices = [index if d == dim else _counting(x, n, d, x.dim()) for d, n in enumerate(index.shape)]
    return _offsets(x, indices, from_end=False)


def _advanced(x: torch.Tensor, indices: Sequence[torch.Tensor | None], from_end: bool = True) -> torch.Tensor:
    """The offsets of `x[indices]`, by NumPy's rules."""
    if x.is_cpu:
        raise RuntimeError("the indices of a CPU tensor must be on the CPU, not on wgpu")
    given: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            if index.shape != x.shape[len(given) : len(given) + index.dim()]:
                raise Unsupported
            given += index.nonzero().unbind(1)
        else:
            given.append(index)
    used = {dim: index for dim, index in enumerate(given) if index is not None}
    if len(given) > x.dim() or not used:
        raise Unsupported
    # The indices' dimensions stand where the indices do if those are adjacent, and otherwise first.
    before = min(used) if max(used) - min(used) + 1 == len(used) else 0
    plain, width = (
        [dim for dim in range(x.dim()) if dim not in used],
        max(index.dim() for index in used.values()),
    )
    full = {dim: index[(..., *[None] * (len(plain) - before))] for dim, index in used.items()}
    for place, dim in enumerate(plain):
        full[dim] = _counting(x, x.shape[dim], place + width * (place >= before), len(plain) + width)
    return _offsets(x, [full[dim] for dim in range(x.dim())], from_end)


def _gather(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return pointwise.into(tensors.empty(x.device, offsets.shape, x.dtype), _GATHER, offsets, whole=[x])


def _scatter(x: torch.Tensor, offsets: torch.Tensor, values: torch.Tensor, adds: bool) -> torch.Tensor:
    if values.dtype != x.dtype:
        raise Unsupported
    check_writable(x)
    values = values.to(x.device, copy=not values.is_cpu and tensors.block_of(values) is tensors.block_of(x))
    values = values[(0,) * max(values.dim() - offsets.dim(), 0)] if values.numel() <= offsets.numel() else values
    kind = shader.letter(x.dtype) if adds else "r"
    formula = Formula("if !negative(a) { write(i32(a.x), b); }", f"i{kind}", kind, scatters="add" if adds else "set")
    pointwise.into(x, formula, offsets, values.expand(offsets.shape), over=offsets.shape)
    return x


@kernel(aten.index.Tensor)
def index(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor:
    return _gather(x, _advanced(x, indices))


@kernel(aten._index_put_impl_.default)
def index_put_(
    x: torch.Tensor,
    indices: Sequence[torch.Tensor | None],
    values: torch.Tensor,
    adds: bool = False,
    unsafe: bool = False,
) -> torch.Tensor:
    return _scatter(x, _advanced(x, indices), values, adds)


@kernel(aten.index_select.default)
def index_select(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    if index.dim() > 1 or not x.dim() or index.dtype not in (torch.int64, torch.int32):
        raise Unsupported
    return _gather(x, _advanced(x, [*[None] * wrapped(x, dim)[0], index.reshape(-1)], from_end=False))


@kernel(aten.gather.default)
def gather(x: torch.Tensor, dim: int, index: torch.Tensor, *, sparse_grad: bool = False) -> torch.Tensor:
    return _gather(x, _along(x, dim, index)).view(index.shape) if index.numel() else x.new_empty(index.shape)


def _scatter_along(x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, adds: bool) -> torch.Tensor:
    if not index.numel():
        return x
    offsets = _along(x, dim, index)
    if not isinstance(source, torch.Tensor):
        return _scatter(x, offsets, x.new_full((), source), adds)
    source = torch.atleast_1d(source)
    if source.dim() != offsets.dim() or any(n > m for n, m in zip(offsets.shape, source.shape, strict=True)):
        raise Unsupported
    return _scatter(x, offsets, source[tuple(map(slice, offsets.shape))], adds)


for _op, _in_place, _adds in (
    (aten.scatter.src, aten.scatter_.src, False),
    (aten.scatter.value, aten.scatter_.value, False),
    (aten.scatter_add.default, aten.scatter_add_.default, True),
):
    KERNELS[_in_place] = lambda *args, adds=_adds: _scatter_along(args[0], args[1], args[2], args[3], adds)
    KERNELS[_op] = lambda x, *rest, in_place=KERNELS[_in_place]: in_place(x.clone(), *rest)


@kernel(aten.nonzero.default)
def nonzero(x: torch.Tensor) -> torch.Tensor:
    marks = x.to(torch.bool).flatten()
    ranks = marks.cumsum(0)
    out = x.new_empty((int(ranks[-1]) if x.numel() else 0, x.dim()), dtype=torch.int64)
    formula = Formula("if b { write((i32(a.x) - 1) * n0, long(i32(i) / n1 % n2)); }", "ib", "i", scatters="set")
    for dim, step in enumerate(tensors.contiguous_strides(x.shape)):
        pointwise.into(out[:, dim], formula, ranks, marks, settings=(x.dim(), step, x.shape[dim]), over=marks.shape)
    return out


@kernel(aten.masked_select.default)
def masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise Unsupported
    x, mask = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return index(x, [mask])


@kernel(aten.flip.default)
def flip(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    result = x.clone()
    for dim in wrapped(x, dims) if dims else ():
        result = index_select(result, dim, torch.arange(x.shape[dim] - 1, -1, -1, device=x.device))
    return result
