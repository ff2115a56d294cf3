"""Shape moves that the vmap rules share."""

import torch


def rank(tensor: torch.Tensor, dim: int | None) -> int:
    """The rank that the mapped function sees."""
    return tensor.dim() - (dim is not None)


def batch_first(tensor: torch.Tensor, dim: int | None, full_rank: int) -> torch.Tensor:
    """`tensor` with its batch dimension first, padded to broadcast against `full_rank` others."""
    if dim is None:
        return tensor
    return tensor.movedim(dim, 0)[(slice(None), *[None] * (full_rank - rank(tensor, dim)))]
