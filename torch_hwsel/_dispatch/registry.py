"""Connect an `Op` to torch's dispatcher: its backends, autograd, autocast, tracing and vmap."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

import torch

from .. import _torch_private as private
from . import autograd, cache, cpp
from .composite import Composite
from .op import Op

_LIBRARY = torch.library.Library("hwsel", "DEF")  # Its ops last as long as it does.
_BACKENDS = ("CPU", "CUDA", "XPU")

OPS: dict[str, type[Op]] = {}
AnOp = TypeVar("AnOp", bound=Op)


@dataclass_transform(eq_default=False)
def register(schema: str) -> Callable[[type[AnOp]], type[AnOp]]:
    """Make a class the op with this schema. It becomes a dataclass, whose fields must be the schema's arguments."""

    def define(op: type[AnOp]) -> type[AnOp]:
        dataclasses.dataclass(op, eq=False, repr=False)
        op.name, parsed = schema.partition("(")[0], private.parse_schema(schema)
        if [a.name for a in parsed.arguments] != (fields := [field.name for field in dataclasses.fields(op)]):  # type: ignore[arg-type]
            raise TypeError(f"{op.__name__} has the fields {fields}, which are not the arguments of {schema}")
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        op.overload, op.result_count = getattr(torch.ops.hwsel, op.name).default, len(parsed.returns)
        op.tensor_names = tuple(a.name for a in parsed.arguments if "Tensor" in str(a.type))
        op.keyword_names = tuple(a.name for a in parsed.arguments if a.kwarg_only)
        if issubclass(op, Composite):
            _install_composite(op)
        else:
            _Kernels(op, schema, tuple(a.name for a in parsed.arguments if a.is_write)).install()
        OPS[op.name] = op
        return op

    return define


def autocast(call: AnOp) -> AnOp:
    """The call that autocast turns this one into, if it is on."""
    device_type = call.tensors()[0].device.type
    applies = call.autocasts and device_type != "meta" and torch.is_autocast_enabled(device_type)
    return call.autocast(device_type) if applies else call


def _install_composite(op: type[Composite]) -> None:
    @private.hidden_from_dynamo
    def run(*args: Any, **kwargs: Any) -> Any:
        call = op(*args, **kwargs)
        cast = autocast(call)
        return cast.expand() if cast.expands() and not private.functorch_active() else call.reference()

    _LIBRARY.impl(op.name, run, "CompositeImplicitAutograd")
    _LIBRARY.impl(op.name, lambda *args, **kwargs: op(*args, **kwargs).reference(), "FuncTorchBatchedDecomposition")


def _is_opaque(call: Op) -> bool:
    """Whether torch sees the op itself, and not the ATen ops of its reference."""
    return call.uses_triton() or (call.always_own_backward and not private.forward_ad_active())


