"""Attention over the filled part of a key-value cache, for the newest token of each row."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from hwsel_kernels.runtime.builder import Builder

from .._dispatch.op import Op
from .._dispatch.registry import register
from .._dispatch.toolchain import covers, multiplies


@register(
    "decode_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor? lengths, Tensor? attn_mask=None, *, "
    "float? scale=None) -> Tensor"
)
class DecodeAttention(Op):
    query: torch.Tensor
    key_cache: torch.Tensor
    value_cache: torch.Tensor
    lengths: torch.Tensor | None
    attn_mask: torch.Tensor | None = None
    scale: float | None = None

    autocasts, has_backward = True, False

    def check(self) -> None:
        q, k, v, lengths, mask = self.query, self.key_cache, self.value_cache, self.lengths, self.attn_mask
        self.check_alike("query", "key_cache", "value_cache")
        fits = q.dim() == k.dim() == v.dim() == 4 and k.shape[:3] == v.shape[:3]
        if not (
            fits and q.shape[2] == 1 and q.shape[::3] == k.shape[::3] and k.shape[1] and q.shape[1] % k.shape[1] == 0
        ):
            raise self.error(
                "expected a query of [batch, heads, 1, width], and caches of [batch, key heads, slots, width] whose "
                f"heads divide the query's, but got {[*q.shape]}, {[*k.shape]} and {[*v.shape]}"
            )
        if any(t.device != q.device for t in self.tensors()):
            raise self.error(f"expected the lengths and the mask on {q.device}. Move them with .to()")
        if lengths is not None and not (lengths.dtype in (torch.int32, torch.int64) and _fits(lengths, q.shape[:1])):
            found = f"{lengths.dtype} {[*lengths.shape]}"
            raise self.error(f"expected one length, or one for each of {len(q)} rows, in int32 or int64, not {found}")
        scores = *q.shape[:3], k.shape[2]
        if mask is not None and not (mask.dtype in (torch.bool, torch.float32, q.dtype) and _fits(mask, scores)):
            found = f"{mask.dtype} {[*mask.shape]}"
            raise self.error(f"expected a mask of bool or {q.dtype} that broadcasts to {[*scores]}, not {found}")

    def reference(self) -> torch.Tensor:
        self.check()
        q, k, v, mask = self.query, self.key_cache, self.value_cache, self.attn_mask
        is_seen = q.new_ones(1, 1, 1, k.shape[2], dtype=torch.bool)
        if self.lengths is not None:
            is_seen = torch.arange(k.shape[2], device=q.device) < self.lengths.reshape(-1, 1, 1, 1)
        if mask is not None:
            is_seen = is_seen & (mask if mask.dtype == torch.bool else mask != -math.inf)
        is_read = is_seen if is_seen.shape[1] == 1 else is_seen.unflatten(1, (k.shape[1], -1)).any(2)
        bias = is_seen if mask is None or mask.dtype == torch.bool else mask.where(is_seen, -math.inf)
        k, v = (t.where(is_read.mT, 0) for t in (k, v))  # The other slots may hold anything.
        out = F.scaled_dot_product_attention(q, k, v, bias, scale=self.scale, enable_gqa=True)
        return out.where(is_seen.any(-1, keepdim=True), 0).contiguous()

    def autocast(self, device_type: str) -> "DecodeAttention":
        return self.cast(torch.get_autocast_dtype(device_type), "query", "key_cache", "value_cache", "attn_mask")

    def covered(self) -> bool:
        q, v = self.query, self.value_cache
        if not (covers(q, self.key_cache, v) and multiplies(q.device)):
            return False
        from hwsel_kernels.attention import decode

        is_narrow = all(0 < t.shape[3] * t.itemsize <= decode.WIDEST for t in (q, v))
        return is_narrow and 0 < q.shape[1] <= decode.LARGEST_GROUP * v.shape[1]

    def plan(self, builder: Builder) -> Any:
        from hwsel_kernels.attention import decode

        scale = self.query.shape[3] ** -0.5 if self.scale is None else self.scale
        return decode.plan(builder, self.query, self.key_cache, self.value_cache, self.lengths, self.attn_mask, scale)

    def allocate(self) -> torch.Tensor:
        return self.query.new_empty(*self.query.shape[:3], self.value_cache.shape[3])


def _fits(tensor: torch.Tensor, shape: Any) -> bool:
    """Whether it broadcasts to that shape."""
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(size == wanted or size == 1 for size, wanted in pairs)
