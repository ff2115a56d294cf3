"""eml, eml_forest and eml_forest_mse."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from ..eml import levels, program, terms
from .op import Op, Plan
from .pointwise import Binary, Pointwise, sum_to
from .toolchain import KERNEL_DTYPES, covers, kernels

_DTYPES = (*KERNEL_DTYPES, torch.float64)


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Eml(Binary):
    def twin(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        dtype = torch.result_type(x, y)
        dtype = dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
        x, y = (t.to(dtype).to(_widened(dtype)) for t in (x, y))
        return (terms.term(x, program.EXP) - terms.term(y, program.LOG)).to(dtype)

    def forward(self, ctx: Any, *args: Any) -> torch.Tensor:
        ctx.save_for_backward(*args)
        return self.call(*args)

    def backward(self, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return tuple(
            sum_to(EML_BACKWARD.call(grad, value.to(grad.dtype), role), value.shape) if needed else None
            for role, (value, needed) in enumerate(zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True))
        )


class EmlBackward(Pointwise):
    has_backward = False

    def twin(self, grad: torch.Tensor, value: torch.Tensor, role: int) -> torch.Tensor:
        return terms.chain(grad, terms.slope(value.to(_widened(value.dtype)), role)).to(grad.dtype)

    def formula(self, *args: Any) -> str:
        return ("eml_x_backward", "eml_y_backward")[args[2]]

    def plan(self, *args: Any) -> Plan:
        run = super().plan(*args)
        return lambda grad, value, role: run(grad, value)


def _in_triton(forest: program.Compiled, constants: torch.Tensor, x: torch.Tensor, y: Any, grad: Any = None) -> Any:
    key = ("triton", x.shape, x.stride(), x.dtype, x.device, constants.stride(), y is None, grad is None)
    if key not in forest.derived:
        sizes = (forest.variables, forest.slots, forest.longest)
        forest.derived[key] = kernels("eml").plan(forest.on(x.device), *sizes, constants, x, grad is not None)
    return forest.derived[key](constants, x, y, grad)


class ForestOp(Op):
    """Its arguments are (program, offsets, constants, x), then y for a loss."""

    always_own_backward = True

    def check(
        self,
        tokens: torch.Tensor,
        offsets: torch.Tensor,
        constants: torch.Tensor,
        x: torch.Tensor,
        *rest: Any,
    ) -> None:
        program.check_tensors(tokens, offsets, constants)
        y = rest[0] if rest else None
        if x.dim() != 2 or (y is not None and y.shape not in (x.shape[:1], (x.shape[0], 1))):
            found = f"x is {tuple(x.shape)}" + ("" if y is None else f" and y is {tuple(y.shape)}")
            raise self.error(f"expected x of shape (rows, features) and one y a row, but {found}")
        data = [t for t in (x, y) if t is not None]
        if any(t.device != constants.device or t.is_complex() for t in data):
            found = ", ".join(f"{t.dtype} on {t.device}" for t in data)
            raise self.error(f"the constants are on {constants.device} and need real data there, not {found}")

    def covered(self, *args: Any) -> bool:
        return covers(args[2], dtypes=_DTYPES if args[2].device.type != "xpu" else KERNEL_DTYPES)

    def dtype(self, *args: Any) -> torch.dtype:
        return torch.promote_types(args[2].dtype, args[3].dtype)

    def run(
        self, triton: bool, tokens: torch.Tensor, offsets: torch.Tensor, constants: torch.Tensor, *data: Any
    ) -> Any:
        """`data` is x, y or None, and for a gradient the result's."""
        forest, x = program.compiled(tokens, offsets), data[0]
        forest.check_constants(len(constants))
        if forest.variables > x.shape[1]:
            raise self.error(f"a tree reads x{forest.variables - 1}, but the data has only {x.shape[1]} features")
        dtype = self.dtype(tokens, offsets, constants, x)
        wide = _widened(dtype)
        rest = [None if t is None else t.to(wide).contiguous() for t in data[1:]]
        rest[0] = None if rest[0] is None else rest[0].flatten()
        empty = not (len(x) and len(offsets) > 1)
        function: Callable[..., torch.Tensor] = _in_triton
        if empty or not triton:
            on_wgpu = x.device.type == "wgpu" and wide == torch.float32 and not empty
            module = importlib.import_module("torch_hwsel.wgpu.eml") if on_wgpu else levels
            function = module.gradient if len(data) == 3 else module.evaluate
        result = function(forest, constants.to(wide), x.to(wide), *rest)
        return result.to(constants.dtype if len(data) == 3 else dtype)

    def plan(self, *args: Any) -> Plan:
        return lambda *args: self.run(True, *args, *[None] * (len(args) == 4))

    def forward(self, ctx: Any, *args: Any) -> torch.Tensor:
        if any(ctx.needs_input_grad[3:]):
            raise self.error("only the constants have gradients, but the data requires one. Call .detach() on it")
        ctx.save_for_backward(*args, *[None] * (len(args) == 4))
        return self.call(*args)

    def backward(self, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, FOREST_BACKWARD.call(*ctx.saved_tensors, grad)


class Values(ForestOp):
    def twin(self, program: torch.Tensor, offsets: torch.Tensor, constants: torch.Tensor, x: torch.Tensor) -> Any:
        return self.run(False, program, offsets, constants, x, None)

    def allocate(self, *args: Any) -> torch.Tensor:
        return args[3].new_empty((args[1].shape[0] - 1, args[3].shape[0]), dtype=self.dtype(*args))


class Losses(ForestOp):
    def twin(
        self,
        program: torch.Tensor,
        offsets: torch.Tensor,
        constants: torch.Tensor,
        x: torch.Tensor,
        y: torch.Tensor,
    ) -> Any:
        return self.run(False, program, offsets, constants, x, y)

    def allocate(self, *args: Any) -> torch.Tensor:
        return args[3].new_empty(args[1].shape[0] - 1, dtype=self.dtype(*args))


class ForestBackward(ForestOp):
    has_backward = False

    def twin(self, program: Any, offsets: Any, constants: Any, x: Any, y: Any, grad: Any) -> Any:
        return self.run(False, program, offsets, constants, x, y, grad)

    def allocate(self, *args: Any) -> torch.Tensor:
        return args[2].new_empty(args[2].shape)


_FOREST = "Tensor program, Tensor offsets, Tensor constants, Tensor x"
Eml("eml", "(Tensor x, Tensor y) -> Tensor")
EML_BACKWARD = EmlBackward("_eml_backward", "(Tensor grad, Tensor value, int role) -> Tensor")
Values("eml_forest", f"({_FOREST}) -> Tensor")
Losses("eml_forest_mse", f"({_FOREST}, Tensor y) -> Tensor")
FOREST_BACKWARD = ForestBackward("_eml_forest_backward", f"({_FOREST}, Tensor? y, Tensor grad) -> Tensor")
