"""Everything that the bridge changes in torch, beyond adding a backend."""

import sys
import timeit
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch.multiprocessing import reductions
from torch.utils.data import get_worker_info

from ... import _torch_private as private
from ..._torch_private import patching, privateuse
from ...compiler import pipeline
from ..aten import transformer
from ..device import generators, module, streams, tensors
from ..driver import worker

Function = Callable[..., Any]


def apply(aten: torch.library.Library) -> None:
    _route_storage_allocation()
    _refuse_sharing()
    with private.overriding_kernels():
        aten.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")  # Uploads need no pinning.
    # torch's formatter would compute in float64 on the device.
    privateuse.before_printing(lambda tensor: tensor.cpu() if _is_ours(tensor) else tensor)
    privateuse.answer_for_accelerator(
        synchronizeDevice=module.synchronize,
        isAllocatorInitialized=lambda: True,
        emptyCache=module.empty_cache,
        emptyHostCache=lambda: None,
        getDeviceStats=module.statistics,
        resetPeakStats=module.reset_peak_memory_stats,
        resetAccumulatedStats=lambda index: None,
        getMemoryInfo=module.mem_get_info,
        getStream=streams.current_stream,
        getDeviceIndex=module.current_device,
    )
    _make_the_benchmark_timer_wait()
    privateuse.around_inductor(_by_our_compiler)
    patching.replace("torch:Generator", lambda original: generators.Generator)
    patching.replace("torch:Event", lambda original: streams.Event)
    patching.replace("torch:Stream", lambda original: streams.Stream)
    patching.replace("torch:nn.TransformerEncoder.forward", transformer.padded_where_nested)


def _is_ours(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.UntypedStorage) and value.device.type == "wgpu"


def _make_the_benchmark_timer_wait() -> None:
    """torch 2.11 decides on import whether there is an accelerator to wait for."""

    def timer() -> float:
        module.synchronize()
        return timeit.default_timer()

    if benchmark := sys.modules.get("torch.utils.benchmark"):
        start = benchmark.Timer.__init__
        start.__defaults__ = tuple(timer if value is timeit.default_timer else value for value in start.__defaults__)


def _route_storage_allocation() -> None:
    """`deepcopy`, `torch.load` and others ask for storage from a C++ allocator, which a Python backend lacks."""

    def allocating(new: Function) -> Any:
        def allocate(cls: type, *args: Any, **kwargs: Any) -> Any:
            if (device := torch.device(kwargs.get("device") or "cpu")).type != "wgpu":
                return new(cls, *args, **kwargs)
            if args and not isinstance(args[0], int):
                return tensors.storage_like(new(cls, *args), device)
            return tensors.empty(device, args or (0,), torch.uint8).untyped_storage()

        return staticmethod(allocate)

    def restore(storage: Any, location: str) -> Any:
        return tensors.storage_like(storage, torch.device(location)) if location.startswith("wgpu") else None

    def swapping(swap: Function) -> Function:
        def byteswap(storage: Any, dtype: torch.dtype) -> None:
            swap(values := storage.cpu() if _is_ours(storage) else storage, dtype)
            if values is not storage:
                storage.copy_(values)

        return byteswap

    patching.replace("torch:UntypedStorage.__new__", allocating)
    patching.replace("torch:UntypedStorage.byteswap", swapping)  # torch's would read through the address.
    patching.replace(
        "torch:UntypedStorage.new",
        lambda new: lambda self: torch.UntypedStorage(device=self.device) if _is_ours(self) else new(self),
    )
    torch.serialization.register_package(9, lambda storage: None, restore)


def _cannot_share() -> NoReturn:
    raise RuntimeError(
        "a wgpu tensor cannot be shared with another process, such as a DataLoader worker: "
        "keep the dataset on the CPU, and move each batch in the main process"
    )


def _refuse_sharing() -> None:
    """torch would copy a storage to shared memory from its address, which is only a label."""

    def reducer(original: Function) -> Function:
        def reduce(value: Any) -> Any:
            if not _is_ours(value):
                return original(value)
            # A worker's queue would print an error and drop the batch, so the receiver raises it.
            return (_cannot_share, ()) if worker.is_forked() or get_worker_info() else _cannot_share()

        return reduce

    for class_ in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(class_, reducer(reductions.reduce_tensor))
    ForkingPickler.register(torch.UntypedStorage, reducer(reductions.reduce_storage))
    patching.replace(
        "torch:UntypedStorage.share_memory_",
        lambda share: lambda self: _cannot_share() if _is_ours(self) else share(self),
    )


def _by_our_compiler(inductor: Function) -> Function:
    def compile_graph(self: Any, graph: torch.fx.GraphModule, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if any(map(_is_ours, (*inputs, *(node.meta.get("example_value") for node in graph.graph.nodes)))):
            return pipeline.dynamo_backend(graph, inputs)
        return inductor(self, graph, inputs, *args, **kwargs)

    return compile_graph
