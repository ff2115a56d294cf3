"""1-D and 2-D convolution, as three matrix products that gather their operands."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hwsel_kernels.runtime import layout

from ..dispatch import aten, kernel
from ..shaders import gemm
from ..shaders.access import Access
from ..shaders.shader import Unsupported

Optional = torch.Tensor | None


def _split(index: str, names: str, *sizes: str | int) -> str:
    """Statements that take `index` apart, with `sizes` for all but the outermost part. Unsigned division is cheaper."""
    outer, *inner = names.split()
    text, rest = "", f"u32({index})"
    for name, size in zip(inner[::-1], sizes[::-1], strict=True):
        text += f"let over_{name} = {rest} / u32({size}); let {name} = i32({rest} - over_{name} * u32({size}));"
        rest = f"over_{name}"
    return f"{text} let {outer} = i32({rest});"


class _Window(NamedTuple):
    """The geometry of a 2-D convolution from `x` to `y`. It is compiled in, since constant divisors cost far less."""

    taps: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def x_under(self, pixel: str, term: str) -> str:
        """The input that `term` multiplies for an output `pixel`. Each adds its own part, so one leaves the loop."""
        return f"""{_split(pixel, "image i j", "y_height", "y_width")} {_split(term, "c r s", *self.taps)}
          let h = i * {self.stride[0]} - {self.padding[0]}; let down = r * {self.dilation[0]};
          let w = j * {self.stride[1]} - {self.padding[1]}; let across = s * {self.dilation[1]};
          inside = inside & (u32(h + down) < u32(x_height)) & (u32(w + across) < u32(x_width));
          at = (((image * groups + z) * inputs * x_height + h) * x_width + w)
            + ((c * x_height + down) * x_width + across);"""

    @staticmethod
    def y_at(pixel: str, channel: str) -> str:
        return f"""{_split(pixel, "image i j", "y_height", "y_width")}
          at = (((image * groups + z) * outputs + {channel}) * y_height + i) * y_width + j;"""

    def run(
        self,
        access: Access,
        a: torch.Tensor,
        b: torch.Tensor,
        x: Sequence[int],
        y: Sequence[int],
        shape: Sequence[int],
        sizes: Sequence[int],
        *epilogue: Any,
    ) -> torch.Tensor:
        return gemm.matmul(
            access,
            a.contiguous(),
            b.contiguous(),
            shape,
            sizes,
            *epilogue,
            groups=self.groups,
            inputs=x[1] // self.groups,
            outputs=y[1] // self.groups,
            x_height=x[2],
            x_width=x[3],
            y_height=y[2],
            y_width=y[3],
        )

    def forward(self, x: torch.Tensor, weight: torch.Tensor, y: Sequence[int], *epilogue: Any) -> torch.Tensor:
        weights = "at = (z * outputs + row) * K + k;"
        access = Access(weights, self.x_under("row", "k"), self.y_at("n", "m"), True, False, "z * outputs + m", True)
        sizes = (self.groups, y[1] // self.groups, y[0] * y[2] * y[3], math.prod(weight.shape[1:]))
        return self.run(access, weight, x, x.shape, y, y, sizes, *epilogue)

    def backward(self, y: torch.Tensor, weight: torch.Tensor, x: Sequence[int], *epilogue: Any) -> torch.Tensor:
        """With a stride, a pixel meets only some taps, by its place in the stride. Each such phase is a matrix."""
        p, q = (step if gap == 1 else 1 for step, gap in zip(self.stride, self.dilation, strict=True))
        taps = layout.cdiv(self.taps[0], p), layout.cdiv(self.taps[1], q)
        (down, across), (top, left) = self.stride, self.padding
        phase = _split("z", "g u v", p, q)
        tap = f"""{_split("k", "c r_ s_", *taps)}
          let r = r_ * {p} + i32(u32(u + {top}) % {p}u); let s = s_ * {q} + i32(u32(v + {left}) % {q}u);"""

        def pixel(index: str) -> str:
            sides = f"u32(x_height + {p - 1}) / {p}u", f"u32(x_width + {q - 1}) / {q}u"
            return f"{_split(index, 'image i j', *sides)} let h = i * {p} + u; let w = j * {q} + v;"

        weights = f"""{phase} {tap} inside = inside & (r < {self.taps[0]}) & (s < {self.taps[1]});
          at = (((g * outputs + c) * inputs + row) * {self.taps[0]} + r) * {self.taps[1]} + s;"""
        gradients = f"""{phase} {tap} {pixel("row")}
          let y = u32(h + {top} - r * {self.dilation[0]}); let x = u32(w + {left} - s * {self.dilation[1]});
          inside = inside & (r < {self.taps[0]}) & (s < {self.taps[1]})
            & (y < u32(y_height * {down})) & (x < u32(y_width * {across}))
            & (y % {down if p == 1 else 1}u == 0u) & (x % {across if q == 1 else 1}u == 0u);
          at = (((image * groups + g) * outputs + c) * y_height + i32(y / {down}u)) * y_width + i32(x / {across}u);"""
        out = f"""{phase} {pixel("n")} inside = inside & (h < x_height) & (w < x_width);
          at = (((image * groups + g) * inputs + m) * x_height + h) * x_width + w;"""
        pixels = x[0] * layout.cdiv(x[2], p) * layout.cdiv(x[3], q)
        sizes = (self.groups * p * q, x[1] // self.groups, pixels, y.shape[1] // self.groups * math.prod(taps))
        access = Access(weights, gradients, out, True, False, "g * inputs + m", True)
        return self.run(access, weight, y, x, y.shape, x, sizes, *epilogue)

    def weight_gradient(self, x: torch.Tensor, y: torch.Tensor, weight: Sequence[int]) -> torch.Tensor:
        out = f"at = (z * outputs + m) * inputs * {math.prod(self.taps)} + n;"
        access = Access(self.y_at("k", "row"), self.x_under("k", "row"), out, True, True)
        sizes = (self.groups, weight[0] // self.groups, math.prod(weight[1:]), y.numel() // y.shape[1])
        return self.run(access, y, x, x.shape, y.shape, weight, sizes)


def _window(weight: torch.Tensor, settings: Sequence[Sequence[int]], groups: int) -> _Window:
    if weight.dim() not in (3, 4) or not weight.numel():
        raise Unsupported
    rank = weight.dim() - 2
    stride, padding, dilation = (
        [unit] * (2 - rank) + [*s] * (rank // len(s)) for s, unit in zip(settings, (1, 0, 1), strict=True)
    )
    return _Window(_planar(weight).shape[2:], stride, padding, dilation, groups)


def _planar(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.unsqueeze(2) if tensor.dim() == 3 else tensor


@kernel(aten.convolution.default)
def convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: Optional,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    finish: str = "a",
) -> torch.Tensor:
    window = _window(weight, (stride, padding, dilation), groups)
    inputs, outputs = (weight.shape[0], weight.shape[1] * groups)[:: 1 if transposed else -1]
    extra = [0, *output_padding][-2:] if weight.dim() == 3 else [*output_padding] * (2 // len(output_padding))
    valid = groups > 0 and x.dim() == weight.dim() and x.shape[1] == inputs and weight.shape[0] % groups == 0
    if not valid or min(*window.stride, *window.dilation) < 1 or min(window.padding) < 0:
        raise Unsupported
    image = [
        (size - 1) * step - 2 * pad + gap * (taps - 1) + more + 1
        if transposed
        else (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, pad, gap, more in zip(_planar(x).shape[2:], *window[:4], extra, strict=True)
    ]
    if min(image) < 1 or (bias is not None and (bias.shape, bias.dtype) != ((outputs,), x.dtype)):
        raise Unsupported
    convolve, bias = window.backward if transposed else window.forward, None if bias is None else bias.contiguous()
    out = convolve(_planar(x), _planar(weight), (len(x), outputs, *image), bias, finish)
    if x.dim() == 3:
        return out.squeeze(2)
    last = any(layout.looks_channels_last(t.shape, t.stride()) for t in (x, weight))
    return out.contiguous(memory_format=torch.channels_last) if last else out


@kernel(aten.convolution_backward.default)
def convolution_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    needed: Sequence[bool],
) -> tuple[Optional, ...]:
    window = _window(weight, (stride, padding, dilation), groups)
    g, image, taps = _planar(grad).contiguous(), _planar(x), _planar(weight)
    pair = (g, image) if transposed else (image, g)
    return (
        (window.forward if transposed else window.backward)(g, taps, image.shape).view(x.shape) if needed[0] else None,
        window.weight_gradient(*pair, taps.shape).view(weight.shape) if needed[1] else None,
        g.sum((0, 2, 3)) if needed[2] else None,
    )
