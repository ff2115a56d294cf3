"""float32 attention behind torch's memory-efficient op and that op's backward, which eager and compiled code both call.

Ours give the tensors that torch's give, and drop the same scores. So either of ours may pair with one of torch's, and a
checkpoint may be recomputed by the other.
"""

import functools
import math
import threading
from typing import TYPE_CHECKING, Any

import torch

from hwsel_kernels.runtime.builder import Builder

from .. import _torch_private as private
from .._dispatch import cache
from .._dispatch.call import Planned
from ..ops.attention import Attention
from .attention import FUSED_OP, unsupported_size
from .override import NO_KERNEL, Override, override, unsupported_op

if TYPE_CHECKING:
    from hwsel_kernels import attention

# Where lengths vary, a longer batch may follow one that comes this close, and should find its kernels compiled.
_CLOSE = 1 / 8
_MOST_DROPPED = 2**31  # scores. torch counts its random numbers in 32 bits.
_CAPTURED = "with dropout in a CUDA graph, whose random numbers only torch can reserve"
_OTHER_NUMBERS = "with dropout, which this torch draws in a way that we do not know"
_lengths: set[tuple[int, ...]] = set()  # of the queries and keys of such calls
_generator_lock = threading.Lock()


def _unsupported(call: Attention, with_backward: bool) -> str | None:
    q, k, v, bias = call.query, call.key, call.value, call.attn_mask
    scores = (*q.shape[:3], k.shape[2])
    if bias is not None and (bias.shape != scores or bias.dtype != q.dtype):
        return NO_KERNEL
    if any(t.stride(-1) != 1 for t in call.tensors()) or q.shape[3] % 4 or v.shape[-1] % 4:  # torch refuses these.
        return NO_KERNEL
    if q.shape[1] != k.shape[1] and (call.dropout_p or private.attention_stores_scores(q, k, v, enable_gqa=True)):
        return NO_KERNEL  # Only newer versions of torch take grouped heads here.
    if call.dropout_p and math.prod(scores) >= _MOST_DROPPED:
        return NO_KERNEL
    if reason := unsupported_op(call.replace(enable_gqa=True), "attention"):
        return reason
    from hwsel_kernels import attention

    too_small, inputs = unsupported_size(q, k), _inputs(call)
    inputs = inputs.with_dropout(call.dropout_p, 0) if call.dropout_p else inputs
    if len(_lengths) < 2:
        _lengths.add(scores[2:])
    if not too_small or len(_lengths) > 1:
        attention.precompile(inputs, with_backward, later=bool(too_small))
    return too_small


def _inputs(call: Attention) -> "attention.Inputs":
    """Without dropout."""
    from hwsel_kernels.attention import Inputs

    return Inputs(call.query, call.key, call.value, call.attn_mask, call.effective_scale(), call.is_causal, "efficient")


@override(FUSED_OP)
class EfficientAttention(Override):
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor | None
    keeps_sums: bool
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None

    def ours(self) -> Attention:
        return Attention(self.query, self.key, self.value, self.bias, self.dropout_p, self.is_causal, self.scale)

    def unsupported(self) -> str | None:
        return unsupported_size(self.query, self.key, _CLOSE) or _unsupported(self.ours(), self.keeps_sums)

    def run(self) -> Any:
        """What it returns depends on the stream and the generator, so a plan can hold only the kernels."""
        from hwsel_kernels import attention

        query, inputs = self.query, _inputs(self.ours())
        captured = query.is_cuda and torch.cuda.is_current_stream_capturing()
        if not self.dropout_p:
            state = [
                query.new_empty((), dtype=torch.int64, device=query.device if captured else "cpu") for _ in range(2)
            ]
            return *cache.execute(Planned(attention.plan, True, self.keeps_sums, *inputs)), *state
        if captured:
            return _CAPTURED
        if not _draws_as_torch(query.device):
            return _OTHER_NUMBERS
        with _generator_lock:  # The generator moves only once the call is sure to be ours.
            generator = _generator(query.device)
            seed, offset = (generator.initial_seed() + 2**63) % 2**64 - 2**63, generator.get_offset()
            inputs = inputs.with_dropout(self.dropout_p, seed, offset)
            results = cache.execute(Planned(attention.plan, True, self.keeps_sums, *inputs))
            generator.set_offset(offset + _numbers_used(query, self.key))
        return *results, *(query.new_tensor(number, dtype=torch.int64, device="cpu") for number in (seed, offset))


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index]


