"""Every use of private torch and Triton API by the kernels. tests/test_private_api.py pins them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from triton.runtime import build, cache
from triton.tools.tensor_descriptor import TensorDescriptor


def cuda_shortcuts() -> tuple[Callable[[], int] | None, Callable[[int], int], Callable[..., torch.Tensor]]:
    """Current device, its raw stream and `empty_strided`, without the public wrappers' microseconds.

    The first is None where there is only one device, and so no need to ask.
    """
    c: Any = torch._C
    current_device = c._cuda_getDevice if c._cuda_getDeviceCount() > 1 else None
    return current_device, c._cuda_getCurrentRawStream, c._dynamo.guards._empty_strided_cuda


def tritons_launch(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """A compiled kernel's entry point, and the arguments that go between its stream and its own."""
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


def build_module(source: str, name: str) -> Any:
    """A C extension, built by Triton's compiler and kept in its cache."""
    return build.compile_module_from_src(source, name)


def hash_triton() -> None:
    """The first compile needs a hash of Triton's own files."""
    cache.triton_key()


def make_cache(kernel: Any, index: int) -> None:
    """Threads that each found no cache of the kernel's for this device would each make their own."""
    kernel.device_caches[index]


class TensorMap(NamedTuple):
    type: int  # a CUtensorMapDataType
    itemsize: int
    swizzle: int
    block: list[int]


class Cubin(NamedTuple):
    name: str
    code: bytes
    threads: int
    shared: int
    types: list[Any]  # Triton's name for each argument's
    maps: list[TensorMap]


def plain_cubin(compiled: Any) -> Cubin | None:
    """None unless it is an NVIDIA kernel that asks for nothing but its arguments."""
    facts = compiled.metadata._asdict()
    extras = "global_scratch_size profile_scratch_size launch_cooperative_grid launch_pdl instrumentation_mode"
    if facts["target"].backend != "cuda" or facts["num_ctas"] != 1 or any(map(facts.get, extras.split())):
        return None
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    types = list(compiled.src.signature.values())
    maps = [
        TensorMap(TMA_DTYPE_DEVICE_TO_HOST[m["elem_type"]], m["elem_size"], m["swizzle"], m["block_size"])
        for m in facts.get("tensordesc_meta") or ()
    ]
    if str(types).count("tensordesc") != len(maps):  # a chip without TMA
        return None
    return Cubin(compiled.name, compiled.asm["cubin"], 32 * facts["num_warps"], facts["shared"], types, maps)


def rebase(fields: dict[str, Any], base: torch.Tensor) -> TensorDescriptor:
    """A descriptor from fields that were validated once already."""
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__.update(fields, base=base)
    return descriptor
