"""batch_norm."""

import torch
import torch.nn.functional as F

from .._dispatch.composite import Composite
from .._dispatch.registry import register
from .channel_norm import ChannelNorm, UpdatingChannelNorm, kernels_take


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

    def reference(self) -> torch.Tensor:
        running, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        return F.batch_norm(self.input, *running, *affine, self.training, self.momentum, self.eps)

    def covered(self) -> bool:
        x, *vectors = self.tensors()
        running = [t for t in (self.running_mean, self.running_var) if t is not None]
        plain = all(t.is_contiguous() and not t.requires_grad for t in running) and self.eps > 0
        if not (plain and kernels_take(x, vectors, (x.dtype, torch.float32))):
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
