"""Scalar formulas, in float32. The pointwise engine and the fused epilogues share them."""

import triton
import triton.language as tl


@triton.jit
def identity(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def add(a: tl.tensor, b: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return a + alpha * b


@triton.jit
def mul(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x)  # tl.maximum would drop NaN.


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The closed form cancels near zero, where the Taylor series has converged by its sixth term.
    s = x * x
    series = 62 / 2835 + s * (-1382 / 155925)
    series = 1 + s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * series)))
    return tl.where(s < 0.12, x * series, 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1))


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * _normal_cdf(x)


@triton.jit
def _normal_cdf_for_half(x: tl.tensor) -> tl.tensor:
    """To a third of float16's rounding error, in far fewer instructions than erf takes.

    The polynomial is a minimax fit to log2 of the normal tail, and falls to -inf beyond its range.
    """
    t = tl.abs(x)
    inner = -0.04721232352 + t * (0.005497564876 + t * -0.000285630482)
    tail = tl.exp2(-1 + t * (-1.14900808 + t * (-0.4652332508 + t * inner)))
    return tl.where(x < 0, tail, 1 - tail)


@triton.jit
def gelu_for_half(x: tl.tensor) -> tl.tensor:
    return x * _normal_cdf_for_half(x)


@triton.jit
def _gelu_tanh_gate(x: tl.tensor) -> tl.tensor:
    return sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u).


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * _gelu_tanh_gate(x)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def relu_backward(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(y <= 0, 0.0, grad)


@triton.jit
def sigmoid_backward(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return grad * (1 - y) * y


@triton.jit
def tanh_backward(grad: tl.tensor, y: tl.tensor) -> tl.tensor:
    return grad * (1 - y * y)


@triton.jit
def gelu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return grad * (_normal_cdf(x) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x))


@triton.jit
def gelu_for_half_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return grad * (_normal_cdf_for_half(x) + x * 0.3989422804014327 * tl.exp2(-0.7213475204444817 * x * x))


@triton.jit
def gelu_tanh_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    gate = _gelu_tanh_gate(x)
    return grad * (gate + x * gate * (1 - gate) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x))


@triton.jit
def silu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@triton.jit
def rounded(x: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """To the nearest TF32 value, if that is the precision. Tensor cores would cut the low bits off."""
    if PRECISION == "tf32":
        x = tl.where(x == x, ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True), x)
    return x


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b. "widen" is for the interpreter, whose bfloat16 dot is wrong."""
    if PRECISION == "widen":
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


def activation(name: str, itemsize: int) -> triton.JITFunction:
    """The formula for an activation whose result is stored in `itemsize` bytes."""
    if name == "gelu" and itemsize == 2:
        return gelu_for_half
    return identity if name == "none" else globals()[name]


def activation_backward(name: str, itemsize: int) -> triton.JITFunction:
    return globals()[f"{activation(name, itemsize).__name__}_backward"]
