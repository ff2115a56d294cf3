"""What the bridge changes in other libraries, which keep their own lists of devices, once each is imported."""

import functools
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt

from ..._torch_private import patching
from ...errors import HwselWarning
from ..device import module
from ..driver import launch_record


def apply() -> None:
    for name, patch in PATCHES.items():
        wrapt.register_post_import_hook(functools.partial(_if_it_fits, patch), name)


def _if_it_fits(patch: Callable[[], None], imported: ModuleType) -> None:
    """A version that lacks what is patched must still import."""
    try:
        patch()
    except patching.PatchError as error:
        message = f"{imported.__name__} may refuse the wgpu device, or choose the CPU: in this version, {error}"
        warnings.warn(message, HwselWarning, stacklevel=2)


def _wrap(target: str, wrapper: Callable[..., Any]) -> None:
    patching.replace(target, lambda original: wrapt.FunctionWrapper(original, wrapper))


def _ours(device: Any) -> torch.device | None:
    """A bare number means the accelerator, as it does to torch."""
    if type(device) is int:
        return torch.device("wgpu", device) if device >= 0 else None
    return torch.device(device) if str(device).partition(":")[0] == "wgpu" else None


class _Moving(wrapt.ObjectProxy):
    """A safetensors file, or a slice of one, that is read on the CPU and gives its tensors on a device."""

    def __init__(self, opened: Any, device: torch.device) -> None:
        super().__init__(opened)
        self._self_device = device  # wrapt keeps a name with this prefix on the proxy.

    def __enter__(self) -> "_Moving":
        self.__wrapped__.__enter__()
        return self

    def __getitem__(self, index: Any) -> Any:
        return self.__wrapped__[index].to(self._self_device)

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self.__wrapped__.get_slice(name), self._self_device)

    def get_tensor(self, name: str) -> Any:
        return self.__wrapped__.get_tensor(name).to(self._self_device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self.__wrapped__.offset_keys()}


def _safetensors() -> None:
    @wrapt.function_wrapper
    def opening(safe_open: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = dict(zip(("filename", "framework", "device"), args, strict=False)) | kwargs
        if device := _ours(given.get("device")):
            return _Moving(safe_open(**given | {"device": "cpu"}), device)
        return safe_open(*args, **kwargs)

    # The class is written in Rust, and other modules may have imported it by name already.
    original = patching.find("safetensors:safe_open")
    replacement: Any = opening(original)
    for each in [*sys.modules.values()]:
        if type(each) is ModuleType and vars(each).get("safe_open") is original:
            vars(each)["safe_open"] = replacement


def _hub_kernels() -> None:
    """`from_pretrained` looks for faster layers on the Hub, and that search refuses a device that it has none for."""

    def skipping(kernelize: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[0] if _ours(kwargs.get("device")) else kernelize(*args, **kwargs)

    if patching.find("transformers.utils.import_utils:is_kernels_available")():
        _wrap("transformers.integrations.hub_kernels:_kernels_kernelize", skipping)


def _pipelines() -> None:
    """A pipeline takes device 0 by default, and with none of the accelerators that it knows, that means the CPU."""

    def starting(start: Callable[..., None], pipeline: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        placed = getattr(args[0] if args else kwargs.get("model"), "hf_device_map", None)
        asked = kwargs.get("device")
        if not placed and (device := _ours(module.current_device() if asked is None else asked)):
            kwargs = kwargs | {"device": device}
        start(*args, **kwargs)
        if placed and (device := _ours(next(iter(placed.values())))):
            pipeline.device = device

    _wrap("transformers.pipelines.base:Pipeline.__init__", starting)


def _training_arguments() -> None:
    """`Trainer` is to use the device that Accelerate has picked, and bfloat16 works on every adapter."""

    def choosing(choose: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (arguments,) = args
        device = choose(arguments)
        if not (picked := _ours(getattr(arguments.distributed_state, "device", None))):
            return device
        arguments._n_gpu = 1
        return torch.device("wgpu", module.current_device() if picked.index is None else picked.index)

    patching.replace("transformers.training_args:is_torch_bf16_gpu_available", lambda original: lambda: True)
    _wrap("transformers.training_args:TrainingArguments._setup_devices.func", choosing)


def _captures() -> None:
    """transformers reads no mask on the host while a CUDA graph is captured. Recorded launches need the same."""
    patching.replace(
        "transformers.utils.import_utils:is_cuda_stream_capturing",
        lambda original: lambda: bool(launch_record.thread.record) or original(),
    )


PATCHES = {
    "safetensors": _safetensors,
    "transformers.integrations.hub_kernels": _hub_kernels,
    "transformers.pipelines.base": _pipelines,
    "transformers.training_args": _training_arguments,
    "transformers.utils.import_utils": _captures,
}
