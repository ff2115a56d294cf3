"""`scaled_dot_product_attention`: which calls run fused, and their autograd. The others run torch's composition."""

import contextlib
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._torch_private import privateuse
from ..driver import runtime
from ..replay import plans
from ..shaders import attention, shader
from ..shaders.attention import Options
from ..shaders.pointwise import Formula
from ..shaders.reduction import reduce
from . import normalization, random
from .dispatch import COMPOSITES, Optional, aten

_OP = aten.scaled_dot_product_attention.default
_FEW = 4  # queries, as in generation. A tile has 64


def _is_fused(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Optional, dropout: float, causal: bool, gqa: bool
) -> bool:
    is_allowed = torch.backends.cuda.flash_sdp_enabled() or torch.backends.cuda.mem_efficient_sdp_enabled()
    if not (is_allowed and 0 <= dropout < 1) or (mask is not None and mask.requires_grad and torch.is_grad_enabled()):
        return False
    if not (q.dim() == k.dim() == v.dim() == 4 and q.dtype == k.dtype == v.dtype and q.dtype in shader.FLOATS):
        return False
    (batches, heads, queries, width), (*outer, keys, key_width), (*value_rows, value_width) = q.shape, k.shape, v.shape
    if value_rows != [*outer, keys] or (outer[0], key_width) != (batches, width) or 0 in (*q.shape, *v.shape):
        return False
    if heads % outer[1] if gqa else outer[1] not in (1, heads):
        return False
    if mask is not None:
        if causal or mask.dtype not in (torch.bool, q.dtype, torch.float32) or not 2 <= mask.dim() <= 4:
            return False
        if any(n not in (1, m) for n, m in zip(mask.shape[::-1], (keys, queries, heads, batches), strict=False)):
            return False
    return attention.suits(runtime.of(q.device.index), max(width, value_width), max(queries, keys))


def _inputs(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Optional, seed: Optional) -> dict[str, Optional]:
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    return {"q": q, "k": k, "v": v, "mask": mask, "seed": seed}


@plans.planned
def forward(given: list[Any], for_backward: bool, *options: Any) -> Sequence[torch.Tensor]:
    return attention.forward(Options(*options), for_backward, **_inputs(*given))


@plans.planned
def backward(
    grad: torch.Tensor, out: torch.Tensor, stats: torch.Tensor, given: list[Any], needs: list[bool], *options: Any
) -> Sequence[Optional]:
    mean = reduce("sum", [3], torch.float32, Formula("a * b", "ff", "f"), out, grad)
    inputs, k = _inputs(*given) | {"grad": grad, "stats": stats, "mean": mean}, given[1]
    of_query = attention.backward(Options(*options), False, **inputs) if needs[0] else [None]
    if not (needs[1] or needs[2]):
        return *of_query, None, None
    of_keys = attention.backward(Options(*options), True, **inputs)
    if k.shape[1] < grad.shape[1]:
        shared = (t.unflatten(1, (k.shape[1], -1)) for t in of_keys)
        of_keys = [reduce("sum", [2], k.dtype, Formula("a", "f", "f"), t, keepdim=False) for t in shared]
    return *of_query, *of_keys


@plans.planned
def _for_few_queries(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Optional, scale: float) -> torch.Tensor:
    """Three folds, over (batch, the keys' heads, the queries that share one, query, key, width)."""
    shape, heads = (*q.shape[:3], k.shape[2]), (k.shape[1], -1)
    inputs, code = [k[:, :, None, None], q.unflatten(1, heads).unsqueeze(4), scale], "a * b * c"
    if mask is not None:
        inputs.append(mask.expand(shape).unflatten(1, heads).unsqueeze(5))
        code += f" + select(0.0, {'select(-inf(), 0.0, d != 0.0)' if mask.dtype == torch.bool else 'd'}, i == 0u)"
    scores = reduce("sum", [5], torch.float32, Formula(code, "f" * len(inputs), "f"), *inputs)
    weights = normalization.safe_softmax(scores.squeeze(5), -1).unsqueeze(5)
    return reduce("sum", [4], q.dtype, Formula("a * b", "ff", "f"), v[:, :, None, None], weights).view(*shape[:3], -1)


def _composed(
    options: Options, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, seed: Any
) -> torch.Tensor:
    """What the kernels compute, in ops that have every derivative."""
    dtype, (q, k, v) = q.dtype, (t.float().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (q, k, v))
    scores = q @ k.mT * options.scale
    if options.causal:
        mask = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores + (mask.float().log() if mask.dtype == torch.bool else mask)
    weights = aten._safe_softmax(scores, -1)
    return ((weights if seed is None else weights * attention.kept(options, seed, scores.shape)) @ v).to(dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, *given: Optional) -> torch.Tensor:
        out, *kept = forward([*given], True, *options)
        ctx.options = options
        ctx.save_for_backward(*kept, *given)
        return out

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[Optional, ...]:
        (out, stats, *given), needs = ctx.saved_tensors, ctx.needs_input_grad[1:4]
        if not torch.is_grad_enabled() and privateuse.is_plain(grad):
            return None, *backward(grad, out, stats, given, [*needs], *ctx.options), None, None
        again = torch.is_grad_enabled()
        with torch.enable_grad(), privateuse.without_autocast():
            given[:3] = [t.view_as(t) for t in given[:3]]  # One tensor may be several of them.
            wanted = [t for t, needed in zip(given, needs, strict=False) if needed]
            found = iter(torch.autograd.grad(_composed(ctx.options, *given), wanted, grad, create_graph=again))
        return None, *(next(found) if needed else None for needed in needs), None, None


def infer(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Optional, seed: Optional, options: Options
) -> torch.Tensor:
    if q.shape[2] <= _FEW and not (options.causal or options.dropout):
        return _for_few_queries(q, k, v, mask, options.scale)
    return forward([q, k, v, mask, seed], False, *options)[0]


class _Thread(threading.local):
    in_graph: Any = None  # the autograd.Function that our compiler traces


_thread = _Thread()


@contextlib.contextmanager
def kept_whole(function: Any) -> Iterator[None]:
    """For our own compiler, while it traces."""
    try:
        _thread.in_graph = function
        yield
    finally:
        _thread.in_graph = None


def scaled_dot_product_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: Optional = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    is_plain = privateuse.is_plain(*((q, k, v) if mask is None else (q, k, v, mask)))
    if not (is_plain or _thread.in_graph) or not _is_fused(q, k, v, mask, dropout, causal, enable_gqa):
        return privateuse.composed(_OP, q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
    options = Options(1 / math.sqrt(q.shape[3]) if scale is None else float(scale), causal, float(dropout))
    tracks = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if not is_plain:
        return _thread.in_graph.apply(options, tracks, q, k, v, mask)
    seed = random.new_seed(q.device) if dropout else None
    return _Attention.apply(options, q, k, v, mask, seed) if tracks else infer(q, k, v, mask, seed, options)


COMPOSITES[_OP] = scaled_dot_product_attention
