"""A sketch stands for a tensor in a comparison, so that no run has to keep its results while the next one runs.

The difference of two sketches is a relative error for large elements, and an error relative to the typical element for
small ones. In a large tensor a few elements share each entry, with weights of either sign, so one wrong element shows.
"""

import functools
import random
from collections.abc import Iterator

import torch

_EXACT_UP_TO = 1 << 16  # elements, each with an entry of its own
_MOST_IN_AN_ENTRY = 16
_PIECE = 1 << 23  # elements that are converted at a time
_INFINITY, _NAN = 100.0, 1000.0  # their entries. That of the largest float32 is below 90.
_LARGEST_HALF = torch.finfo(torch.float16).max
_MODULUS = 8191  # Integers are compared by their remainders, which a float32 holds exactly.


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover it. They depend on its shape, and not on its strides."""
    if tensor.numel() <= _PIECE:
        yield tensor
        return
    axis = next(axis for axis, size in enumerate(tensor.shape) if size > 1)
    for piece in tensor.split(max(1, tensor.shape[axis] * _PIECE // tensor.numel()), axis):
        yield from pieces(piece)


def _widened(piece: torch.Tensor) -> torch.Tensor:
    return piece if piece.dtype is torch.float64 else piece.float()


def typical_size(tensor: torch.Tensor) -> torch.Tensor | None:
    """The mean size of its elements, leaving out whole numbers: zeros, and the huge values of masks."""
    if not (tensor := _real(tensor)).is_floating_point():
        return None
    sums, counts = [], []
    for piece in pieces(tensor):
        sizes = _widened(piece).abs()
        is_fraction = sizes.floor() < sizes
        sums.append(sizes.where(is_fraction, 0).sum())
        counts.append(is_fraction.sum())
    mean = functools.reduce(torch.add, sums) / functools.reduce(torch.add, counts)
    # Below the smallest normal number, the steps between numbers get no finer.
    return mean.nan_to_num(1.0).clamp(min=torch.finfo(tensor.dtype).tiny)


@functools.cache
def _weights(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Their squares add up to about 1, so independent errors keep their size."""
    dice = random.Random(0)
    weights = [dice.choice((-1, 1)) * dice.uniform(0.8, 1.2) / count**0.5 for _ in range(count)]
    return torch.tensor(weights, dtype=dtype, device=device)[:, None]


def sketch(tensor: torch.Tensor, typical: torch.Tensor | None) -> torch.Tensor:
    """Tensors that are to be compared need the same `typical`."""
    tensor, entries = _real(tensor), []
    shared = min(-(-tensor.numel() // _EXACT_UP_TO), _MOST_IN_AN_ENTRY)
    for piece in pieces(tensor):
        if typical is None:
            values = piece.long().remainder(_MODULUS).float()
        else:
            values = _widened(piece)
            if tensor.dtype is torch.float16:  # Rounding can take its largest numbers to infinity.
                values = values.clamp(-_LARGEST_HALF, _LARGEST_HALF)
            values = (values / typical).asinh().nan_to_num(_NAN, _INFINITY, -_INFINITY)
        values = values.flatten()
        if shared > 1:
            if spare := -len(values) % shared:
                values = torch.cat([values, values.new_zeros(spare)])
            values = (values.view(shared, -1) * _weights(shared, values.dtype, values.device)).sum(0)
        entries.append(values)
    return torch.cat(entries) if len(entries) > 1 else entries[0]
