"""Every use of private torch API by the ops and the router. tests/test_private_api.py pins them."""

import contextlib
import ctypes
import functools
import operator
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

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
