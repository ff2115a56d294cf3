"""float32 attention."""

from typing import Any

import torch

from .. import _torch_private as private
from ..ops.attention import Attention
from .override import NO_KERNEL, TOO_SMALL, TRACED, Override, objection

# In multiply-adds of one product: where the GPU time saved passes the host time added.
_SMALLEST = 2**30
_HALF = "torch's flash kernels take the half types"
_CHOSEN = "the program has chosen among torch's attention backends"


def _attention(keyset: Any, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor | str:
    if query.dtype is not torch.float32:
        return _HALF if query.itemsize == 2 else NO_KERNEL
    if not private.is_plain_eager(keyset):
        return TRACED
    if not (query.dim() == key.dim() == 4 and query.shape[0] == key.shape[0]):
        return NO_KERNEL
    # A program of the kernel has a block of queries, so a few of them leave most of it idle.
    if query.numel() * key.shape[2] < _SMALLEST or query.shape[2] < 32:
        return TOO_SMALL
    if not (torch.backends.cuda.mem_efficient_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()):
        return _CHOSEN
    call = Attention(query, key, *args, **kwargs)
    if call.is_causal and call.attn_mask is not None:  # some of torch's backends refuse this
        return NO_KERNEL
    if reason := objection(call, splits=True):
        return reason
    # A program may view the result, so it is laid out as torch's would be.
    return call.stage(interleaved=not private.attention_stores_scores(query, key, *args, **kwargs)).call()[0]


OVERRIDES = [Override("scaled_dot_product_attention", _attention, composite=True)]
