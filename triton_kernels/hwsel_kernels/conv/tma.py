"""Channels-last convolution by TMA.

A tile's pixels are a box of pictures, rows and columns. Each tap is that box shifted, and TMA fills
what falls outside the picture with zeros, so padding needs no masks.
"""

import itertools
import math

import triton
import triton.language as tl

from ..blocks import epilogue, formulas, indexing
from ..blocks.epilogue import Epilogue, Results
from ..runtime import layout
from ..runtime.builder import Builder
from ..tuning import target
from ..tuning.tiles import Tile
from .problem import Problem, Tensors


@triton.jit
def hwsel_conv2d_tma(
    out: tl.tensor_descriptor,
    pre: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    w: tl.tensor_descriptor,
    bias: tl.tensor,
    N: tl.tensor,
    C: tl.tensor,
    tiles: tl.tensor,
    bias_stride: tl.tensor,
    boxes: tl.tuple,
    padding: tl.tuple,
    dilation: tl.tuple,
    R: tl.constexpr,
    S: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PERSISTENT: tl.constexpr,
) -> None:
    for wave in tl.range(indexing.waves(tiles) if PERSISTENT else 1, flatten=PERSISTENT):
        tile = tl.program_id(0) + wave * tl.num_programs(0)
        box, channel = tile // tl.cdiv(N, BN), tile % tl.cdiv(N, BN) * BN
        picture = box // boxes[2] // boxes[1] * x.block_shape[0]
        top, left = box // boxes[2] % boxes[1] * x.block_shape[1], box % boxes[2] * x.block_shape[2]
        # Channels by pixels: a reshaped box stays in shared memory only as a dot's second operand.
        total = tl.zeros((BN, BM), tl.float32)
        for step in range(R * S * (C // BK)):
            tap, c = step % (R * S), step // (R * S) * BK
            y_at, x_at = top + tap // S * dilation[0] - padding[0], left + tap % S * dilation[1] - padding[1]
            pixels = x.load([picture, y_at, x_at, c]).reshape(BM, BK)
            total = formulas.multiply(w.load([channel, tap * C + c]), pixels.T, total, PRECISION)
        result = epilogue.add_bias(total.T, bias, bias_stride, channel + tl.arange(0, BN), N)
        epilogue.store_block(out, pre, (picture, top, left, channel), result, ACTIVATION)


def suits(p: Problem) -> bool:
    return (
        p.dtype.itemsize == 2
        and p.groups == 1
        and p.stride == (1, 1)
        and min(p.sizes) > 0
        and p.w_shape[1] % 64 == 0
        and p.w_shape[0] % 8 == 0
        and p.x_strides[1] == p.out_strides[1] == 1
        and all(p.x_strides[dim] % 8 == 0 and p.x_strides[dim] for dim in (0, 2, 3))
        and p.w_strides == layout.dense_strides(p.w_shape, (1, 3, 2, 0))
    )


def plan(builder: Builder, p: Problem, tensors: Tensors, finish: Epilogue, tile: Tile, precision: str) -> Results:
    """Both inputs must start on a 16-byte boundary."""
    _, _, n, terms = p.sizes
    extent = [p.out_shape[dim] for dim in (0, 2, 3)]

    def boxes(box: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(layout.cdiv(size, side) for size, side in zip(extent, box, strict=True))

    sides = itertools.product([2**i for i in range(9)], repeat=3)
    box = min((s for s in sides if math.prod(s) == tile.m), key=lambda s: math.prod(boxes(s)))
    tiles = math.prod(boxes(box)) * layout.cdiv(n, tile.n)
    programs = min(tiles, tile.resident * target.of(builder.device).multiprocessors or tiles)
    results = finish.allocate(builder, p.result[0], p.dtype, p.result[1])
    out_boxes = _nhwc(p.out_shape), _nhwc(p.out_strides), (*box, tile.n)
    sinks = [None if t is None else builder.descriptor(t, *out_boxes) for t in results]
    pixels = builder.descriptor(tensors.x, _nhwc(p.x_shape), _nhwc(p.x_strides), (*box, tile.k))
    weights = builder.descriptor(tensors.weight, (n, terms), (terms, 1), (tile.n, tile.k))
    sizes = n, p.w_shape[1], tiles, finish.bias_stride, boxes(box), p.padding, p.dilation, *p.w_shape[2:]
    constants = *sizes, finish.formula(p.dtype), precision, tile.m, tile.n, tile.k, tile.resident > 0
    args = *sinks, pixels, weights, tensors.bias
    builder.launch(hwsel_conv2d_tma, programs, *args, constants=constants, warps=tile.warps, stages=tile.stages)
    return results


def _nhwc(values: tuple[int, ...]) -> list[int]:
    return [values[dim] for dim in (0, 2, 3, 1)]
