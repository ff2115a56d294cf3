"""The one cache of plans: what was worked out from some arguments' layouts, and serves all that share them."""

from collections.abc import Hashable
from typing import Any

import torch

_MOST = 16384

# None stands for ATen. Callers look here themselves, since a call of ours would cost as much as the lookup.
CACHE: dict[Hashable, Any] = {}


def keep(key: Hashable, plan: Any) -> Any:
    if len(CACHE) >= _MOST:
        CACHE.clear()
    CACHE[key] = plan
    return plan


def layout(tensor: torch.Tensor | None) -> Hashable:
    """A tensor's part of a key. A process has one kind of GPU, so the index serves, and is cheaper than the device."""
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device())
