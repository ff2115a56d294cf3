"""Copies of tensors that keep their strides, since compiled code has those built in."""

from collections.abc import Sequence
from typing import Any

import torch

from ... import _torch_private as private


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Only the first element along each expanded axis. Nothing can be written to the others."""
    strides = tensor.stride()
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)] if 0 in strides else tensor


def laid_out_like(example: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A copy of the values with the example's strides. Only its elements are written, and no gaps between them."""
    copy = example.new_empty_strided(example.shape, example.stride())
    place = without_repeats(copy)
    place.copy_(values if place is copy else values[tuple(map(slice, place.shape))])
    return copy


class Copy(torch.autograd.Function):
    """`clone` keeps only the strides of a dense tensor."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        return laid_out_like(x, x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """As `Copy`, and quicker where it can be."""
    return tensor.clone() if tensor.is_contiguous() else Copy.apply(tensor)


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        return (*private.clone_all([*tensors]),)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        return gradients


def copies_of(tensors: list[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Several must be contiguous, and alike in their dtype and in needing a gradient. They then share a launch."""
    return _Copies.apply(*tensors) if len(tensors) > 1 else [copy_of(tensors[0])]
