"""conv2d."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from .. import _torch_private as private
from . import activations
from .layer import Layer
from .op import Plan
from .pointwise import sum_to
from .toolchain import covers, kernels

Pair = Sequence[int]


def _pairs(*settings: Pair) -> list[list[int]]:
    return [[*setting] * 2 if len(setting) == 1 else [*setting] for setting in settings]


class Conv2d(Layer):
    allows_tf32 = staticmethod(private.conv_allows_tf32)

    def twin(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, stride: Pair = (1, 1),
        padding: Pair = (0, 0), dilation: Pair = (1, 1), groups: int = 1, activation: str = "none",
    ) -> torch.Tensor:  # fmt: skip
        before = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
        return activations.FORWARD[self.activation(activation)](before)

    def check(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, stride: Pair, padding: Pair,
        dilation: Pair, groups: int, activation: str,
    ) -> None:  # fmt: skip
        self.activation(activation)
        stride, padding, dilation = _pairs(stride, padding, dilation)
        for name, pair, least in (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1)):
            if len(pair) != 2 or min(pair) < least:
                raise self.error(f"{name} must be one or two integers of at least {least}, not {pair}")
        problem = None
        if x.dim() not in (3, 4) or weight.dim() != 4:
            problem = "x needs 3 or 4 dimensions, and weight 4"
        elif groups < 1 or weight.shape[0] < groups or weight.shape[0] % groups:
            problem = f"groups={groups} does not divide the output channels"
        elif x.shape[-3] != weight.shape[1] * groups:
            problem = f"with groups={groups}, x needs {weight.shape[1] * groups} channels"
        elif bias is not None and bias.shape != weight.shape[:1]:
            problem = f"bias needs shape ({weight.shape[0]},), not {tuple(bias.shape)}"
        elif any(
            taps < 1 or size + 2 * pad < gap * (taps - 1) + 1
            for size, taps, pad, gap in zip(x.shape[-2:], weight.shape[2:], padding, dilation, strict=True)
        ):
            problem = f"with padding={padding} and dilation={dilation}, the kernel does not fit in the image"
        if problem:
            raise self.error(f"x is {tuple(x.shape)} and weight is {tuple(weight.shape)}, but {problem}")
        self.check_alike(x=x, weight=weight, bias=bias)

    def covered(self, *args: Any) -> bool:
        return all(size != 0 for size in args[0].shape[-3:]) and covers(*args[:3])

    def _problem(self, x: torch.Tensor, weight: torch.Tensor, bias: Any, *settings: Any) -> Any:
        return kernels("conv").describe(x, weight, *_pairs(*settings[:3]), settings[3])

    def allocate(self, *args: Any) -> torch.Tensor:
        return args[0].new_empty_strided(*self._problem(*args).result)

    def plan_fused(self, finish: Any, *args: Any) -> Plan:
        return kernels("conv").plan(self._problem(*args), *args[:2], finish, self.allows_tf32())

    def gradients(
        self, needed: Sequence[bool], grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor,
        bias: torch.Tensor | None, stride: Pair, padding: Pair, dilation: Pair, groups: int,
    ) -> tuple[torch.Tensor | None, ...]:  # fmt: skip
        batched = x.dim() == 4
        grad, x = (grad, x) if batched else (grad.unsqueeze(0), x.unsqueeze(0))
        grad_x = grad_weight = None
        if needed[0] or needed[1]:
            grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
                grad,
                x,
                weight,
                None,
                *_pairs(stride, padding, dilation),
                False,
                [0, 0],
                groups,
                [*needed[:2], False],
            )
        return (
            (grad_x if batched else grad_x.squeeze(0)) if needed[0] and grad_x is not None else None,
            grad_weight if needed[1] else None,
            sum_to(grad, (weight.shape[0], 1, 1)).flatten() if needed[2] else None,
        )

    def batch(self, size: int, dims: tuple[int | None, ...], *args: Any) -> torch.Tensor:
        x, *rest = args
        if dims[1] is None and dims[2] is None and x.dim() > 3:
            x = x.movedim(dims[0] or 0, 0)
            return self.call(x.flatten(0, -4), *rest).unflatten(0, x.shape[:-3])
        return super().batch(size, dims, *args)


Conv2d(
    "conv2d",
    "Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, "
    'int groups=1, str activation="none"',
)
