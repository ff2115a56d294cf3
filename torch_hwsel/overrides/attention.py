"""float32 attention that torch would give to its math backend, which stores every score: grouped heads, above all.

Every other call goes on to torch, and may reach `fused_attention`. This one has an autograd node of its own, so it
takes only calls that nothing will repeat by another route.
"""

from typing import Any

import torch

from .. import _torch_private as private
from ..ops.attention import Attention
from . import cards
from .override import HOOKED, NO_KERNEL, TOO_SMALL, TRACED, Override, judged, objection

FUSED_OP = "_scaled_dot_product_efficient_attention"
_HALF = "torch's flash kernels take the half types"
_CHOSEN = "the program has chosen among torch's attention backends"
_FUSED = f"see {FUSED_OP}"
_DROPOUT = "with dropout, whose numbers in torch's math backend we cannot repeat"


def objection_to_size(query: torch.Tensor, key: torch.Tensor, share: float = 1.0) -> str | None:
    """Why the dtype or shape rules the call out. It lets through a call that has `share` of the smallest size."""
    if query.dtype is not torch.float32:
        return _HALF if query.itemsize == 2 else NO_KERNEL
    if not (query.dim() == key.dim() == 4 and query.shape[0] == key.shape[0]):
        return NO_KERNEL
    # A program of the kernel has a block of queries, so a few of them leave most of it idle.
    if query.numel() * key.shape[2] < share * cards.smallest(query, "attention") or query.shape[2] < 32:
        return TOO_SMALL
    return None


def _objection(call: Attention) -> str | None:
    if call.is_causal and call.attn_mask is not None:  # torch refuses this
        return NO_KERNEL
    if min(call.query.shape[2], call.key.shape[2]) < call.query.shape[3]:  # our copies would outweigh its scores
        return TOO_SMALL
    return objection(call, "attention")


def _attention(keyset: Any, query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor | str:
    # First, since comparing a traced size would put a guard on it.
    if query.dtype is torch.float32 and not private.is_plain_eager(keyset):
        return TRACED
    if query.is_nested:
        return NO_KERNEL
    if reason := objection_to_size(query, key):
        return reason
    if not (torch.backends.cuda.mem_efficient_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()):
        return _CHOSEN
    if not private.attention_stores_scores(query, key, *args, **kwargs):
        return _FUSED
    call = Attention(query, key, *args, **kwargs)
    if call.dropout_p != 0:
        return _DROPOUT
    if private.saved_tensors_are_hooked():
        return HOOKED
    if reason := judged(call.plan_key(), _objection, call):
        return reason
    return call.run_stage(saves_copies=True, as_math=True)


OVERRIDES = [Override("scaled_dot_product_attention", _attention, composite=True, goes_on_to=FUSED_OP)]
