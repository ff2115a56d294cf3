"""What every op shares: registration, the choice of kernel, cached plans, autograd and autocast."""

import inspect
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch

from .. import _torch_private as private
from . import toolchain

_LIBRARY = torch.library.Library("hwsel", "DEF")  # its ops last as long as it does
_MOST_PLANS = 4096

OPS: dict[str, "Op"] = {}
Plan = Callable[..., Any]


class Op:
    """One `torch.ops.hwsel` op. Every method takes all of the schema's arguments, in order."""

    autocasts: ClassVar[bool] = False
    # False for the ops that backward formulas call. When those are differentiated, their twins run.
    has_backward: ClassVar[bool] = True
    # True where the twin reads its arguments' values, or would keep too much for torch's own backward.
    always_own_backward: ClassVar[bool] = False

    def __init__(self, name: str, signature: str) -> None:
        self.name = name
        self.plans: dict[Hashable, Plan] = {}
        _LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
        self.overload = getattr(torch.ops.hwsel, name).default
        self._defaults = self.defaults()
        self._register()
        OPS[name] = self

    twin: Callable[..., Any]
    """The same op in ATen, with the schema's names and defaults."""

    check: Callable[..., None] = staticmethod(lambda *args: None)
    """Raise if the arguments are bad."""

    plan: Callable[..., Plan]
    """A function that runs the Triton kernels on any arguments with the same `key`."""

    allocate: Callable[..., Any]
    """Empty results, laid out as the kernels' are."""

    def batch(self, size: int, dims: tuple[int | None, ...], *args: Any) -> Any:
        """The vmap rule: the results, stacked along dimension 0. This one calls the op once for each."""
        return torch.stack(
            [
                self.call(*(a.select(dim, i) if isinstance(dim, int) else a for a, dim in zip(args, dims, strict=True)))
                for i in range(size)
            ]
        )

    def defaults(self) -> tuple[Any, ...]:
        return tuple(p.default for p in inspect.signature(self.twin).parameters.values())

    def covered(self, *args: Any) -> bool:
        """Whether a Triton kernel takes these checked arguments."""
        return toolchain.covers(*(a for a in args if isinstance(a, torch.Tensor)))

    def key(self, *args: Any) -> Hashable:
        return tuple(
            [
                (a.shape, a.stride(), a.dtype, a.device) if isinstance(a, torch.Tensor)
                else tuple(a) if isinstance(a, list) else a
                for a in args
            ]
        )  # fmt: skip

    def forward(self, ctx: Any, *args: Any) -> Any:
        raise NotImplementedError

    def backward(self, ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Gradients of the leading arguments."""
        raise NotImplementedError

    def error(self, problem: str) -> RuntimeError:
        return RuntimeError(f"hwsel.{self.name.lstrip('_')}: {problem}")

    def check_alike(self, **tensors: torch.Tensor | None) -> None:
        """Raise unless the tensors share a device and a dtype."""
        present = {name: t for name, t in tensors.items() if t is not None}
        for attribute in ("device", "dtype"):
            if len({getattr(t, attribute) for t in present.values()}) > 1:
                found = ", ".join(f"{name} is {getattr(t, attribute)}" for name, t in present.items())
                raise self.error(f"expected one {attribute}, but {found}. Convert them with .to()")

    def uses_triton(self, *args: Any) -> bool:
        if any(isinstance(a, torch.Tensor) and a.is_nested for a in args):
            return False
        self.check(*args)
        return not private.forward_ad_active() and self.covered(*args)

    def complete(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The dispatcher drops arguments that equal their defaults."""
        return (*args, *kwargs.values(), *self._defaults[len(args) + len(kwargs) :])

    def call(self, *args: Any) -> Any:
        """Call through the dispatcher."""
        return self.overload(*args)

    def autocast(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        device_type = args[0].device.type
        if not (self.autocasts and device_type != "meta" and torch.is_autocast_enabled(device_type)):
            return args
        dtype = torch.get_autocast_dtype(device_type)
        return tuple(
            a.to(dtype) if isinstance(a, torch.Tensor) and a.dtype in toolchain.KERNEL_DTYPES else a for a in args
        )

    def _new_plan(self, key: Hashable, args: tuple[Any, ...]) -> Plan:
        if len(self.plans) >= _MOST_PLANS:
            self.plans.clear()
        plan = self.plans[key] = self.plan(*args) if self.uses_triton(*args) else self.twin
        return plan

    def _register(self) -> None:
        plans, key_of, defaults = self.plans, self.key, self._defaults
        requires_grad, forward_ad_active = private.any_requires_grad, private.forward_ad_active
        straight: dict[int, bool] = {}

        def execute(*args: Any, **kwargs: Any) -> Any:
            args = self.complete(args, kwargs) if kwargs else args + defaults[len(args) :]
            key = key_of(*args)
            return (plans.get(key) or self._new_plan(key, args))(*args)

        def in_aten(*args: Any, **kwargs: Any) -> Any:
            args = self.complete(args, kwargs)
            self.uses_triton(*args)
            return self.twin(*args)

        def is_opaque(*args: Any) -> bool:
            return self.uses_triton(*args) or (self.always_own_backward and not forward_ad_active())

        def traced(*args: Any, **kwargs: Any) -> Any:
            args = self.complete(args, kwargs)
            return (self.allocate if is_opaque(*args) else self.twin)(*args)

        def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
            grads = self.backward(ctx, grad)
            return grads + (None,) * (len(defaults) - len(grads))

        methods = {"forward": staticmethod(self.forward), "backward": staticmethod(backward)}
        function: Any = type(f"Hwsel{self.name.title()}", (torch.autograd.Function,), methods)

        def with_autograd(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            needs_grad = requires_grad(*args) and torch.is_grad_enabled()
            if not (needs_grad or forward_ad_active()):
                # A second trip from C++ into Python would cost as much as a small op.
                is_straight = straight.get(keyset.raw_repr())
                if is_straight is None:
                    is_straight = straight[keyset.raw_repr()] = private.goes_straight_to_backend(keyset)
                if is_straight:
                    return execute(*args, **kwargs) if kwargs else execute(*args)
            full = self.complete(args, kwargs)
            if not is_opaque(*full) or private.functorch_active() or (needs_grad and not self.has_backward):
                return self.twin(*full)  # above autograd, so that torch differentiates it
            if needs_grad:
                return function.apply(*full)
            with private.below_autograd():
                return self.overload.redispatch(keyset & private.AFTER_AUTOGRAD, *args, **kwargs)

        def with_autocast(*args: Any) -> Any:
            args = self.autocast(args)
            with torch.autocast(args[0].device.type, enabled=False):
                return self.overload(*args)

        def with_vmap(info: Any, dims: tuple[int | None, ...], *args: Any, **kwargs: Any) -> Any:
            args = self.complete(args, kwargs)
            dims = (*dims, *[None] * (len(args) - len(dims)))
            return self.batch(info.batch_size, dims, *args), 0

        _LIBRARY.impl(self.name, in_aten, "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, with_autograd, "Autograd", with_keyset=True)
        for backend in ("CPU", "CUDA", "XPU"):
            _LIBRARY.impl(self.name, execute, backend)
            if self.autocasts:
                _LIBRARY.impl(self.name, with_autocast, f"Autocast{backend}")
        torch.library.register_fake(self.overload, traced, lib=_LIBRARY)
        torch.library.register_vmap(self.overload, with_vmap, lib=_LIBRARY)


def forget() -> None:
    """Drop every cached choice of kernel."""
    toolchain.forget()
    for op in OPS.values():
        op.plans.clear()
