"""Layers that run `torch.ops.hwsel`. Their state dicts interchange with those of `torch.nn`."""

from typing import Any

import torch
import torch.nn.functional as F

from .ops import activations

__all__ = ["Conv2d", "Linear"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, followed by `activation` in the same kernel.

    >>> Linear(8, 4, activation="gelu")(torch.ones(2, 8)).shape
    torch.Size([2, 4])
    """

    def __init__(self, *args: Any, activation: str = "none", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activations.canonical(activation, "hw.nn.Linear")

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.ops.hwsel.linear(input, self.weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, followed by `activation` in the same kernel.

    >>> Conv2d(3, 8, 3, padding="same", activation="relu")(torch.ones(1, 3, 5, 5)).shape
    torch.Size([1, 8, 5, 5])
    """

    def __init__(self, *args: Any, activation: str = "none", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activations.canonical(activation, "hw.nn.Conv2d")

    def _margins(self) -> list[int]:
        """Padding on the left, right, top and bottom."""
        if not isinstance(self.padding, str):
            return [self.padding[1]] * 2 + [self.padding[0]] * 2
        totals = [
            gap * (taps - 1) if self.padding == "same" else 0
            for gap, taps in zip(self.dilation, self.kernel_size, strict=True)
        ]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        left, right, top, bottom = margins = self._margins()
        if self.padding_mode != "zeros" or left != right or top != bottom:
            input = F.pad(input, margins, "constant" if self.padding_mode == "zeros" else self.padding_mode)
            top = left = 0
        return torch.ops.hwsel.conv2d(
            input,
            self.weight,
            self.bias,
            self.stride,
            (top, left),
            self.dilation,
            self.groups,
            self.activation,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"
