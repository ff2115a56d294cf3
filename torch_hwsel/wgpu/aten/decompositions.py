"""torch's decompositions that need help: those that round a half type midway, or let a bad index through."""

import functools
from typing import Any

import torch

from ..driver import faults
from ..shaders import pointwise
from .dispatch import KERNELS, aten, decomposed, in_float32

_ROUNDS_MIDWAY = """addr mish_backward reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward
    renorm multi_margin_loss multilabel_margin_loss_forward"""

for _name in _ROUNDS_MIDWAY.split():
    _op = getattr(aten, _name).default
    KERNELS[_op] = functools.partial(in_float32, functools.partial(decomposed, _op))


def _unpool(op: Any, x: torch.Tensor, indices: torch.Tensor, size: list[int], *rest: Any) -> Any:
    """The decomposition adds each plane's offset to the indices, so a bad one would land in another plane."""
    result = decomposed(op, x, indices, size, *rest)  # It comes first, so that a call that it refuses leaves no fault.
    if indices.device == x.device:
        pointwise.require(faults.INDEX, "!negative(a) && long_less(a, b)", "ii", indices, torch.Size(size).numel())
    return result


for _op in (aten.max_unpool2d.default, aten.max_unpool3d.default):
    KERNELS[_op] = functools.partial(_unpool, _op)


def _checking_classes(lowest: int, function: Any, x: torch.Tensor, target: torch.Tensor, *rest: Any) -> Any:
    result = function(x, target, *rest)
    if target.device == x.device:
        classes = x.shape[-1] if x.dim() else 1
        pointwise.require(faults.INDEX, "long_at_most(b, a) && long_less(a, c)", "iii", target, lowest, classes)
    return result


for _op, _lowest in ((aten.multi_margin_loss.default, 0), (aten.multilabel_margin_loss_forward.default, -1)):
    KERNELS[_op] = functools.partial(_checking_classes, _lowest, KERNELS[_op])
