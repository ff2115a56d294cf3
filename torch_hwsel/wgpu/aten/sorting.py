"""A stable merge sort, a binary search, and the ops that are made of them."""

import math
from typing import Any

import torch

from ..device import tensors
from ..driver import faults
from ..shaders import pointwise
from ..shaders.pointwise import Formula
from ..shaders.reduction import reduce
from ..shaders.shader import Unsupported
from .dispatch import aten, kernel
from .reductions import kind_of, wrapped

Pair = tuple[torch.Tensor, torch.Tensor]
_RUN = 32  # elements that the first pass puts in order, by counting

# Each thread finds where its own element goes. `read0` gives keys, `read1` the order so far, and n0 is a row's length.
_PLACE = "let row = i32(i) / n0 * n0; let at = i32(i) - row;"
_COUNT = Formula(
    f"""{_PLACE} let first = at / {_RUN} * {_RUN}; let key = read0(i32(i)); var place = first;
    for (var other = first; other < min(first + {_RUN}, n0); other++) {{
      let its = read0(row + other); place += i32(long_less(its, key) || (other < at && long_equal(its, key)));
    }} write(row + place, long(at));""",
    "",
    "i",
    "i",
    "once",
)
_MERGE = Formula(
    f"""{_PLACE} let own = read1(i32(i)); let key = read0(row + i32(own.x));
    let run = at / n1; let first = min((run ^ 1) * n1, n0); var low = first; var high = min(first + n1, n0);
    while low < high {{
      let middle = low + (high - low) / 2; let its = read0(row + i32(read1(row + middle).x));
      if long_less(its, key) || (run % 2 == 1 && long_equal(its, key)) {{ low = middle + 1; }} else {{ high = middle; }}
    }} write(row + run / 2 * 2 * n1 + at % n1 + low - first, own);""",
    "",
    "i",
    "ii",
    "once",
)
# n0 is a sequence's length, n1 how many values look in each, and with n2 a value goes after its equals.
_SEARCH = Formula(
    """let row = i32(i) / n1 * n0; var low = 0; var high = n0;
    while low < high {
      let middle = low + (high - low) / 2; let its = read0(row + middle);
      if long_less(its, a) || (n2 != 0 && long_equal(its, a)) { low = middle + 1; } else { high = middle; }
    } return long(low);""",
    "i",
    "i",
    "i",
)


def _keys(x: torch.Tensor, descending: bool = False) -> torch.Tensor:
    """Contiguous integers in the order of `x`."""
    kind = kind_of(x.dtype)
    out = tensors.empty(x.device, x.shape, torch.int64 if x.dtype == torch.int64 else torch.int32)
    return pointwise.into(
        out, Formula(("~" if descending else "") + ("long(sorting_key(a))" if kind == "f" else "a"), kind, "i"), x
    )


def _order(x: torch.Tensor, descending: bool = False) -> torch.Tensor:
    """The indices that sort the last dimension."""
    keys, length, run = _keys(x, descending), x.shape[-1], _RUN

    def new() -> torch.Tensor:
        return tensors.empty(x.device, x.shape, torch.int32)

    order = pointwise.into(new(), _COUNT, whole=[keys], settings=[length], over=(x.numel(),))
    while run < length:
        order = pointwise.into(new(), _MERGE, whole=[keys, order], settings=[length, run], over=(x.numel(),))
        run *= 2
    return order


