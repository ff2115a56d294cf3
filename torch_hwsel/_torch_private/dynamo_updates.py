"""Patches that let a trace go on past `backward`, clipping and an optimizer's step, leaving markers for them."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from . import patching
from .dynamo_tracing import break_graph

_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def has_step_hooks(optimizer: Any, but: Any) -> bool:
    from torch.optim import optimizer as module

    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    hooks = *module._global_optimizer_pre_hooks.values(), *module._global_optimizer_post_hooks.values()
    return bool(own) or any(hook is not but for hook in hooks)


def is_a_schedulers_wrapper(step: Any) -> bool:
    """It only notes that the optimizer has stepped."""
    return hasattr(step, "_wrapped_by_lr_sched") and step.__code__.co_filename == torch.optim.lr_scheduler.__file__


def add_to_all(tensors: list[torch.Tensor], amount: Any) -> None:
    """One tensor for all, or a list with one for each. On the CPU, torch would make a tensor of a number each time."""
    torch._foreach_add_(tensors, amount, alpha=1)


def _read_by_methods(owner: Any) -> list[Any]:
    """The objects that `zero_grad` and `step` look into, apart from tensors."""
    if isinstance(owner, torch.nn.Module):
        return [table for each in owner.modules() for table in (each._parameters, each._modules)]
    if not isinstance(owner, torch.optim.Optimizer):
        return []
    settings = [value for group in owner.param_groups for value in (group, *group.values())]
    return [owner, *vars(owner).values(), *owner.state.values(), *settings]


def _listed(parameters: Any) -> list[Any]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


@contextlib.contextmanager
def deferring_updates(rules: Any) -> Iterator[None]:
    """The rules are a `compiler.updates.markers.Rules`."""
    from torch._dynamo import exc, variables
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource
    from torch._dynamo.variables.builder import wrap_fx_proxy

    methods: dict[int, tuple[Any, Any, str]] = {}  # a variable by its id, with its object's variable and its name

    def may_defer(tx: Any, owner: Any = None) -> bool:
        """Dynamo changes Python's objects only after the graph, so a deferred step would miss a new learning rate."""
        effects, read = tx.output.side_effects, {*map(id, _read_by_methods(owner))}
        misses_a_change = any(
            (key in read or (isinstance(each, variables.TensorVariable) and each.source)) and effects.is_modified(each)
            for key, each in effects.id_to_variable.items()
        )
        return rules.is_on and tx.output.is_root_tracer() and not misses_a_change

    def mark(tx: Any, marker: Any, *args: Any) -> Any:
        rules.note(tx.output.graph, marker)
        return tx.output.create_proxy("call_function", marker, args, {})

    def step(original: Any, self: Any) -> Any:
        if self.instruction_pointer is None:
            return original(self)
        now = self.instructions[self.instruction_pointer]
        if now.opname not in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") or type(now.argval) is not str:
            return original(self)
        if rules.reads_too_early(self.output.root_tracer.graph, now.argval):
            rules.is_on = False
            self.speculation_log.clear()
            raise exc.RestartAnalysis(restart_reason="it reads what an update changes")
        if now.opname == "LOAD_CONST" or now.argval not in rules.METHODS:
            return original(self)
        owner, depth = self.stack[-1].realize(), len(self.stack) - 1
        result = original(self)
        methods.update({id(each): (each, owner, now.argval) for each in self.stack[depth:]})
        return result

    def call_method(tx: Any, owner: Any, name: str, args: Any, kwargs: Any) -> Any:
        value, given = getattr(owner, "__dict__", {}).get("value"), [*args, *kwargs.values()]
        marker = None
        if owner.source and all(each.is_python_constant() for each in given) and may_defer(tx, value):
            marker = rules.for_method(tx.output.graph, value, name, [each.as_python_constant() for each in given])
        if not marker:
            break_graph(rules.breaks_at(value, name))
            return None
        install_guard(owner.source.make_guard(GuardBuilder.ID_MATCH))
        rules.attach(mark(tx, marker).node, value)
        return variables.ConstantVariable.create(None)

    def clip(tx: Any, marker: Any, args: Any, kwargs: Any) -> Any:
        if not (rules.has_backward(tx.output.graph) and may_defer(tx)):
            break_graph("it clips gradients that come from outside its graph")
        try:
            parameters, *numbers = inspect.signature(marker).bind(*args, **kwargs).args
            numbers = [each if type(each) is float else float(each.as_python_constant()) for each in numbers]
        except (TypeError, NotImplementedError):
            break_graph("it clips gradients with more options, or by a number that changes")
        listed: Any = variables.UserFunctionVariable(_listed).call_function(tx, [parameters], {})  # type: ignore[arg-type]
        tensors = [each.realize() for each in listed.items]
        if not all(isinstance(each, variables.TensorVariable) and each.source for each in tensors):
            break_graph("it clips gradients of something other than weights")
        if len({(each.dtype, each.device) for each in tensors}) != 1:
            break_graph("it clips gradients of several types or devices")
        return wrap_fx_proxy(tx, mark(tx, marker, [each.as_proxy() for each in tensors], *numbers))

    def call(original: Any, self: Any, function: Any, args: Any, kwargs: Any) -> None:
        result, fields = None, getattr(function.realize(), "__dict__", {})
        if found := methods.get(id(function)):
            result = call_method(self, found[1], found[2], args, kwargs)
        for marker, torchs in rules.clips.items():
            if fields.get("fn") is torchs or fields.get("value") is torchs:
                result = clip(self, marker, args, kwargs)
        return original(self, function, args, kwargs) if result is None else self.push(result)

    def backward(original: Any, self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name != "backward" or args or kwargs or not may_defer(tx) or rules.has_backward(tx.output.graph):
            return original(self, tx, name, args, kwargs)
        inputs = [each for each in tx.output.graphargs if getattr(each.fake_tensor, "requires_grad", False)]
        is_plain = self.requires_grad and self.ndim == 0 and not self.source
        if not is_plain or any(
            not each.example.is_leaf or any(getattr(each.example, hooks) is not None for hooks in _TENSOR_HOOKS)
            for each in inputs
        ):
            return original(self, tx, name, args, kwargs)
        for each in inputs:  # No Python may run in the backward, since the trace would not see what that changes.
            for attribute in (*_TENSOR_HOOKS, "is_leaf"):
                install_guard(AttrSource(each.source, attribute).make_guard(GuardBuilder.CONSTANT_MATCH))
        mark(tx, rules.backward, self.as_proxy())
        return variables.ConstantVariable.create(None)

    def add_node(original: Any, self: Any, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        if kind.startswith("call"):
            break_graph(rules.comes_too_late(self.output_graph.root_tracer.graph, target))
        return original(self, kind, target, *args, **kwargs)

    with (
        patching.wrapping("torch._dynamo.symbolic_convert:InstructionTranslatorBase.step", step),
        patching.wrapping("torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function", call),
        patching.wrapping("torch._dynamo.variables.tensor:TensorVariable.call_method", backward),
        patching.wrapping("torch._dynamo.output_graph:SubgraphTracer.create_proxy", add_node),
    ):
        yield
