"""Upsampling and adaptive average pooling, one axis at a time.

A filter gives each output a range of inputs, and a weight for each. The backward gathers by the same weights, from
every output that could reach an input, so it needs no atomics.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from hwsel_kernels.runtime import layout

from ..device import tensors
from ..shaders import pointwise
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported
from .dispatch import KERNELS, aten

_MOST_TAPS = 16384  # software adapters cut longer loops off


class _Filter(NamedTuple):
    """WGSL that sees output `o`, the inputs' number n0 and the outputs' n1, the scale `a`, and `half`."""

    taps: str  # sets `first` and `last`. A tap beyond an edge reads the edge
    weight: str  # of `tap`
    reach: int  # in inputs, or with `widens` in outputs if those are larger
    widens: bool = False


def _nearest(offset: float) -> _Filter:
    return _Filter(f"let first = min(i32((f32(o) + {offset}) * a), n0 - 1); let last = first;", "1.0", 1)


def _antialiased(reach: int, shape: str) -> _Filter:
    weight = shape.format("abs((f32(tap) - centre + 0.5) / max(a, 1.0))")
    taps = f"""let centre = a * (f32(o) + 0.5); let support = {reach}.0 * max(a, 1.0); var sum = 0.0;
      let first = max(i32(centre - support + 0.5), 0); let last = min(i32(centre + support + 0.5), n0) - 1;
      for (var tap = first; tap <= last; tap++) {{ sum += {weight}; }}"""
    return _Filter(taps, f"{weight} / select(sum, 1.0, sum == 0.0)", reach, True)


_SOURCE = "a * (f32(o) + half) - half"
_LINEAR = _Filter(
    f"let x = clamp({_SOURCE}, 0.0, f32(n0)); let first = i32(x); let last = first + 1;", "1.0 - abs(x - f32(tap))", 1
)
_CUBIC = _Filter(
    f"let x = {_SOURCE}; let first = i32(floor(x)) - 1; let last = first + 3;", "cubic(abs(x - f32(tap)), -0.75)", 2
)
_AREA = _Filter("let first = o * n0 / n1; let last = ((o + 1) * n0 - 1) / n1;", "1.0 / f32(last - first + 1)", 1, True)


@functools.cache
def _formula(way: _Filter, backward: bool) -> Formula:
    """n2 is the step between neighbours on the axis, and n3 how far an input's outputs may lie, in inputs."""
    if not backward:
        return Formula(
            f"""let half = b; let o = i32(i) / n2 % n1; let base = i32(i) / n2 / n1 * n0 * n2 + i32(i) % n2;
            {way.taps} var total = 0.0;
            for (var tap = first; tap <= last; tap++) {{
              total += ({way.weight}) * read0(base + clamp(tap, 0, n0 - 1) * n2);
            }} return total;""",
            "ff",
            "f",
            "f",
        )
    return Formula(
        f"""let half = b; let at = i32(i) / n2 % n0; let base = i32(i) / n2 / n0 * n1 * n2 + i32(i) % n2;
        var low = 0; var high = n1 - 1; var total = 0.0;
        if a > 0.0 {{
          low = max(i32(f32(at - n3) / a) - 1, 0);
          if at < n0 - 1 {{ high = min(i32(f32(at + n3) / a) + 1, high); }}
        }}
        for (var o = low; o <= high; o++) {{
          {way.taps}
          let end = select(min(last, at), last, at == n0 - 1);
          for (var tap = select(max(first, at), first, at == 0); tap <= end; tap++) {{
            total += ({way.weight}) * read0(base + o * n2);
          }}
        }} return total;""",
        "ff",
        "f",
        "f",
    )


