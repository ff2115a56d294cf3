"""Connect an `Op` to torch's dispatcher: its backends, autograd, autocast, tracing and vmap."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from typing_extensions import dataclass_transform

from .. import _torch_private as private
from . import front, plans
from .composite import Composite
from .op import Op

_LIBRARY = torch.library.Library("hwsel", "DEF")  # its ops last as long as it does
_BACKENDS = ("CPU", "CUDA", "XPU")
_straight: dict[int, bool] = {}  # by key set
_FRONTED: dict[str, bool] = {}  # whether each autocasts

OPS: dict[str, type[Op]] = {}
AnOp = TypeVar("AnOp", bound=type[Op])
Call = TypeVar("Call", bound=Op)


@dataclass_transform(eq_default=False)
def register(schema: str) -> Callable[[AnOp], AnOp]:
    """Make a class the op with this schema. It becomes a dataclass, whose fields must be the schema's arguments."""

    def define(op: AnOp) -> AnOp:
        dataclasses.dataclass(op, eq=False, repr=False)
        op.name, arguments = schema.partition("(")[0], private.arguments(schema)
        if [a.name for a in arguments] != (fields := [field.name for field in dataclasses.fields(op)]):  # type: ignore[arg-type]
            raise TypeError(f"{op.__name__} has the fields {fields}, which are not the arguments of {schema}")
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        op.overload = getattr(torch.ops.hwsel, op.name).default
        op.tensor_names = tuple(a.name for a in arguments if "Tensor" in str(a.type))
        op.keyword_names = tuple(a.name for a in arguments if a.kwarg_only)
        op.key_parts = tuple(_key_part(str(a.type)) for a in arguments)
        if issubclass(op, Composite):
            _install_composite(op)
        else:
            _Kernels(op, tuple(a.name for a in arguments if a.is_write)).install()
        OPS[op.name] = op
        return op

    return define


def _key_part(kind: str) -> Callable[[Any], Hashable]:
    if "Tensor" in kind:
        return plans.layout
    if "float" in kind or "number" in kind:
        return type
    return lambda value: tuple(value) if type(value) is list else value


def _install_composite(op: type[Composite]) -> None:
    @private.hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        call = op(*args, **kwargs)
        cast = autocast(call)
        return cast.expand() if cast.uses_triton() and not private.functorch_active() else call.twin()

    _LIBRARY.impl(op.name, run, "CompositeImplicitAutograd")
    _LIBRARY.impl(op.name, lambda *args, **kwargs: op(*args, **kwargs).twin(), "FuncTorchBatchedDecomposition")


def _plan(key: Any, call: Op, is_covered: bool = False) -> Any:
    """The kernel's plan, or None for ATen."""
    try:
        return plans.CACHE[key]
    except KeyError:
        plan = call.plan() if is_covered or call.uses_triton() else None
        # Forward-mode AD sends every call to ATen, so a None from under it is not kept.
        return plan if plan is None and private.forward_ad_active() else plans.keep(key, plan)


def _is_opaque(call: Op) -> bool:
    """Whether torch sees the op itself, and not the ATen ops of its twin."""
    return call.uses_triton() or (call.always_own_backward and not private.forward_ad_active())


class Hwsel(torch.autograd.Function):
    """The node of every op. After the call come its arguments again, for autograd to see."""

    @staticmethod
    def forward(ctx: Any, call: Op, *args: Any) -> Any:
        ctx.op, ctx.names = type(call), tuple(vars(call))
        ctx.needs = frozenset(itertools.compress(ctx.names, ctx.needs_input_grad[1:]))
        return call.forward(ctx)

    @staticmethod
    @private.hidden_from_dynamo
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *map(ctx.op.backward(ctx, *grads).get, ctx.names)


def apply(call: Op) -> Any:
    """`call.call()`, without its trips through the dispatcher. It must be covered, plain, eager and write nothing."""
    if torch.is_grad_enabled() and private.any_requires_grad(*vars(call).values()):
        return call.from_node(Hwsel.apply(call, *vars(call).values()))
    return execute(call)


def execute(call: Op) -> Any:
    """Run a covered call as a backend's kernel must: no mode or transform that is active above may see it."""
    return call.run(_plan((type(call), call.plan_key()), call, is_covered=True))


def define_for_front(schema: str, function: Callable[..., Any]) -> None:
    """An op that front.cpp calls. It is made of other ops, and repeated where those only allocate and launch."""
    name = schema.partition("(")[0]

    @private.hidden_from_dynamo
    def run(*args: Any) -> Any:
        if front.asks(args[0]) and private.needs_no_dispatch([args[0]], True):
            return front.answer(f"hwsel::{name}", lambda: function(*args), args, {})
        return function(*args)

    _LIBRARY.define(schema)
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "Batched"):
        _LIBRARY.impl(name, run, key)
    _FRONTED[name] = False


