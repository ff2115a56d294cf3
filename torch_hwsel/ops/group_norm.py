"""group_norm."""

from typing import Self

import torch
import torch.nn.functional as F

from .._dispatch.composite import Composite
from .._dispatch.registry import register
from .channel_norm import ChannelNorm, kernels_take


@register("group_norm(Tensor input, int num_groups, Tensor? weight=None, Tensor? bias=None, float eps=1e-5) -> Tensor")
class GroupNorm(Composite):
    input: torch.Tensor
    num_groups: int
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    eps: float = 1e-5

    autocasts = True

    def reference(self) -> torch.Tensor:
        return F.group_norm(self.input, self.num_groups, self.weight, self.bias, self.eps)

    def autocast(self, device_type: str) -> Self:
        return self if device_type == "cpu" else self.cast(torch.float32, *self.tensor_names)

    def covered(self) -> bool:
        x, *vectors = self.tensors()
        return (
            kernels_take(x, vectors, (x.dtype,))
            and 0 < self.num_groups < x.numel()
            and x.shape[1] % self.num_groups == 0
        )

    def stage(self, stats: torch.dtype = torch.float32) -> "ChannelNorm":
        return ChannelNorm(self.input, self.num_groups, self.weight, self.bias, None, None, True, 0.0, self.eps, stats)

    def expand(self) -> torch.Tensor:
        return self.stage().call()[0]
