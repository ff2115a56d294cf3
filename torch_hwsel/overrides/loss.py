"""Cross entropy. torch makes it of a log-softmax and a lookup, and keeps the log-softmax for its backward."""

import torch

from .. import _torch_private as private
from ..ops.cross_entropy import REDUCTIONS, CrossEntropy
from . import cards
from .override import HOOKED, NO_KERNEL, TOO_SMALL, Override, override, unsupported_op


@override("cross_entropy_loss")
class CrossEntropyLoss(Override):
    logits: torch.Tensor
    target: torch.Tensor
    weight: torch.Tensor | None = None
    reduction: int = 1
    ignore_index: int = -100
    label_smoothing: float = 0.0

    is_composite = True

    def unsupported(self) -> str | None:
        if self.logits.numel() < cards.smallest(self.logits, "loss"):
            return TOO_SMALL
        return None if 0 <= self.reduction < len(REDUCTIONS) else NO_KERNEL

    def run(self) -> torch.Tensor | str:
        if private.saved_tensors_are_hooked():
            return HOOKED
        settings = self.ignore_index, REDUCTIONS[self.reduction], self.label_smoothing
        call = CrossEntropy(self.logits, self.target, self.weight, *settings)
        # Whether the op is covered also depends on autocast, which is no part of the key.
        return unsupported_op(call, "loss") or call.expand()


OVERRIDES: list[type[Override]] = [CrossEntropyLoss]
