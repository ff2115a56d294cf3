"""Runs ops with other rounding than their types have. How far that moves a result is how far rounding can explain.

No fixed tolerance could say as much. A gradient that cancels to zero is all rounding error, and where rounding tips a
relu or a maximum the other way, some elements change entirely.
"""

from typing import Any

import torch

from ... import _torch_private as private
from ..values import tensors_in
from . import sketches
from .copies import without_repeats

_NEAREST_ROUNDS = 5  # Each rounds to the nearest of other numbers. Between them they move every number up and down.
# The last two round all of float32 up, and then down. Errors that go one way do not cancel in a long sum, as when
# every element has had the same inexact mean subtracted. The half types do such arithmetic in float32 too.
ROUNDS = _NEAREST_ROUNDS + 2
# The integer type with a float's bits, and the steps between the numbers that coarse rounding keeps.
_GRIDS = {
    torch.float64: (torch.int64, 1025),
    torch.float32: (torch.int32, 65),
    torch.float16: (torch.int16, 3),
    torch.bfloat16: (torch.int16, 3),
}
_TF32_STEPS = 3 << 13  # It has 13 bits fewer than float32.


def _round_in_place(tensor: torch.Tensor, round_: int, steps: int | None = None) -> torch.Tensor:
    """Equal numbers stay equal, and rounding twice changes nothing more, so ties remain ties.

    No number reaches or leaves a whole one. An index that is computed from it, or a probability, stays in its range.
    """
    real = torch.view_as_real(tensor) if tensor.is_complex() and not tensor.is_conj() else tensor
    if real.dtype not in _GRIDS or real.layout != torch.strided or real.is_meta:
        return tensor
    real = without_repeats(real)
    integer, steps = _GRIDS[real.dtype][0], steps or _GRIDS[real.dtype][1]
    for piece in sketches.pieces(real):
        bits = piece.view(integer)
        moves = bits.remainder(steps)  # towards zero
        if round_ < _NEAREST_ROUNDS or real.itemsize == 2:
            moves = (moves + max(1, steps // _NEAREST_ROUNDS) * round_).remainder(steps) - steps // 2
        else:
            is_away_from_zero = (piece > 0) if round_ == _NEAREST_ROUNDS else (piece < 0)
            moves = (moves - steps).where(is_away_from_zero & (moves > 0), moves)
        rounded = (bits - moves).view(piece.dtype)
        stays_between = (rounded.floor() == piece.floor()) & (rounded.ceil() == piece.ceil())
        piece.copy_(rounded.where(stays_between, piece))
    return tensor


def _may_use_tf32(op: Any) -> bool:
    if "convolution" in op.name():
        return private.conv_allows_tf32()
    return op.name().endswith("mm") and private.matmul_allows_tf32()


class Coarse(private.DispatchMode):
    """It changes no tensor that the op would have left alone."""

    def __init__(self, round_: int) -> None:
        super().__init__()
        self._round = round_

    def round(self, tensor: torch.Tensor) -> None:
        _round_in_place(tensor, self._round)

    def _as_tf32(self, value: Any) -> Any:
        is_operand = isinstance(value, torch.Tensor) and value.is_cuda and value.dtype is torch.float32
        return _round_in_place(value.clone(), self._round % _NEAREST_ROUNDS, _TF32_STEPS) if is_operand else value

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        writes = private.op_schema(op).is_mutable and torch.Tag.inplace_view not in op.tags
        if _may_use_tf32(op) and not writes:
            args = [*map(self._as_tf32, args)]
        results = op(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in op.tags:  # Other random numbers would be no rounding error.
            given = set() if writes else set(map(private.storage_id, tensors_in((args, kwargs))))
            for result in tensors_in(results):
                if private.storage_id(result) not in given:
                    self.round(result)
        return results


def _converted(values: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return private.map_tensors(lambda tensor: tensor.to(new) if tensor.dtype is old else tensor, values)


class Exact(private.DispatchMode):
    """Runs the CPU's float32 ops in float64, which shows the error that arises inside them.

    The CPU adds up long rows in order, so a softmax over a vocabulary is further off than coarse rounding makes it.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, schema = kwargs or {}, private.op_schema(op)
        tensors = tensors_in((args, kwargs))
        writes = schema.is_mutable or any(argument.name.startswith("running_") for argument in schema.arguments)
        sets_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
        floats = {(tensor.device.type, tensor.dtype) for tensor in tensors if tensor.is_floating_point()}
        is_plain = not (writes or sets_dtype or op.is_view or torch.Tag.nondeterministic_seeded in op.tags)
        if not is_plain or floats != {("cpu", torch.float32)} or any(tensor.is_complex() for tensor in tensors):
            return op(*args, **kwargs)
        args, kwargs = _converted((args, kwargs), torch.float32, torch.float64)
        results = _converted(op(*args, **kwargs), torch.float64, torch.float32)
        return _converted(results, torch.complex128, torch.complex64)


def other_roundings(device: torch.device) -> list[Coarse | Exact]:
    """In the order in which to try them."""
    coarse: list[Coarse | Exact] = [*map(Coarse, range(ROUNDS))]
    return [*coarse, Exact()] if device.type == "cpu" else coarse
