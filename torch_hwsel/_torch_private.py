"""Every use of private torch API by the ops, the router and the compiler. tests/test_private_api.py pins them."""

import contextlib
import ctypes
import enum
import functools
import linecache
import operator
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

_c: Any = torch._C
Function = TypeVar("Function", bound=Callable[..., Any])

any_requires_grad = _c._any_requires_grad
below_autograd = _c._AutoDispatchBelowAutograd
_AFTER_AUTOGRAD = _c._after_autograd_keyset
_DENSE_BACKENDS = (_c.DispatchKey.CPU, _c.DispatchKey.CUDA, _c.DispatchKey.XPU)
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def _keys(*names: str) -> Any:
    return functools.reduce(operator.or_, [_c.DispatchKeySet(_c._parse_dispatch_key(name)) for name in names])


ALWAYS_ON = _keys("BackendSelect", "ADInplaceOrView").raw_repr()


def plain_keys(backend: str) -> int:
    """Those of an ordinary tensor, as bits."""
    return int(_keys(backend, "ADInplaceOrView", f"Autograd{backend}", f"Autocast{backend}").raw_repr())


_is_straight: dict[int, bool] = {}  # by key set, of which a program has a handful


def goes_straight_to_backend(keyset: Any) -> bool:
    """Whether no subclass, mode or transform stands between autograd and a dense backend."""
    if (bits := keyset.raw_repr()) not in _is_straight:
        below = (keyset & _AFTER_AUTOGRAD).remove(_c.DispatchKey.BackendSelect)
        _is_straight[bits] = below.highestPriorityTypeId() in _DENSE_BACKENDS
    return _is_straight[bits]


def is_plain_eager(keyset: Any) -> bool:
    """Whether a call is of plain tensors, with no tracer, transform or forward-mode AD watching it."""
    watched = functorch_active() or forward_ad_active() or torch.jit.is_tracing() or torch.compiler.is_compiling()
    return not watched and goes_straight_to_backend(keyset)


def saved_tensors_are_hooked() -> bool:
    """As they are in a non-reentrant checkpoint, both in its forward and in its recomputation."""
    return _c._autograd._top_saved_tensors_default_hooks(True) is not None


def past_backend_select(overload: Any, keyset: Any, *args: Any, **kwargs: Any) -> Any:
    return overload.redispatch(keyset.remove(_c.DispatchKey.BackendSelect), *args, **kwargs)


def tracers_kernel(overload: Any) -> Callable[..., Any] | None:
    """What a tracer runs for a composite op, if it has a form of its own. A kernel at an autograd key hides that."""
    if not _c._dispatch_tls_is_dispatch_key_included(_c.DispatchKey.PythonDispatcher):
        return None
    return overload.py_kernels.get(_c.DispatchKey.CompositeImplicitAutograd)


def redispatch(overload: Any, keyset: Any, *args: Any, **kwargs: Any) -> Any:
    """Go on to the kernels below autograd."""
    return overload.redispatch(keyset & _AFTER_AUTOGRAD, *args, **kwargs)


def parse_schema(schema: str) -> Any:
    return _c.parse_schema(schema)


def forward_ad_active() -> bool:
    return forward_ad._current_level >= 0


def functorch_active() -> bool:
    return bool(_c._are_functorch_transforms_active())


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    """Tensors made here are plain ones, which may outlive `torch.func`'s transforms and inference mode."""
    with _c._DisableFuncTorch(), torch.inference_mode(False):
        yield


def matmul_precision() -> str:
    """`torch.backends.cuda.matmul.fp32_precision`, which the older switches also set, read quickly."""
    return str(_c._get_fp32_precision_getter("cuda", "matmul"))


def precision_switches() -> tuple[str, str, bool]:
    """All that `matmul_precision` and `conv_allows_tf32` read."""
    precision = _c._get_fp32_precision_getter
    return precision("cuda", "matmul"), precision("cuda", "conv"), _c._get_cudnn_enabled()


def matmul_allows_tf32() -> bool:
    return matmul_precision() == "tf32"


