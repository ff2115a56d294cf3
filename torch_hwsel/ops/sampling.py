"""Sampling for `hw.compile`'s decode loop. After top-k and top-p, the scores that are not kept are -inf."""

from typing import Any

import torch

from hwsel_kernels.runtime.builder import Builder

from .. import _torch_private as private
from .._dispatch.op import Op
from .._dispatch.registry import register
from .._dispatch.toolchain import covers

_MOST_WORDS = 2**22  # float32 counts that many exactly, and still resolves a half.


def has_kernel(scores: torch.Tensor) -> bool:
    return scores.dim() == 2 and 0 < scores.shape[1] <= _MOST_WORDS and covers(scores, dtypes=(torch.float32,))


def top_k(scores: torch.Tensor, count: int) -> Any:
    """Those that tie with the last one stay too."""
    return KeepTop(scores, float(max(scores.shape[1] - count, 0)), False).call()


def top_p(scores: torch.Tensor, share: float) -> Any:
    """The fewest whose probability reaches that share, and at least one. Among ties, the later ones stay."""
    return KeepTop(scores, 1 - share, True).call()


def draw(scores: torch.Tensor) -> Any:
    """A token from each row's softmax. It races exponential clocks as `torch.multinomial` does, so a seed agrees."""
    tokens = Race(scores, torch.empty_like(scores).exponential_()).call()
    private.assert_on_device((tokens >= 0).all(), "probability tensor contains either `inf`, `nan` or element < 0")
    return tokens


@register("_keep_top(Tensor scores, float amount, bool is_share) -> Tensor")
class KeepTop(Op):
    """It runs only where it `has_kernel`, so it has no `reference`."""

    scores: torch.Tensor
    amount: float
    is_share: bool

    has_backward = False

    def plan(self, builder: Builder) -> Any:
        from hwsel_kernels import sampling

        return sampling.plan(builder, self.scores, self.amount, self.is_share)

    def allocate(self) -> torch.Tensor:
        return self.scores.new_empty(self.scores.shape)


@register("_race(Tensor scores, Tensor noise) -> Tensor")
class Race(Op):
    """Like `KeepTop`, it has no `reference`."""

    scores: torch.Tensor
    noise: torch.Tensor

    has_backward = False

    def plan(self, builder: Builder) -> Any:
        from hwsel_kernels import sampling

        return sampling.plan_race(builder, self.scores, self.noise)

    def allocate(self) -> torch.Tensor:
        return self.scores.new_empty(len(self.scores), dtype=torch.int64)
