"""What `torch.ops.hwsel` asks of the bridge."""

from typing import Any

import torch

from .._torch_private import privateuse
from .aten import convolution, matmul
from .aten.dispatch import Optional, runs_natively
from .aten.elementwise import ACTIVATIONS
from .replay import plans
from .shaders.shader import FLOATS, Unsupported

__all__ = ["layer", "runs_natively"]


def _conv2d(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: Optional,
    finish: str,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> torch.Tensor:
    stride, padding, dilation = ([each] if isinstance(each, int) else each for each in (stride, padding, dilation))
    return convolution.convolution(x, weight, bias, stride, padding, dilation, False, [0], groups, finish)


_LAYERS = {"linear": plans.planned(matmul.linear), "conv2d": plans.planned(_conv2d)}


def layer(
    name: str, x: torch.Tensor, weight: torch.Tensor, bias: Optional, activation: str, **settings: Any
) -> Optional:
    """None where a gradient is needed: torch's nodes for the separate ops cost less than one in Python would."""
    given = (x, weight) if bias is None else (x, weight, bias)
    if name not in _LAYERS or x.dtype not in FLOATS or not privateuse.is_plain(*given):
        return None
    if torch.is_grad_enabled() and any(t.requires_grad for t in given):
        return None
    try:
        return _LAYERS[name](x, weight, bias, ACTIVATIONS[activation], **settings)
    except Unsupported:
        return None