def conv_allows_tf32() -> bool:
    if not torch.backends.cudnn.enabled:
        return matmul_allows_tf32()
    return bool(_c._get_fp32_precision_getter("cuda", "conv") == "tf32")


@contextlib.contextmanager
def overriding_kernels() -> Iterator[None]:
    """Replace torch's own kernels without its warning about that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fail as torch's own kernels do on a bad index, without waiting for the device."""
    torch._assert_async(condition, message)


def attention_stores_scores(*args: Any, **kwargs: Any) -> bool:
    """Whether `scaled_dot_product_attention` would take its math path."""
    return bool(torch._fused_sdp_choice(*args, **kwargs) == int(_c._SDPBackend.MATH))


def hidden_from_dynamo(function: Function) -> Function:
    """Eager code inside a compiled function would have Dynamo trace a Python kernel, and all that it calls."""
    frames = _c._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def current_stream_in_c() -> Any:
    """The C function that gives a CUDA device's current stream."""
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cuda.so")).aoti_torch_get_current_cuda_stream


def unregister(library: torch.library.Library) -> None:
    """Tracers remember which key had an op's kernel. If that one is gone, they would drop the op's gradient."""
    names = [entry.split("/")[1] for entry in library._op_impls]
    library._destroy()
    for name in names:
        packet, _, form = name.partition(".")
        getattr(getattr(getattr(torch.ops, library.ns), packet), form or "default")._dispatch_cache.clear()


def cuda_arch_flags() -> list[str]:
    """The architectures compiled in. Asking makes CUDA unusable in children forked afterwards."""
    return (_c._cuda_getArchFlags() or "").split()


def initialised_cuda_devices() -> list[Any]:
    """Each device's properties. The public calls may count by the mask as it is now, not as it was."""
    cuda: Any = torch.cuda
    return [cuda._get_device_properties(index) for index in range(_c._cuda_getDeviceCount())]


def cuda_has_context(index: int) -> bool:
    return bool(_c._cuda_hasPrimaryContext(index))


# The rest serves `hw.compile`. Dynamo and Inductor take seconds to import, so each function imports its own part.

CALL_ATTRIBUTE = "_compiled_call_impl"  # A module that has this attribute is called through it.
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
SET_GRAD_ENABLED, LOG_API_USAGE = _c._set_grad_enabled, _c._log_api_usage_once
PAD = _c._nn.pad  # Dynamo puts this in the place of `F.pad`.
HigherOrderOperator = torch._ops.HigherOrderOperator
DispatchMode: Any = _python_dispatch.TorchDispatchMode
leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
map_tensors = functools.partial(_pytree.tree_map_only, torch.Tensor)
backward_keeps_graph = _c._autograd._get_current_graph_task_keep_graph
set_versions = _c._autograd._unsafe_set_version_counter


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its hooks and its `forward`, as if it had no `CALL_ATTRIBUTE`."""
    return module._call_impl(*args, **kwargs)


def after_replicating(finish: Callable[[torch.nn.Module], None]) -> None:
    """Pass `finish` each of the shallow copies that `DataParallel` makes of a module."""
    original = torch.nn.Module._replicate_for_data_parallel

    def replicate(self: Any) -> Any:
        finish(replica := original(self))
        return replica

    torch.nn.Module._replicate_for_data_parallel = replicate  # type: ignore[method-assign]


def has_global_module_hooks() -> bool:
    return bool(torch.nn.modules.module._has_any_global_hook())


def dispatch_mode_active() -> bool:
    return bool(_c._len_torch_dispatch_stack())


def is_tracing() -> bool:
    """Whether `torch.jit.trace` or `torch.fx.symbolic_trace` is."""
    return bool(_c._is_tracing() or torch.fx._symbolic_trace.is_fx_symbolic_tracing())


def in_autograd_function() -> bool:
    """Whether this is a backward pass, or the forward of a `torch.autograd.Function`."""
    return _c._current_graph_task_id() != -1 or not (_c._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_batched(tensor: torch.Tensor) -> bool:
    return bool(_c._functorch.is_legacy_batchedtensor(tensor) or _c._functorch.is_functorch_wrapped_tensor(tensor))


_version = operator.attrgetter("_version")


def versions(tensors: list[torch.Tensor]) -> list[int]:
    """How often each was changed in place."""
    try:
        return [*map(_version, tensors)]
    except RuntimeError:  # An inference tensor keeps no count.
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def has_fixed_address(value: Any) -> bool:
    """As a module's parameters and buffers have, and what `mark_static_address` has marked."""
    return isinstance(value, torch.nn.Parameter) or getattr(value, "_dynamo_static_input_type", None) is not None


