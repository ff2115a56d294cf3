"""torch's dispatcher: key sets, schemas, and kernels that stand before torch's own."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .dynamo import hidden_from_dynamo
from .transforms import forward_ad_active, functorch_active, outside_transforms

_c: Any = torch._C
below_autograd = _c._AutoDispatchBelowAutograd
_AFTER_AUTOGRAD = _c._after_autograd_keyset
_DENSE_BACKENDS = (_c.DispatchKey.CPU, _c.DispatchKey.CUDA, _c.DispatchKey.XPU)
_is_straight: dict[int, bool] = {}  # by key set, of which a program has a handful
_gates: list[torch.library.Library] = []  # Their kernels last as long as they do.


def _keys(*names: str) -> Any:
    return functools.reduce(operator.or_, [_c.DispatchKeySet(_c._parse_dispatch_key(name)) for name in names])


ALWAYS_ON = _keys("BackendSelect", "ADInplaceOrView").raw_repr()


def plain_keys(backend: str) -> int:
    """Those of an ordinary tensor, as bits."""
    return int(_keys(backend, "ADInplaceOrView", f"Autograd{backend}", f"Autocast{backend}").raw_repr())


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


def dispatch_state() -> tuple[bool, Any, Any]:
    """Which of the dispatcher's keys this thread has turned on and off."""
    return torch.is_inference_mode_enabled(), _c._dispatch_tls_local_include_set(), _c._dispatch_tls_local_exclude_set()


@contextlib.contextmanager
def dispatching_as(state: tuple[bool, Any, Any]) -> Iterator[None]:
    """Inside an op, autograd and autocast are off."""
    with torch.inference_mode(state[0]), _c._ForceDispatchKeyGuard(*state[1:]):
        yield


def parse_schema(schema: str) -> Any:
    return _c.parse_schema(schema)


def op_schema(op: Any) -> Any:
    return op._schema


@contextlib.contextmanager
def overriding_kernels() -> Iterator[None]:
    """Replace torch's own kernels without its warning about that."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def unregister(library: torch.library.Library) -> None:
    """Tracers remember which key had an op's kernel. If that one is gone, they would drop the op's gradient."""
    names = [entry.split("/")[1] for entry in library._op_impls]
    library._destroy()
    for name in names:
        packet, _, form = name.partition(".")
        getattr(getattr(getattr(torch.ops, library.ns), packet), form or "default")._dispatch_cache.clear()


def attention_stores_scores(*args: Any, **kwargs: Any) -> bool:
    """Whether `scaled_dot_product_attention` would take its math path."""
    return bool(torch._fused_sdp_choice(*args, **kwargs) == int(_c._SDPBackend.MATH))


@contextlib.contextmanager
def outside_batched_backward() -> Iterator[None]:
    """`is_grads_batched` has a vmap of its own, which refuses random ops."""
    with _c._ExcludeDispatchKeyGuard(_keys("VmapMode")), outside_transforms():
        yield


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
