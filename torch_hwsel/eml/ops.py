"""eml, eml_forest and eml_forest_mse."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch

from .. import _torch_private as private
from ..ops import plans
from ..ops.op import Gradients, Op
from ..ops.pointwise import Pointwise
from ..ops.registry import register
from ..ops.sum_to import sum_to
from ..ops.toolchain import KERNEL_DTYPES, covers
from . import levels, terms
from . import program as programs
from .program import EXP, LOG, Compiled

if TYPE_CHECKING:
    from hwsel_kernels import eml as kernels


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@register("eml(Tensor x, Tensor y) -> Tensor")
class Eml(Pointwise):
    x: torch.Tensor
    y: torch.Tensor

    def twin(self) -> torch.Tensor:
        dtype = torch.result_type(self.x, self.y)
        dtype = dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
        x, y = (t.to(dtype).to(_widened(dtype)) for t in (self.x, self.y))
        return (terms.term(x, EXP) - terms.term(y, LOG)).to(dtype)

    def formula(self) -> Any:
        from hwsel_kernels import eml as kernels

        return kernels.eml

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor) -> Gradients:
        call, _ = cls.restore(ctx)
        return {
            name: sum_to(EmlBackward(grad, value.to(grad.dtype), role).call(), value.shape)
            for name, value, role in (("x", call.x, EXP), ("y", call.y, LOG))
            if name in ctx.needs
        }


@register("_eml_backward(Tensor grad, Tensor value, int role) -> Tensor")
class EmlBackward(Pointwise):
    grad: torch.Tensor
    value: torch.Tensor
    role: int

    has_backward = False

    def twin(self) -> torch.Tensor:
        slopes = terms.slope(self.value.to(_widened(self.value.dtype)), self.role)
        return terms.chain(self.grad, slopes).to(self.grad.dtype)

    def formula(self) -> Any:
        from hwsel_kernels import eml as kernels

        return kernels.x_backward if self.role == EXP else kernels.y_backward


_Walk = Callable[[Compiled, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None], torch.Tensor]


@dataclasses.dataclass(eq=False, repr=False)
class _ForestOp(Op):
    """The trees' values or, with a `target`, their losses. With an `upstream` gradient, that of the constants."""

    program: torch.Tensor
    offsets: torch.Tensor
    constants: torch.Tensor
    x: torch.Tensor

    always_own_backward = True

    def target(self) -> torch.Tensor | None:
        return None

    def upstream(self) -> torch.Tensor | None:
        return None

    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.constants.dtype, self.x.dtype)

    def twin(self) -> torch.Tensor:
        followed = private.functorch_active() or private.forward_ad_active()  # these can follow only ATen's ops
        if self.x.device.type == "wgpu" and _widened(self.dtype()) == torch.float32 and not followed:
            from . import wgsl

            return self.walk(wgsl.walk)
        return self.walk(levels.walk)

    def check(self) -> None:
        programs.check_tensors(self.program, self.offsets, self.constants)
        x, y, device = self.x, self.target(), self.constants.device
        if x.dim() != 2 or (y is not None and y.shape not in (x.shape[:1], (x.shape[0], 1))):
            found = f"x is {tuple(x.shape)}" + ("" if y is None else f" and y is {tuple(y.shape)}")
            raise self.error(f"expected x of shape (rows, features) and one y a row, but {found}")
        data = [t for t in (x, y) if t is not None]
        if any(t.device != device or t.is_complex() for t in data):
            found = ", ".join(f"{t.dtype} on {t.device}" for t in data)
            raise self.error(f"the constants are on {device} and need real data there, not {found}")

    def covered(self) -> bool:
        wide = () if self.constants.device.type == "xpu" else (torch.float64,)
        return covers(self.constants, dtypes=KERNEL_DTYPES + wide)

    def plan_key(self) -> Hashable:
        forest = [(t.dim(), t.dtype, t.device) for t in (self.program, self.offsets, self.constants)]  # of any size
        return *forest, plans.layout(self.x), plans.layout(self.target())

    def plan(self) -> "kernels.Plan":
        from hwsel_kernels import eml as kernels

        return kernels.plan(len(self.x), _widened(self.dtype()), self.x.device)

    def run(self, plan: "kernels.Plan") -> torch.Tensor:
        from hwsel_kernels.eml import Forest

        def on_device(forest: Compiled) -> Forest:
            code, starts, roles = forest.on(self.x.device)
            return Forest(code, starts, roles, forest.variables, forest.slots, forest.longest)

        return self.walk(lambda forest, constants, x, y, grad: plan(on_device(forest), constants, x, y, grad))

    def walk(self, function: _Walk) -> torch.Tensor:
        forest = programs.compiled(self.program, self.offsets)
        forest.check_constants(len(self.constants))
        if forest.variables > (features := self.x.shape[1]):
            raise self.error(f"a tree reads x{forest.variables - 1}, but the data has only {features} features")
        if not len(self.x) or len(self.offsets) == 1:
            function = levels.walk
        wide, y, grad = _widened(self.dtype()), self.target(), self.upstream()
        y = None if y is None else y.to(wide).flatten().contiguous()
        grad = None if grad is None else grad.to(wide).contiguous()
        result = function(forest, self.constants.to(wide), self.x.to(wide), y, grad)
        return result.to(self.dtype() if grad is None else self.constants.dtype)

    def forward(self, ctx: Any) -> torch.Tensor:
        if ctx.needs != {"constants"}:
            raise self.error("only the constants have gradients, but the data requires one. Call .detach() on it")
        return super().forward(ctx)

    @classmethod
    def backward(cls, ctx: Any, grad: torch.Tensor) -> Gradients:
        call, _ = cls.restore(ctx)
        backward = ForestBackward(call.program, call.offsets, call.constants, call.x, call.target(), grad)
        return {"constants": backward.call()}


_FOREST = "Tensor program, Tensor offsets, Tensor constants, Tensor x"


@register(f"eml_forest({_FOREST}) -> Tensor")
class ForestValues(_ForestOp):
    def allocate(self) -> torch.Tensor:
        return self.x.new_empty((self.offsets.shape[0] - 1, self.x.shape[0]), dtype=self.dtype())


@register(f"eml_forest_mse({_FOREST}, Tensor y) -> Tensor")
class ForestLosses(_ForestOp):
    y: torch.Tensor

    def target(self) -> torch.Tensor:
        return self.y

    def allocate(self) -> torch.Tensor:
        return self.x.new_empty(self.offsets.shape[0] - 1, dtype=self.dtype())


@register(f"_eml_forest_backward({_FOREST}, Tensor? y, Tensor grad) -> Tensor")
class ForestBackward(_ForestOp):
    y: torch.Tensor | None
    grad: torch.Tensor

    has_backward = False

    def target(self) -> torch.Tensor | None:
        return self.y

    def upstream(self) -> torch.Tensor:
        return self.grad

    def allocate(self) -> torch.Tensor:
        return self.constants.new_empty(self.constants.shape)