def size_hint(size: Any) -> int:
    """A symbolic size's value in the call that is being compiled. Asking adds no guard."""
    return int((size.node.hint or 0) if isinstance(size, torch.SymInt) else size)


def is_constant(size: torch.SymInt) -> bool:
    """A guard has fixed it."""
    return bool(size.node.expr.is_number)


def concrete(value: Any) -> Any:
    """A fake tensor or a size, with the present values for its symbols."""
    if not isinstance(value, torch.Tensor):
        return size_hint(value) if isinstance(value, torch.SymInt) else value
    shape, strides = ([*map(size_hint, numbers)] for numbers in (value.shape, value.stride()))
    with in_mode_of(value):
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)


@contextlib.contextmanager
def in_mode_of(fake: Any) -> Iterator[None]:
    from torch._dispatch.python import enable_python_dispatcher

    with enable_python_dispatcher(), fake.fake_mode:
        yield


@contextlib.contextmanager
def without_fakes() -> Iterator[None]:
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with unset_fake_temporarily():
        yield


def storage_at(address: int, device: torch.device, nbytes: int) -> Any:
    """It does not own the memory."""
    return _c._construct_storage_from_data_pointer(address, device, nbytes)


def clone_all(tensors: list[torch.Tensor]) -> Any:
    """They have one dtype. Many floating ones take a few launches together."""
    is_batch = len(tensors) > 1 and tensors[0].dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    return torch._foreach_mul(tensors, 1) if is_batch else [tensor.clone() for tensor in tensors]


def current_cuda_stream(device: torch.device) -> int:
    return int(_c._cuda_getCurrentRawStream(device.index))


def cudnn_is_deterministic() -> bool:
    return bool(_c._get_cudnn_deterministic())


def abandon_capture(device: torch.device, pool: Any) -> None:
    """What `CUDAGraph` leaves undone after a capture that CUDA has refused."""
    with contextlib.suppress(RuntimeError):  # Newer versions do this much.
        _c._cuda_endAllocateToPool(device.index, pool)
    _c._cuda_releasePool(device.index, pool)


def storage_id(tensor: torch.Tensor) -> int:
    """Fake tensors have one too."""
    return int(tensor.untyped_storage()._cdata)


def op_schema(op: Any) -> Any:
    return op._schema


def forget_inputs(graph: torch.fx.Graph) -> None:
    """In a copy of Dynamo's graph. Its placeholders have weak references to the real tensors."""
    for node in graph.find_nodes(op="placeholder"):
        node.meta.pop("grapharg", None)


def is_checkpoint(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) and target.name() == "tag_activation_checkpoint"


def saved_by_compiled_node(node: Any) -> list[torch.Tensor] | None:
    """What AOTAutograd's autograd node keeps for its backward. None for any other node."""
    if node is None or node.name() != "CompiledFunctionBackward":
        return None
    return [*node.saved_tensors, *getattr(node, "_tensors_no_vc_check", ())]


def take_over_backward(node: Any, backward: Callable[[Any, Any, Callable[[], Any]], Any]) -> None:
    """This node of AOTAutograd's, and each later one for its graph, calls `backward(node, gradient, compiled)`.

    The graph must have one differentiable result, and no donated buffers.
    """
    function = node._forward_cls
    compiled = function.backward

    @hidden_from_dynamo
    def ours(ctx: Any, *given: Any) -> Any:
        gradients = given[0] if type(given[0]) is list else given
        return backward(
            ctx, next((each for each in gradients if each is not None), None), lambda: compiled(ctx, *given)
        )

    function.backward = staticmethod(ours)
    # AOTAutograd would go by the process's setting for donated buffers, and refuse a second backward.
    function.metadata.bw_donated_idxs = function.metadata.bw_donated_idxs or []


