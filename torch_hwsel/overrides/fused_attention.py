"""float32 attention behind torch's memory-efficient op and that op's backward, which eager and compiled code both call.

Ours give the tensors that torch's give, and drop the same scores. So either of ours may pair with one of torch's, and a
checkpoint may be recomputed by the other.
"""

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _torch_private as private
from ..ops.attention import Attention, plan_backward, plan_forward
from ..ops.plans import layout
from .attention import FUSED_OP, objection_to_size
from .override import NO_KERNEL, Override, judged, objection

if TYPE_CHECKING:
    from hwsel_kernels import attention

# Batches of other lengths may follow one that comes this close, and should find their kernels compiled.
_CLOSE = 1 / 8
_MOST_DROPPED = 2**31  # scores. torch counts its random numbers in 32 bits.
_CAPTURED = "with dropout in a CUDA graph, whose random numbers only torch can reserve"
_OTHER_NUMBERS = "with dropout, which this torch draws in a way that we do not know"
_generator_lock = threading.Lock()


def _objection(call: Attention, with_backward: bool) -> str | None:
    q, k, v, bias = call.query, call.key, call.value, call.attn_mask
    scores = (*q.shape[:3], k.shape[2])
    if bias is not None and (bias.shape != scores or bias.dtype != q.dtype):
        return NO_KERNEL
    if any(t.stride(-1) != 1 for t in call.tensors()) or q.shape[3] % 4 or v.shape[-1] % 4:  # torch refuses these
        return NO_KERNEL
    if q.shape[1] != k.shape[1] and (call.dropout_p or private.attention_stores_scores(q, k, v, enable_gqa=True)):
        return NO_KERNEL  # only newer versions of torch take grouped heads here
    if call.dropout_p and math.prod(scores) >= _MOST_DROPPED:
        return NO_KERNEL
    if reason := objection(call.replace(enable_gqa=True), "attention"):
        return reason
    from hwsel_kernels import attention

    too_small = objection_to_size(q, k)
    attention.rehearse(_inputs(call), with_backward, waits=bool(too_small))
    return too_small


def _inputs(call: Attention, seed: int = 0, offset: int = 0) -> "attention.Inputs":
    from hwsel_kernels.attention import Inputs

    scale = 1 / math.sqrt(call.query.shape[3]) if call.scale is None else call.scale
    tensors = call.query, call.key, call.value, call.attn_mask
    return Inputs(
        *tensors, scale, call.is_causal, "efficient", call.dropout_p, seed if call.dropout_p else None, offset
    )


def _key(call: Attention) -> Any:
    return call.plan_key(), call.dropout_p == 0, 0 <= call.dropout_p < 1


def _judge_forward(call: Attention, keeps_sums: bool) -> "attention.Forward | str":
    if reason := _objection(call, keeps_sums):
        return reason
    return plan_forward(_inputs(call), True, keeps_sums)


def _forward(
    keyset: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bias: torch.Tensor | None,
    keeps_sums: bool, dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
) -> Any:  # fmt: skip
    if reason := objection_to_size(query, key, _CLOSE):
        return reason
    call = Attention(query, key, value, bias, dropout_p, is_causal, scale)
    plan = judged((_key(call), keeps_sums), _judge_forward, call, keeps_sums)
    if type(plan) is str:
        return plan
    from hwsel_kernels.runtime import tape

    tape.spoil()  # what follows depends on the stream and the generator
    captured = query.is_cuda and torch.cuda.is_current_stream_capturing()
    if not dropout_p:
        state = [query.new_empty((), dtype=torch.int64, device=query.device if captured else "cpu") for _ in range(2)]
        return *plan(_inputs(call)), *state
    if captured:
        return _CAPTURED
    if not judged(query.device, _draws_as_torch, query):
        return _OTHER_NUMBERS
    with _generator_lock:  # the generator moves only once the call is sure to be ours
        generator = _generator(query.device)
        seed, offset = (generator.initial_seed() + 2**63) % 2**64 - 2**63, generator.get_offset()
        results = plan(_inputs(call, seed, offset))
        generator.set_offset(offset + _numbers_used(query, key))
    return *results, *(query.new_tensor(number, dtype=torch.int64, device="cpu") for number in (seed, offset))


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]


def _numbers_used(query: torch.Tensor, key: torch.Tensor) -> int:
    return -(-math.prod(query.shape[:3]) * key.shape[2] // 4) * 4


def _draws_as_torch(like: torch.Tensor) -> bool:
    """torch does not promise which scores it drops, so a small call checks that, once on each card."""
    from hwsel_kernels.attention import dropout

    query, key = like.new_zeros(2, 3, 5, 8), like.new_zeros(2, 3, 7, 8)
    # With the identity for values, the result is the weights.
    value = torch.eye(7, 8, dtype=like.dtype, device=like.device).repeat(2, 3, 1, 1)
    with _generator_lock:
        generator = _generator(like.device)
        before = generator.get_offset()
        # The call is too small for our kernel, so it reaches torch's.
        out, _, seed, offset = getattr(torch.ops.aten, FUSED_OP)(query, key, value, None, False, 0.5)
        used = generator.get_offset() - before
        generator.set_offset(before)
    if (int(seed) % 2**64, int(offset), used) != (generator.initial_seed(), before, _numbers_used(query, key)):
        return False
    return torch.equal(out[..., :7].cpu() != 0, dropout.reference((2, 3, 5, 7), seed.cpu(), before, 0.5))


def _judge_backward(
    call: Attention, grad: torch.Tensor, out: torch.Tensor, log_sums: torch.Tensor, of_bias: bool
) -> "attention.Backward | str":
    if reason := _objection(call, True):
        return reason
    from hwsel_kernels import attention

    shape = (*call.query.shape[:3], call.value.shape[3])
    if not all(t.shape == shape and t.dtype == torch.float32 for t in (grad, out)):
        return NO_KERNEL
    if log_sums.shape != attention.log_sums_shape(call.query) or not log_sums.is_contiguous():
        return NO_KERNEL
    return plan_backward(_inputs(call), grad, out, of_bias, True)


def _backward(
    keyset: Any, grad: torch.Tensor, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor,
    bias: torch.Tensor | None, out: torch.Tensor, log_sums: torch.Tensor, seed: torch.Tensor, offset: torch.Tensor,
    dropout_p: float, wanted: Sequence[bool], is_causal: bool = False, *, scale: float | None = None,
) -> Any:  # fmt: skip
    if reason := objection_to_size(query, key):
        return reason
    call, of_bias = Attention(query, key, value, bias, dropout_p, is_causal, scale), bias is not None and wanted[3]
    layouts = _key(call), layout(grad), layout(out), layout(log_sums), of_bias
    plan = judged(layouts, _judge_backward, call, grad, out, log_sums, of_bias)
    if type(plan) is str:
        return plan
    if not dropout_p:
        return plan(_inputs(call), grad, out, log_sums)
    from hwsel_kernels.runtime import tape

    tape.spoil()  # what follows reads the seed and the offset
    if not seed.is_cpu or (query.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _CAPTURED
    if not judged(query.device, _draws_as_torch, query):
        return _OTHER_NUMBERS
    return plan(_inputs(call, int(seed), int(offset)), grad, out, log_sums)


OVERRIDES = [
    Override(FUSED_OP, _forward, repeats_as=FUSED_OP),
    Override(f"{FUSED_OP}_backward", _backward, repeats_as=f"{FUSED_OP}_backward"),
]
