"""Cross entropy. torch makes it of a log-softmax and a lookup, and keeps the log-softmax for its backward."""

from typing import Any

import torch

from .. import _torch_private as private
from ..ops.cross_entropy import REDUCTIONS, CrossEntropy
from . import cards
from .override import HOOKED, NO_KERNEL, TOO_SMALL, TRACED, Override, objection


def _cross_entropy(
    keyset: Any, logits: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None = None, reduction: int = 1,
    ignore_index: int = -100, label_smoothing: float = 0.0,
) -> torch.Tensor | str:  # fmt: skip
    if not private.is_plain_eager(keyset):
        return TRACED
    if logits.numel() < cards.smallest(logits, "loss"):
        return TOO_SMALL
    if private.saved_tensors_are_hooked():
        return HOOKED
    if not 0 <= reduction < len(REDUCTIONS):
        return NO_KERNEL
    call = CrossEntropy(logits, target, weight, ignore_index, REDUCTIONS[reduction], label_smoothing)
    return objection(call, "loss") or call.expand()


OVERRIDES = [Override("cross_entropy_loss", _cross_entropy, composite=True)]