def stand_behind_front(backend: str = "CUDA") -> None:
    for name, autocasts in _FRONTED.items():
        front.serve(name, backend, autocasts)


front.when_loaded.append(stand_behind_front)


class _Kernels:
    """What the dispatcher calls. It leaves out arguments that equal their defaults, which the fields supply."""

    def __init__(self, op: type[Op], mutated: tuple[str, ...]) -> None:
        self.op, self.mutated = op, mutated

    def install(self) -> None:
        name, self.op.execute = self.op.name, self.execute
        if self.op.repeats:
            _FRONTED[name] = self.op.autocasts
        _LIBRARY.impl(name, self.in_aten, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self.with_autograd, "Autograd", with_keyset=True)
        for backend in _BACKENDS:
            _LIBRARY.impl(name, self.on_backend, backend)
        for backend in (*_BACKENDS, "PrivateUse1") if self.op.autocasts else ():
            _LIBRARY.impl(name, self.with_autocast, f"Autocast{backend}")
        torch.library.register_fake(f"hwsel::{name}", self.traced, lib=_LIBRARY)
        torch.library.register_vmap(f"hwsel::{name}", self.with_vmap, lib=_LIBRARY)

    @private.hidden_from_dynamo
    def on_backend(self, *args: Any, **kwargs: Any) -> Any:
        return self.execute_for_front(self.op(*args, **kwargs), args, kwargs)

    def execute_for_front(self, call: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`execute`, and tell the front how if it asks."""
        if not (call.repeats and front.asks(args[0])):
            return self.execute(call)
        if (plan := _plan((self.op, call.plan_key()), call)) is None:
            front.decline()
            return call.twin()
        return front.answer(f"hwsel::{call.name}", lambda: call.run(plan), args, kwargs)

    def execute(self, call: Op) -> Any:
        key: Any = self.op, call.plan_key()
        plan = plans.CACHE.get(key) or _plan(key, call)
        if plan is None:
            return call.twin()
        if self.mutated:  # a kernel writes behind autograd's back
            torch.autograd.graph.increment_version(self.written(call))
        return call.run(plan)

    def written(self, call: Op) -> list[torch.Tensor]:
        return [t for name in self.mutated if (t := getattr(call, name)) is not None]

    def differentiates(self, call: Op) -> bool:
        """No backward of ours follows a write to a tensor that autograd tracks."""
        return call.has_backward and not (self.mutated and any(t.requires_grad for t in self.written(call)))

    @private.hidden_from_dynamo
    def in_aten(self, *args: Any, **kwargs: Any) -> Any:
        call = self.op(*args, **kwargs)
        call.uses_triton()  # for its checks
        return call.twin()

    def traced(self, *args: Any, **kwargs: Any) -> Any:
        call = self.op(*args, **kwargs)
        return call.allocate() if _is_opaque(call) else call.twin()

    @private.hidden_from_dynamo
    def with_autograd(self, keyset: Any, *args: Any, **kwargs: Any) -> Any:
        call = self.op(*args, **kwargs)
        needs_grad = private.any_requires_grad(*args, **kwargs) and torch.is_grad_enabled()
        is_straight = _straight.get(keyset.raw_repr())
        if is_straight is None:
            is_straight = _straight[keyset.raw_repr()] = private.goes_straight_to_backend(keyset)
        if is_straight and not private.forward_ad_active():
            if not needs_grad:  # a second trip from C++ into Python would cost as much as a small op
                return self.execute_for_front(call, args, kwargs)
            plan = _plan((self.op, call.plan_key()), call)
            is_opaque = plan is not None or call.always_own_backward
            if call.repeats and front.asks(args[0]):
                call.tell_front() if plan else front.decline()
        else:
            is_opaque = _is_opaque(call)
        if not is_opaque or private.functorch_active() or (needs_grad and not self.differentiates(call)):
            return call.twin()  # above autograd, so that torch differentiates it
        if needs_grad:
            return call.from_node(Hwsel.apply(call, *vars(call).values()))
        with private.below_autograd():
            return private.redispatch(self.op.overload, keyset, *args, **kwargs)

    @private.hidden_from_dynamo
    def with_autocast(self, *args: Any, **kwargs: Any) -> Any:
        device_type = args[0].device.type
        call = autocast(self.op(*args, **kwargs))
        with torch.autocast(device_type, enabled=False):
            return call.call()

    def with_vmap(self, info: Any, dims: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
        call = self.op(*args, **kwargs)
        given = dict(zip(vars(call), dims, strict=False))
        results = call.batch(info.batch_size, {name: given.get(name) for name in call.tensor_names})
        return results, None if results is None else (0,) * len(results) if isinstance(results, tuple) else 0


def autocast(call: Call) -> Call:
    """The call that autocast turns this one into, if it is on."""
    device_type = call.tensors()[0].device.type
    applies = call.autocasts and device_type != "meta" and torch.is_autocast_enabled(device_type)
    return call.autocast(device_type) if applies else call
