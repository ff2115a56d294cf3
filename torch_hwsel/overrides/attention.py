"""float32 attention, as eager code calls it."""

from typing import Any

import torch

from .. import _torch_private as private
from ..ops import registry
from ..ops.attention import Attention
from .override import NO_KERNEL, TOO_SMALL, TRACED, Override, judged, objection

# In multiply-adds of one product: where the GPU time saved passes the host time added.
_SMALLEST = 2**29
# Batches of other lengths may follow one that comes this close, and should find their kernels compiled.
_CLOSE = 1 / 8
_HALF = "torch's flash kernels take the half types"
_CHOSEN = "the program has chosen among torch's attention backends"


def first_objection(query: torch.Tensor, key: torch.Tensor, close: float = 1.0) -> str | None:
    """Those that are quick to find. It lets through a call that has `close` times the smallest size."""
    if query.dtype is not torch.float32:
        return _HALF if query.itemsize == 2 else NO_KERNEL
    if not (query.dim() == key.dim() == 4 and query.shape[0] == key.shape[0]):
        return NO_KERNEL
    # A program of the kernel has a block of queries, so a few of them leave most of it idle.
    if query.numel() * key.shape[2] < _SMALLEST * close or query.shape[2] < 32:
        return TOO_SMALL
    return (
        None if torch.backends.cuda.mem_efficient_sdp_enabled() and torch.backends.cuda.math_sdp_enabled() else _CHOSEN
    )


def last_objection(call: Attention, with_backward: bool = False) -> str | None:
    return judged((call.plan_key(), call.dropout_p, with_backward), _objection, call, with_backward)


def _objection(call: Attention, with_backward: bool) -> str | None:
    if call.is_causal and call.attn_mask is not None:  # some of torch's backends refuse this
        return NO_KERNEL
    if reason := objection(call, "attention"):
        return reason
    too_small = call.query.numel() * call.key.shape[2] < _SMALLEST
    call.seeded(None, True).rehearse(with_backward, waits=too_small)
    return TOO_SMALL if too_small else None


def _attention(keyset: Any, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor | str:
    # First, since comparing a traced size would put a guard on it.
    if query.dtype is torch.float32 and not private.is_plain_eager(keyset):
        return TRACED
    if reason := first_objection(query, key, _CLOSE):
        return reason
    call = Attention(query, key, *args, **kwargs)
    if reason := last_objection(call):
        return reason
    # A program may view the result, so it is laid out as torch's would be.
    return registry.apply(call.stage(not private.attention_stores_scores(query, key, *args, **kwargs)))[0]


OVERRIDES = [Override("scaled_dot_product_attention", _attention, composite=True)]
