"""conv2d."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F

from hwsel_kernels.runtime.builder import Builder

from .. import _torch_private as private
from .._dispatch.call import Call
from .._dispatch.op import Context, Dims, Gradients, Op
from .._dispatch.registry import register
from .._dispatch.toolchain import multiplies
from .fused_layer import Layer

if TYPE_CHECKING:
    from hwsel_kernels import conv
    from hwsel_kernels.blocks import epilogue

_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, "
    'int groups=1, str activation="none"'
)


def _pair(setting: int | Sequence[int]) -> list[int]:
    values = [setting] if isinstance(setting, int) else [*setting]
    return [values[0], values[0]] if len(values) == 1 else values


@register(f"conv2d({_ARGUMENTS}) -> Tensor")
class Conv2d(Layer):
    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    stride: Sequence[int] = (1, 1)
    padding: Sequence[int] = (0, 0)
    dilation: Sequence[int] = (1, 1)
    groups: int = 1
    activation: str = "none"

    def before_activation(self) -> torch.Tensor:
        return F.conv2d(self.x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def pairs(self) -> tuple[list[int], list[int], list[int]]:
        return _pair(self.stride), _pair(self.padding), _pair(self.dilation)

    def check(self) -> None:
        self.canonical_activation()
        x, weight, bias, groups = self.x, self.weight, self.bias, self.groups
        stride, padding, dilation = self.pairs()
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
        self.check_alike("x", "weight", "bias")

    def covered(self) -> bool:
        if not (all(size != 0 for size in self.x.shape[-3:]) and super().covered()):
            return False
        return multiplies(self.x.device) or self.is_depthwise()

    def problem(self) -> "conv.Problem":
        from hwsel_kernels import conv

        return conv.describe(self.x, self.weight, *self.pairs(), self.groups)

    def is_depthwise(self) -> bool:
        from hwsel_kernels import conv

        return self.groups > 1 and conv.depthwise.has_gradients(self.problem())

    def plan_results(self, builder: Builder) -> "epilogue.Results":
        from hwsel_kernels import conv

        tensors = conv.Tensors(self.x, self.weight, self.bias)
        return conv.plan(builder, self.problem(), tensors, self.epilogue(), private.conv_allows_tf32())

    def new_result(self) -> torch.Tensor:
        return self.x.new_empty_strided(*self.problem().result)

    def keeping_input(self) -> Layer:
        return Conv2dKeepingInput(**vars(self))

    def bias_shape(self, result: torch.Tensor) -> Sequence[int]:
        return result.shape[-3], 1, 1

    def gradients(self, ctx: Context, grad: torch.Tensor) -> Gradients:
        names: list[str] = [name for name in ("x", "weight") if name in ctx.needs]
        if not names:
            return {}
        batched = self.x.dim() == 4
        grad, x = (grad, self.x) if batched else (grad.unsqueeze(0), self.x.unsqueeze(0))
        if self.is_depthwise() and not torch.is_grad_enabled():
            padding = _pair(self.padding)
            grads = {
                name: ctx.run(DepthwiseBackward(grad, x, self.weight, padding, name == "weight")) for name in names
            }
        else:
            settings = *self.pairs(), False, [0, 0], self.groups, ["x" in names, "weight" in names, False]
            found = ctx.run(_CudnnBackward(grad, x, self.weight, None, *settings))
            grads = {name: t for name, t in zip(("x", "weight"), found, strict=False) if name in names}
        if "x" in grads and not batched:
            grads["x"] = grads["x"].squeeze(0)
        return grads

    def batch(self, size: int, dims: Dims) -> torch.Tensor:
        if dims["weight"] is None and dims["bias"] is None and self.x.dim() > 3:
            x = self.x.movedim(dims["x"] or 0, 0)
            return self.replace(x=x.flatten(0, -4)).call().unflatten(0, x.shape[:-3])
        return super().batch(size, dims)


@register(f"_conv2d_keeping_input({_ARGUMENTS}) -> (Tensor, Tensor)")
class Conv2dKeepingInput(Conv2d):
    keeps_input, has_backward, autocasts = True, False, False


class _CudnnBackward(Call):
    """torch's own op, which gives the gradients of x and of the weight."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def call(self) -> Any:
        return torch.ops.aten.convolution_backward(*self.args)

    def plan(self, builder: Builder) -> Any:
        return builder.call_aten(torch.ops.aten.convolution_backward.default, *self.args, results=3)


@register("_depthwise_backward(Tensor grad, Tensor x, Tensor weight, int[] padding, bool of_weight) -> Tensor")
class DepthwiseBackward(Op):
    """The gradient of the weight, or else of x."""

    grad: torch.Tensor
    x: torch.Tensor
    weight: torch.Tensor
    padding: Sequence[int]
    of_weight: bool

    has_backward = False

    def reference(self) -> torch.Tensor:
        settings = [1, 1], self.padding, [1, 1], False, [0, 0], self.x.shape[1]
        wanted = [not self.of_weight, self.of_weight, False]
        return torch.ops.aten.convolution_backward(self.grad, self.x, self.weight, None, *settings, wanted)[
            self.of_weight
        ]

    def problem(self) -> "conv.Problem":
        return Conv2d(self.x, self.weight, padding=self.padding, groups=self.x.shape[1]).problem()

    def plan(self, builder: Builder) -> torch.Tensor:
        from hwsel_kernels.conv import depthwise

        if self.of_weight:
            return depthwise.plan_weight_gradient(builder, self.problem(), self.grad, self.x)
        return depthwise.plan_input_gradient(builder, self.problem(), self.grad, self.weight)

    def allocate(self) -> torch.Tensor:
        if self.of_weight:
            return self.weight.new_empty(self.weight.shape)
        return self.x.new_empty_strided(self.x.shape, self.problem().gradient_strides)
