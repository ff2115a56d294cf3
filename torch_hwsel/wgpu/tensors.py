"""Tensors whose storage is a GPU buffer.

They are plain `torch.Tensor`s, so views, strides and autograd are torch's own. The buffer hangs on
the storage object, and holds the same bytes that the CPU would.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from hwsel_kernels.runtime import layout

from . import _private, runtime
from .runtime import Block

# Far enough apart that torch's overlap checks see separate storages, and never a mapped address.
_addresses = itertools.cycle(range(1 << 62, 1 << 63, 1 << 32))
# Pickling reaches a storage through its bare address.
_by_address: weakref.WeakValueDictionary[int, Block] = weakref.WeakValueDictionary()


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return layout.dense_strides(shape, reversed(range(len(shape))))


def empty(
    device: torch.device, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> torch.Tensor:
    strides = contiguous_strides(shape) if strides is None else strides
    if min((*shape, *strides), default=0) < 0 or len(shape) > 64:
        raise RuntimeError(f"cannot create a tensor of shape {tuple(shape)} and strides {tuple(strides)}")
    owner = runtime.of(device.index)
    block = owner.allocate(span(shape, strides) * dtype.itemsize)
    _by_address[address := next(_addresses)] = block
    tensor = _private.tensor_at(address, owner.index, shape, strides, dtype)
    tensor.untyped_storage().block = block  # type: ignore[attr-defined]
    return tensor


def block_of(tensor: torch.Tensor) -> Block:
    storage = tensor.untyped_storage()
    return getattr(storage, "block", None) or _by_address[storage.data_ptr()]


def storage_like(storage: Any, device: torch.device) -> torch.UntypedStorage:
    """A copy of `storage` on `device`."""
    return empty(device, (storage.nbytes(),), torch.uint8).untyped_storage().copy_(storage)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor with the same strides and the same stored values."""
    first, size = (
        int(tensor.storage_offset()) * tensor.itemsize,
        span(tensor.shape, tensor.stride()) * tensor.itemsize,
    )
    if size == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    block, lead = block_of(tensor), first % 4
    data = block.runtime.read(block, first - lead, layout.cdiv(lead + size, 4) * 4)
    flat = torch.frombuffer(data, dtype=torch.uint8)[lead : lead + size].clone()
    return flat.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())


def upload(values: torch.Tensor, tensor: torch.Tensor) -> None:
    """Fill `tensor`, which is dense and owns its whole storage, from a CPU tensor that broadcasts to it."""
    size = tensor.numel() * tensor.itemsize
    staging = torch.empty(layout.cdiv(size, 16) * 16, dtype=torch.uint8, device="cpu")
    staging.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(values.detach())
    if size:
        block = block_of(tensor)
        block.runtime.write(block, 0, staging.numpy())
