"""The one place where the ops meet wgpu. There they run as their references, but for the layers' fused activations."""

import torch

from .op import Op


def holds(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "wgpu"


def runs_natively(call: Op) -> bool:
    from ..wgpu import for_ops

    return for_ops.runs_natively(call.reference)


def fused(call: Op, activation: str) -> torch.Tensor | None:
    """A layer's result from one kernel, or None if it must be made of separate ops."""
    from ..wgpu import for_ops

    return for_ops.layer(call.name, **vars(call.replace(activation=activation)))
