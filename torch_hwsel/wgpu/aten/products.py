"""Matrix products and convolutions."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hwsel_kernels.runtime import layout

from ..dispatch import aten, kernel
from ..shaders import gemm, pointwise, shader
from ..shaders.pointwise import Formula
from ..shaders.reduction import reduce
from ..shaders.shader import Unsupported
from .reductions import kind_of

Optional = torch.Tensor | None
_FEW = 4  # rows or columns. A tile has 64 of each, so for fewer it mostly multiplies padding


def _folded(a: torch.Tensor, b: torch.Tensor, bias: Optional) -> torch.Tensor:
    """The product as a reduction, which follows the larger operand through memory. It also takes integers."""
    kind = kind_of(a.dtype)
    inputs = sorted((a.unsqueeze(-2), b.mT.unsqueeze(-3)), key=torch.numel, reverse=True)
    times, plus = (shader.JOINS[join][kind == "i"].format for join in ("mul", "add"))
    code = times("a", "b")
    if bias is not None:
        code = f"if i == 0u {{ return {plus(code, 'c')}; }} return {code};"
        inputs.append(bias.unsqueeze(-1))
    return reduce("sum", [a.dim()], a.dtype, Formula(code, kind * len(inputs), kind), *inputs, keepdim=False)


def _matmul(
    a: torch.Tensor, b: torch.Tensor, rank: int, bias: Optional = None, beta: Any = 1, alpha: Any = 1
) -> torch.Tensor:
    if not (a.dim() == b.dim() == rank and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]):
        raise Unsupported
    if a.dtype != b.dtype or a.dtype == torch.bool or (bias is not None and bias.dtype != a.dtype):
        raise Unsupported
    shape = (*a.shape[:-1], b.shape[-1])
    bias = None if bias is None else bias.expand(shape)
    if bias is not None and ((beta, alpha) != (1, 1) or not a.shape[-1]):
        return _blend(bias, _matmul(a, b, rank), beta, alpha)
    if min(shape[-2:]) <= _FEW or not a.is_floating_point():
        return _folded(a, b, bias)
    access = gemm.Access(
        "at = z * a_z + row * a_row + k * a_k;", "at = z * b_z + row * b_row + k * b_k;", "(z * M + m) * N + n",
        a.stride(-1) == 1, b.stride(-2) == 1, "z * bias_z + m * bias_m + n * bias_n",
    )  # fmt: skip
    names = ("a_z", "a_row", "a_k", "b_z", "b_k", "b_row", "bias_z", "bias_m", "bias_n")
    strides = [step for t in (a, b, bias) if t is not None for step in (0, *t.stride())[-3:]]
    sizes = (math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1])
    return gemm.product(access, a, b, shape, sizes, bias, **dict(zip(names, strides, strict=False)))


def _blend(bias: torch.Tensor, product: torch.Tensor, beta: Any, alpha: Any) -> torch.Tensor:
    kind = kind_of(product.dtype)
    times, plus = (shader.JOINS[join][kind == "i"].format for join in ("mul", "add"))
    code = times("c", "a") if beta == 0 else plus(times("c", "a"), times("d", "b"))  # a zero beta ignores NaN
    return pointwise.into(product, Formula(code, kind * 4, kind), product, bias, alpha, beta)


@kernel(aten.mm.default)
def mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return _matmul(a, b, 2)


@kernel(aten.bmm.default)
def bmm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return _matmul(a, b, 3)


@kernel(aten.addmm.default)
def addmm(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    return _matmul(a, b, 2, bias, beta, alpha)


@kernel(aten.addmv.default)
def addmv(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    return _matmul(a, b.unsqueeze(-1), 2, bias.unsqueeze(-1), beta, alpha).squeeze(1)


@kernel(aten.baddbmm.default)
def baddbmm(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    return _matmul(a, b, 3, bias, beta, alpha)


@kernel(aten.addbmm.default)
def addbmm(bias: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, beta: Any = 1, alpha: Any = 1) -> torch.Tensor:
    if a.dim() != 3 or b.dim() != 3 or len(a) != len(b):
        raise Unsupported
    return _matmul(a.transpose(0, 1).flatten(1), b.flatten(0, 1), 2, bias, beta, alpha)


class _Window(NamedTuple):
    """The geometry of a 2-D convolution from `x` to `y`. Its three products share these WGSL pieces."""

    taps: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def tap(self, index: str) -> str:
        """Split `index` into a channel `c` and a tap (`r`, `s`). Constant divisors cost far less."""
        area, width = math.prod(self.taps), self.taps[1]
        return f"let c = {index} / {area}; let r = {index} % {area} / {width}; let s = {index} % {width};"

    def x_under(self, pixel: str, term: str) -> str:
        """The input that `term` multiplies for an output `pixel`."""
        return f"""{self.tap(term)}
          let h = {pixel} / y_width % y_height * {self.stride[0]} + r * {self.dilation[0]} - {self.padding[0]};
          let w = {pixel} % y_width * {self.stride[1]} + s * {self.dilation[1]} - {self.padding[1]};
          inside = inside && u32(h) < u32(x_height) && u32(w) < u32(x_width);
          at = ({pixel} / y_width / y_height * matrices + z) * inputs * x_height * x_width
            + (c * x_height + h) * x_width + w;"""

    def y_over(self, pixel: str, term: str) -> str:
        """The output that an input `pixel` reaches through `term`."""
        down, across = self.stride
        return f"""{self.tap(term)}
          let h = {pixel} / x_width % x_height + {self.padding[0]} - r * {self.dilation[0]};
          let w = {pixel} % x_width + {self.padding[1]} - s * {self.dilation[1]};
          inside = inside && u32(h) < u32(y_height * {down}) && u32(w) < u32(y_width * {across})
            && u32(h) % {down}u == 0u && u32(w) % {across}u == 0u;
          at = ({pixel} / x_width / x_height * matrices + z) * outputs * y_height * y_width
            + (c * y_height + h / {down}) * y_width + w / {across};"""

    def run(
        self, access: gemm.Access, a: torch.Tensor, b: torch.Tensor, x: Sequence[int], y: Sequence[int],
        shape: Sequence[int], sizes: Sequence[int],
    ) -> torch.Tensor:  # fmt: skip
        return gemm.product(
            access, a.contiguous(), b.contiguous(), shape, (self.groups, *sizes), inputs=x[1] // self.groups,
            outputs=y[1] // self.groups, x_height=x[2], x_width=x[3], y_height=y[2], y_width=y[3],
        )  # fmt: skip

    def forward(self, x: torch.Tensor, weight: torch.Tensor, y: Sequence[int]) -> torch.Tensor:
        access = gemm.Access("at = (z * M + row) * K + k;", self.x_under("row", "k"), _image("y"), True, False)
        sizes = (y[1] // self.groups, y[0] * y[2] * y[3], math.prod(weight.shape[1:]))
        return self.run(access, weight, x, x.shape, y, y, sizes)

    def backward(self, y: torch.Tensor, weight: torch.Tensor, x: Sequence[int]) -> torch.Tensor:
        area = math.prod(self.taps)
        weights = f"at = ((z * outputs + k / {area}) * M + row) * {area} + k % {area};"
        access = gemm.Access(weights, self.y_over("row", "k"), _image("x"), True, False)
        sizes = (x[1] // self.groups, x[0] * x[2] * x[3], y.shape[1] // self.groups * area)
        return self.run(access, weight, y, x, y.shape, x, sizes)

    def weight_gradient(self, x: torch.Tensor, y: torch.Tensor, weight: Sequence[int]) -> torch.Tensor:
        gradients = f"let m = row; let n = k; at = {_image('y')};"
        access = gemm.Access(gradients, self.x_under("k", "row"), "(z * M + m) * N + n", True, True)
        sizes = (weight[0] // self.groups, math.prod(weight[1:]), y.numel() // y.shape[1])
        return self.run(access, y, x, x.shape, y.shape, weight, sizes)


def _image(name: str) -> str:
    """The offset of channel `m` of group `z`, at pixel `n`."""
    area = f"({name}_height * {name}_width)"
    return f"((n / {area} * matrices + z) * M + m) * {area} + n % {area}"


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
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, stride: Sequence[int], padding: Sequence[int],
    dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
) -> torch.Tensor:  # fmt: skip
    window = _window(weight, (stride, padding, dilation), groups)
    inputs, outputs = (weight.shape[0], weight.shape[1] * groups)[:: 1 if transposed else -1]
    extra = [0, *output_padding][-2:] if weight.dim() == 3 else [*output_padding] * (2 // len(output_padding))
    valid = groups > 0 and x.dim() == weight.dim() and x.shape[1] == inputs and weight.shape[0] % groups == 0
    if not valid or min(*window.stride, *window.dilation) < 1 or min(window.padding) < 0:
        raise Unsupported
    image = [
        (size - 1) * step - 2 * pad + gap * (taps - 1) + more + 1 if transposed
        else (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for size, taps, step, pad, gap, more in zip(_planar(x).shape[2:], *window[:4], extra, strict=True)
    ]  # fmt: skip
    if min(image) < 1 or (bias is not None and (bias.shape, bias.dtype) != ((outputs,), x.dtype)):
        raise Unsupported
    out = (window.backward if transposed else window.forward)(_planar(x), _planar(weight), (len(x), outputs, *image))
    out = out if bias is None else out.add_(bias.view(-1, 1, 1))
    if x.dim() == 3:
        return out.squeeze(2)
    last = any(layout.looks_channels_last(t.shape, t.stride()) for t in (x, weight))
    return out.contiguous(memory_format=torch.channels_last) if last else out


@kernel(aten.convolution_backward.default)
def convolution_backward(
    grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias_sizes: Any, stride: Sequence[int],
    padding: Sequence[int], dilation: Sequence[int], transposed: bool, output_padding: Sequence[int], groups: int,
    needed: Sequence[bool],
) -> tuple[torch.Tensor | None, ...]:  # fmt: skip
    window = _window(weight, (stride, padding, dilation), groups)
    g, image, taps = _planar(grad).contiguous(), _planar(x), _planar(weight)
    pair = (g, image) if transposed else (image, g)
    return (
        (window.forward if transposed else window.backward)(g, taps, image.shape).view(x.shape) if needed[0] else None,
        window.weight_gradient(*pair, taps.shape).view(weight.shape) if needed[1] else None,
        g.sum((0, 2, 3)) if needed[2] else None,
    )