class _Kernels:
    """What the dispatcher calls. It leaves out arguments that equal their defaults, which the fields supply."""

    def __init__(self, op: type[Op], schema: str, mutated: tuple[str, ...]) -> None:
        self.op, self.schema, self.mutated = op, schema, mutated

    def install(self) -> None:
        name = self.op.name
        _LIBRARY.impl(name, self.in_aten, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self.with_autograd, "Autograd", with_keyset=True)
        for backend in _BACKENDS:
            _LIBRARY.impl(name, self.on_backend, backend, with_keyset=True)
        for backend in (*_BACKENDS, "PrivateUse1") if self.op.autocasts else ():
            _LIBRARY.impl(name, self.with_autocast, f"Autocast{backend}")
        torch.library.register_fake(f"hwsel::{name}", self.traced, lib=_LIBRARY)
        torch.library.register_vmap(f"hwsel::{name}", self.with_vmap, lib=_LIBRARY)
        if not self.mutated:  # dispatch.cpp does not tell autograd of writes.
            cpp.when_loaded(self.install_cpp)

    def install_cpp(self) -> None:
        op = self.op
        cpp.serve(op.name, op, op.autocasts)
        if op.backward is Op.backward:
            return
        backward = type(f"{op.__name__}Backward", (autograd.Backward,), {"op": op})

        @private.hidden_from_dynamo
        def run(keyset: Any, *args: Any) -> Any:
            key, call = cpp.take_key(), backward(*args)
            if key and not private.forward_ad_active():
                needs_grad = torch.is_grad_enabled() and private.any_requires_grad(*args)
                if cpp.store(key, None if needs_grad else cache.decide(call)):
                    return getattr(torch.ops.hwsel, name).default.redispatch(keyset, *args)
            return call.run()

        name, own = cpp.backward_name(op), self.schema.partition("(")[2].rpartition(") ->")[0]
        arguments = re.sub(r"Tensor\??", "Tensor?", re.sub(r"\*, |=[^,]*", "", own)).split(", ")
        pairs = ", ".join(f"Tensor? grad_{at}, Tensor? result_{at}" for at in range(op.result_count))
        results = ", ".join("Tensor?" for _ in arguments)
        _LIBRARY.define(f"{name}({', '.join(arguments)}, bool[] needs, int[] sizes, {pairs}) -> ({results})")
        for dispatch_key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "Batched"):
            _LIBRARY.impl(name, run, dispatch_key, with_keyset=True)
        cpp.serve(name, backward, autocasts=False)

    @private.hidden_from_dynamo
    def on_backend(self, keyset: Any, *args: Any, **kwargs: Any) -> Any:
        key, call = cpp.take_key(), self.op(*args, **kwargs)
        cpp.load_for(args[0])
        decision = cache.decide(call)
        if key and cpp.store(key, None if isinstance(decision, str) else decision):
            return self.op.overload.redispatch(keyset, *args, **kwargs)
        if isinstance(decision, str):
            return call.reference()
        if self.mutated:  # A kernel writes behind autograd's back.
            torch.autograd.graph.increment_version(self.written(call))
        return cache.execute(call, decision)

    def written(self, call: Op) -> list[torch.Tensor]:
        return [t for name in self.mutated if (t := getattr(call, name)) is not None]

    @private.hidden_from_dynamo
    def in_aten(self, *args: Any, **kwargs: Any) -> Any:
        call = self.op(*args, **kwargs)
        call.uses_triton()  # This raises if the arguments are bad.
        return call.reference()

    def traced(self, *args: Any, **kwargs: Any) -> Any:
        call = self.op(*args, **kwargs)
        return call.allocate() if _is_opaque(call) else call.reference()

    @private.hidden_from_dynamo
    def with_autograd(self, keyset: Any, *args: Any, **kwargs: Any) -> Any:
        needs_grad = torch.is_grad_enabled() and private.any_requires_grad(*args, **kwargs)
        is_plain = private.goes_straight_to_backend(keyset) and not private.forward_ad_active()
        if is_plain and not needs_grad:  # A second trip from C++ into Python would cost as much as a small op.
            return self.on_backend(keyset, *args, **kwargs)
        key, call = cpp.take_key(), self.op(*args, **kwargs)
        has_kernel = is_plain and not isinstance(cache.decide(call), str)
        is_opaque = has_kernel or call.always_own_backward if is_plain else _is_opaque(call)
        # No backward of ours follows a write to a tensor that autograd tracks.
        differentiates = call.has_backward and not any(t.requires_grad for t in self.written(call))
        if key and is_plain and cpp.store(key, call if has_kernel and differentiates else None):
            return self.op.overload.redispatch(keyset, *args, **kwargs)
        if not is_opaque or private.functorch_active() or (needs_grad and not differentiates):
            return call.reference()  # It runs above autograd, so that torch differentiates it.
        if needs_grad:
            return autograd.apply(call)
        with private.below_autograd():
            return private.redispatch(self.op.overload, keyset, *args, **kwargs)

    @private.hidden_from_dynamo
    def with_autocast(self, *args: Any, **kwargs: Any) -> Any:
        call = autocast(self.op(*args, **kwargs))
        with torch.autocast(args[0].device.type, enabled=False):
            return call.call()

    def with_vmap(self, info: Any, dims: tuple[Any, ...], *args: Any, **kwargs: Any) -> Any:
        call = self.op(*args, **kwargs)
        given = dict(zip(vars(call), dims, strict=False))
        results = call.batch(info.batch_size, {name: given.get(name) for name in call.tensor_names})
        return results, None if results is None else 0
