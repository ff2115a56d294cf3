"""The base class of ops. `registry.register` connects one to torch's dispatcher."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch

from .. import _torch_private as private
from . import toolchain
from .call import Call

Dims = Mapping[str, int | None]  # for each argument, the dimension that vmap runs over
Gradients = dict[str, torch.Tensor | None]  # by argument; those left out have none


class Context(NamedTuple):
    """What a backward has to go on, besides the call's own arguments."""

    needs: frozenset[str]  # the arguments whose gradients are wanted
    shapes: Mapping[str, Sequence[int]]  # of the tensor arguments, saved or not
    grads: tuple[Any, ...]  # of the results. At least one is not None.
    results: tuple[Any, ...]  # with None for those that were not saved
    run: Callable[[Any], Any]  # makes a call of another op, or adds that to the plan that is being built


class Op(Call):
    """One call of a `torch.ops.hwsel` op.

    `check` and `covered` decide between `reference` and a `plan`. `allocate` stands in when torch traces, `saves` and
    `backward` serve autograd, and `batch` serves vmap.
    """

    autocasts: ClassVar[bool] = False
    # False for the ops that backward formulas call. When those are differentiated, their references run.
    has_backward: ClassVar[bool] = True
    # True where the reference reads its arguments' values, or would keep too much for torch's own backward.
    always_own_backward: ClassVar[bool] = False
    # False where `backward` computes with torch's ops, and not only through `Context.run`.
    backward_has_plan: ClassVar[bool] = True
    # The results from this one on are by-matmuls, which have no gradient.
    first_by_matmul: ClassVar[int | None] = None

    # From the registry.
    name: ClassVar[str]
    overload: ClassVar[Any]
    tensor_names: ClassVar[tuple[str, ...]]
    keyword_names: ClassVar[tuple[str, ...]]
    result_count: ClassVar[int]

    def reference(self) -> Any:
        """The same op in ATen."""
        raise NotImplementedError

    def check(self) -> None:
        """Raise if the arguments are bad. It may run only once for each key."""

    def covered(self) -> bool:
        """Whether a Triton kernel takes these checked arguments."""
        return toolchain.covers(*self.tensors())

    def allocate(self) -> Any:
        """Empty results, laid out as the kernel's are."""
        raise NotImplementedError

    def kernels(self) -> Call:
        """The call whose plan has its launches. It is another where `run` must first work something out."""
        return self

    def for_training(self) -> "Op":
        """The call to make when gradients are needed. It may give more results, for its backward to read."""
        return self

    def saves(self, needs: frozenset[str]) -> Collection[str | int]:
        """The names of the tensor arguments, and the positions of the results, that `backward` reads."""
        return self.tensor_names

    def backward(self, ctx: Context) -> Gradients:
        """Here the tensor arguments that were not saved are None. It must write to no tensor."""
        raise NotImplementedError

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

    def unsupported(self) -> str | None:
        self.check()
        return None if self.covered() else "no kernel for these arguments"

    def call(self) -> Any:
        """Make the call through the dispatcher."""
        positional = dict(vars(self))
        keywords = {name: positional.pop(name) for name in self.keyword_names}
        return self.overload(*positional.values(), **keywords)

    def cast(self, dtype: torch.dtype, *names: str) -> Self:
        """With those of these arguments that autocast may touch in `dtype`."""
        named = {name: t for name in names if (t := getattr(self, name)) is not None}
        return self.replace(**{name: t.to(dtype) for name, t in named.items() if t.dtype in toolchain.KERNEL_DTYPES})

    def tensors(self) -> list[torch.Tensor]:
        return [t for name in self.tensor_names if (t := getattr(self, name)) is not None]

    def uses_triton(self) -> bool:
        return not (any(t.is_nested for t in self.tensors()) or self.unsupported() or private.forward_ad_active())

    def error(self, problem: str) -> RuntimeError:
        return RuntimeError(f"hwsel.{self.name.lstrip('_')}: {problem}")

    def check_alike(self, *names: str) -> None:
        """Raise unless these arguments share a device and a dtype."""
        present = {name: t for name in names if (t := getattr(self, name)) is not None}
        for attribute in ("device", "dtype"):
            if len({getattr(t, attribute) for t in present.values()}) > 1:
                found = ", ".join(f"{name} is {getattr(t, attribute)}" for name, t in present.items())
                raise self.error(f"expected one {attribute}, but {found}. Convert them with .to()")
