"""float32 attention as compiled code calls it: torch's memory-efficient op, and that op's backward.

Either of ours may pair with one of torch's, unless there is dropout. So our forward marks the generator state
that it returns, and from its first call on, our backward stays in place for the results that bear the mark.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .. import _torch_private as private
from ..ops import plans, registry
from ..ops.attention import Attention
from .attention import first_objection, last_objection
from .override import NO_KERNEL, ON, TRACED, Override, judged

_OP = "_scaled_dot_product_efficient_attention"
_MARK = -1  # as an offset on the CPU, where torch also keeps it outside CUDA graphs
_CAPTURED = "compiled with dropout, in a CUDA graph"
_TORCHS = "its forward was torch's"


def _forward(
    keyset: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None,
    keeps_sums: bool, dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
) -> Any:  # fmt: skip
    call = Attention(query, key, value, bias, dropout_p, is_causal, scale)
    if reason := _objection(call, keeps_sums):
        return reason
    captured = query.is_cuda and torch.cuda.is_current_stream_capturing()
    if captured and dropout_p > 0:
        return _CAPTURED
    _install_backward(query.device.type.upper())
    seed = query.new_empty((), dtype=torch.int64)
    with torch.no_grad():
        out, stats = registry.apply(call.seeded(_seeds(seed.random_(), query) if dropout_p > 0 else None, True))
    queries = query.shape[2] * keeps_sums
    largest, inverse = stats[..., :queries].unbind(2)
    sums = F.pad(largest - inverse.masked_fill(inverse == 0, 1).log(), (0, -queries % 32), value=math.inf)
    return out, sums, seed, torch.empty_like(seed) if captured else torch.tensor(_MARK, device="cpu")


def _objection(call: Attention, with_backward: bool) -> str | None:
    if reason := first_objection(call.query, call.key):
        return reason
    if call.key.shape[1] != call.query.shape[1]:
        return NO_KERNEL
    return TRACED if private.functorch_active() or private.forward_ad_active() else last_objection(call, with_backward)


def _seeds(seed: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
    from hwsel_kernels import attention

    return attention.seeds_from(seed.to(query.device), query)


def _backward(
    keyset: Any, grad: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
    bias: torch.Tensor | None, out: torch.Tensor, sums: torch.Tensor, seed: torch.Tensor, offset: torch.Tensor,
    dropout_p: float, wanted: Sequence[bool], is_causal: bool = False, *, scale: float | None = None,
) -> Any:  # fmt: skip
    call = Attention(query, key, value, bias, dropout_p, is_causal, scale)
    if dropout_p > 0:
        if not (offset.is_cpu and offset.item() == _MARK):
            return _TORCHS
    elif reason := _objection(call, True) if "attention" in ON else _TORCHS:
        return reason
    from hwsel_kernels import attention

    queries, of_bias = query.shape[2], bias is not None and wanted[3]
    stats = query.new_zeros((*query.shape[:2], 2, attention.padded(queries)))
    stats[:, :, 0, :queries], stats[:, :, 1, :queries] = sums[..., :queries], 1
    inputs = call.seeded(_seeds(seed, query) if dropout_p > 0 else None, True).inputs()
    layouts = call.plan_key(), plans.layout(grad), plans.layout(out), dropout_p > 0, of_bias
    plan = judged(layouts, attention.plan_backward, inputs, is_causal, grad, out, of_bias, True)
    *grads, scores = plan(inputs, grad, out, stats)
    if not of_bias:
        return *grads, None
    keys = key.shape[2]
    return *grads, F.pad(scores.sum_to_size(bias.shape), (0, -keys % 16))[..., :keys]  # type: ignore[union-attr]


@functools.cache
def _install_backward(backend: str) -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with private.overriding_kernels():
        Override(f"{_OP}_backward", _backward, falls_back=False).install(library, backend)
    return library


OVERRIDES = [Override(_OP, _forward)]