def _rows(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.transpose(dim, -1) if wrapped(x, dim) else x[None]


def _picked(x: torch.Tensor, dim: int, order: torch.Tensor) -> Pair:
    """The values and indices for an `order` along the last dimension of `_rows(x, dim)`."""
    order = order.transpose(dim, -1) if x.dim() else order.view(())
    indices = order.to(torch.int64, memory_format=torch.contiguous_format)
    return x.gather(dim, indices), indices


def _one(x: torch.Tensor, dim: int, order: torch.Tensor, keepdim: bool) -> Pair:
    values, indices = _picked(x, dim, order)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@kernel(aten.sort.stable)
def sort(x: torch.Tensor, *, stable: Any, dim: int = -1, descending: bool = False) -> Pair:
    return _picked(x, dim, _order(_rows(x, dim), descending))


@kernel(aten.topk.default)
def topk(x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    rows = _rows(x, dim)
    if not 0 <= k <= rows.shape[-1] or not (k or x.dim()):
        raise Unsupported
    return _picked(x, dim, _order(rows, largest)[..., :k])


@kernel(aten.kthvalue.default)
def kthvalue(x: torch.Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Pair:
    if not 0 < k <= (rows := _rows(x, dim)).shape[-1]:
        raise Unsupported
    return _one(x, dim, _order(rows)[..., k - 1 : k], keepdim)


def _median(skips_nan: bool, x: torch.Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return (
            _median(skips_nan, x.flatten(), 0)[0]
            if x.numel()
            else x.new_full((), math.nan, dtype=torch.float32).to(x.dtype)
        )
    if not (length := (rows := _rows(x, dim)).shape[-1]):
        raise Unsupported
    numbers = (rows == rows).sum(-1, keepdim=True)  # NaN sorts after them.
    middle = (numbers - 1).clamp(min=0) // 2
    place = middle if skips_nan else torch.where(numbers < length, numbers, middle)
    return _one(x, dim, _order(rows).gather(-1, place), keepdim)


kernel(aten.median.default, aten.median.dim)(lambda *args: _median(False, *args))
kernel(aten.nanmedian.default, aten.nanmedian.dim)(lambda *args: _median(True, *args))


@kernel(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def searchsorted(
    sequence: torch.Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: torch.Tensor | None = None,
) -> torch.Tensor:
    dtype = torch.result_type(sequence, values)
    if not isinstance(values, torch.Tensor):
        values = sequence.new_full((), values, dtype=dtype)
    if side not in (None, "right", *(["left"] if not right else [])) or not sequence.dim():
        raise Unsupported
    if sequence.dim() > 1 and (values.dim(), values.shape[:-1]) != (sequence.dim(), sequence.shape[:-1]):
        raise Unsupported
    if sorter is not None:
        if (sorter.shape, sorter.dtype) != (sequence.shape, torch.int64):
            raise Unsupported
        sequence = sequence.gather(-1, sorter)
    out = tensors.empty(sequence.device, values.shape, torch.int32 if out_int32 else torch.int64)
    each = values.shape[-1] if sequence.dim() > 1 else values.numel()
    keys, settings = _keys(sequence.to(dtype)), (sequence.shape[-1], each, right or side == "right")
    return pointwise.into(out, _SEARCH, _keys(values.to(sequence.device, dtype)), whole=[keys], settings=settings)


@kernel(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(values: Any, boundaries: torch.Tensor, **options: Any) -> torch.Tensor:
    if boundaries.dim() != 1:
        raise Unsupported
    return searchsorted(boundaries, values, **options)


@kernel(aten.isin.Tensor_Tensor)
def isin(x: torch.Tensor, among: torch.Tensor, *, assume_unique: bool = False, invert: bool = False) -> torch.Tensor:
    if torch.bool in (x.dtype, among.dtype):
        raise Unsupported
    if 0 < among.numel() <= _RUN:  # They may be the tokens that end a text, say.
        among = among.to(x.device).flatten()
        dtype = torch.result_type(among, x)
        kind = kind_of(dtype)
        formula = Formula(f"long(i32({('long_' if kind == 'i' else '')}equal(a, b)))", kind * 2, "i")
        found = reduce("max", [x.dim()], torch.bool, formula, x.to(dtype)[..., None], among.to(dtype), keepdim=False)
    else:
        among = among.flatten().sort().values
        found = (searchsorted(among, x) < searchsorted(among, x, right=True)) & (x == x)
    return ~found if invert else found


@kernel(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: torch.Tensor, *, output_size: int | None = None) -> torch.Tensor:
    if repeats.dim() != 1 or repeats.dtype not in (torch.int64, torch.int32):
        raise Unsupported
    if not len(repeats):
        return torch.empty_like(repeats)
    ends = repeats.cumsum(0)
    total = int(ends[-1]) if output_size is None else output_size
    pointwise.require(faults.COUNT, "!negative(a) && long_equal(b, c)", "iii", repeats, ends[-1], total)
    return searchsorted(ends, torch.arange(total, device=ends.device), right=True, out_int32=repeats.itemsize == 4)


@kernel(aten.unique_consecutive.default)
def unique_consecutive(x: torch.Tensor, inverse: bool = False, counts: bool = False, dim: Any = None) -> Any:
    if dim is not None or not x.numel():
        raise Unsupported
    flat = x.flatten()
    is_new = torch.cat([flat.new_ones(1, dtype=torch.bool), flat[1:] != flat[:-1]])
    starts = is_new.nonzero().flatten()
    return (
        flat[starts],
        (is_new.cumsum(0) - 1).view(x.shape) if inverse else starts.new_empty(0),
        starts.diff(append=starts.new_full((1,), len(flat))) if counts else starts.new_empty(0),
    )


@kernel(aten._unique2.default)
def unique(x: torch.Tensor, sorted: bool = True, inverse: bool = False, counts: bool = False) -> Any:
    ordered, order = x.flatten().sort()
    values, places, tally = unique_consecutive(ordered, inverse, counts)
    return values, torch.empty_like(places).scatter_(0, order, places).view(x.shape) if inverse else places, tally


@kernel(aten.histc.default)
def histc(x: torch.Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> torch.Tensor:
    """It takes integers too, as on CUDA."""
    if low == high and x.numel():
        low, high = x.min().item(), x.max().item()
    if low == high:
        low, high = low - 1, high + 1
    if bins < 1 or not low < high or not math.isfinite(high - low) or x.dtype == torch.bool:
        raise Unsupported
    code = """if at_most(b, a) && at_most(a, c) {
      write(min(i32(quotient((a - b) * f32(n0), c - b)), n0 - 1), long(1));
    }"""
    counts, formula = x.new_zeros(bins, dtype=torch.int64), Formula(code, "fff", "i", scatters="add")
    return pointwise.into(counts, formula, x, low, high, settings=[bins], over=x.shape).to(x.dtype)


@kernel(aten.bincount.default)
def bincount(x: torch.Tensor, weights: torch.Tensor | None = None, least: int = 0) -> torch.Tensor:
    if x.dim() != 1 or kind_of(x.dtype) != "i" or x.dtype == torch.bool or least < 0 or not len(x) or x.min() < 0:
        raise Unsupported
    if weights is not None and (weights.shape, weights.dtype) != (x.shape, torch.float32):
        raise Unsupported
    weights = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    return weights.new_zeros(max(int(x.max()) + 1, least)).scatter_add_(0, x.long(), weights)
