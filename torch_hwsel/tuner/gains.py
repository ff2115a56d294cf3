"""Race our ops against torch's on each kind of work that accelerate() takes, and find the size from which they win."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from hwsel_kernels.tuning import Tuning

from .bench import Bench, error

_MARGIN = 1.1  # below it, the host time that an override adds would eat the gain


class _Case(NamedTuple):
    op: str  # ours
    reference: Callable[..., torch.Tensor]
    shapes: Sequence[tuple[int, ...]]  # of the tensors that get gradients
    call: Callable[..., torch.Tensor] = lambda op, *tensors: op(*tensors)
    is_half: bool = False
    channels_last: bool = False


def _in_both_types(*fields: Any) -> list[_Case]:
    return [_Case(*fields), _Case(*fields)._replace(is_half=True)]


def _layer_norm(op: Any, x: torch.Tensor, *affine: torch.Tensor) -> Any:
    return op(x, x.shape[-1:], *affine)


def _batch_norm(op: Any, x: torch.Tensor, *affine: torch.Tensor) -> Any:
    kind = torch.promote_types(x.dtype, torch.float32)  # Autocast does the same.
    return op(x, None, None, *(t.to(kind) for t in affine), True)


def _loss(op: Any, x: torch.Tensor) -> Any:
    return op(x, torch.arange(len(x), device=x.device))


def _depthwise(op: Any, x: torch.Tensor, weight: torch.Tensor) -> Any:
    return op(x, weight, None, 1, weight.shape[-1] // 2, 1, len(weight))


# The names are those that the overrides ask for. A gain must hold on each of its cases.
CASES = {
    "float32 product": [_Case("linear", F.linear, [(4096, 2048), (2048, 2048)])],
    "odd product": [_Case("linear", F.linear, [(2048, 1024), (8193, 1024)], is_half=True)],
    "attention": [
        _Case("attention", F.scaled_dot_product_attention, [(8, 1024 // width, 512, width)] * 3) for width in (64, 128)
    ],
    "layer norm": _in_both_types("layer_norm", F.layer_norm, [(16384, 768), (768,), (768,)], _layer_norm),
    "group norm": _in_both_types(
        "group_norm", F.group_norm, [(16, 320, 64, 64), (320,), (320,)], lambda op, x, *affine: op(x, 32, *affine)
    ),
    "batch norm": _in_both_types("batch_norm", F.batch_norm, [(64, 64, 56, 56), (64,), (64,)], _batch_norm),
    "loss": _in_both_types("cross_entropy", F.cross_entropy, [(1024, 32768)], _loss),
    "depthwise": [
        _Case("conv2d", F.conv2d, [(32, 96, 56, 56), (96, 1, 3, 3)], _depthwise),
        _Case("conv2d", F.conv2d, [(16, 96, 56, 56), (96, 1, 7, 7)], _depthwise, channels_last=True),
    ],
}


class _Limit(NamedTuple):
    size: Callable[..., int]  # of a call, from its tensors, as `overrides/limits.py` counts it
    host: float  # microseconds that the override adds to a forward and its backward


# A float32 matmul has no limit of its own: the split's timings give an estimate for each shape.
_REPEATED, _IN_PYTHON = 40, 200
_LIMITS = {
    "odd product": _Limit(lambda x, weight: x.numel() * len(weight), _REPEATED),
    "attention": _Limit(lambda query, key, value: query.numel() * key.shape[2], _IN_PYTHON),
    **{f"{kind} norm": _Limit(lambda x, *affine: x.numel(), _REPEATED) for kind in ("layer", "group", "batch")},
    "loss": _Limit(torch.numel, _IN_PYTHON),
    "depthwise": _Limit(lambda x, weight: x.numel() * weight[0].numel(), _REPEATED),
}


def _step(case: _Case, op: Any, grad: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The result and the gradients."""
    leaves = [t.detach().requires_grad_() for t in tensors]
    out = case.call(op, *leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def _arguments(bench: Bench, case: _Case) -> list[torch.Tensor]:
    tensors = [bench.randn(bench.half if case.is_half else torch.float32, *shape) for shape in case.shapes]
    tensors = [t.to(memory_format=torch.channels_last) if case.channels_last else t for t in tensors]
    return [torch.randn_like(case.call(case.reference, *tensors)), *tensors]


def _smallest(bench: Bench, case: _Case, limit: _Limit, contenders: dict[str, Any], times: dict[str, float]) -> int:
    """The case won with these `times`. Its batch is halved for as long as the time saved still pays for the host's."""
    size, saved = limit.size(*_arguments(bench, case)[1:]), times["torch"] - times["ours"]
    if saved < limit.host:  # A larger call saves in proportion.
        return math.ceil(size * limit.host / saved)
    while (batch := case.shapes[0][0] // 2) > 1:
        bench.check_time()
        case = case._replace(shapes=[(batch, *s[1:]) if s == case.shapes[0] else s for s in case.shapes])
        args = _arguments(bench, case)
        times = bench.race(contenders, args)
        if times["torch"] < max(_MARGIN * times["ours"], times["ours"] + limit.host):
            break
        size = limit.size(*args[1:])
    return size


def measure(names: Sequence[str], bench: Bench, draft: Tuning) -> Tuning:
    cases = {f"{name}, case {at + 1}": (name, case) for name in names for at, case in enumerate(CASES[name])}
    args = {label: _arguments(bench, case) for label, (_, case) in cases.items()}
    ours = {
        label: functools.partial(_step, case, getattr(torch.ops.hwsel, case.op)) for label, (_, case) in cases.items()
    }
    results = bench.attempt({label: functools.partial(ours[label], *args[label]) for label in cases})
    ratios: dict[str, list[float]] = {name: [] for name in names}
    sizes: dict[str, list[int]] = {name: [] for name in names}
    for label, (name, case) in cases.items():
        theirs = functools.partial(_step, case, case.reference)
        exact = theirs(*map(bench.exactly, args[label]))
        allowed = max(2 * error(theirs(*args[label]), exact), 4 * torch.finfo(torch.float32).eps)
        if label in results and (found := error(results[label], exact)) > allowed:
            bench.notes.append(f"{label}: our result is wrong by {found:.1e}. Please report this")
        elif label in results:
            contenders = {"ours": ours[label], "torch": theirs}
            times = bench.race(contenders, args[label], 5e-3)
            ratios[name].append(times["torch"] / times["ours"])
            if name in _LIMITS and ratios[name][-1] >= _MARGIN:
                sizes[name].append(_smallest(bench, case, _LIMITS[name], contenders, times))
    least = {name: min(found) if len(found) == len(CASES[name]) else 0.0 for name, found in ratios.items()}
    gains = {name: round(ratio, 2) for name, ratio in least.items() if ratio >= _MARGIN}
    limits = {name: max(sizes[name]) for name in gains if name in _LIMITS}
    for name, ratio in least.items():
        speed = f"{ratio:.2f}x torch in GPU time, so " if ratio else ""
        start = f" from a size of {limits[name]:.2g}" if name in limits else ""
        bench.notes.append(
            f"{name}: {speed}accelerate() {'takes it' if name in gains else 'leaves it to torch'}{start}"
        )
    return dataclasses.replace(
        draft,
        gains={name: ratio for name, ratio in draft.gains.items() if name not in names} | gains,
        limits={name: size for name, size in draft.limits.items() if name not in names} | limits,
    )