def _numbers_used(query: torch.Tensor, key: torch.Tensor) -> int:
    return -(-math.prod(query.shape[:3]) * key.shape[2] // 4) * 4


@functools.cache
def _draws_as_torch(device: torch.device) -> bool:
    """torch does not promise which scores it drops, so a small call checks that, once on each card."""
    from hwsel_kernels.attention import dropout

    query, key = (torch.zeros(2, 3, length, 8, dtype=torch.float32, device=device) for length in (5, 7))
    # With the identity for values, the result is the weights.
    value = torch.eye(7, 8, dtype=torch.float32, device=device).repeat(2, 3, 1, 1)
    with _generator_lock:
        generator = _generator(device)
        before = generator.get_offset()
        # The call is too small for our kernel, so it reaches torch's.
        out, _, seed, offset = getattr(torch.ops.aten, FUSED_OP)(query, key, value, None, False, 0.5)
        used = generator.get_offset() - before
        generator.set_offset(before)
    if (int(seed) % 2**64, int(offset), used) != (generator.initial_seed(), before, _numbers_used(query, key)):
        return False
    return torch.equal(out[..., :7].cpu() != 0, dropout.reference((2, 3, 5, 7), seed.cpu(), before, 0.5))


@override(f"{FUSED_OP}_backward")
class EfficientAttentionBackward(Override):
    grad: torch.Tensor
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    bias: torch.Tensor | None
    out: torch.Tensor
    log_sums: torch.Tensor
    seed: torch.Tensor
    offset: torch.Tensor
    dropout_p: float
    wanted: list[bool]
    is_causal: bool = False
    scale: float | None = None

    def forward(self) -> Attention:
        return Attention(self.query, self.key, self.value, self.bias, self.dropout_p, self.is_causal, self.scale)

    def unsupported(self) -> str | None:
        if reason := unsupported_size(self.query, self.key) or _unsupported(self.forward(), True):
            return reason
        from hwsel_kernels import attention

        shape = (*self.query.shape[:3], self.value.shape[3])
        if not all(t.shape == shape and t.dtype == torch.float32 for t in (self.grad, self.out)):
            return NO_KERNEL
        fits = self.log_sums.shape == attention.log_sums_shape(self.query) and self.log_sums.is_contiguous()
        return None if fits else NO_KERNEL

    def kernels(self, inputs: "attention.Inputs") -> Planned:
        from hwsel_kernels import attention

        of_bias = self.bias is not None and self.wanted[3]
        return Planned(attention.plan_backward, self.grad, self.out, self.log_sums, of_bias, True, *inputs)

    def plan(self, builder: Builder) -> Any:
        """With dropout, Python must read the seed and the offset."""
        return self.kernels(_inputs(self.forward())).plan(builder) if self.dropout_p == 0 else NotImplemented

    def run(self) -> Any:
        if not self.seed.is_cpu or (self.query.is_cuda and torch.cuda.is_current_stream_capturing()):
            return _CAPTURED
        if not _draws_as_torch(self.query.device):
            return _OTHER_NUMBERS
        inputs = _inputs(self.forward()).with_dropout(self.dropout_p, int(self.seed), int(self.offset))
        return cache.execute(self.kernels(inputs))


OVERRIDES: list[type[Override]] = [EfficientAttention, EfficientAttentionBackward]
