"""Layers that run `torch.ops.hwsel`. Their state dicts interchange with those of `torch.nn`."""

from typing import Any

import torch
import torch.nn.functional as F

from . import _layer_guards
from .ops import activations

__all__ = ["Conv2d", "Linear"]


class _Activated(torch.nn.Module):
    """A layer that ends in an activation."""

    activation: str

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activation":
            value = activations.canonical(value, f"hw.nn.{type(self).__name__}")
            _layer_guards.watch(self, value)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _layer_guards.watch(self, self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class Linear(_Activated, torch.nn.Linear):
    """`torch.nn.Linear`, followed by `activation` in the same kernel.

    >>> Linear(8, 4, activation="gelu")(torch.ones(2, 8)).shape
    torch.Size([2, 4])
    """

    def __init__(self, *args: Any, activation: str = "none", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.ops.hwsel.linear(input, self.weight, self.bias, self.activation)


class Conv2d(_Activated, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, followed by `activation` in the same kernel.

    >>> Conv2d(3, 8, 3, padding="same", activation="relu")(torch.ones(1, 3, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """

    def __init__(self, *args: Any, activation: str = "none", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation

    def _margins(self, dim: int) -> tuple[int, int]:
        """The padding before and after the rows (0) or the columns (1)."""
        if isinstance(self.padding, str):
            total = self.dilation[dim] * (self.kernel_size[dim] - 1) if self.padding == "same" else 0
            return total // 2, total - total // 2
        else:  # TorchScript compiles only the branch that the type selects.
            return self.padding[dim], self.padding[dim]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        (top, bottom), (left, right) = self._margins(0), self._margins(1)
        if self.padding_mode != "zeros" or left != right or top != bottom:
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            input = F.pad(input, [left, right, top, bottom], mode)
            top, left = 0, 0
        return torch.ops.hwsel.conv2d(
            input, self.weight, self.bias, self.stride, (top, left), self.dilation, self.groups, self.activation
        )
