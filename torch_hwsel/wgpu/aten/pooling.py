"""2-D max and average pooling. Each backward gathers from the windows over a pixel, so it needs no atomics."""

from collections.abc import Sequence
from typing import Any

import torch

from ..device import tensors
from ..shaders import pointwise
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported
from .dispatch import aten, kernel

Pair = Sequence[int]
_MOST_TAPS = 16384  # software adapters cut longer loops off

_NAMES = """let size = vec2(n0, n1); let pooled = vec2(n2, n3); let taps = vec2(n4, n5); let stride = vec2(n6, n7);
  let padding = vec2(n8, n9); let dilation = vec2(n10, n11); let number = i32(i);"""
# The divisor of the window that starts at `first`: n12 if set, and with n13 its padding counts.
_DIVISOR = """let last = min(first + taps, size + padding);
  let sides = select(min(last, size) - max(first, vec2(0)), last - first, n13 != 0);
  let divisor = f32(select(sides.x * sides.y, n12, n12 != 0));"""


def _each_tap(before: str, step: str, after: str) -> str:
    return f"""{_NAMES} let plane = number / (pooled.x * pooled.y) * size.x * size.y;
      let first = vec2(number / pooled.y % pooled.x, number % pooled.y) * stride - padding; {before}
      for (var tap = 0; tap < taps.x * taps.y; tap++) {{
        let spot = first + vec2(tap / taps.y, tap % taps.y) * dilation; let at = spot.x * size.y + spot.y;
        if all(spot >= vec2(0)) && all(spot < size) {{ let value = read0(plane + at); {step} }}
      }} {after}"""


def _each_window(step: str) -> str:
    return f"""{_NAMES} let plane = number / (size.x * size.y) * pooled.x * pooled.y;
      let at = number % (size.x * size.y);
      let spot = vec2(at / size.y, at % size.y) + padding; var total = 0.0;
      let low = (max(spot - (taps - 1) * dilation, vec2(0)) + stride - 1) / stride;
      let high = min(spot / stride, pooled - 1);
      for (var y = low.x; y <= high.x; y++) {{ for (var x = low.y; x <= high.y; x++) {{
        let window = plane + y * pooled.y + x; let first = vec2(y, x) * stride - padding; {step}
      }} }} return total;"""


_BEST = (
    "var best = -inf(); var place = -1;",
    "if place < 0 || less(best, value) || is_nan(value) { best = value; place = at; }",
)
_MAX = Formula(_each_tap(*_BEST, "return best;"), "", "f", "f")
_ARGMAX = Formula(_each_tap(*_BEST, "return long(place);"), "", "i", "f")
_MAX_BACKWARD = Formula(_each_window("if i32(read1(window).x) == at { total += read0(window); }"), "", "f", "fi")
_MEAN = Formula(
    _each_tap("var total = 0.0;", "total += value;", f"{_DIVISOR} return quotient(total, divisor);"), "", "f", "f"
)
_MEAN_BACKWARD = Formula(_each_window(f"{_DIVISOR} total += read0(window) / divisor;"), "", "f", "f")


def _geometry(x: torch.Tensor, taps: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil: bool) -> list[int]:
    """The settings n0 to n11."""
    pairs = [[*pair] * 2 if len(pair) == 1 else [*pair] for pair in (taps, stride or taps, padding, dilation)]
    if x.dim() not in (3, 4) or not x.is_floating_point() or 0 in x.shape[-3:] or any(len(p) != 2 for p in pairs):
        raise Unsupported
    pooled = []
    for size, width, step, pad, gap in zip(x.shape[-2:], *pairs, strict=True):
        if min(width, step, gap) < 1 or not 0 <= pad <= width // 2:
            raise Unsupported
        count = (size + 2 * pad - gap * (width - 1) - 1 + (step - 1) * ceil) // step + 1
        pooled.append(count - (ceil and (count - 1) * step >= size + pad))  # No window starts in the padding.
    if min(pooled) < 1 or pairs[0][0] * pairs[0][1] * pairs[3][0] * pairs[3][1] > _MOST_TAPS:
        raise Unsupported
    return [*x.shape[-2:], *pooled, *(n for pair in pairs for n in pair)]


def _pool(formula: Formula, x: torch.Tensor, dtype: torch.dtype, settings: list[int]) -> torch.Tensor:
    out = tensors.empty(x.device, (*x.shape[:-2], *settings[2:4]), dtype)
    return pointwise.into(out, formula, whole=[x.contiguous()], settings=settings)


@kernel(aten.max_pool2d_with_indices.default)
def max_pool(
    x: torch.Tensor, taps: Pair, stride: Pair = (), padding: Pair = (0,), dilation: Pair = (1,), ceil: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    settings = _geometry(x, taps, stride, padding, dilation, ceil)
    return _pool(_MAX, x, x.dtype, settings), _pool(_ARGMAX, x, torch.int64, settings)


@kernel(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> torch.Tensor:
    whole = [grad.contiguous(), rest[-1].contiguous()]
    return pointwise.into(torch.empty_like(x), _MAX_BACKWARD, whole=whole, settings=_geometry(x, *rest[:-1]))


def _mean_settings(
    x: torch.Tensor,
    taps: Pair,
    stride: Pair = (),
    padding: Pair = (0,),
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> list[int]:
    if divisor == 0:
        raise Unsupported
    return [*_geometry(x, taps, stride, padding, (1,), ceil), divisor or 0, count_padding]


@kernel(aten.avg_pool2d.default)
def average_pool(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return _pool(_MEAN, x, x.dtype, _mean_settings(x, *rest))


@kernel(aten.avg_pool2d_backward.default)
def average_pool_backward(grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> torch.Tensor:
    return pointwise.into(
        torch.empty_like(x), _MEAN_BACKWARD, whole=[grad.contiguous()], settings=_mean_settings(x, *rest)
    )
