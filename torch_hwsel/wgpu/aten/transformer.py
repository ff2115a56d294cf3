"""The fast path that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` take in inference."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .dispatch import Optional, aten, kernel

_PADDING = 1  # the mask type that has a row for each sequence, and a column for each key


@kernel(aten._native_multi_head_attention.default)
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    width: int,
    heads: int,
    in_weight: torch.Tensor,
    in_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    mask: Optional = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[torch.Tensor, Optional]:
    q, k, v = (
        functional.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _PADDING and mask.dim() == 2 else mask).bool()
    if need_weights:
        scores = (q * (width // heads) ** -0.5) @ k.mT
        weights = (scores if mask is None else scores.masked_fill_(mask, -torch.inf)).softmax(-1)
        mixed, shown = weights @ v, weights.mean(1) if average else weights
    else:
        mixed, shown = functional.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask), None
        mixed = mixed if mask is None else mixed.masked_fill(mask.all(-1, keepdim=True), torch.nan)  # as on the CPU
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), shown


@kernel(aten._transformer_encoder_layer_fwd.default)
def encoder_layer(
    x: torch.Tensor,
    width: int,
    heads: int,
    in_weight: torch.Tensor,
    in_bias: torch.Tensor,
    out_weight: torch.Tensor,
    out_bias: torch.Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    gain1: torch.Tensor,
    shift1: torch.Tensor,
    gain2: torch.Tensor,
    shift2: torch.Tensor,
    up_weight: torch.Tensor,
    up_bias: torch.Tensor,
    down_weight: torch.Tensor,
    down_bias: torch.Tensor,
    mask: Optional = None,
    mask_type: int | None = None,
) -> torch.Tensor:
    def attend(x: torch.Tensor) -> torch.Tensor:
        projections = in_weight, in_bias, out_weight, out_bias
        return attention(x, x, x, width, heads, *projections, mask, False, True, mask_type)[0]

    def feed_forward(x: torch.Tensor) -> torch.Tensor:
        hidden = aten._addmm_activation(up_bias, x.flatten(0, -2), up_weight.T, use_gelu=use_gelu)
        return functional.linear(hidden.unflatten(0, x.shape[:-1]), down_weight, down_bias)

    for block, gain, shift in ((attend, gain1, shift1), (feed_forward, gain2, shift2)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), gain, shift, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), gain, shift, eps)
    return x


@kernel(aten._nested_tensor_from_mask_left_aligned.default, planned=False)
def is_left_aligned(x: torch.Tensor, mask: torch.Tensor) -> bool:
    return bool(aten._nested_tensor_from_mask_left_aligned(torch.empty(*x.shape[:-1], 0, device="cpu"), mask.cpu()))


class NestedTensorError(NotImplementedError):
    def __init__(self, lengths: torch.Tensor) -> None:
        super().__init__("wgpu has no nested tensors of the strided layout: use layout=torch.jagged, or pad")
        self.lengths = lengths


@kernel(aten._nested_tensor_from_mask.default, planned=False)
def nested(x: torch.Tensor, mask: torch.Tensor, mask_check: bool = True) -> torch.Tensor:
    """Each sequence would keep as many of its first positions as are not padding."""
    raise NestedTensorError(mask.sum(1))


def padded_where_nested(forward: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`nn.TransformerEncoder.forward`, which gives the same result without the nested tensor that it would make."""

    @functools.wraps(forward)
    def run(self: torch.nn.TransformerEncoder, src: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        try:
            return forward(self, src, *args, **kwargs)
        except NestedTensorError as error:
            padding = torch.arange(src.shape[1], device=src.device) >= error.lengths[:, None]
        for layer in self.layers:
            src = layer(src, src_key_padding_mask=padding)
        src = src.masked_fill(padding[..., None], 0)
        return src if self.norm is None else self.norm(src)

    return run
