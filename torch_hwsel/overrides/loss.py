"""Cross entropy. torch makes it of a log-softmax and a lookup, and keeps the log-softmax for its backward."""

from typing import Any

import torch

from .. import _torch_private as private
from ..ops.cross_entropy import REDUCTIONS, CrossEntropy
from .override import NO_KERNEL, TOO_SMALL, TRACED, Override, objection

_SMALLEST = 2**25  # logits: where the GPU time saved passes the host time added


def _cross_entropy(
    keyset: Any, logits: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None = None, reduction: int = 1,
    ignore_index: int = -100, label_smoothing: float = 0.0,
) -> torch.Tensor | str:  # fmt: skip
    if not private.is_plain_eager(keyset):
        return TRACED
    if logits.numel() < _SMALLEST:
        return TOO_SMALL
    if not 0 <= reduction < len(REDUCTIONS):
        return NO_KERNEL
    call = CrossEntropy(logits, target, weight, ignore_index, REDUCTIONS[reduction], label_smoothing)
    return objection(call, "loss") or call.expand()


OVERRIDES = [Override("cross_entropy_loss", _cross_entropy, composite=True)]
