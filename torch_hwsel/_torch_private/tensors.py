"""Tensors' memory, and trees of tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

_c: Any = torch._C
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
leaves_with_paths: Callable[[Any], list[tuple[Any, Any]]] = _pytree.tree_leaves_with_path
leaf_at: Callable[[Any, Any], Any] = _pytree.key_get
map_leaves: Callable[..., Any] = _pytree.tree_map
map_tensors = functools.partial(_pytree.tree_map_only, torch.Tensor)


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def storage_id(tensor: torch.Tensor) -> int:
    """Fake tensors have one too."""
    return int(tensor.untyped_storage()._cdata)


def storage_at(address: int, device: torch.device, nbytes: int) -> Any:
    """It does not own the memory."""
    return _c._construct_storage_from_data_pointer(address, device, nbytes)


def clone_all(tensors: list[torch.Tensor]) -> Any:
    """They have one dtype. Many floating ones take a few launches together."""
    is_batch = len(tensors) > 1 and tensors[0].dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    return torch._foreach_mul(tensors, 1) if is_batch else [tensor.clone() for tensor in tensors]


def copy_all(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """The tensors of one dtype take a few launches together."""
    for dtype in {tensor.dtype for tensor in destinations}:
        chosen = [i for i, tensor in enumerate(destinations) if tensor.dtype == dtype]
        if len(chosen) == 1:
            destinations[chosen[0]].copy_(sources[chosen[0]])
        else:
            torch._foreach_copy_([destinations[i] for i in chosen], [sources[i] for i in chosen])


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail as torch's own kernels do on a bad index, without waiting for the device."""
    torch._assert_async(condition, message)


without_subclasses = _c.DisableTorchFunctionSubclass  # a context manager, in which no subclass sees torch's functions
without_memory: Callable[..., Any] = torch.Tensor._make_wrapper_subclass  # the class, the shape, strides and offset


def with_same_layout(op: Any, args: Any, kwargs: Any, tensor: torch.Tensor) -> Any:
    """For a tensor `without_memory`, after an op has changed the layout of its values in place."""
    from torch.utils._python_dispatch import return_and_correct_aliasing

    return return_and_correct_aliasing(op, args, kwargs, tensor)