def _resample(
    way: _Filter,
    x: torch.Tensor,
    inputs: Sequence[int],
    outputs: Sequence[int],
    backward: bool,
    corners: bool = False,
    factors: Sequence[float | None] = (),
) -> torch.Tensor:
    """Along the last dimensions, from the sizes `inputs` to `outputs`, or the other way for `backward`."""
    rank = len(outputs)
    if (
        not x.is_floating_point()
        or min(*inputs, *outputs) < 1
        or x.shape[-rank:] != tuple(outputs if backward else inputs)
    ):
        raise Unsupported
    result = x.contiguous()
    for dim, size, count, factor in zip(range(-rank, 0), inputs, outputs, [*factors, *[None] * 3], strict=False):
        if corners:
            scale = np.float32(size - 1) / np.float32(count - 1) if count > 1 else np.float32(0)
        else:
            scale = np.float32(1 / factor) if factor and factor > 0 else np.float32(size) / np.float32(count)
        if way in _COPIES_EQUAL_SIZES and size == count:
            scale = np.float32(1)
        reach = math.ceil(way.reach * max(float(scale) * way.widens, 1)) + 1
        if size * count >= 2**31 or 8 * reach * max(count / size, 1) > _MOST_TAPS:
            raise Unsupported
        shape = [*result.shape]
        shape[dim] = size if backward else count
        out = tensors.empty(x.device, shape, x.dtype if dim == -1 else torch.float32)
        settings = (size, count, math.prod(shape[len(shape) + dim + 1 :]), reach)
        half = 0.0 if corners else 0.5
        result = pointwise.into(out, _formula(way, backward), float(scale), half, whole=[result], settings=settings)
    if x.dim() == 4 and rank == 2 and layout.looks_channels_last(x.shape, x.stride()):
        return result.contiguous(memory_format=torch.channels_last)
    return result


def _upsample(way: _Filter, rank: int, aligns: bool, x: torch.Tensor, size: Sequence[int], *rest: Any) -> torch.Tensor:
    if x.dim() != rank + 2 or len(size) != rank or not x.shape[1]:
        raise Unsupported
    return _resample(way, x, x.shape[2:], size, False, aligns and rest[0], rest[aligns:])


def _upsample_backward(
    way: _Filter, aligns: bool, grad: torch.Tensor, size: Sequence[int], source: Sequence[int], *rest: Any
) -> torch.Tensor:
    return _resample(way, grad, source[2:], size, True, aligns and rest[0], rest[aligns:])


_NEAREST, _NEAREST_EXACT = _nearest(0.0), _nearest(0.5)
_COPIES_EQUAL_SIZES = (_LINEAR,)
_UPSAMPLERS = {
    **{f"upsample_nearest{rank}d": (_NEAREST, rank, False) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": (_NEAREST_EXACT, rank, False) for rank in (1, 2, 3)},
    **{f"upsample_{prefix}linear{rank}d": (_LINEAR, rank, True) for rank, prefix in ((1, ""), (2, "bi"), (3, "tri"))},
    "upsample_bicubic2d": (_CUBIC, 2, True),
    "_upsample_bilinear2d_aa": (_antialiased(1, "max(1.0 - {}, 0.0)"), 2, True),
    "_upsample_bicubic2d_aa": (_antialiased(2, "cubic({}, -0.5)"), 2, True),
}
for _name, (_way, _rank, _aligns) in _UPSAMPLERS.items():
    KERNELS[getattr(aten, _name).default] = functools.partial(_upsample, _way, _rank, _aligns)
    KERNELS[getattr(aten, f"{_name}_backward").default] = functools.partial(_upsample_backward, _way, _aligns)


def _pool(rank: int, x: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    if x.dim() - rank not in (1, 2) or len(size) != rank or 0 in x.shape[1:]:
        raise Unsupported
    return _resample(_AREA, x, x.shape[-rank:], size, False)


def _pool_backward(rank: int, grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return _resample(_AREA, grad, x.shape[-rank:], grad.shape[-rank:], True)


for _rank in (2, 3):
    KERNELS[getattr(aten, f"_adaptive_avg_pool{_rank}d").default] = functools.partial(_pool, _rank)
    KERNELS[getattr(aten, f"_adaptive_avg_pool{_rank}d_backward").default] = functools.partial(_pool_backward, _rank)
