"""Gathers and scatters. Each first turns its indices into offsets, and one kernel then moves the data.

An index out of range touches no memory. It raises an IndexError, by way of `faults`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ..._torch_private import privateuse
from ..device import tensors
from ..driver import faults
from ..shaders import pointwise, shader
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported
from .dispatch import KERNELS, aten, check_writable, kernel
from .reductions import terms, wrapped
from .scans import scan

# Offset `a`, moved by index `b` along a dimension of size `c` and stride `d`. `e` is the lowest index allowed.
_STEP = Formula(
    f"""if negative(a) || long_less(b, e) || long_at_most(c, b) {{ fault({faults.INDEX}u); return long(-1); }}
    return Long(a.x + (b.x + select(0u, c.x, negative(b))) * d.x, 0u);""",
    "iiiii",
    "i",
)
_GATHER = Formula("if negative(a) { return Long(); } return read0(i32(a.x));", "i", "r", "r")
# Sets `at` in a contiguous tensor of size n0 along a dimension, for element `i` of one that index `a` picks from it
# there. That one has size n1 there, and in both the dimension's stride is n2.
_PICK = f"""let inside = a.y == 0u && a.x < u32(n0); if !inside {{ fault({faults.INDEX}u); }}
  let at = (i32(i) / n2 / n1 * n0 + i32(a.x)) * n2 + i32(i) % n2;"""
_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_INDICES = (torch.int64, torch.int32)


def _offsets(x: torch.Tensor, indices: Sequence[torch.Tensor], from_end: bool) -> torch.Tensor:
    """Where `x[indices]` lies. There is one index for each dimension, and they broadcast together."""
    if x.is_cpu:
        raise RuntimeError("the indices of a CPU tensor must be on the CPU, not on wgpu")
    offsets: Any = 0
    for index, size, stride in sorted(zip(indices, x.shape, x.stride(), strict=True), key=lambda each: each[0].numel()):
        if index.dtype not in _INDICES:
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
    plain, width = ([dim for dim in range(x.dim()) if dim not in used], max(index.dim() for index in used.values()))
    full = {dim: index[(..., *[None] * (len(plain) - before))] for dim, index in used.items()}
    for place, dim in enumerate(plain):
        full[dim] = _counting(x, x.shape[dim], place + (width if place >= before else 0), len(plain) + width)
    return _offsets(x, [full[dim] for dim in range(x.dim())], from_end)


def _gather(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return pointwise.into(tensors.empty(x.device, offsets.shape, x.dtype), _GATHER, offsets, whole=[x])


def _apart(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    if values.dtype != x.dtype:
        raise Unsupported
    check_writable(x)
    return values.to(x.device, copy=not values.is_cpu and tensors.block_of(values) is tensors.block_of(x))


def _would_round(x: torch.Tensor, join: str) -> bool:
    return join in ("add", "mul") and x.dtype in (torch.float16, torch.bfloat16)


def _widened(x: torch.Tensor) -> torch.Tensor:
    """In float32, with the same strides, so that the same offsets serve."""
    return tensors.empty(x.device, x.shape, torch.float32, x.stride()).copy_(x)


def _depends_on_order(x: torch.Tensor, join: str) -> bool:
    """Whether the program wants the same bits each time, and the order of writes to one element could change them."""
    return privateuse.is_deterministic() and (join == "set" or x.is_floating_point())


def _one_for_each(places: torch.Tensor, values: torch.Tensor, dim: int, join: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Join, in a fixed order, the values along `dim` that go to one place. All but the last of them get place -1."""
    places, order = places.sort(stable=True)
    values = index_select(values, dim, order)
    values = values if join == "set" else scan(values, dim, values.dtype, join, places)
    formula = Formula("select(a, long(-1), i32(i) + 1 < n0 && long_equal(a, read0(i32(i) + 1)))", "i", "i", "i")
    return pointwise.into(torch.empty_like(places), formula, places, whole=[places], settings=[len(places)]), values


def _scatter(x: torch.Tensor, offsets: torch.Tensor, values: torch.Tensor, join: str) -> torch.Tensor:
    values = _apart(x, values)
    if _would_round(x, join):
        return x.copy_(_scatter(_widened(x), offsets, values.float(), join))
    values = values[(0,) * max(values.dim() - offsets.dim(), 0)] if values.numel() <= offsets.numel() else values
    kind = "r" if join == "set" else shader.letter(x.dtype)
    if _depends_on_order(x, join):
        offsets, values = _one_for_each(offsets.flatten(), values.expand(offsets.shape).flatten(), 0, join)
    formula = Formula("if !negative(a) { write(i32(a.x), b); }", f"i{kind}", kind, scatters=join)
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
    return _scatter(x, _advanced(x, indices), values, "add" if adds else "set")


