"""The private op that batch_norm and group_norm share, and its backward."""

from collections.abc import Collection

import torch
import torch.nn.functional as F

from hwsel_kernels.runtime import layout
from hwsel_kernels.runtime.builder import Builder

from .._dispatch.composite import Stage, StageBackward
from .._dispatch.op import Context, Gradients
from .._dispatch.registry import register
from .._dispatch.toolchain import covers

_Three = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def kernels_take(x: torch.Tensor, vectors: list[torch.Tensor], dtypes: tuple[torch.dtype, ...]) -> bool:
    """Whether the kernels take `x`, with vectors that have a value for each channel, all in one of `dtypes`."""
    if x.dim() < 2 or not x.numel() or x.device.type == "xpu":  # Not every XPU has the float64 that sums need.
        return False
    alike = all(t.shape == x.shape[1:2] and t.dtype == vectors[0].dtype and t.dtype in dtypes for t in vectors)
    return alike and covers(x, *vectors)


_SCHEMA = (
    "{}(Tensor x, int? groups, Tensor? weight, Tensor? bias, Tensor{}? running_mean, Tensor{}? running_var, "
    "bool training, float momentum, float eps, ScalarType stats) -> (Tensor, Tensor, Tensor)"
)


def _new_like(x: torch.Tensor) -> torch.Tensor:
    return x.new_empty_strided(x.shape, layout.dense_like(x))


@register(_SCHEMA.format("_channel_norm", "", ""))
class ChannelNorm(Stage):
    """Group norm or, without `groups`, batch norm. Also gives the means and inverse deviations, in `stats`."""

    x: torch.Tensor
    groups: int | None
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    running_mean: torch.Tensor | None
    running_var: torch.Tensor | None
    training: bool
    momentum: float
    eps: float
    stats: torch.dtype

    def first_result(self) -> torch.Tensor:
        if self.groups is not None:
            return F.group_norm(self.x, self.groups, self.weight, self.bias, self.eps)
        running, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        return F.batch_norm(self.x, *running, *affine, self.training, self.momentum, self.eps)

    def plan(self, builder: Builder) -> _Three:
        from hwsel_kernels.norm import channels

        return channels.plan(builder, *self.arguments())

    def allocate(self) -> _Three:
        x = self.x
        means = x.new_empty(x.shape[1:2] if self.groups is None else (x.shape[0], self.groups), dtype=self.stats)
        return _new_like(x), means, torch.empty_like(means)

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        """No gradient depends on the bias's values, and torch lets a program change them."""
        return "x", "weight", "running_mean", "running_var", 1, 2

    def gradients(self, ctx: Context) -> Gradients:
        (grad, *_), (_, means, inverses) = ctx.grads, ctx.results
        dtype = torch.float32 if self.weight is None else self.weight.dtype
        grads = ctx.run(
            ChannelNormBackward(grad, self.x, self.groups, self.weight, means, inverses, self.training, dtype)
        )
        return dict(zip(("x", "weight", "bias"), grads, strict=True))


@register(_SCHEMA.format("_updating_channel_norm", "(a!)", "(b!)"))
class UpdatingChannelNorm(ChannelNorm):
    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        return "x", "weight", 1, 2  # The next forward changes the running statistics.


@register(
    "_channel_norm_backward(Tensor grad, Tensor x, int? groups, Tensor? weight, Tensor means, Tensor inverses, "
    "bool training, ScalarType parameters) -> (Tensor, Tensor, Tensor)"
)
class ChannelNormBackward(StageBackward):
    grad: torch.Tensor
    x: torch.Tensor
    groups: int | None
    weight: torch.Tensor | None
    means: torch.Tensor
    inverses: torch.Tensor
    training: bool
    parameters: torch.dtype

    def plan(self, builder: Builder) -> _Three:
        from hwsel_kernels.norm import channels

        return channels.plan_backward(builder, *self.arguments())

    def allocate(self) -> _Three:
        grad_weight = self.x.new_empty(self.x.shape[1:2], dtype=self.parameters)
        return _new_like(self.x), grad_weight, torch.empty_like(grad_weight)
