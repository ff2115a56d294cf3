"""torch.distributed on wgpu. Each collective copies its tensors to the CPU, where Gloo runs it, and back."""

import functools
from typing import Any

import torch

from ... import _torch_private as private
from ..._torch_private import privateuse

# Each writes to its first argument alone.
_COLLECTIVES = """allreduce_ allreduce_coalesced_ broadcast_ reduce_ gather_ scatter_ allgather_ _allgather_base_
    allgather_coalesced_ allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_
    reduce_scatter_tensor_coalesced_ alltoall_ alltoall_base_ barrier"""
_POINT_TO_POINT = "send recv_ recv_any_source_"


@private.hidden_from_dynamo
def _through_the_cpu(op: Any, *args: Any, **kwargs: Any) -> Any:
    """It has finished when it returns."""
    on_cpu = private.map_tensors(lambda tensor: tensor.detach().cpu(), args)
    *tensors, work = results if isinstance(results := op(*on_cpu, **kwargs), tuple) else (results,)
    privateuse.wait_for(work)
    for target, result in zip(private.leaves(args[0]), private.leaves(on_cpu[0]), strict=True):
        target.detach().copy_(result)
    done = privateuse.finished_work(private.leaves(args[0]))  # Its future must hold the device's tensors.
    return (args[0], done) if tensors else done


def _refuse(*args: Any, **kwargs: Any) -> None:
    """A receive would have to finish before it returned, and two ranks that both receive first would wait for ever."""
    raise NotImplementedError("wgpu has no send or recv: send `tensor.cpu()`, and receive into a tensor on the CPU")


def register() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    if torch.distributed.is_available():
        with private.overriding_kernels():
            for name in _COLLECTIVES.split():
                kernel = functools.partial(_through_the_cpu, getattr(torch.ops.c10d, name).default)
                library.impl(name, kernel, "PrivateUse1", allow_override=True)
            for name in _POINT_TO_POINT.split():
                library.impl(name, _refuse, "PrivateUse1", allow_override=True)
    return library
