"""Tensors whose storage is a GPU buffer.

They are plain `torch.Tensor`s, so views, strides and autograd are torch's own. The buffer hangs on
the storage object, and holds the same bytes that the CPU would.
"""

from collections.abc import Sequence
from typing import Any

import torch

from hwsel_kernels.runtime import layout

from ..._torch_private import privateuse
from ..driver import buffers, runtime
from ..driver.buffers import Block


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return layout.dense_strides(shape, reversed(range(len(shape))))


def empty(
    device: torch.device, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
) -> torch.Tensor:
    strides = contiguous_strides(shape) if strides is None else strides
    if min((*shape, *strides), default=0) < 0 or len(shape) > 64 or len(shape) != len(strides):
        raise RuntimeError(f"cannot create a tensor of shape {tuple(shape)} and strides {tuple(strides)}")
    owner = runtime.of(device.index)
    block = owner.allocate(span(shape, strides) * dtype.itemsize)
    return over(block, privateuse.describe(owner.index, shape, strides, dtype))


def over(block: Block, description: privateuse.Description) -> torch.Tensor:
    tensor = privateuse.tensor_at(block.address, description)
    tensor.untyped_storage().block = block  # type: ignore[attr-defined]
    return tensor


def block_of(tensor: torch.Tensor) -> Block:
    storage = tensor.untyped_storage()
    if block := getattr(storage, "block", None) or buffers.LOANS.get(storage.data_ptr(), lambda: None)():
        return block
    if tensor.device.type == "wgpu":
        raise NotImplementedError("wgpu cannot use a slice of a storage, or a tensor that another library made")
    raise RuntimeError(f"expected all tensors to be on one device, but found wgpu and {tensor.device}")


def grown(tensor: torch.Tensor, count: int) -> torch.UntypedStorage:
    """A storage of `count` elements on `tensor`'s own block, so that its views go on sharing its values."""
    block = block_of(tensor)
    if not tensor.untyped_storage().nbytes():  # torch makes every out= tensor so. It has no values to share.
        return empty(tensor.device, (count,), tensor.dtype).untyped_storage()
    if count * tensor.itemsize > block.size:
        larger = empty(tensor.device, (count * tensor.itemsize,), torch.uint8)
        held = over(block, privateuse.describe(block.runtime.index, (block.size,), (1,), torch.uint8))
        larger[: block.size] = held
        block.runtime.exchange(block, block_of(larger))
    return over(block, privateuse.describe(block.runtime.index, (count,), (1,), tensor.dtype)).untyped_storage()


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
    """Fill `tensor`, which is dense and starts its storage, from a CPU tensor that broadcasts to it."""
    size = tensor.numel() * tensor.itemsize
    if not size:
        return
    staging = torch.empty(layout.cdiv(size, 4) * 4, dtype=torch.uint8, device="cpu")
    staging.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(values.detach())
    block = block_of(tensor)
    block.runtime.write(block, staging.numpy().data)
