"""Convolution in up to three dimensions, as three matrix products that gather their operands."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hwsel_kernels.runtime import layout

from ..shaders import gemm
from ..shaders.access import Access
from ..shaders.shader import Unsupported
from .dispatch import Optional, aten, kernel


def _split(index: str, names: str, *sizes: str | int) -> str:
    """Statements that take `index` apart, with `sizes` for all but the outermost part. Unsigned division is cheaper."""
    outer, *inner = names.split()
    text, rest = "", f"u32({index})"
    for name, size in zip(inner[::-1], sizes[::-1], strict=True):
        text += f"let over_{name} = {rest} / u32({size}); let {name} = i32({rest} - over_{name} * u32({size}));"
        rest = f"over_{name}"
    return f"{text} let {outer} = i32({rest});"


def _joined(first: str, places: Sequence[str], sizes: Sequence[str | int]) -> str:
    """The opposite of `_split`, as an expression."""
    return functools.reduce(
        lambda outer, pair: f"({outer} * {pair[1]} + {pair[0]})", zip(places, sizes, strict=True), f"({first})"
    )


class _Window(NamedTuple):
    """The geometry of a convolution from `x` to `y`. It is compiled in, since constant divisors cost far less.

    A name in a kernel ends with its axis: `x0` and `y0` are the sizes along the first.
    """

    taps: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def each(self, text: str, **more: Sequence[int]) -> list[str]:
        """`text` for each axis, with `#` as its number and its values in place of fields such as `{stride}`."""
        fields = {"taps": self.taps, "stride": self.stride, "padding": self.padding, "dilation": self.dilation, **more}
        return [
            text.replace("#", str(axis)).format(**{name: values[axis] for name, values in fields.items()})
            for axis in range(len(self.taps))
        ]

    def split(self, index: str, outer: str, inner: str, sizes: Sequence[str | int]) -> str:
        return _split(index, " ".join([outer, *self.each(inner)]), *sizes)

    def x_under(self, pixel: str, term: str) -> str:
        """The input that `term` multiplies for an output `pixel`. Each adds its own part, so one leaves the loop."""
        places = self.each("""let corner# = i# * {stride} - {padding}; let reach# = r# * {dilation};
          inside = inside & (u32(corner# + reach#) < u32(x#));""")
        return f"""{self.split(pixel, "image", "i#", self.each("y#"))} {self.split(term, "c", "r#", self.taps)}
          {"".join(places)}
          at = {_joined("(image * groups + z) * inputs", self.each("corner#"), self.each("x#"))}
            + {_joined("c", self.each("reach#"), self.each("x#"))};"""

    def y_at(self, pixel: str, channel: str) -> str:
        return f"""{self.split(pixel, "image", "i#", self.each("y#"))}
          at = {_joined(f"(image * groups + z) * outputs + {channel}", self.each("i#"), self.each("y#"))};"""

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
        settings = {"groups": self.groups, "inputs": x[1] // self.groups, "outputs": y[1] // self.groups}
        settings |= zip(self.each("x#") + self.each("y#"), (*x[2:], *y[2:]), strict=True)
        return gemm.matmul(access, a.contiguous(), b.contiguous(), shape, sizes, *epilogue, **settings)

    def forward(self, x: torch.Tensor, weight: torch.Tensor, y: Sequence[int], *epilogue: Any) -> torch.Tensor:
        weights = "at = (z * outputs + row) * K + k;"
        access = Access(weights, self.x_under("row", "k"), self.y_at("n", "m"), True, False, "z * outputs + m", True)
        sizes = (self.groups, y[1] // self.groups, y[0] * math.prod(y[2:]), math.prod(weight.shape[1:]))
        return self.run(access, weight, x, x.shape, y, y, sizes, *epilogue)

    def backward(self, y: torch.Tensor, weight: torch.Tensor, x: Sequence[int], *epilogue: Any) -> torch.Tensor:
        """With a stride, a pixel meets only some taps, by its place in the stride. Each such phase is a matrix."""
        phases = [step if gap == 1 else 1 for step, gap in zip(self.stride, self.dilation, strict=True)]
        taps = [*map(layout.cdiv, self.taps, phases)]
        each = functools.partial(self.each, phases=phases)
        phase = self.split("z", "g", "u#", phases)
        tap = self.split("k", "c", "t#", taps) + "".join(
            each("let r# = t# * {phases} + i32(u32(u# + {padding}) % {phases}u); inside = inside & (r# < {taps});")
        )

        def pixel(index: str) -> str:
            sides = each("u32(x# + {phases} - 1) / {phases}u")
            return self.split(index, "image", "i#", sides) + "".join(each("let h# = i# * {phases} + u#;"))

        weights = f"{phase} {tap} at = {_joined('(g * outputs + c) * inputs + row', each('r#'), self.taps)};"
        reached = each("""let o# = u32(h# + {padding} - r# * {dilation});
          inside = inside & (o# < u32(y# * {stride})) & (o# % ({stride}u / {phases}u) == 0u);""")
        gradients = f"""{phase} {tap} {pixel("row")} {"".join(reached)}
          at = {_joined("(image * groups + g) * outputs + c", each("i32(o# / {stride}u)"), each("y#"))};"""
        out = f"""{phase} {pixel("n")} {"".join(each("inside = inside & (h# < x#);"))}
          at = {_joined("(image * groups + g) * inputs + m", each("h#"), each("x#"))};"""
        pixels, terms = x[0] * math.prod(map(layout.cdiv, x[2:], phases)), y.shape[1] // self.groups * math.prod(taps)
        sizes = (self.groups * math.prod(phases), x[1] // self.groups, pixels, terms)
        access = Access(weights, gradients, out, True, False, "g * inputs + m", True)
        return self.run(access, weight, y, x, y.shape, x, sizes, *epilogue)

    def weight_gradient(self, x: torch.Tensor, y: torch.Tensor, weight: Sequence[int]) -> torch.Tensor:
        out = f"at = (z * outputs + m) * inputs * {math.prod(self.taps)} + n;"
        access = Access(self.y_at("k", "row"), self.x_under("k", "row"), out, True, True)
        sizes = (self.groups, weight[0] // self.groups, math.prod(weight[1:]), y.numel() // y.shape[1])
        return self.run(access, y, x, x.shape, y.shape, weight, sizes)


def _for_each_axis(setting: Sequence[int], weight: torch.Tensor) -> list[int]:
    if len(setting) not in (1, rank := weight.dim() - 2):
        raise Unsupported
    return [*setting] * (rank // len(setting))


def _window(weight: torch.Tensor, settings: Sequence[Sequence[int]], groups: int) -> _Window:
    if weight.dim() not in (3, 4, 5) or not weight.numel():
        raise Unsupported
    stride, padding, dilation = (_for_each_axis(setting, weight) for setting in settings)
    return _Window(weight.shape[2:], stride, padding, dilation, groups)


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
    extra = _for_each_axis(output_padding, weight)
    valid = groups > 0 and x.dim() == weight.dim() and x.shape[1] == inputs and weight.shape[0] % groups == 0
    if not valid or min(*window.stride, *window.dilation) < 1 or min(window.padding) < 0:
        raise Unsupported
    image = [
        (size - 1) * step - 2 * pad + gap * (taps - 1) + more + 1
        if transposed
        else (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, pad, gap, more in zip(x.shape[2:], *window[:4], extra, strict=True)
    ]
    if min(image) < 1 or (bias is not None and (bias.shape, bias.dtype) != ((outputs,), x.dtype)):
        raise Unsupported
    convolve, bias = window.backward if transposed else window.forward, None if bias is None else bias.contiguous()
    out = convolve(x, weight, (len(x), outputs, *image), bias, finish)
    last = x.dim() == 4 and any(layout.looks_channels_last(t.shape, t.stride()) for t in (x, weight))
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
    grad = grad.contiguous()
    pair = (grad, x) if transposed else (x, grad)
    return (
        (window.forward if transposed else window.backward)(grad, weight, x.shape) if needed[0] else None,
        window.weight_gradient(*pair, weight.shape) if needed[1] else None,
        grad.sum((0, *range(2, grad.dim()))) if needed[2] else None,
    )
