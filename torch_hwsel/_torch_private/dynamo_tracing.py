"""Patches of Dynamo's bytecode tracer, which show what it traces and make it break the graph."""

import contextlib
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import patching

REENTRANT = "it has a reentrant checkpoint, whose gradients differ from a traced one's"
InlinedCall = tuple[types.CodeType, tuple[Any, Any]]  # with its first two arguments, or None where they are unknown


def break_graph(reason: str | None) -> None:
    from torch._dynamo.exc import unimplemented

    if reason:
        unimplemented(gb_type=reason, context="", explanation="", hints=[])


@contextlib.contextmanager
def leaving_to_python() -> Iterator[None]:
    """What Dynamo traces unfaithfully wherever it is, and has no setting for."""

    def unless_reentrant(original: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant() is not False:
            break_graph(REENTRANT)
        return original(self, tx, args, kwargs)

    def breaking(reason: str) -> Callable[..., None]:
        return lambda *args, **kwargs: break_graph(reason)

    with (
        # Traced, a custom backward loses its second derivative.
        patching.wrapping(
            "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable.call_function",
            breaking("it calls a custom autograd.Function"),
        ),
        patching.wrapping(
            "torch._dynamo.variables.misc:RandomVariable.call_method",
            breaking("it uses a generator of Python's `random`, whose numbers a graph would freeze"),
        ),
        patching.wrapping(
            "torch._dynamo.variables.higher_order_ops:CheckpointHigherOrderVariable._call_function", unless_reentrant
        ),
        # Dynamo would change the options of the script's optimizer.
        patching.wrapping("torch._dynamo.variables.optimizer:OptimizerVariable._set_capturable", lambda *args: None),
    ):
        yield


def is_polyfill(file: str) -> bool:
    """Dynamo traces these in the place of Python's builtins."""
    return "polyfills" in file and "_dynamo" in file


class TracedFrame:
    """A function that Dynamo is tracing, at its present instruction."""

    def __init__(self, translator: Any) -> None:
        self._translator, self._instruction = translator, translator.instructions[translator.instruction_pointer]
        self.code: types.CodeType = translator.f_code
        self.globals: dict[str, Any] = translator.f_globals

    @property
    def offset(self) -> int:
        return int(self._instruction.offset)

    @property
    def loaded_name(self) -> str | None:
        """That of the global or the attribute that it reads."""
        loads = self._instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")
        return self._instruction.argval if loads else None

    @property
    def is_in_context_manager(self) -> bool:
        """One that is written in Python, and that Dynamo has no model of."""
        return bool(self._translator.active_generic_context_managers)

    @property
    def ops(self) -> int:
        """Those that the trace has recorded so far, outside of checkpoints."""
        return len(self._translator.output.root_tracer.graph.nodes)

    def compares_objects(self) -> bool:
        """Whether it is an `is` between two mutable objects of one type, from outside the trace."""
        from torch._dynamo import variables

        if self._instruction.opname != "IS_OP":
            return False
        left, right = (each.realize() for each in self._translator.stack[-2:])
        if left is right or not (left.source and right.source) or type(left) is not type(right):
            return False
        is_instance = type(left) is variables.UserDefinedObjectVariable and not isinstance(left.value, enum.Enum)
        return (is_instance or left.python_type() in (object, list, dict)) and left.python_type() is right.python_type()


def _fold_zero_chance(translator: Any) -> None:
    """`if torch.rand([]) < 0.0` is never true. Models with LayerDrop ask it for each layer."""
    from torch._dynamo import variables

    at = translator.instruction_pointer
    if (now := translator.instructions[at]).opname != "COMPARE_OP" or now.argval != "<":
        return
    if "JUMP" not in next(each.opname for each in translator.instructions[at + 1 :] if each.opname != "EXTENDED_ARG"):
        return
    number, chance = (each.realize() for each in translator.stack[-2:])
    if type(number) is variables.TensorVariable and (node := number.as_proxy().node).target is torch.rand:
        is_untouched = not (node.users or node.meta["example_value"].dim())
        if is_untouched and chance.is_python_constant() and chance.as_python_constant() == 0:
            translator.stack[-2] = variables.ConstantVariable.create(0.0)


@contextlib.contextmanager
def observing(observer: Any) -> Iterator[None]:
    """Dynamo tells `compiler.frontend.graph_breaks.Observer` what it traces, and follows its answers."""
    from torch._dynamo import variables
    from torch._dynamo.exc import Unsupported
    from torch._dynamo.guards import GuardBuilder

    stack: list[TracedFrame] = []
    asks_if_compiling = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch._dynamo.is_compiling

    def step(original: Any, self: Any) -> Any:
        if self.instruction_pointer is None:
            return original(self)
        stack.append(TracedFrame(self))
        known = len(observer.breaks)
        try:
            break_graph(observer.instruction(stack))
            _fold_zero_chance(self)
            goes_on = original(self)
            if not self.output.should_exit:  # Dynamo has found a way around whatever it raised meanwhile.
                del observer.breaks[known:]
            return goes_on
        except Unsupported:
            observer.broke(stack)
            raise
        finally:
            stack.pop()

    def note_break(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        observer.breaks.append(self)

    def add_node(original: Any, self: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
        if kind.startswith("call"):
            break_graph(observer.op(stack))
        return original(self, kind, *args, **kwargs)

    def read(original: Any, self: Any, value: Any) -> Any:
        break_graph(observer.value(stack, value))
        if observer.guards_length(stack, value):
            self.install_guards(GuardBuilder.SEQUENCE_LENGTH)
        return original(self, value)

    def call_wrapper(original: Any, self: Any, *args: Any) -> Any:
        if hasattr(self.wrapper_obj, "cache_info"):
            break_graph(observer.cached_call(self.wrapper_obj.__wrapped__))
        return original(self, *args)

    def call_torch(original: Any, self: Any, *args: Any) -> Any:
        if any(self.value is each for each in asks_if_compiling) and stack and observer.hides_the_compiler(stack):
            return variables.ConstantVariable.create(False)
        return original(self, *args)

    with (
        patching.wrapping("torch._dynamo.symbolic_convert:InstructionTranslatorBase.step", step),
        patching.wrapping("torch._dynamo.exc:Unsupported.__init__", note_break),
        patching.wrapping("torch._dynamo.output_graph:SubgraphTracer.create_proxy", add_node),
        patching.wrapping("torch._dynamo.variables.builder:VariableBuilder.__call__", read),
        patching.wrapping("torch._dynamo.variables.functions:WrapperUserFunctionVariable.call_function", call_wrapper),
        patching.wrapping("torch._dynamo.variables.torch:TorchInGraphFunctionVariable.call_function", call_torch),
    ):
        yield


@contextlib.contextmanager
def noting_calls(calls: list[InlinedCall], tensor_methods: set[str]) -> Iterator[None]:
    """Of the functions that Dynamo traces into, and of tensors' methods."""
    from torch._dynamo.variables import TupleVariable

    inlined = []

    def note_function(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        given: list[Any] = [*map(self.symbolic_locals.get, self.f_code.co_varnames[:2]), None, None]
        first, second = given[:2]
        is_decorator = not self.f_code.co_argcount and type(first) is TupleVariable and first.items
        inlined.append((self.f_code, first.items[0] if is_decorator else first, second))

    def note_method(original: Any, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        tensor_methods.add(name)
        return original(self, tx, name, *args, **kwargs)

    def value(variable: Any) -> Any:
        """Asking a variable that the function never read for its value would add a guard."""
        return None if variable is None else getattr(variable.unwrap(), "__dict__", {}).get("value")

    with (
        patching.wrapping("torch._dynamo.symbolic_convert:InliningInstructionTranslator.__init__", note_function),
        patching.wrapping("torch._dynamo.variables.tensor:TensorVariable.call_method", note_method),
    ):
        yield
    calls += [(code, (value(first), value(second))) for code, first, second in inlined]


def noting_missed_lookups(found: list[tuple[types.CodeType, int]]) -> Any:
    """Each function and line at which traced code catches a KeyError or an AttributeError goes into `found`."""
    from torch._dynamo import exc

    def note(original: Any, self: Any, raised: Any) -> None:
        line = self.lineno
        original(self, raised)  # It raises if this function does not catch the error.
        if isinstance(raised, exc.ObservedKeyError | exc.ObservedAttributeError):
            found.append((self.f_code, line))

    return patching.wrapping("torch._dynamo.symbolic_convert:InstructionTranslatorBase.exception_handler", note)
