"""Embeddings' backward, and bags of embeddings."""

from typing import Any

import torch

from ..driver import faults
from ..shaders import pointwise
from ..shaders.shader import FLOATS, Unsupported
from .dispatch import Optional, aten, kernel

_SUM, _MEAN, _MAX = range(3)
_INDICES = (torch.int64, torch.int32)


@kernel(aten.embedding_dense_backward.default)
def embedding_backward(
    grad: torch.Tensor, indices: torch.Tensor, count: int, padding: int, by_frequency: bool
) -> torch.Tensor:
    if grad.dtype not in FLOATS:  # Anything wider would lose its precision here.
        raise Unsupported
    indices = indices.to(grad.device).flatten()
    rows = grad.reshape(len(indices), grad.shape[-1]).float()
    total = rows.new_zeros(count, rows.shape[1]).index_add_(0, indices, rows)
    if by_frequency:
        total /= rows.new_zeros(count, 1).index_add_(0, indices, rows.new_ones(len(rows), 1)).clamp_(min=1)
    if padding >= 0:
        total[padding].zero_()
    return total.to(grad.dtype)


@kernel(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    weight: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    scales: Optional = None,
    has_end: bool = False,
    padding: int = -1,
) -> tuple[torch.Tensor, ...]:
    """Returns the bags, each index's bag, each bag's size, and for a maximum the rows that gave it."""
    count = len(offsets) - has_end
    if not (weight.dtype in FLOATS and weight.dim() == 2 and indices.dim() == offsets.dim() == 1 and count >= 0):
        raise Unsupported
    if indices.dtype not in _INDICES or offsets.dtype not in _INDICES or (len(indices) and not count):
        raise Unsupported
    if scales is not None and (scales.shape, scales.dtype, mode) != (indices.shape, weight.dtype, _SUM):
        raise Unsupported
    indices, offsets = (t.to(weight.device, torch.int64) for t in (indices, offsets))
    if len(offsets):
        pointwise.require(faults.COUNT, "!nonzero(a) && long_at_most(b, c)", "iii", offsets[0], offsets, len(indices))
    places = torch.arange(len(indices), device=weight.device)
    bags = torch.searchsorted(offsets[:count], places, right=True) - 1
    used = indices != padding
    sizes = bags.new_zeros(count).index_add_(0, bags, used.long())
    rows, result = (
        weight.index_select(0, indices).float(),
        weight.new_zeros(count, weight.shape[1], dtype=torch.float32),
    )
    if mode != _MAX:
        rows = torch.where(used[:, None], rows if scales is None else rows * scales[:, None], 0)
        result.index_add_(0, bags, rows)
        result = result / sizes.clamp(min=1)[:, None] if mode == _MEAN else result
        return result.to(weight.dtype), bags, sizes, torch.zeros_like(sizes)
    spread, filled = bags[:, None].expand(rows.shape), sizes[:, None] > 0
    result.fill_(-torch.inf).scatter_reduce_(0, spread, torch.where(used[:, None], rows, -torch.inf), "amax")
    wins = used[:, None] & ~(rows < result.index_select(0, bags))
    first = torch.full_like(result, len(indices), dtype=torch.int32)
    first.scatter_reduce_(0, spread, torch.where(wins, places[:, None], len(indices)).int(), "amin")
    winners = torch.cat([indices, indices.new_zeros(1)])[first]
    return torch.where(filled, result, 0).to(weight.dtype), bags, sizes, winners


@kernel(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    grad: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    bags: torch.Tensor,
    sizes: torch.Tensor,
    winners: torch.Tensor,
    count: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Optional,
    padding: int = -1,
) -> torch.Tensor:
    if sparse:
        raise NotImplementedError("wgpu has no sparse tensors: make the EmbeddingBag with sparse=False")
    if grad.dtype not in FLOATS:
        raise Unsupported
    if mode == _MAX:
        return grad.new_zeros(count, grad.shape[1]).scatter_add_(0, winners, torch.where(sizes[:, None] > 0, grad, 0))
    rows = (grad.float() / sizes.clamp(min=1)[:, None] if mode == _MEAN else grad.float()).index_select(0, bags)
    rows = rows if scales is None else rows * scales[:, None]
    return embedding_backward(rows, indices, count, padding, by_frequency).to(grad.dtype)


@kernel(aten._embedding_bag_per_sample_weights_backward.default)
def scales_backward(
    grad: torch.Tensor,
    weight: torch.Tensor,
    indices: torch.Tensor,
    offsets: Any,
    bags: torch.Tensor,
    mode: int,
    padding: int = -1,
) -> torch.Tensor:
    if grad.dtype not in FLOATS:
        raise Unsupported
    indices = indices.to(grad.device)
    products = grad.index_select(0, bags).float() * weight.index_select(0, indices)
    return torch.where(indices != padding, products.sum(1), 0).to(grad.dtype)
