"""What is known of a call before it runs."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ... import _torch_private as private
from ..values import main_device

_DEEPEST = 4  # levels of containers to look into. Dynamo's guards see the rest.
Shapes = tuple[torch.Size, ...]


class Signature(NamedTuple):
    """Calls that differ only in their tensors' sizes."""

    arguments: tuple[Any, ...]
    device: torch.device
    is_training: bool | None  # None for a function
    has_gradients: bool
    autocast: torch.dtype | None

    def describe(self, shapes: Shapes | None, sizes: str = "") -> str:
        words = {True: ["training"], False: ["evaluation"], None: []}[self.is_training]
        words.append(f"on {self.device}")
        if not self.has_gradients:
            words.append("without gradients")
        if self.autocast:
            words.append(f"under {str(self.autocast).removeprefix('torch.')} autocast")
        sizes = sizes or ("varying shapes" if shapes is None else " ".join(str([*shape]) for shape in shapes[:6]))
        return f"{' '.join(words)}, {sizes or 'no tensors'}"


def _signature(values: Iterable[Any], tensors: list[torch.Tensor], depth: int = 0) -> tuple[Any, ...]:
    signature: list[Any] = []
    for value in values:
        if type(value) in private.PLAIN_TYPES and not value.is_nested:
            tensors.append(value)
            signature.append((value.dtype, value.dim(), value.requires_grad))
        elif value is None or type(value) is bool:
            signature.append(value)
        elif isinstance(value, list | tuple) and depth < _DEEPEST:
            signature.append(_signature(value, tensors, depth + 1))
        elif isinstance(value, Mapping) and depth < _DEEPEST:
            signature.append(_signature(value.values(), tensors, depth + 1))
        else:
            signature.append(type(value))
    return tuple(signature)


@functools.cache
def _autocast_name(device: torch.device) -> str | None:
    """Asking a device for its type takes longer than the rest of `classify`."""
    return device.type if torch.amp.is_autocast_available(device.type) else None


def classify(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Signature, Shapes]:
    tensors: list[torch.Tensor] = []
    arguments = (*kwargs, *_signature((*args, *kwargs.values()), tensors))
    device = main_device([t.device for t in tensors])
    name = _autocast_name(device)
    autocast = torch.get_autocast_dtype(name) if name and torch.is_autocast_enabled(name) else None
    is_training = model.training if isinstance(model, torch.nn.Module) else None
    signature = Signature(arguments, device, is_training, torch.is_grad_enabled(), autocast)
    return signature, tuple([t.shape for t in tensors])
