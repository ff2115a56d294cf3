"""A patch that lets a trace go on past the checks of `torch.distributions`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.distributions import constraints, distribution
from torch.distributions.utils import lazy_property

from . import patching


def _is_dependent(constraint: Any) -> bool:
    return isinstance(constraint, constraints._Dependent)


def deferring_validation(marker: Callable[[torch.Tensor, str], None]) -> Any:
    """Each check is taken to pass, and leaves the marker in the graph, with its result and the error's message."""
    from torch._dynamo import variables

    devices = set()

    def message(tx: Any) -> str:
        while "self" not in tx.symbolic_locals:
            tx = tx.parent
        name, owner = tx.symbolic_locals.get("param"), tx.symbolic_locals["self"].python_type().__name__
        what = f"parameter {name.as_python_constant()}" if name else "value argument"
        return f"Expected {what} of distribution {owner} to satisfy its constraint, but found invalid values"

    def call(original: Any, self: Any, function: Any, args: Any, kwargs: Any) -> Any:
        if self.f_code.co_filename != distribution.__file__ or not self.output.is_root_tracer():
            return original(self, function, args, kwargs)
        value = function.as_python_constant() if function.is_python_constant() else None
        if value is getattr and isinstance(owner := args[0].realize(), variables.UserDefinedClassVariable):
            found = inspect.getattr_static(owner.value, args[1].as_python_constant(), None)
            if isinstance(found, lazy_property):  # Dynamo fails on what a class gives for one.
                return self.push(variables.UserDefinedObjectVariable(found))
        elif value is constraints.is_dependent:
            function = variables.UserFunctionVariable(_is_dependent)  # type: ignore[arg-type]
        elif value is torch._is_all_true and isinstance(valid := args[0].realize(), variables.TensorVariable):
            devices.add(valid.device)
            if len(devices) == 1:
                self.output.create_proxy("call_function", marker, (valid.as_proxy(), message(self)), {})
                return self.push(variables.ConstantVariable.create(True))
        return original(self, function, args, kwargs)

    return patching.wrapping("torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function", call)
