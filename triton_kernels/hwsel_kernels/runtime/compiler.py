"""Compile a plan's kernels, side by side or ahead of need.

A launch compiles its own kernel, or waits for the thread that is doing so. What runs therefore never depends on how far
the threads have got. Triton's `AsyncCompileMode` cannot serve here, since it waits for every compile before it ends.
"""

import contextlib
import dataclasses
import functools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from .plan import Descriptor, Launch, Plan, Pointer, Scalar

_soon = ThreadPoolExecutor(thread_name_prefix="hwsel compile")
# An eighth of each compile holds Python's global lock, so lean plans that are not needed yet go one at a time.
_last = ThreadPoolExecutor(1, thread_name_prefix="hwsel compile")


def on(device: torch.device) -> Any:
    """Triton compiles for, and launches on, the current device."""
    return contextlib.nullcontext() if device.index is None else torch.get_device_module(device).device(device)


def options(launch: Launch) -> dict[str, Any]:
    # Fused multiply-add is off by default from Triton 3.10.
    return {"num_warps": launch.warps, "num_stages": launch.stages, "enable_fp_fusion": True}


def _type_of(arg: Any) -> Any:
    """What Triton compiles for about an argument."""
    if isinstance(arg, tuple):
        return tuple(map(_type_of, arg))
    if isinstance(arg, Pointer):
        return dataclasses.replace(arg, slot=0)
    if isinstance(arg, Descriptor):
        return Descriptor(_type_of(arg.base), arg.block, (*[16] * (len(arg.block) - 1), 1), arg.block)
    number = arg.example if isinstance(arg, Scalar) else arg
    if isinstance(number, float):
        return 0.5
    return None if number is None else 2**32 + 1  # Triton can assume nothing of an integer that is odd and this wide.


def _example(arg: Any) -> Any:
    if isinstance(arg, Pointer):
        return torch.empty(2**31 if arg.is_huge else 2, dtype=arg.dtype, device="meta")[0 if arg.is_aligned else 1 :]
    if isinstance(arg, Descriptor):
        return TensorDescriptor(_example(arg.base), list(arg.shape), list(arg.strides), list(arg.block))
    return arg


class _Variant:
    """One kernel, for one device and one set of argument types and constants."""

    def __init__(self, launch: Launch, device: torch.device) -> None:
        self.launch, self.device, self.compiled, self.lock = launch, device, None, threading.Lock()

    def compile(self) -> Any:
        launch = self.launch
        with self.lock, on(self.device):
            if self.compiled is None:
                args = map(_example, launch.args)
                self.compiled = launch.kernel.warmup(*args, *launch.constants, grid=(1,), **options(launch))
        return self.compiled


_variants = functools.lru_cache(maxsize=4096)(_Variant)


def _variant(launch: Launch, device: torch.device) -> _Variant:
    return _variants(launch._replace(programs=1, args=_type_of(launch.args)), device)


def compile(launch: Launch, device: torch.device) -> Any:
    return _variant(launch, device).compile()


def can_precompile(device: torch.device) -> bool:
    return device.type == "cuda" and not triton.knobs.runtime.interpret


def precompile(plan: Plan, later: bool = False) -> list[Future[Any]]:
    """Start on the kernels of a plan and of its lean plan. With `later`, no call needs them yet.

    An error may be dropped, since a launch meets it again.
    """
    if not can_precompile(plan.device):
        return []
    pools = {_variant(launch, plan.device): _soon for launch in plan.launches}
    for launch in plan.lean.launches if plan.lean else ():
        pools.setdefault(_variant(launch, plan.device), _last if later else _soon)
    try:
        return [pool.submit(variant.compile) for variant, pool in pools.items() if variant.compiled is None]
    except RuntimeError:  # The pools take no work once the main thread has ended.
        return []
