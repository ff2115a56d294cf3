"""Top-k and top-p for `hw.compile`'s decode loop: the scores that are not kept become -inf."""

from typing import Any

import torch

from hwsel_kernels.runtime.builder import Builder

from .._dispatch.op import Op
from .._dispatch.registry import register
from .._dispatch.toolchain import covers

_MOST_WORDS = 2**22  # float32 counts that many exactly, and still resolves a half.


def has_kernel(scores: torch.Tensor) -> bool:
    return scores.dim() == 2 and 0 < scores.shape[1] <= _MOST_WORDS and covers(scores, dtypes=(torch.float32,))


def top_k(scores: torch.Tensor, count: int) -> Any:
    """Those that tie with the last one stay too."""
    return KeepTop(scores, None, float(max(scores.shape[1] - count, 0))).call()


def top_p(scores: torch.Tensor, share: float) -> Any:
    """The fewest whose probability reaches that share, and at least one. Among ties, the later ones stay."""
    return KeepTop(scores, scores.amax(1), 1 - share).call()


@register("_keep_top(Tensor scores, Tensor? largest, float amount) -> Tensor")
class KeepTop(Op):
    """It runs only where it `has_kernel`, so it has no `reference`."""

    scores: torch.Tensor
    largest: torch.Tensor | None
    amount: float

    has_backward = False

    def plan(self, builder: Builder) -> Any:
        from hwsel_kernels import sampling

        return sampling.plan(builder, self.scores, self.largest, self.amount)

    def allocate(self) -> torch.Tensor:
        return self.scores.new_empty(self.scores.shape)
