"""The activations by name, as ATen computes them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

FORWARD: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}

# The backward of these reads their input. That of the others reads their output.
NEEDS_INPUT = frozenset({"gelu", "gelu_tanh", "silu"})


def _silu_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    gate = torch.sigmoid(x)  # aten.silu_backward has no derivative
    return grad * gate * (1 + x * (1 - gate))


BACKWARD: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "relu": lambda grad, y: torch.ops.aten.threshold_backward(grad, y, 0),
    "sigmoid": lambda grad, y: torch.ops.aten.sigmoid_backward(grad, y),
    "tanh": lambda grad, y: torch.ops.aten.tanh_backward(grad, y),
    "gelu": lambda grad, x: torch.ops.aten.gelu_backward(grad, x),
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": _silu_backward,
}


def canonical(name: str, asker: str) -> str:
    """`name` as the tables spell it. Case and surrounding space do not count, and `-` equals `_`."""
    spelt = name.strip().lower().replace("-", "_") if isinstance(name, str) else None
    if spelt not in FORWARD:
        raise ValueError(f"{asker}: unknown activation {name!r}. Use one of {', '.join(FORWARD)}")
    return spelt
