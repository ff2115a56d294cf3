"""The base class of ops. `registry.register` connects one to torch's dispatcher."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from .. import _torch_private as private
from . import front, toolchain

Dims = Mapping[str, int | None]  # for each argument, the dimension that vmap runs over
Gradients = dict[str, torch.Tensor | None]  # by argument; those left out have none


class Op:
    """One call of a `torch.ops.hwsel` op. A subclass lists the schema's arguments as its fields.

    Its methods, in the order that a call meets them: `check` and `covered` decide between `twin` and a
    kernel, `plan` prepares the kernel once for each `plan_key`, and `run` launches it. `allocate` stands in
    when torch traces, `forward` and `backward` serve autograd, and `batch` serves vmap.
    """

    autocasts: ClassVar[bool] = False
    # False for the ops that backward formulas call. When those are differentiated, their twins run.
    has_backward: ClassVar[bool] = True
    # True where the twin reads its arguments' values, or would keep too much for torch's own backward.
    always_own_backward: ClassVar[bool] = False
    # True where `run` only allocates and launches, so that the `front` may repeat it.
    repeats: ClassVar[bool] = False

    # From the registry.
    name: ClassVar[str]
    overload: ClassVar[Callable[..., Any]]
    execute: ClassVar[Callable[[Any], Any] | None] = None  # what a dense backend runs
    tensor_names: ClassVar[tuple[str, ...]]
    keyword_names: ClassVar[tuple[str, ...]]
    key_parts: ClassVar[tuple[Callable[[Any], Hashable], ...]]

    def twin(self) -> Any:
        """The same op in ATen."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise if the arguments are bad. It may run only once for each key."""

    def covered(self) -> bool:
        """Whether a Triton kernel takes these checked arguments."""
        return toolchain.covers(*self.tensors())

    def plan_key(self) -> Hashable:
        """All that `check`, `covered` and `plan` read: here layouts and settings, and of scalars only the type."""
        return tuple([part(value) for part, value in zip(self.key_parts, vars(self).values(), strict=False)])

    def plan(self) -> Any:
        """The kernel's plan. It outlives this call, so it must hold no argument."""
        raise NotImplementedError

    def run(self, plan: Any) -> Any:
        raise NotImplementedError

    def allocate(self) -> Any:
        """Empty results, laid out as the kernel's are."""
        raise NotImplementedError

    def forward(self, ctx: Any) -> Any:
        """Call the op, and keep in `ctx` what `backward` reads. `ctx.needs` names the gradients wanted."""
        self.save(ctx)
        return self.call()

    def from_node(self, results: Any) -> Any:
        """The op's results, from those of `forward`."""
        return results

    @classmethod
    def backward(cls, ctx: Any, *grads: Any, **unused: Any) -> Gradients:
        """It gets a gradient for each result."""
        raise NotImplementedError

    def tell_front(self) -> None:
        """Tell it how to repeat such calls when they need gradients."""
        front.decline()

    def batch(self, size: int, dims: Dims) -> Any:
        """The results, stacked along dimension 0. This rule calls the op once for each."""
        mapped = [(name, getattr(self, name), dim) for name, dim in dims.items() if dim is not None]
        results = [self.replace(**{name: t.select(dim, i) for name, t, dim in mapped}).call() for i in range(size)]
        if results and not isinstance(results[0], torch.Tensor):
            return results[0] and tuple(map(torch.stack, zip(*results, strict=True)))
        return torch.stack(results)

    def autocast(self, device_type: str) -> Self:
        """This call as autocast changes it, for an op that `autocasts`."""
        return self.cast(torch.get_autocast_dtype(device_type), *self.tensor_names)

    # What those methods have to work with.

    def call(self) -> Any:
        """Call through the dispatcher, unless that would only cost time."""
        if (execute := type(self).execute) and private.needs_no_dispatch(self.tensors(), self.autocasts):
            return execute(self)
        if not self.keyword_names:
            return type(self).overload(*vars(self).values())
        positional = dict(vars(self))
        keywords = {name: positional.pop(name) for name in self.keyword_names}
        return type(self).overload(*positional.values(), **keywords)

    def replace(self, **changes: Any) -> Self:
        return type(self)(**vars(self) | changes)

    def cast(self, dtype: torch.dtype, *names: str) -> Self:
        """With those of these arguments that autocast may touch in `dtype`."""
        named = {name: t for name in names if (t := getattr(self, name)) is not None}
        return self.replace(**{name: t.to(dtype) for name, t in named.items() if t.dtype in toolchain.KERNEL_DTYPES})

    def tensors(self) -> list[torch.Tensor]:
        return [t for name in self.tensor_names if (t := getattr(self, name)) is not None]

    def save(self, ctx: Any, *more: torch.Tensor | None) -> None:
        """Keep every argument, and `more`, for `restore`."""
        ctx.settings = settings = dict(vars(self))
        ctx.save_for_backward(*[settings.pop(name) for name in self.tensor_names], *more)

    @classmethod
    def restore(cls, ctx: Any) -> tuple[Self, tuple[Any, ...]]:
        saved = ctx.saved_tensors
        return cls(**ctx.settings, **dict(zip(cls.tensor_names, saved, strict=False))), saved[len(cls.tensor_names) :]

    def uses_triton(self) -> bool:
        if any(t.is_nested for t in self.tensors()):
            return False
        self.check()
        return not private.forward_ad_active() and self.covered()

    def error(self, problem: str) -> RuntimeError:
        return RuntimeError(f"hwsel.{self.name.lstrip('_')}: {problem}")

    def check_alike(self, *names: str, attributes: tuple[str, ...] = ("device", "dtype")) -> None:
        """Raise unless these arguments share a device and a dtype."""
        present = {name: t for name in names if (t := getattr(self, name)) is not None}
        for attribute in attributes:
            if len({getattr(t, attribute) for t in present.values()}) > 1:
                found = ", ".join(f"{name} is {getattr(t, attribute)}" for name, t in present.items())
                raise self.error(f"expected one {attribute}, but {found}. Convert them with .to()")
