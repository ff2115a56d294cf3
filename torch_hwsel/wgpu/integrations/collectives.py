"""torch.distributed on wgpu. Each collective copies its tensors to the CPU, where Gloo runs it, and back."""

import functools
from typing import Any

import torch

from ... import _torch_private as private
from ..._torch_private import privateuse

# Each op, and whether it writes to its first argument. None writes to any other.
_OPS = {
    **dict.fromkeys("allreduce_ allreduce_coalesced_ broadcast_ reduce_ gather_ scatter_ recv_".split(), True),
    **dict.fromkeys("allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_".split(), True),
    **dict.fromkeys("reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_".split(), True),
    **dict.fromkeys("alltoall_ alltoall_base_ recv_any_source_".split(), True),
    **dict.fromkeys("send barrier".split(), False),
}


@private.hidden_from_dynamo
def _through_the_cpu(op: Any, writes: bool, *args: Any, **kwargs: Any) -> Any:
    """It has finished when it returns, unless it is a send."""
    on_cpu = private.map_tensors(lambda tensor: tensor.detach().cpu(), args)
    *tensors, work = results if isinstance(results := op(*on_cpu, **kwargs), tuple) else (results,)
    if not writes:
        return work
    privateuse.wait_for(work)
    for target, result in zip(private.leaves(args[0]), private.leaves(on_cpu[0]), strict=True):
        target.detach().copy_(result)
    # Only a receive's own work knows its sender. Any other has a future, which must hold the device's tensors.
    done = work if "recv" in op.name() else privateuse.finished_work(private.leaves(args[0]))
    return (args[0], done) if tensors else done


def register() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    with private.overriding_kernels():
        for name, writes in _OPS.items() if torch.distributed.is_available() else ():
            kernel = functools.partial(_through_the_cpu, getattr(torch.ops.c10d, name).default, writes)
            library.impl(name, kernel, "PrivateUse1", allow_override=True)
    return library
