"""Fourier transforms in float32: Stockham's algorithm, and Bluestein's for a length with a large prime factor."""

import math
from collections.abc import Sequence

import torch

from hwsel_kernels.runtime import layout

from ..device import tensors
from ..shaders import pointwise
from ..shaders.pointwise import Formula
from ..shaders.shader import Unsupported
from .complexes import compute
from .dispatch import aten, kernel

_RADIX, _LARGEST_PRIME = 16, 127

# The root of unity exp(b * 2 pi i * a / n0). Whole quarter turns are taken out as integers, so they are exact.
_ROOT = Formula(
    """let quarter = i32(round(4.0 * f32(a.x) / f32(n0)));
    let rest = sine_cosine(1.5707963268 * f32(4 * i32(a.x) - quarter * n0) / f32(n0)).yx;
    let root = select(rest, vec2(-rest.y, rest.x), quarter % 2 == 1) * select(1.0, -1.0, quarter % 4 >= 2);
    return bitcast<Long>(vec2(root.x, root.y * b));""",
    "if",
    "r",
)
# One pass joins n2 transforms of length n1 into each longer one. Rows have n0 elements, and `read1` gives n0's roots.
_PASS = Formula(
    """let at = i32(i) % n0; let joined = n1 * n2; let first = i32(i) - at + at / joined * n1 + at % n1;
    var total = bitcast<vec2<f32>>(read0(first)); var turn = 0;
    for (var part = 1; part < n2; part++) {
      turn = (turn + at % joined) % joined;
      let root = bitcast<vec2<f32>>(read1(turn * (n0 / joined)));
      total += complex_mul(bitcast<vec2<f32>>(read0(first + part * (n0 / n2))), root);
    } return bitcast<Long>(total * a);""",
    "f",
    "r",
    "rr",
)


def _roots(powers: torch.Tensor, order: int, sign: int) -> torch.Tensor:
    out = tensors.empty(powers.device, powers.shape, torch.complex64)
    return pointwise.into(out, _ROOT, powers, sign, settings=[order])


def _radices(length: int) -> list[int] | None:
    """Factors of `length`, one for each pass. None if a prime one is too large."""
    found = []
    while length > 1:
        candidates = (*range(_RADIX, 1, -1), *range(_RADIX + 1, _LARGEST_PRIME + 1))
        if not (radix := next((n for n in candidates if length % n == 0), 0)):
            return None
        found.append(radix)
        length //= radix
    return found or [1]


def _along_rows(x: torch.Tensor, sign: int, scale: float) -> torch.Tensor:
    length = x.shape[-1]
    if (radices := _radices(length)) is None:
        return _by_convolution(x, sign, scale)
    x, roots, done = x.contiguous(), _roots(torch.arange(length, device=x.device), length, sign), 1
    for radix in radices:
        out, settings = tensors.empty(x.device, x.shape, x.dtype), (length, done, radix)
        done *= radix
        x = pointwise.into(out, _PASS, scale if done == length else 1.0, whole=[x, roots], settings=settings)
    return x


def _by_convolution(x: torch.Tensor, sign: int, scale: float) -> torch.Tensor:
    """Since 2 j k = j^2 + k^2 - (k - j)^2, a transform is a convolution with a chirp, which may be padded."""
    length = x.shape[-1]
    padded, counting = layout.power_of_two(2 * length - 1), torch.arange(length, device=x.device)
    chirp = _roots(counting * counting % (2 * length), 2 * length, sign)
    signal, response = x.new_zeros(*x.shape[:-1], padded), x.new_zeros(padded)
    signal[..., :length] = x * chirp
    response[:length], response[padded - length + 1 :] = chirp, chirp[1:].flip(0)
    spectrum = _along_rows(signal, -1, 1) * _along_rows(response.conj_physical(), -1, 1)
    return _along_rows(spectrum, 1, scale / padded)[..., :length] * chirp


def _transform(x: torch.Tensor, dim: int, sign: int, normalization: int) -> torch.Tensor:
    """`normalization` is 0 for none, 1 for the root of the length, and 2 for the length."""
    scale = math.pow(x.shape[dim], -normalization / 2)
    return _along_rows(x.transpose(dim, -1), sign, scale).transpose(dim, -1)


@kernel(aten._fft_c2c.default)
def complex_to_complex(x: torch.Tensor, dims: Sequence[int], normalization: int, forward: bool) -> torch.Tensor:
    if x.dtype != torch.complex64 or not x.numel():
        raise Unsupported
    for dim in dims:
        x = _transform(x, dim, -1 if forward else 1, normalization)
    return x if dims else x.clone()


@kernel(aten._fft_r2c.default)
def real_to_complex(x: torch.Tensor, dims: Sequence[int], normalization: int, one_sided: bool) -> torch.Tensor:
    if x.dtype != torch.float32 or not dims:
        raise Unsupported
    *others, last = dims
    spectrum = complex_to_complex(x.to(torch.complex64), [last], normalization, True)
    spectrum = spectrum.narrow(last, 0, x.shape[last] // 2 + 1) if one_sided else spectrum
    return complex_to_complex(spectrum, others, normalization, True)


@kernel(aten._fft_c2r.default)
def complex_to_real(x: torch.Tensor, dims: Sequence[int], normalization: int, length: int) -> torch.Tensor:
    """The half of the spectrum that is left out mirrors the given one, so it doubles those terms' real parts."""
    if not dims or length < 1 or x.shape[dims[-1]] < length // 2 + 1:
        raise Unsupported
    *others, last = dims
    half = complex_to_complex(x, others, normalization, False).transpose(last, -1)[..., : length // 2 + 1]
    spectrum = half.new_zeros(*half.shape[:-1], length)
    spectrum[..., : half.shape[-1]] = half
    mirrored = spectrum[..., 1 : (length + 1) // 2]
    mirrored.copy_(compute("2.0 * a", mirrored))
    return _transform(spectrum, -1, 1, normalization).real.transpose(last, -1).contiguous()
