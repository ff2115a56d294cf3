"""Convolution as an implicit matrix product, which gathers its pixels: for any strides and groups."""

import math

import triton
import triton.language as tl

from ..blocks import epilogue, formulas, indexing
from ..blocks.epilogue import Epilogue, Results
from ..runtime import layout
from ..runtime.builder import Builder
from ..tuning.tiles import Tile
from .problem import Problem, Tensors


@triton.jit
def hwsel_conv2d(
    out: tl.tensor,
    pre: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    C: tl.tensor,
    bias_stride: tl.tensor,
    image: tl.tuple,
    out_image: tl.tuple,
    x_strides: tl.tuple,
    w_strides: tl.tuple,
    out_strides: tl.tuple,
    stride: tl.tuple,
    padding: tl.tuple,
    dilation: tl.tuple,
    R: tl.constexpr,
    S: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    BY_TAP: tl.constexpr,
    X_PLANAR: tl.constexpr,
    OUT_PLANAR: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """BM pixels by BN of a group's N output channels, from its C input channels and R by S taps.

    `BY_TAP` keeps each block of terms within one tap, so that channels load as vectors. Without it
    blocks run across taps, which wastes less when there are few channels.
    """
    group, row, column = indexing.tile_position(indexing.program(WIDE), tl.cdiv(M, BM), tl.cdiv(N, BN))
    m, n = row * BM + tl.arange(0, BM), column * BN + tl.arange(0, BN)
    picture, out_y, out_x = (m // out_image[1] // out_image[0], m // out_image[1] % out_image[0], m % out_image[1])
    top, left = out_y * stride[0] - padding[0], out_x * stride[1] - padding[1]
    channel = group * N + n
    corners = group * C * x_strides[1] + picture * x_strides[0] + top * x_strides[2] + left * x_strides[3]
    top, left = top[:, None], left[:, None]
    w += channel[None, :] * w_strides[0]
    k = indexing.lanes(BK, WIDE)
    # Plain multiply-adds are twice as fast if the rows of their second operand are dense.
    SWAPS: tl.constexpr = X_PLANAR and PRECISION == "ieee" and x.dtype.element_ty == tl.float32
    total = tl.zeros((BN, BM) if SWAPS else (BM, BN), tl.float32)
    for step in range(R * S * tl.cdiv(C, BK) if BY_TAP else tl.cdiv(R * S * C, BK)):
        if BY_TAP:
            tap, c = row * 0 + step // tl.cdiv(C, BK), step % tl.cdiv(C, BK) * BK + k
            live = c < C
            down, along = tap // S * dilation[0], tap % S * dilation[1]
            y_at, x_at = top + down, left + along
        else:
            tap, c = (step * BK + k) // C, (step * BK + k) % C
            live = tap < R * S
            down, along = tap // S * dilation[0], tap % S * dilation[1]
            y_at, x_at = top + down[None, :], left + along[None, :]
        seen = (m < M)[:, None] & (y_at >= 0) & (y_at < image[0]) & (x_at >= 0) & (x_at < image[1])
        x_offsets = c * x_strides[1] + down * x_strides[2] + along * x_strides[3]
        w_offsets = c * w_strides[1] + tap // S * w_strides[2] + tap % S * w_strides[3]
        pixels = tl.load(x + indexing.grid(corners, x_offsets, X_PLANAR), seen & live[None, :], 0.0)
        weights = tl.load(w + w_offsets[:, None], live[:, None] & (n < N)[None, :], 0.0)
        pixels, weights = formulas.rounded(pixels, PRECISION), formulas.rounded(weights, PRECISION)
        if SWAPS:
            total = formulas.multiply(weights.T, pixels.T, total, PRECISION)
        else:
            total = formulas.multiply(pixels, weights, total, PRECISION)
    total = epilogue.add_bias(total.T if SWAPS else total, bias, bias_stride, channel, (group + 1) * N)
    # The output is dense, so a picture's pixels are evenly spaced.
    starts = picture * out_strides[0] + m % (out_image[0] * out_image[1]) * out_strides[3]
    offsets = indexing.grid(starts, channel * out_strides[1], OUT_PLANAR)
    epilogue.store(out, pre, offsets, (m < M)[:, None] & (n < N)[None, :], total, ACTIVATION)


def plan(builder: Builder, p: Problem, tensors: Tensors, finish: Epilogue, tile: Tile, precision: str) -> Results:
    groups, m, n, _ = p.sizes
    channels = p.w_shape[1]
    by_tap = channels >= 16
    block_n = layout.power_of_two(n, 16, tile.n)
    block_k = layout.power_of_two(channels, 16, tile.k) if by_tap else 16
    programs = groups * layout.cdiv(m, tile.m) * layout.cdiv(n, block_n)
    sizes = m, n, channels, finish.bias_stride, p.x_shape[2:], p.out_shape[2:]
    steps = p.x_strides, p.w_strides, p.out_strides, p.stride, p.padding, p.dilation
    x_planar = p.x_strides[1] != 1 or not by_tap
    out_planar = p.out_strides[1] != 1 and math.prod(p.out_shape[2:]) % 16 != 0
    tiling = tile.m, block_n, block_k, by_tap, x_planar, out_planar, p.wide
    constants = *sizes, *steps, *p.w_shape[2:], finish.formula(p.dtype), precision, *tiling
    results = finish.allocate(builder, p.result[0], p.dtype, p.result[1])
    builder.launch(
        hwsel_conv2d, programs, *results, *tensors, constants=constants, warps=tile.warps, stages=tile.stages
    )
    return results