def _picking(x: torch.Tensor, dim: int, index: torch.Tensor) -> tuple[list[int], torch.Tensor, list[int]]:
    """The shape that `index` picks from `x`, `index` lined up with it, and `_PICK`'s settings."""
    if index.dim() > 1 or index.dtype not in _INDICES or x.is_cpu or not (x.dim() or index.numel() == 1):
        raise Unsupported
    dims = wrapped(x, dim)
    shape = [index.numel() if d in dims else n for d, n in enumerate(x.shape)]
    lined_up = index.to(x.device).reshape([n if d in dims else 1 for d, n in enumerate(shape)])
    return shape, lined_up, [terms(x, dims), index.numel(), terms(x, range(sum(dims) + 1, x.dim()))]


@kernel(aten.index_select.default)
def index_select(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    shape, lined_up, settings = _picking(x, dim, index)
    if not x.is_contiguous():
        return _gather(x, _offsets_picked(x, dim, index))
    formula = Formula(f"{_PICK} if inside {{ return read0(at); }} return Long();", "i", "r", "r")
    return pointwise.into(tensors.empty(x.device, shape, x.dtype), formula, lined_up, whole=[x], settings=settings)


def _offsets_picked(x: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    return _advanced(torch.atleast_1d(x), [*[None] * sum(wrapped(x, dim)), index.reshape(-1)], from_end=False)


def _index_into(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, join: str) -> torch.Tensor:
    shape, lined_up, settings = _picking(x, dim, index)
    if source.shape != tuple(shape) and not (source.numel() == index.numel() == 1 >= max(x.dim(), source.dim())):
        raise Unsupported
    if not x.is_contiguous() or _would_round(x, join):
        return _scatter(x, _offsets_picked(x, dim, index), source, join)
    kind = "r" if join == "set" else shader.letter(x.dtype)
    code, values = f"{_PICK} if inside {{ write(at, b); }}", _apart(x, source).reshape(shape)
    if _depends_on_order(x, join) and x.dim():
        places = pointwise.new(torch.int32, _STEP, 0, lined_up.flatten(), x.shape[dim], 1, 0)
        places, values = _one_for_each(places, values, dim, join)
        code, lined_up = f"if negative(a) {{ return; }} {code}", places.view(lined_up.shape)
    formula = Formula(code, f"i{kind}", kind, scatters=join)
    return pointwise.into(x, formula, lined_up, values, settings=settings, over=shape)


def index_add_(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, *, alpha: Any = 1) -> torch.Tensor:
    if alpha != 1 and _would_round(x, "add") and source.dtype == x.dtype:
        return x.copy_(index_add_(x.float(), dim, index, source.float(), alpha=alpha))
    return _index_into(x, dim, index, source if alpha == 1 else source * source.new_full((), alpha), "add")


def index_copy_(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return _index_into(x, dim, index, source, "set")


def index_fill_(x: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    """Unlike its kin, it counts a negative index from the end."""
    if isinstance(value, torch.Tensor) and value.dim():
        raise Unsupported
    shape, _, (size, _, _) = _picking(x, dim, index if x.dim() else index.new_zeros(()))
    source = x.new_empty(()).fill_(value).expand(shape)
    index = torch.where(index < 0, index + size, index)
    _index_into(torch.atleast_1d(x), dim, index, source if x.dim() else source.expand(index.numel()), "set")
    return x


def _reduce_into(x: torch.Tensor, source: torch.Tensor, how: str, include_self: bool, put: Any) -> torch.Tensor:
    """`put(target, values, join)` scatters values that are shaped like `source`."""
    if how not in _REDUCTIONS:
        raise Unsupported
    if how == "mean" and _would_round(x, "add") and source.dtype == x.dtype:
        return x.copy_(_reduce_into(x.float(), source.float(), how, include_self, put))
    join, result = _REDUCTIONS[how], x.clone()
    if not include_self:  # An extreme may as well start from any one of its values.
        put(result, source if join in ("max", "min") else torch.full_like(source, join == "mul"), "set")
    put(result, source, join)
    if how == "mean":
        counts = put(
            torch.full_like(x, include_self, dtype=torch.int32), torch.ones_like(source, dtype=torch.int32), "add"
        )
        result = result.div(counts.clamp_(min=1), rounding_mode=None if x.is_floating_point() else "floor")
    return x.copy_(result)


def index_reduce_(
    x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, how: str, *, include_self: bool = True
) -> torch.Tensor:
    if how == "sum":
        raise Unsupported
    return _reduce_into(x, source, how, include_self, lambda target, *rest: _index_into(target, dim, index, *rest))


@kernel(aten.gather.default)
def gather(x: torch.Tensor, dim: int, index: torch.Tensor, *, sparse_grad: bool = False) -> torch.Tensor:
    return _gather(x, _along(x, dim, index)).view(index.shape) if index.numel() else x.new_empty(index.shape)


def _scatter_along(x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, join: str) -> torch.Tensor:
    if not index.numel():
        wrapped(x, dim)
        return x
    offsets = _along(x, dim, index)
    if not isinstance(source, torch.Tensor):
        return _scatter(x, offsets, x.new_full((), source), join)
    source = torch.atleast_1d(source)
    if source.dim() != offsets.dim() or any(n > m for n, m in zip(offsets.shape, source.shape, strict=True)):
        raise Unsupported
    return _scatter(x, offsets, source[tuple(map(slice, offsets.shape))], join)


def scatter_(x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, *, reduce: str | None = None) -> torch.Tensor:
    if reduce not in (None, "add", "multiply"):
        raise Unsupported
    return _scatter_along(x, dim, index, source, (reduce or "set")[:3])


def scatter_reduce_(
    x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, how: str, *, include_self: bool = True
) -> torch.Tensor:
    return _reduce_into(x, source, how, include_self, lambda target, *rest: _scatter_along(target, dim, index, *rest))


def put_(x: torch.Tensor, index: torch.Tensor, source: torch.Tensor, adds: bool = False) -> torch.Tensor:
    if index.numel() != source.numel() or index.dtype != torch.int64:
        raise Unsupported
    flat = index_put_(x.flatten().clone(), [index.flatten()], source.flatten(), adds)
    return x.copy_(flat.view(x.shape))


def masked_scatter_(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise Unsupported
    source, mask = _apart(x, source).contiguous(), mask.expand(x.shape)
    code = f"if !b {{ return a; }} if i32(c.x) > n0 {{ fault({faults.COUNT}u); return a; }} return read0(i32(c.x) - 1);"
    ranks = mask.flatten().cumsum(0).view(x.shape)
    return pointwise.into(x, Formula(code, "rbi", "r", "r"), x, mask, ranks, whole=[source], settings=[source.numel()])


def _on_a_copy(in_place: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return in_place(x.clone(), *args, **kwargs)


for _name, _overloads, _in_place in (
    ("scatter", "src value reduce value_reduce", scatter_),
    ("scatter_add", "default", lambda *args: scatter_(*args, reduce="add")),
    ("scatter_reduce", "two", scatter_reduce_),
    ("index_add", "default", index_add_),
    ("index_copy", "default", index_copy_),
    ("index_fill", "int_Scalar int_Tensor", index_fill_),
    ("index_reduce", "default", index_reduce_),
):
    for _overload in _overloads.split():
        KERNELS[getattr(getattr(aten, f"{_name}_"), _overload)] = _in_place
        KERNELS[getattr(getattr(aten, _name), _overload)] = functools.partial(_on_a_copy, _in_place)
KERNELS[aten.put_.default], KERNELS[aten.masked_scatter_.default] = put_, masked_scatter_


@kernel(aten.nonzero.default)
def nonzero(x: torch.Tensor) -> torch.Tensor:
    marks = x.to(torch.bool).flatten()
    ranks = marks.cumsum(0)
    out = x.new_empty((int(ranks[-1]) if x.numel() else 0, x.dim()), dtype=torch.int64)
    formula = Formula("if b { write((i32(a.x) - 1) * n0, long(i32(i) / n1 % n2)); }", "ib", "i", scatters="once")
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


@kernel(aten.roll.default)
def roll(x: torch.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> torch.Tensor:
    if not dims and len(shifts) == 1:
        return roll(x.flatten(), shifts, [0]).view(x.shape)
    if len(shifts) != len(dims) or not dims or not x.dim():
        raise Unsupported
    formula = Formula("let at = i32(i) / n1 % n0; return read0(i32(i) + ((at + n2) % n0 - at) * n1);", "", "r", "r")
    for shift, (dim,) in zip(shifts, [wrapped(x, dim) for dim in dims], strict=True):
        settings = (x.shape[dim], terms(x, range(dim + 1, x.dim())), -shift % max(x.shape[dim], 1))
        x = pointwise.into(
            tensors.empty(x.device, x.shape, x.dtype), formula, whole=[x.contiguous()], settings=settings
        )
    return x
