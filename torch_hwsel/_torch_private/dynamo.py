"""Running under Dynamo: frames and guards. It takes seconds to import, so each function imports its own part."""

import contextlib
import functools
import linecache
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from . import patching

_c: Any = torch._C
Function = TypeVar("Function", bound=Callable[..., Any])
_SETTINGS = {
    # Dynamo leaves out these guards for speed, and then misses a new hook or an unfrozen parameter.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_guards_on_constant_func_defaults": False,  # In torch 2.11 a list counts as a constant.
    "use_recursive_dict_tags_for_guards": False,
    "trace_numpy": False,  # Traced, it draws other random numbers.
    "rewrite_assert_with_torch_assert": False,  # It would raise another error, and on a GPU end the process.
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "optimize_ddp": False,  # Our own splits let DDP reduce one block's gradients during the next one's backward.
    "invalidate_compile_context_weakrefs": True,  # `swap_tensors` refuses a weight that has a weak reference.
    "suppress_errors": False,
    "record_runtime_overhead": False,  # It marks each call for a profiler, even when none is running.
    # We bound compiles ourselves. Dynamo's own count is shared by all instances of a class, dead ones too.
    "recompile_limit": 1 << 30,
    "accumulated_recompile_limit": 1 << 30,
}
# Sizes and numbers are constants until a recompile finds that they have changed.
_STATIC = {
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "specialize_float": False,
    "allow_unspec_int_on_nn_module": True,
}
_DYNAMIC = {"assume_static_by_default": False, "specialize_float": True, "allow_unspec_int_on_nn_module": False}


def hidden_from_dynamo(function: Function) -> Function:
    """Eager code inside a compiled function would have Dynamo trace a Python kernel, and all that it calls."""
    frames = _c._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def skipped_by_dynamo(function: Function) -> Function:
    """Dynamo starts no trace at this function, but does at those that it calls."""
    frames = _c._dynamo.eval_frame
    actions = frames._FrameAction
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    return function


dynamo_is_on: Callable[[], Any] = _c._dynamo.eval_frame.get_eval_frame_callback  # true under ours, or the script's


def mark_as_varying(tensor: torch.Tensor, axis: int) -> None:
    """Dynamo's first trace then serves any size of that axis, if the code allows it."""
    torch._dynamo.maybe_mark_dynamic(tensor, axis)


def mark_as_fixed(tensor: torch.Tensor) -> None:
    """It `has_fixed_address`, although no guard says so."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def with_dynamo(function: Function, backend: Callable[..., Any], on_miss: Callable[..., Any]) -> Function:
    """`function` under Dynamo. For a frame that has no compiled code, Dynamo runs `on_miss(frame, convert)`.

    That returns `convert()`, which compiles the frame, or `uncompiled_frame()`.
    """
    is_skipped = patching.find("torch._dynamo.trace_rules:check")
    patching.find("torch._dynamo.types:ConvertFrameReturn")  # `uncompiled_frame` runs where no error may escape.
    validates = torch.distributions.Distribution._validate_args
    context: Any = torch._dynamo.optimize(backend)
    convert = getattr(context, "callback", None)  # TORCHDYNAMO_DISABLE leaves none.

    def callback(frame: Any, *rest: Any) -> Any:
        assert convert
        if is_skipped(frame.f_code):  # It is library code, which Dynamo only marks to be skipped.
            return convert(frame, *rest)
        return on_miss(frame, functools.partial(convert, frame, *rest))

    callback._torchdynamo_orig_backend = convert  # type: ignore[attr-defined]
    context.callback = callback
    wrapped: Function = context(function)
    # Dynamo's first use switches this off for the whole process.
    torch.distributions.Distribution.set_default_validate_args(validates)
    return wrapped


def uncompiled_frame(with_callees: bool) -> Any:
    """Dynamo runs the frame as plain Python, this once."""
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP if with_callees else FrameAction.DEFAULT)
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


def dynamo_settings(is_dynamic: bool) -> Any:
    """A context manager, in which Dynamo keeps to eager mode's results."""
    return patching.overriding("torch._dynamo.config", _SETTINGS | (_DYNAMIC if is_dynamic else _STATIC))


def without_redundant_guards() -> Any:
    """A context manager, for one frame. A module that has no hooks has none that take keywords either."""
    empty: set[str] = set()

    def make(original: Any) -> Any:
        @functools.wraps(original)
        def guard_no_hooks(builder: Any, guard: Any) -> None:
            hooks = guard.name.replace("_hooks_with_kwargs", "_hooks")
            if hooks == guard.name or hooks not in empty:
                empty.add(guard.name)
                original(builder, guard)

        return guard_no_hooks

    return patching.replacing("torch._dynamo.guards:GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT", make)


class CompiledFrame(NamedTuple):
    code: types.CodeType  # the bytecode that Dynamo runs in the function's place
    guards: Any

    @classmethod
    def of(cls, converted: Any) -> "CompiledFrame | None":
        """From the result of `convert()`. None if Dynamo has left the function to Python."""
        found = converted.guarded_code
        return found and cls(found.code, found.guard_manager)

    def add_guard(self, holds: Callable[[dict[str, Any]], bool], description: str) -> None:
        """It gets the frame's variables."""
        self.guards.root.add_lambda_guard(holds, [description], None)

    def failing_guard(self, frame: Any) -> tuple[int, str]:
        """How many guards ran before one failed on this frame, and Dynamo's text for that one."""
        outcome = self.guards.check_verbose(frame.f_locals)
        return outcome.num_guards_executed, next(iter(outcome.verbose_code_parts), "")


@contextlib.contextmanager
def collecting_what_dynamo_keeps() -> Iterator[Callable[[], None]]:
    """It gives the function that drops all that Dynamo and Inductor keep of what the block has compiled.

    A frame's guards have a finalizer on each class and function that they name, which holds them and discards the code.
    """
    code_cache = patching.find("torch._inductor.codecache:PyCodeCache")
    instructions = patching.find("torch._dynamo.bytecode_transformation:_cached_cleaned_instructions")
    finalizers: list[Callable[[], Any]] = []
    graphs: list[Any] = []
    modules: set[types.ModuleType] = set()  # Inductor lists each one that it loads, for its own benchmarks.
    files: set[str] = set()  # of graphs' code, for tracebacks

    def finalize(*args: Any, **kwargs: Any) -> Any:
        finalizers.append(made := weakref.finalize(*args, **kwargs))
        return made

    def start_graph(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        graphs.append(self)

    def release() -> None:
        for each in finalizers:
            each()
        code_cache.modules[:] = [module for module in code_cache.modules if module not in modules]
        instructions.cache_clear()  # It holds the function's code.
        for file in files:
            linecache.cache.pop(file, None)

    old_modules, old_files = {*code_cache.modules}, {*linecache.cache}
    watched = types.SimpleNamespace(**vars(weakref) | {"finalize": finalize})
    try:
        with (
            patching.replacing("torch._dynamo.guards:weakref", lambda original: watched),
            patching.wrapping("torch._dynamo.output_graph:OutputGraph.__init__", start_graph),
        ):
            yield release
    finally:
        while graphs:  # A fake tensor's gradient or base leads back to this list, in a cycle that goes through C++.
            graphs.pop().tracked_fakes.clear()
        modules.update({*code_cache.modules} - old_modules)
        files.update(file for file in {*linecache.cache} - old_files if file.startswith("<eval_with_key>"))
