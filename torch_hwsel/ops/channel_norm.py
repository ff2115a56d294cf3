"""batch_norm and group_norm, which share their kernels."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from typing_extensions import Self

from .composite import Composite, Stage, StageBackward
from .op import Gradients, Op
from .registry import register
from .toolchain import covers

if TYPE_CHECKING:
    from hwsel_kernels.norm import channels

_Three = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _fit(x: torch.Tensor, vectors: list[torch.Tensor], dtypes: tuple[torch.dtype, ...]) -> bool:
    """Whether the kernels take `x`, with vectors that have a value for each channel, all in one of `dtypes`."""
    if x.dim() < 2 or not x.numel() or x.device.type == "xpu":  # not every XPU has the float64 that sums need
        return False
    alike = all(t.shape == x.shape[1:2] and t.dtype == vectors[0].dtype and t.dtype in dtypes for t in vectors)
    return alike and covers(x, *vectors)


@register("group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor")
class GroupNorm(Composite):
    input: torch.Tensor
    num_groups: int
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    eps: float = 1e-5

    autocasts = True

    def twin(self) -> torch.Tensor:
        return F.group_norm(self.input, self.num_groups, self.weight, self.bias, self.eps)

    def autocast(self, device_type: str) -> Self:
        return self if device_type == "cpu" else self.cast(torch.float32, *self.tensor_names)

    def covered(self) -> bool:
        x, *vectors = self.tensors()
        return _fit(x, vectors, (x.dtype,)) and 0 < self.num_groups < x.numel() and x.shape[1] % self.num_groups == 0

    def stage(self, stats: torch.dtype = torch.float32) -> "ChannelNorm":
        return ChannelNorm(self.input, self.num_groups, self.weight, self.bias, None, None, True, 0.0, self.eps, stats)

    def expand(self) -> torch.Tensor:
        return self.stage().call()[0]


@register(
    "batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight=None, "
    "Tensor? bias=None, bool training=False, float momentum=0.1, float eps=1e-5) -> Tensor"
)
class BatchNorm(Composite):
    input: torch.Tensor
    running_mean: torch.Tensor | None
    running_var: torch.Tensor | None
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def twin(self) -> torch.Tensor:
        running, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        return F.batch_norm(self.input, *running, *affine, self.training, self.momentum, self.eps)

    def covered(self) -> bool:
        x, *vectors = self.tensors()
        running = [t for t in (self.running_mean, self.running_var) if t is not None]
        plain = all(t.is_contiguous() and not t.requires_grad for t in running) and self.eps > 0
        if not (plain and _fit(x, vectors, (x.dtype, torch.float32))):
            return False
        return len(running) != 1 and x.numel() > x.shape[1] if self.training else len(running) == 2

    def stage(self) -> "ChannelNorm":
        kind = UpdatingChannelNorm if self.training and self.running_mean is not None else ChannelNorm
        return kind(
            self.input, None, self.weight, self.bias, self.running_mean, self.running_var, self.training,
            self.momentum, self.eps, torch.float32,
        )  # fmt: skip

    def expand(self) -> torch.Tensor:
        return self.stage().call()[0]


_SCHEMA = (
    "{}(Tensor x, int? groups, Tensor? weight, Tensor? bias, Tensor{}? running_mean, Tensor{}? running_var, "
    "bool training, float momentum, float eps, ScalarType stats) -> (Tensor, Tensor, Tensor)"
)


def _new_like(x: torch.Tensor) -> torch.Tensor:
    from hwsel_kernels.runtime import layout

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

    def reference(self) -> torch.Tensor:
        if self.groups is not None:
            return F.group_norm(self.x, self.groups, self.weight, self.bias, self.eps)
        running, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        return F.batch_norm(self.x, *running, *affine, self.training, self.momentum, self.eps)

    def plan(self) -> "channels.Forward":
        from hwsel_kernels.norm import channels

        return channels.plan(self.x, self.groups, self.training, self.stats)

    def run(self, plan: "channels.Forward") -> _Three:
        return plan(self.x, self.weight, self.bias, self.running_mean, self.running_var, self.momentum, self.eps)

    def allocate(self) -> _Three:
        x = self.x
        means = x.new_empty(x.shape[1:2] if self.groups is None else (x.shape[0], self.groups), dtype=self.stats)
        return _new_like(x), means, torch.empty_like(means)

    def for_backward(self) -> Op:
        """No gradient depends on the bias's values, and torch lets a program change them."""
        return self.replace(bias=None if self.bias is None else self.bias.data)

    def gradients(self, needs: frozenset[str], grad: torch.Tensor, kept: tuple[torch.Tensor, ...]) -> Gradients:
        means, inverses = kept
        dtype = self.tensors()[-1].dtype
        backward = ChannelNormBackward(grad, self.x, self.groups, self.weight, means, inverses, self.training, dtype)
        return dict(zip(("x", "weight", "bias"), backward.call(), strict=True))


@register(_SCHEMA.format("_updating_channel_norm", "(a!)", "(b!)"))
class UpdatingChannelNorm(ChannelNorm):
    def for_backward(self) -> Op:
        return super().for_backward().replace(running_mean=None, running_var=None)  # the next forward changes them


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

    def plan(self) -> "channels.Backward":
        from hwsel_kernels.norm import channels

        return channels.plan_backward(self.grad, self.x, self.groups, self.training, self.parameters)

    def run(self, plan: "channels.Backward") -> tuple[torch.Tensor, ...]:
        return plan(self.grad, self.x, self.weight, self.means, self.inverses)

    def allocate(self) -> _Three:
        grad_weight = self.x.new_empty(self.x.shape[1:2], dtype=self.parameters)
        return _new_like(self.x), grad_weight, torch.empty_like(grad_weight)
