"""float32 attention that torch would give to its math backend, which stores every score: grouped heads, above all.

Every other call goes on to torch, and may reach `fused_attention`. This one has an autograd node of its own, so it
takes only calls that nothing will repeat by another route.
"""

import torch

from .. import _torch_private as private
from ..ops.attention import Attention
from . import cards
from .override import HOOKED, NO_KERNEL, TOO_SMALL, Override, override, unsupported_op

FUSED_OP = "_scaled_dot_product_efficient_attention"
_HALF = "torch's flash kernels take the half types"
_CHOSEN = "the program has chosen among torch's attention backends"
_FUSED = f"see {FUSED_OP}"
_DROPOUT = "with dropout, whose numbers in torch's math backend we cannot repeat"


def unsupported_size(query: torch.Tensor, key: torch.Tensor, share: float = 1.0) -> str | None:
    """Why the dtype or shape rules the call out. It lets through a call that has `share` of the smallest size."""
    if query.dtype is not torch.float32:
        return _HALF if query.itemsize == 2 else NO_KERNEL
    if not (query.dim() == key.dim() == 4 and query.shape[0] == key.shape[0]):
        return NO_KERNEL
    # A program of the kernel has a block of queries, so a few of them leave most of it idle.
    if query.numel() * key.shape[2] < share * cards.smallest(query, "attention") or query.shape[2] < 32:
        return TOO_SMALL
    return None


def _is_torchs_choice() -> bool:
    return bool(torch.backends.cuda.mem_efficient_sdp_enabled() and torch.backends.cuda.math_sdp_enabled())


@override("scaled_dot_product_attention")
class ScaledDotProductAttention(Override):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    is_composite, goes_on_to = True, FUSED_OP

    def unsupported(self) -> str | None:
        return unsupported_size(self.query, self.key)

    def unsupported_in_a_graph(self) -> str | None:
        """`hw.compile` puts our op in the place of any of torch's backends, and may draw other numbers for dropout."""
        if not _is_torchs_choice():
            return _CHOSEN
        if self.is_causal and self.attn_mask is not None:
            return NO_KERNEL
        return unsupported_op(Attention(**vars(self)), "attention")

    def run(self) -> torch.Tensor | str:
        """Which backend torch would choose depends on switches that are no part of the key."""
        if not _is_torchs_choice():
            return _CHOSEN
        if not private.attention_stores_scores(**vars(self)):
            return _FUSED
        if self.dropout_p != 0:
            return _DROPOUT
        if private.saved_tensors_are_hooked():
            return HOOKED
        if self.is_causal and self.attn_mask is not None:  # torch refuses this.
            return NO_KERNEL
        if min(self.query.shape[2], self.key.shape[2]) < self.query.shape[3]:  # Our copies would outweigh its scores.
            return TOO_SMALL
        call = Attention(**vars(self))
        return unsupported_op(call, "attention") or call.run_stage(saves_copies=True, as_math=True)


OVERRIDES: list[type[Override]] = [ScaledDotProductAttention]
