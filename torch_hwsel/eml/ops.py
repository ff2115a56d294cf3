"""eml, eml_forest and eml_forest_mse."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from .. import _torch_private as private
from .._dispatch import cache
from .._dispatch.call import Planned
from .._dispatch.op import Context, Gradients, Op
from .._dispatch.pointwise import Pointwise
from .._dispatch.registry import register
from .._dispatch.toolchain import KERNEL_DTYPES, covers
from ..ops.sum_to import sum_to
from . import levels, terms
from . import program as programs
from .program import EXP, LOG, Compiled


def _widened(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@register("eml(Tensor x, Tensor y) -> Tensor")
class Eml(Pointwise):
    x: torch.Tensor
    y: torch.Tensor

    def reference(self) -> torch.Tensor:
        dtype = torch.result_type(self.x, self.y)
        dtype = dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
        x, y = (t.to(dtype).to(_widened(dtype)) for t in (self.x, self.y))
        return (terms.term(x, EXP) - terms.term(y, LOG)).to(dtype)

    def formula(self) -> Any:
        from hwsel_kernels import eml as kernels

        return kernels.eml

    def backward(self, ctx: Context) -> Gradients:
        (grad,) = ctx.grads
        return {
            name: sum_to(ctx, ctx.run(EmlBackward(grad, value.to(grad.dtype), role)), value.shape)
            for name, value, role in (("x", self.x, EXP), ("y", self.y, LOG))
            if name in ctx.needs
        }


@register("_eml_backward(Tensor grad, Tensor value, int role) -> Tensor")
class EmlBackward(Pointwise):
    grad: torch.Tensor
    value: torch.Tensor
    role: int

    has_backward = False

    def reference(self) -> torch.Tensor:
        slopes = terms.slope(self.value.to(_widened(self.value.dtype)), self.role)
        return terms.chain(self.grad, slopes).to(self.grad.dtype)

    def formula(self) -> Any:
        from hwsel_kernels import eml as kernels

        return kernels.x_backward if self.role == EXP else kernels.y_backward


_Walk = Callable[[Compiled, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor | None], torch.Tensor]


def _walk_in_triton(
    forest: Compiled, constants: torch.Tensor, x: torch.Tensor, y: torch.Tensor | None, grad: torch.Tensor | None
) -> torch.Tensor:
    from hwsel_kernels import eml as kernels

    code, starts, roles = forest.on(x.device)
    trees, count = len(starts) - 1, len(constants)
    grid = kernels.Grid.of(x, trees, forest.slots, 0 if grad is None else forest.longest)
    if grad is None:
        out = x.new_empty((trees, len(x)) if y is None else (grid.chunks, trees))
    else:
        out = x.new_zeros(grid.chunks, count + 1)
    leaves = cache.execute(
        Planned(kernels.plan, out, code, starts, roles, forest.variables, constants, x, y, grad, grid)
    )
    if grad is None:
        return out if y is None else out.sum(0)
    slopes = leaves[count + 1 :]
    return torch.where(slopes == 0, 0, out[:, :count].sum(0) * slopes)


def _unless_changed(
    program: torch.Tensor, offsets: torch.Tensor, known: programs.Known, walk: Callable[[], torch.Tensor]
) -> torch.Tensor | None:
    """The GPU compares the forest with its copy, and goes on to the walk. The host waits only for the comparison."""
    from hwsel_kernels import eml as kernels

    if (has_changed := known.compiled.derived.get("has changed")) is None:
        with private.outside_transforms():
            has_changed = torch.zeros((), dtype=torch.int32, device="cpu", pin_memory=True)
        known.compiled.derived["has changed"] = has_changed
    cache.execute(Planned(kernels.plan_changes, program, offsets, *known.copies, has_changed))
    compared = torch.cuda.current_stream(program.device).record_event()
    try:
        result = walk()
    finally:
        compared.synchronize()
    if has_changed:
        known.compiled.derived.pop("has changed", None)
        return None
    return result


@dataclasses.dataclass(eq=False, repr=False)
class _ForestOp(Op):
    """The trees' values or, with a `target`, their losses. With an `upstream` gradient, that of the constants."""

    program: torch.Tensor
    offsets: torch.Tensor
    constants: torch.Tensor
    x: torch.Tensor

    always_own_backward, backward_has_plan = True, False

    def target(self) -> torch.Tensor | None:
        return None

    def upstream(self) -> torch.Tensor | None:
        return None

    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.constants.dtype, self.x.dtype)

    def reference(self) -> torch.Tensor:
        followed = private.functorch_active() or private.forward_ad_active()  # These can follow only ATen's ops.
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

    def run(self) -> torch.Tensor:
        """It starts on the forest as it last was, so that the GPU has work while the host waits to hear of changes."""
        known = programs.last_built(self.program, self.offsets)
        on_card = self.x.is_cuda and self.program.device == self.offsets.device == self.x.device
        if known and on_card and self._fits(known.compiled) and not torch.cuda.is_current_stream_capturing():
            walk = functools.partial(self.walk, _walk_in_triton, known.compiled)
            # A backward belongs to the forest that its forward has seen.
            is_backward = self.upstream() is not None
            if (
                result := walk() if is_backward else _unless_changed(self.program, self.offsets, known, walk)
            ) is not None:
                return result
        return self.walk(_walk_in_triton)

    def _fits(self, forest: Compiled) -> bool:
        return len(forest.roles) == self.constants.shape[0] and forest.variables <= self.x.shape[1]

    def walk(self, function: _Walk, forest: Compiled | None = None) -> torch.Tensor:
        forest = forest or programs.compiled(self.program, self.offsets)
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

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        if needs != {"constants"}:
            raise self.error("only the constants have gradients, but the data requires one. Call .detach() on it")
        return self.tensor_names

    def backward(self, ctx: Context) -> Gradients:
        backward = ForestBackward(self.program, self.offsets, self.constants, self.x, self.target(), ctx.grads[0])
        return {"constants": ctx.run(backward)}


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