def backward_runs_all_after(node: Any) -> bool:
    """Whether the present pass wants each of a node's gradients. It may have been given only some `inputs`."""
    for after, _ in node.next_functions:
        try:
            if after is not None and not _c._will_engine_execute_node(after):
                return False
        except RuntimeError:  # `autograd.grad` is to return this leaf's gradient.
            continue
    return True


def function_mode_active() -> bool:
    """Other than the one that `torch.set_default_device` and `with device:` use."""
    if not _c._len_torch_function_stack():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


def namespace_of(target: Any) -> str | None:
    """None if it is no op of `torch.ops`."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return str(target._qualified_op_name.partition("::")[0])
    return target.namespace if isinstance(target, torch._ops.OpOverload) else None


def _random_ops() -> Iterator[Any]:
    """Those that have kernels of their own. The others call these."""
    for name in _c._dispatch_get_all_op_names():
        packet, _, form = name.removeprefix("aten::").partition(".")
        if name.startswith("aten::") and any(
            _c._dispatch_has_kernel_for_dispatch_key(name, k) for k in ("CPU", "CUDA")
        ):
            op = getattr(getattr(torch.ops.aten, packet), form or "default")
            if torch.Tag.nondeterministic_seeded in op.tags:
                yield op


_gates: list[torch.library.Library] = []  # Their kernels last as long as they do.


def around_process_wide_calls(around: Callable[..., Any]) -> None:
    """From now on, each call that uses a generator or waits for a whole GPU is `around(function, *args, **kwargs)`."""

    def kernel(op: Any) -> Callable[..., Any]:
        @hidden_from_dynamo
        def gated(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if not goes_straight_to_backend(keyset):  # A mode or a tracer. If it calls the op, that comes here again.
                return past_backend_select(op, keyset, *args, **kwargs)
            return around(past_backend_select, op, keyset, *args, **kwargs)

        return gated

    _gates.append(library := torch.library.Library("aten", "IMPL"))
    for op in _random_ops():
        if not _c._dispatch_has_kernel_for_dispatch_key(op.name(), "BackendSelect"):
            library.impl(op, kernel(op), "BackendSelect", with_keyset=True)
    for name in ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice"):
        if hasattr(_c, name):  # A build without CUDA lacks two.
            setattr(_c, name, functools.partial(around, getattr(_c, name)))


@contextlib.contextmanager
def outside_batched_backward() -> Iterator[None]:
    """`is_grads_batched` has a vmap of its own, which refuses random ops."""
    with _c._ExcludeDispatchKeyGuard(_keys("VmapMode")), outside_transforms():
        yield


def with_dynamo(function: Function, backend: Callable[..., Any], on_miss: Callable[..., Any]) -> Function:
    """`function` under Dynamo. For a frame that has no compiled code, Dynamo runs `on_miss(code, convert)`.

    That returns `convert()`, which compiles the frame, or `uncompiled_frame()`.
    """
    from torch._dynamo import trace_rules

    validates = torch.distributions.Distribution._validate_args
    context: Any = torch._dynamo.optimize(backend)
    convert = getattr(context, "callback", None)  # TORCHDYNAMO_DISABLE leaves none.

    def callback(frame: Any, *rest: Any) -> Any:
        assert convert
        if trace_rules.check(frame.f_code):  # It is library code, which Dynamo only marks to be skipped.
            return convert(frame, *rest)
        return on_miss(frame.f_code, functools.partial(convert, frame, *rest))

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


def dynamo_settings(**settings: Any) -> Any:
    """A context manager, like the other functions here that patch a setting or a class."""
    return torch._dynamo.config.patch(settings)


def _break_graph(reason: str | None) -> None:
    from torch._dynamo.exc import unimplemented

    if reason:
        unimplemented(gb_type=reason, context="", explanation="", hints=[])


@contextlib.contextmanager
def leaving_to_python() -> Iterator[None]:
    """What Dynamo traces unfaithfully wherever it is, and has no setting for."""
    from unittest import mock

    from torch._dynamo.variables import higher_order_ops, misc, optimizer

    checkpoint = higher_order_ops.CheckpointHigherOrderVariable
    trace_checkpoint = checkpoint._call_function

    def unless_reentrant(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if "use_reentrant" not in kwargs or kwargs["use_reentrant"].as_python_constant() is not False:
            _break_graph("a reentrant checkpoint, whose gradients differ from a traced one's")
        return trace_checkpoint(self, tx, args, kwargs)

    def breaking(class_: type, method: str, reason: str) -> Any:
        return mock.patch.object(class_, method, lambda *args, **kwargs: _break_graph(reason))

    with (
        # Traced, a custom backward loses its second derivative.
        breaking(higher_order_ops.AutogradFunctionApplyVariable, "call_function", "a custom autograd.Function"),
        breaking(misc.RandomVariable, "call_method", "it uses a generator of Python's `random`, which would freeze"),
        mock.patch.object(checkpoint, "_call_function", unless_reentrant),
        # It would change the options of the script's optimizer.
        mock.patch.object(optimizer.OptimizerVariable, "_set_capturable", lambda self, tx: None),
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


@contextlib.contextmanager
def observing(observer: Any) -> Iterator[None]:
    """Dynamo tells `compiler.misreads.Observer` what it traces, and follows its answers."""
    from unittest import mock

    from torch._dynamo import variables
    from torch._dynamo.guards import GuardBuilder
    from torch._dynamo.output_graph import SubgraphTracer
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase
    from torch._dynamo.variables.builder import VariableBuilder
    from torch._dynamo.variables.functions import WrapperUserFunctionVariable

    stack: list[TracedFrame] = []
    asks_if_compiling = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling, torch._dynamo.is_compiling

    def step(original: Any, self: Any) -> Any:
        if self.instruction_pointer is None:
            return original(self)
        stack.append(TracedFrame(self))
        try:
            _break_graph(observer.instruction(stack))
            return original(self)
        finally:
            stack.pop()

    def add_node(original: Any, self: Any, kind: str, *args: Any, **kwargs: Any) -> Any:
        if kind.startswith("call"):
            _break_graph(observer.op(stack))
        return original(self, kind, *args, **kwargs)

    def read(original: Any, self: Any, value: Any) -> Any:
        _break_graph(observer.value(stack, value))
        if observer.guards_length(stack, value):
            self.install_guards(GuardBuilder.SEQUENCE_LENGTH)
        return original(self, value)

    def call_wrapper(original: Any, self: Any, *args: Any) -> Any:
        if hasattr(self.wrapper_obj, "cache_info"):
            _break_graph(observer.cached_call(self.wrapper_obj.__wrapped__))
        return original(self, *args)

    def call_torch(original: Any, self: Any, *args: Any) -> Any:
        if any(self.value is each for each in asks_if_compiling) and stack and observer.hides_the_compiler(stack):
            return variables.ConstantVariable.create(False)
        return original(self, *args)

    def wrapping(class_: type, name: str, wrapper: Callable[..., Any]) -> Any:
        original = getattr(class_, name)
        return mock.patch.object(class_, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    with (
        wrapping(InstructionTranslatorBase, "step", step),
        wrapping(SubgraphTracer, "create_proxy", add_node),
        wrapping(VariableBuilder, "__call__", read),
        wrapping(WrapperUserFunctionVariable, "call_function", call_wrapper),
        wrapping(variables.TorchInGraphFunctionVariable, "call_function", call_torch),
    ):
        yield


@contextlib.contextmanager
def collecting_what_dynamo_keeps() -> Iterator[Callable[[], None]]:
    """It gives the function that drops all that Dynamo and Inductor keep of what the block has compiled.

    A frame's guards have a finalizer on each class and function that they name, which holds them and discards the code.
    """
    from unittest import mock

    from torch._dynamo import bytecode_transformation, guards
    from torch._dynamo.output_graph import OutputGraph
    from torch._inductor.codecache import PyCodeCache

    finalizers: list[Callable[[], Any]] = []
    start, graphs = OutputGraph.__init__, []
    modules: set[types.ModuleType] = set()  # Inductor lists each one that it loads, for its own benchmarks.
    files: set[str] = set()  # of graphs' code, for tracebacks

    def finalize(*args: Any, **kwargs: Any) -> Any:
        finalizers.append(made := weakref.finalize(*args, **kwargs))
        return made

    def start_graph(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        graphs.append(self)

    def release() -> None:
        for each in finalizers:
            each()
        PyCodeCache.modules[:] = [module for module in PyCodeCache.modules if module not in modules]
        bytecode_transformation._cached_cleaned_instructions.cache_clear()  # It holds the function's code.
        for file in files:
            linecache.cache.pop(file, None)

    old_modules, old_files = {*PyCodeCache.modules}, {*linecache.cache}
    try:
        with (
            mock.patch.object(guards, "weakref", types.SimpleNamespace(**vars(weakref) | {"finalize": finalize})),
            mock.patch.object(OutputGraph, "__init__", start_graph),
        ):
            yield release
    finally:
        while graphs:  # A fake tensor's gradient or base leads back to this list, in a cycle that goes through C++.
            graphs.pop().tracked_fakes.clear()
        modules.update({*PyCodeCache.modules} - old_modules)
        files.update(file for file in {*linecache.cache} - old_files if file.startswith("<eval_with_key>"))


def noting_graph_breaks(found: list[Any]) -> Any:
    """Each cause goes into `found`, as an exception whose `real_stack` has the program's frames."""
    from unittest import mock

    from torch._dynamo.exc import Unsupported

    original = Unsupported.__init__

    def note(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        found.append(self)

    return mock.patch.object(Unsupported, "__init__", note)


InlinedCall = tuple[types.CodeType, tuple[Any, Any]]  # with its first two arguments, or None where they are unknown


@contextlib.contextmanager
def noting_calls(calls: list[InlinedCall], tensor_methods: set[str]) -> Iterator[None]:
    """Of the functions that Dynamo traces into, and of tensors' methods."""
    from unittest import mock

    from torch._dynamo.symbolic_convert import InliningInstructionTranslator
    from torch._dynamo.variables import TensorVariable, TupleVariable

    start, call_method, inlined = InliningInstructionTranslator.__init__, TensorVariable.call_method, []

    def note_function(self: Any, *args: Any, **kwargs: Any) -> None:
        start(self, *args, **kwargs)
        given: list[Any] = [*map(self.symbolic_locals.get, self.f_code.co_varnames[:2]), None, None]
        first, second = given[:2]
        is_decorator = not self.f_code.co_argcount and type(first) is TupleVariable and first.items
        inlined.append((self.f_code, first.items[0] if is_decorator else first, second))

    def note_method(self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        tensor_methods.add(name)
        return call_method(self, tx, name, *args, **kwargs)

    def value(variable: Any) -> Any:
        """Asking a variable that the function never read for its value would add a guard."""
        return None if variable is None else getattr(variable.unwrap(), "__dict__", {}).get("value")

    with (
        mock.patch.object(InliningInstructionTranslator, "__init__", note_function),
        mock.patch.object(TensorVariable, "call_method", note_method),
    ):
        yield
    calls += [(code, (value(first), value(second))) for code, first, second in inlined]


def noting_missed_lookups(found: list[tuple[types.CodeType, int]]) -> Any:
    """Each function and line at which traced code catches a KeyError or an AttributeError goes into `found`."""
    from unittest import mock

    from torch._dynamo import exc
    from torch._dynamo.symbolic_convert import InstructionTranslatorBase

    handle = InstructionTranslatorBase.exception_handler

    def note(self: Any, raised: Any) -> None:
        line = self.lineno
        handle(self, raised)  # It raises if this function does not catch it.
        if isinstance(raised, exc.ObservedKeyError | exc.ObservedAttributeError):
            found.append((self.f_code, line))

    return mock.patch.object(InstructionTranslatorBase, "exception_handler", note)


def add_guard(converted: Any, holds: Callable[[], bool]) -> None:
    """To the result of `convert()`, if it has compiled the frame."""
    if converted.guarded_code:
        converted.guarded_code.guard_manager.root.add_lambda_guard(lambda _: holds(), ["hwsel's guard"], None)


def aot_settings(**settings: Any) -> Any:
    from torch._functorch import config

    return config.patch(settings)


def cache_tag(tag: str) -> Any:
    return torch.compiler.config.patch(cache_key_tag=tag)  # type: ignore[attr-defined]


@contextlib.contextmanager
def on_fakes() -> Iterator[Callable[[Any], Any]]:
    """Inside a backend of Dynamo's: run ops on fake tensors. It gives the function that makes an input fake."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.utils import to_fake_tensor

    mode = torch._guards.TracingContext.get().fake_mode
    assert mode

    def fake(value: Any) -> Any:
        is_real = isinstance(value, torch.Tensor) and not isinstance(value, torch._subclasses.FakeTensor)
        return to_fake_tensor(value, mode) if is_real else value

    with enable_python_dispatcher(), mode:
        yield fake


@contextlib.contextmanager
def apart_from_frame() -> Iterator[None]:
    """Compile a graph whose inputs are not the frame's, though it shares the frame's symbolic sizes."""
    from unittest import mock

    from torch._functorch._aot_autograd import graph_compile

    context = torch._guards.TracingContext(torch._guards.TracingContext.get().fake_mode)
    # That pass would have Dynamo start again, with a constant for each of the frame's floats that this graph lacks.
    with torch._guards.tracing(context), mock.patch.object(graph_compile, "tensorify_python_scalars"):
        yield


def inductor(graph: torch.fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
    from unittest import mock

    from torch._inductor import lowering
    from torch._inductor.compile_fx import compile_fx

    # Dropout draws in the order of its input's memory, which Inductor would be free to change.
    in_order = {torch.ops.aten.native_dropout.default: lowering.constrain_to_fx_strides}
    with mock.patch.dict(lowering._maybe_layout_constraints, in_order):
        return compile_fx(graph, inputs, config_patches=settings)


def start_inductors_workers() -> None:
    """They take seconds to start, and until then Inductor compiles one Triton kernel at a time."""
    from torch._inductor import async_compile

    async_compile.maybe_warm_pool()


@contextlib.contextmanager
def overlapping_compiles() -> Iterator[list[Callable[[], None]]]:
    """Inductor returns while its workers still compile a graph's kernels. The list gets what waits for them."""
    from unittest import mock

    from torch._inductor.async_compile import AsyncCompile

    wait, thread = AsyncCompile.wait, threading.get_ident()
    waits: list[Callable[[], None]] = []

    def later(self: Any, scope: dict[str, Any]) -> None:
        if threading.get_ident() == thread:
            waits.append(lambda: wait(self, scope))
        else:
            wait(self, scope)

    with mock.patch.object(AsyncCompile, "wait", later):
        yield waits


def inductor_pass(change: Callable[[torch.fx.Graph], None], key: str) -> Any:
    """Inductor caches what it compiles by `key`, among other things."""
    from torch._inductor.custom_graph_pass import CustomGraphPass

    class Pass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            change(graph)

        def uuid(self) -> str:
            return key

    return Pass()


def aot_autograd(
    graph: torch.fx.GraphModule,
    inputs: list[Any],
    compile_aten: Callable[[Any], Any],
    prepare_joint: Callable[[Any], Any] = lambda joint: joint,
) -> Any:
    """`compile_aten` turns the forward graph, and the backward one, into a function that takes and empties a list.

    `prepare_joint` sees both as one graph, before it is decided what to save and what to recompute.
    """
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._inductor import config

    def compiler(gm: torch.fx.GraphModule, example_inputs: Any) -> Any:
        compiled = compile_aten(gm)
        compiled._boxed_call = True
        return compiled

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        return min_cut_rematerialization_partition(prepare_joint(joint), *args, **kwargs)

    with config.patch(fallback_random=True):  # The partitioner then keeps every random op, in its place.
        return aot_module_simplified(graph, inputs, compiler, compiler, partition, keep_inference_input_mutations=True)
