"""Patches that let Dynamo trace calls at which it would break the graph, and that fine-tuning makes in every step."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from . import patching
from .fx import as_leaf
from .modules import call_module
from .tensors import storage_id


def _is_fresh(variable: Any) -> bool:
    """Whether a tensor has just been computed, so that nothing else refers to its memory."""
    node = variable.as_proxy().node
    inputs = (each.meta.get("example_value") for each in node.all_input_nodes)
    shared = {storage_id(each) for each in inputs if isinstance(each, torch.Tensor)}
    return not (variable.source or node.users or storage_id(node.meta["example_value"]) in shared)


@contextlib.contextmanager
def tracing_more(observer: Any) -> Iterator[None]:
    """The observer is a `compiler.frontend.graph_breaks.Observer`."""
    from torch._dynamo import variables
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalSource
    from torch._dynamo.variables.builder import wrap_fx_proxy

    module_call = patching.find("torch.nn:Module._wrapped_call_impl")

    def constants(args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        if not all(each.is_python_constant() for each in (*args, *kwargs.values())):
            return None
        return [each.as_python_constant() for each in args], {k: v.as_python_constant() for k, v in kwargs.items()}

    def require_gradient(original: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        given = name == "requires_grad_" and constants(args, kwargs)
        is_new = given and all([*given[0], *given[1].values()]) and not self.requires_grad
        if not (is_new and observer.is_library(tx.f_code) and tx.output.is_root_tracer() and _is_fresh(self)):
            return original(self, tx, name, args, kwargs)
        leaf = wrap_fx_proxy(tx, tx.output.create_proxy("call_function", as_leaf, (self.as_proxy(),), {}))
        self.proxy, self.requires_grad = leaf.as_proxy(), True
        return self

    def log(original: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        """A method with a cache, such as `warning_once`, does its work now or has done it."""
        method = getattr(self.value, name, None)
        if not (hasattr(method, "cache_info") and (given := constants(args, kwargs))):
            return original(self, tx, name, args, kwargs)
        return variables.ConstantVariable.create(method(*given[0], **given[1]))  # type: ignore[misc]

    def call(original: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        everything = [*self.self_args(), *args]

        def first() -> Any:
            return getattr(everything[0].realize(), "value", None)

        # A module that overrides `__call__` would lead the trace through its `CALL_ATTRIBUTE`, and back to itself.
        function: Any = call_module if self.fn is module_call else observer.replacement(self.fn, first)
        if function:
            return variables.UserFunctionVariable(function).call_function(tx, everything, kwargs)
        if not (
            observer.is_settled(self.fn, first)
            and everything[0].source
            and (given := constants(everything[1:], kwargs))
        ):
            return original(self, tx, args, kwargs)
        install_guard(everything[0].source.make_guard(GuardBuilder.ID_MATCH))
        result = self.fn(first(), *given[0], **given[1])
        return variables.VariableTracker.build(tx, result, GlobalSource(tx.output.install_global("__settled", result)))

    def allow(original: Any, self: Any, item: Any) -> Any:
        return observer.is_undone(getattr(item, "__dict__", {}).get("value")) or original(self, item)

    with (
        patching.wrapping("torch._dynamo.variables.tensor:TensorVariable.call_method", require_gradient),
        patching.wrapping("torch._dynamo.variables.misc:LoggingLoggerVariable.call_method", log),
        patching.wrapping("torch._dynamo.variables.functions:UserFunctionVariable.call_function", call),
        patching.wrapping("torch._dynamo.side_effects:SideEffects.check_allowed_side_effect", allow),
    ):
        yield
