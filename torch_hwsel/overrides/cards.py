"""Which of this process's cards gain from the overrides, and the advice for those that were never measured."""

import warnings
from collections.abc import Callable

import torch

from .._dispatch import toolchain
from ..errors import HwselWarning
from . import limits

_gains: dict[int, bool] = {-1: True}  # for each card that has made a call. The CPU's index is -1.
when_none_gains: list[Callable[[], None]] = []
_advised: set[str] = set()


def _has_gains(index: int) -> bool | None:
    """None for a card that is not tuned."""
    try:
        found = toolchain.tuning_of(torch.device("cuda", index))
    except ImportError:
        return True  # The overrides then say that Triton is missing.
    return None if found.source is None and not found.complaint else bool(found.tuning.gains)


def smallest(tensor: torch.Tensor, work: str) -> int:
    """The size from which the GPU time that we save passes the host time that we add, on this tensor's card."""
    return toolchain.limits_of(tensor.device).get(work) or limits.DEFAULT[work]


def _advise(index: int) -> None:
    if (name := torch.cuda.get_device_name(index)) not in _advised and _has_gains(index) is None:
        _advised.add(name)
        warnings.warn(
            f"accelerate() and fast_fp32() change nothing on cuda:{index} ({name}), since nobody has measured where "
            f"they win there. Run `hwsel tune --device cuda:{index}` once. It takes at most five minutes.",
            HwselWarning,
            stacklevel=2,
        )


def may_gain() -> bool:
    """Asking must not start CUDA."""
    if not torch.version.cuda or not torch.cuda.is_initialized():
        return bool(torch.version.cuda)
    if any(map(_has_gains, range(torch.cuda.device_count()))):
        return True
    _advise(torch.cuda.current_device())
    return False


def gains(index: int) -> bool:
    """Whether this card gains. The first time, it loads the card's tuning and gives any advice."""
    if index not in _gains and torch.cuda.is_initialized():  # Until CUDA starts, its tensors are traced ones.
        _gains[index] = bool(_has_gains(index))
        _advise(index)
        if not may_gain():
            for callback in when_none_gains:
                callback()
    return _gains.get(index, False)
