"""Keep a layer's activation from being lost or moved by code that takes the layer for a linear map.

Our layers subclass torch's, so such code accepts them. Where it can be steered to a path that calls the layer, it is.
Otherwise it is refused, before it has changed anything.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from ._torch_private import patching
from .errors import HwselError

# Every layer of ours, with the modules that hold it and its name in each. A user's module need not be hashable.
_parents = WeakIdKeyDictionary()


def watch(layer: torch.nn.Module, activation: str) -> None:
    """Call it before `layer` gets `activation`."""
    _install()
    for parent, name in list(_parents.setdefault(layer, WeakIdKeyDictionary()).items()):
        if getattr(parent, name, None) is layer:
            _check_place(parent, name, layer, activation)


def _refusal(layer: torch.nn.Module, activation: object, harm: str) -> HwselError:
    return HwselError(
        f"this hw.nn.{type(layer).__name__} ends in {activation}, and {harm}. "
        'Give it activation="none", and put the activation in a module of its own.'
    )


def _check_place(parent: torch.nn.Module, name: str, layer: torch.nn.Module, activation: object) -> None:
    if activation == "none":
        return
    if name == "base_layer":  # That is PEFT's name for the layer that it adapts.
        raise _refusal(layer, activation, "an adapter's update would land after that, or before it once merged")
    if isinstance(parent, torch.nn.MultiheadAttention) and name == "out_proj":
        raise _refusal(layer, activation, "MultiheadAttention uses its out_proj's weights without calling it")
    if isinstance(parent, torch.nn.TransformerEncoderLayer):
        # Its fused inference path reads the weights without calling the layers. This is how torch turns that off.
        parent.activation_relu_or_gelu = 0


def _on_adoption(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    # A trace comes here when it slices a ModuleList, and would break at a dict of weak keys.
    if not torch.compiler.is_dynamo_compiling() and child is not None and child in _parents:
        _check_place(parent, name, child, child.activation)
        _parents[child][parent] = name


def _refusing_activated_weights(fold: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fold)
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = {id(value) for value in (*args, *kwargs.values())}
        for layer in list(_parents):
            if layer.activation != "none" and given & set(map(id, layer.parameters())):
                raise _refusal(layer, layer.activation, "folding a batch norm into it would move the norm before that")
        return fold(*args, **kwargs)

    return checked


@functools.cache
def _install() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_adoption)
    # Folding only copies a layer and assigns to it, as harmless code does too, so no hook of a module can tell.
    for name in ("fuse_conv_bn_weights", "fuse_linear_bn_weights"):
        for module in ("torch.nn.utils.fusion", "torch.nn.utils"):
            patching.replace(f"{module}:{name}", _refusing_activated_weights)
