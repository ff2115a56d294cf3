"""conv2d."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from .. import _torch_private as private
from .layer import Layer
from .op import Dims, Gradients, Op
from .registry import register
from .toolchain import multiplies

if TYPE_CHECKING:
    from hwsel_kernels import conv
    from hwsel_kernels.blocks import epilogue

_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, "
    'int groups=1, str activation="none"'
)


def _pair(setting: int | Sequence[int]) -> list[int]:
    values = [setting] if isinstance(setting, int) else [*setting]
    return values * 2 if len(values) == 1 else values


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

    def plan_key(self) -> Hashable:
        return super().plan_key(), private.conv_allows_tf32()

    def problem(self) -> "conv.Problem":
        from hwsel_kernels import conv

        return conv.describe(self.x, self.weight, *self.pairs(), self.groups)

    def is_depthwise(self) -> bool:
        from hwsel_kernels import conv

        return self.groups > 1 and conv.depthwise.has_gradients(self.problem())

    def plan(self) -> "epilogue.Plan":
        from hwsel_kernels import conv

        return conv.plan(self.problem(), self.epilogue(), private.conv_allows_tf32())

    def new_result(self) -> torch.Tensor:
        return self.x.new_empty_strided(*self.problem().result)

    def keeping_input(self) -> Layer:
        return Conv2dKeepingInput(**vars(self))

    def bias_shape(self, result: torch.Tensor) -> Sequence[int]:
        return result.shape[-3], 1, 1

    def differentiates_in_aten(self) -> bool:
        return self.x.dim() == 4 and not self.is_depthwise()

    def gradients(self, needs: frozenset[str], grad: torch.Tensor) -> Gradients:
        batched = self.x.dim() == 4
        grad, x = (grad, self.x) if batched else (grad.unsqueeze(0), self.x.unsqueeze(0))
        grads: Gradients = {}
        if self.is_depthwise() and not torch.is_grad_enabled():
            for name in needs & {"x", "weight"}:
                result = DepthwiseBackward(grad, x, self.weight, _pair(self.padding), name == "weight").call()
                grads[name] = result if batched or name == "weight" else result.squeeze(0)
        elif needs & {"x", "weight"}:
            wanted = ["x" in needs, "weight" in needs, False]
            grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
                grad, x, self.weight, None, *self.pairs(), False, [0, 0], self.groups, wanted
            )
            if "x" in needs:
                grads["x"] = grad_x if batched else grad_x.squeeze(0)
            if "weight" in needs:
                grads["weight"] = grad_weight
        return grads

    def batch(self, size: int, dims: Dims) -> torch.Tensor:
        if dims["weight"] is None and dims["bias"] is None and self.x.dim() > 3:
            x = self.x.movedim(dims["x"] or 0, 0)
            return self.replace(x=x.flatten(0, -4)).call().unflatten(0, x.shape[:-3])
        return super().batch(size, dims)


@register(f"_conv2d_keeping_input({_ARGUMENTS}) -> (Tensor, Tensor)")
class Conv2dKeepingInput(Conv2d):
    keeps_input, has_backward, autocasts = True, False, False


Conv2d.define_gradients(_ARGUMENTS)


@register("_depthwise_backward(Tensor grad, Tensor x, Tensor weight, int[] padding, bool of_weight) -> Tensor")
class DepthwiseBackward(Op):
    """The gradient of the weight, or else of x."""

    grad: torch.Tensor
    x: torch.Tensor
    weight: torch.Tensor
    padding: Sequence[int]
    of_weight: bool

    has_backward = False

    def twin(self) -> torch.Tensor:
        settings = [1, 1], self.padding, [1, 1], False, [0, 0], self.x.shape[1]
        wanted = [not self.of_weight, self.of_weight, False]
        return torch.ops.aten.convolution_backward(self.grad, self.x, self.weight, None, *settings, wanted)[
            self.of_weight
        ]

    def problem(self) -> "conv.Problem":
        return Conv2d(self.x, self.weight, padding=self.padding, groups=self.x.shape[1]).problem()

    def plan(self) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        from hwsel_kernels.conv import depthwise

        plan = depthwise.plan_weight_gradient if self.of_weight else depthwise.plan_input_gradient
        return plan(self.problem(), self.grad)

    def run(self, plan: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return plan(self.grad, self.x if self.of_weight else self.weight)

    def allocate(self) -> torch.Tensor:
        if self.of_weight:
            return self.weight.new_empty(self.weight.shape)
        return self.x.new_empty_strided(self.x.shape, self.problem().gradient_strides)
