"""Every use of private torch and Triton API by the kernels. tests/test_private_api.py pins them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton.runtime import build, cache

from .plan import leaves


def current_stream(index: int) -> int:
    """A CUDA device's, without the microseconds that the public call takes."""
    return torch._C._cuda_getCurrentRawStream(index)


def build_module(source: str, name: str) -> Any:
    """A C extension, built by Triton's compiler and kept in its cache."""
    return build.compile_module_from_src(source, name)


def hash_triton() -> None:
    """The first compile needs a hash of Triton's own files."""
    cache.triton_key()


class Loaded(NamedTuple):
    function: int  # the driver's handle
    threads: int
    shared: int  # bytes of shared memory
    types: list[str]  # Triton's name for each argument's
    maps: list[tuple[int, int, int, list[int]]]  # each descriptor's CUtensorMapDataType, item size, swizzle and block


def load(compiled: Any, into_driver: Callable[[bytes, str, int], int]) -> Loaded | None:
    """An NVIDIA kernel. None if it asks for more than its arguments, or has descriptors on a chip without TMA."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    facts, types = compiled.metadata._asdict(), list(leaves(compiled.src.signature.values()))
    extras = "global_scratch_size profile_scratch_size launch_cooperative_grid launch_pdl instrumentation_mode"
    maps = [
        (TMA_DTYPE_DEVICE_TO_HOST[meta["elem_type"]], meta["elem_size"], meta["swizzle"], list(meta["block_size"]))
        for meta in facts.get("tensordesc_meta") or ()
    ]
    if facts["num_ctas"] != 1 or any(map(facts.get, extras.split())) or str(types).count("tensordesc") != len(maps):
        return None
    function = into_driver(compiled.asm["cubin"], compiled.name, facts["shared"])
    return Loaded(function, 32 * facts["num_warps"], facts["shared"], types, maps)
