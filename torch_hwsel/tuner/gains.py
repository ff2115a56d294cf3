"""Race our ops against torch's, on the smallest work of each kind that accelerate() would take."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from hwsel_kernels.runtime.tuning import Tuning

from .bench import Bench, error

_MARGIN = 1.1  # below it, the host time that an override adds would eat the gain


class _Case(NamedTuple):
    op: str  # ours
    twin: Callable[..., torch.Tensor]
    shapes: Sequence[tuple[int, ...]]  # of the tensors that get gradients
    call: Callable[..., torch.Tensor] = lambda op, *tensors: op(*tensors)
    is_half: bool = False
    channels_last: bool = False


def _in_both_types(*fields: Any) -> list[_Case]:
    return [_Case(*fields), _Case(*fields)._replace(is_half=True)]


def _layer_norm(op: Any, x: torch.Tensor, *affine: torch.Tensor) -> Any:
    return op(x, x.shape[-1:], *affine)


def _batch_norm(op: Any, x: torch.Tensor, *affine: torch.Tensor) -> Any:
    kind = torch.promote_types(x.dtype, torch.float32)  # as under autocast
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


def _step(case: _Case, op: Any, grad: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The result and the gradients."""
    leaves = [t.detach().requires_grad_() for t in tensors]
    out = case.call(op, *leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def _arguments(bench: Bench, case: _Case) -> list[torch.Tensor]:
    tensors = [bench.randn(bench.half if case.is_half else torch.float32, *shape) for shape in case.shapes]
    tensors = [t.to(memory_format=torch.channels_last) if case.channels_last else t for t in tensors]
    return [torch.randn_like(case.call(case.twin, *tensors)), *tensors]


def measure(names: Sequence[str], bench: Bench, draft: Tuning) -> Tuning:
    cases = {f"{name}, case {at + 1}": (name, case) for name in names for at, case in enumerate(CASES[name])}
    args = {label: _arguments(bench, case) for label, (_, case) in cases.items()}
    ours = {
        label: functools.partial(_step, case, getattr(torch.ops.hwsel, case.op)) for label, (_, case) in cases.items()
    }
    results = bench.attempt({label: functools.partial(ours[label], *args[label]) for label in cases})
    ratios: dict[str, list[float]] = {name: [] for name in names}
    for label, (name, case) in cases.items():
        theirs = functools.partial(_step, case, case.twin)
        exact = theirs(*map(bench.exactly, args[label]))
        allowed = max(2 * error(theirs(*args[label]), exact), 4 * torch.finfo(torch.float32).eps)
        if label in results and (found := error(results[label], exact)) > allowed:
            bench.notes.append(f"{label}: our result is wrong by {found:.1e}. Please report this")
        elif label in results:
            times = bench.race({"ours": ours[label], "torch": theirs}, args[label], 5e-3)
            ratios[name].append(times["torch"] / times["ours"])
    least = {name: min(found) if len(found) == len(CASES[name]) else 0.0 for name, found in ratios.items()}
    for name, ratio in least.items():
        speed = f"{ratio:.2f}x torch in GPU time, so " if ratio else ""
        bench.notes.append(f"{name}: {speed}accelerate() {'takes it' if ratio >= _MARGIN else 'leaves it to torch'}")
    kept = {name: ratio for name, ratio in draft.gains.items() if name not in names}
    return dataclasses.replace(draft, gains=kept | {name: round(r, 2) for name, r in least.items() if r >= _MARGIN})
