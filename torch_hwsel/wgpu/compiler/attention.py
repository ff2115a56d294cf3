"""The ops by which a compiled graph keeps attention's fused kernels. Any other tracer sees torch's composition."""

from typing import Any

import torch

from ..aten import attention, random
from ..shaders.attention import Options


@torch.library.custom_op("hwsel_wgpu::seed", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _seed_op(like: torch.Tensor) -> torch.Tensor:
    return random.new_seed(like.device)


@torch.library.custom_op("hwsel_wgpu::attention", mutates_args=())
def _forward_op(
    given: list[torch.Tensor | None], tracks: bool, scale: float, causal: bool, dropout: float
) -> list[torch.Tensor]:
    inputs: list[Any] = [*given, Options(scale, causal, dropout)]
    return [*attention.forward(given, True, scale, causal, dropout)] if tracks else [attention.infer(*inputs)]


@torch.library.custom_op("hwsel_wgpu::attention_backward", mutates_args=())
def _backward_op(
    grad: torch.Tensor,
    kept: list[torch.Tensor],
    given: list[torch.Tensor | None],
    needs: list[bool],
    scale: float,
    causal: bool,
    dropout: float,
) -> list[torch.Tensor]:
    found = attention.backward(grad, *kept, given, needs, scale, causal, dropout)
    return [t for t, needed in zip(found, needs, strict=True) if needed]


@_forward_op.register_fake
def _forward_shapes(given: list[Any], tracks: bool, *options: Any) -> list[torch.Tensor]:
    q, width = given[0], given[2].shape[3]
    kept = [q.new_empty(*q.shape[:3], last, dtype=torch.float32) for last in (width, 2)] if tracks else []
    return [q.new_empty(*q.shape[:3], width), *kept]


@_backward_op.register_fake
def _backward_shapes(grad: Any, kept: Any, given: list[Any], needs: list[bool], *options: Any) -> list[torch.Tensor]:
    return [t.new_empty(t.shape) for t, needed in zip(given, needs, strict=False) if needed]


_seed_op.register_fake(lambda like: like.new_empty((), dtype=torch.int64))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, tracks: bool, *inputs: Any) -> torch.Tensor:
        given = [*inputs, _seed_op(inputs[0]) if options.dropout else None]
        out, *kept = _forward_op(given, tracks, *options)
        ctx.options = options
        ctx.save_for_backward(*kept, *given)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (out, stats, *given), needs = ctx.saved_tensors, [*ctx.needs_input_grad[2:5]]
        found = iter(_backward_op(grad, [out, stats], given, needs, *ctx.options))
        return None, None, *(next(found) if needed else None for needed in needs), None
