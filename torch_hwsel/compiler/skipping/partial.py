"""The part of a skipped output that was computed, and the ops for which that part is enough.

A script may take hidden states or logits from the model, and compute its own loss. That seldom needs the padding.
"""

from typing import Any, NamedTuple

import torch

from ..runtime.copies import without_repeats

_aten = torch.ops.aten
COPIES = (_aten._to_copy, _aten.clone)
_VIEWS = [
    getattr(_aten, name) for name in "slice select permute transpose t expand squeeze unsqueeze alias detach".split()
]
_RESHAPES = (_aten.view, _aten._unsafe_view, _aten._reshape_alias)
_PICKS = (_aten.index, _aten.index_select, _aten.gather, _aten.masked_select)


class Partial(NamedTuple):
    values: torch.Tensor  # with zeros where they are not known
    is_known: torch.Tensor  # of the same shape, and expanded along the features

    def is_whole(self) -> bool:
        return bool(without_repeats(self.is_known).all())

    def _covers(self, is_unread: torch.Tensor) -> bool:
        return bool((without_repeats(self.is_known) | without_repeats(is_unread)).all())

    def moved(self, op: Any, args: Any, kwargs: Any) -> "Partial | None":
        """After an op that only copies or views it."""
        if op.overloadpacket in COPIES:
            is_known = without_repeats(self.is_known).contiguous().expand_as(self.is_known)
        elif op.overloadpacket in _VIEWS:
            is_known = op(self.is_known, *args, **kwargs)
        elif op.overloadpacket in _RESHAPES and op is not _aten.view.dtype:
            is_known = self.is_known.reshape(args[0])
        else:
            return None
        return Partial(op(self.values, *args, **kwargs), is_known)

    def is_enough_for(self, op: Any, args: Any, kwargs: Any) -> bool:
        """Whether the op picks only what is known, or masks all the rest."""
        if op.overloadpacket in _PICKS:
            return bool(op(self.is_known, *args, **kwargs).all())
        if op is _aten.mul.Tensor and type(args[0]) is torch.Tensor and not args[0].requires_grad:
            return self._covers(without_repeats(args[0]) == 0)
        return op is _aten.masked_fill.Scalar and self._covers(args[0])

    def is_enough_for_loss(self, target: torch.Tensor, ignore_index: int) -> bool:
        """For cross entropy, which has its classes along axis 1."""
        shape = self.values.shape
        is_regular = (
            type(target) is torch.Tensor and target.dtype is torch.int64 and target.device == self.values.device
        )
        return (
            is_regular
            and len(shape) > 1
            and target.shape == shape[:1] + shape[2:]
            and self._covers((target == ignore_index)[:, None])
        )

    def is_zero_elsewhere(self) -> bool:
        """For the gradient of such values."""
        return self._covers(~self.values.any(-1, keepdim=True))
