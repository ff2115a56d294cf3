"""Start torch.distributed on the right device, under any launcher."""

from __future__ import annotations

import atexit
import datetime
import os
import re
import tempfile
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..discovery import external
from ..policy import ranks
from ..selection.router import best_device

if TYPE_CHECKING:
    import torch
    import torch.distributed as dist

_COLLECTIVES = {"cuda": "nccl", "xpu": "xccl", "tpu": "tpu_dist"}
_TPU_LAUNCH = ("TORCH_TPU_SLICEBUILDER_ADDRESSES", "TORCH_TPU_TOPOLOGY")


def init_distributed(
    *, backend: str | None = None, timeout: datetime.timedelta | None = None, **request: Any
) -> torch.device:
    """Select this rank's device, make it current, and start the process group. Returns the device.

    It reads the variables of torchrun, Slurm, the common MPI launchers and others. Without a launcher, the group has
    one rank. `backend` overrides the collective library, and `request` goes to `best_device`.

    >>> device = init_distributed()  # doctest: +SKIP
    """
    import torch
    import torch.distributed as dist

    device = best_device(**request)
    place = _with_all_ranks(os.environ, ranks.place(os.environ)) if not dist.is_initialized() else None
    if device.type == "tpu" and place and place.world_size > 1 and not all(map(os.environ.get, _TPU_LAUNCH)):
        raise ValueError(
            f"ranks on TPUs need {' and '.join(_TPU_LAUNCH)}: "
            "call torch.tpu.distributed.set_tpu_launch_env() in the process that starts them"
        )
    is_external = device.type == external.device_type()
    if device.type in ("cuda", "xpu") or (is_external and hasattr(torch.get_device_module(device), "set_device")):
        torch.get_device_module(device).set_device(device)
    atexit.unregister(_let_gloo_finish)  # Once is enough.
    atexit.register(_let_gloo_finish)
    if dist.is_initialized():
        return device
    native = dist.Backend.default_device_backend_map.get(device.type) if is_external else _COLLECTIVES.get(device.type)
    backend = backend or (native if native and dist.is_backend_available(native) else "gloo")
    binds = native in ("nccl", "xccl")
    options: dict[str, Any] = {"timeout": timeout, "device_id": device if backend == native and binds else None}
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ:
        dist.init_process_group(backend, **options)
    elif place is None or place.world_size == 1:
        dist.init_process_group(backend, store=_private_store(), rank=0, world_size=1, **options)
    else:
        rank = ranks.number(os.environ, place.launcher.rank)
        dist.init_process_group(
            backend, _rendezvous(os.environ, place), rank=rank, world_size=place.world_size, **options
        )
    return device


def _let_gloo_finish() -> None:
    """Give up the GIL, so that Gloo's threads can free the tensors of their last collective.

    They do that just after the collective returns. One that asks for the GIL once Python is shutting down aborts the
    process (pytorch/pytorch#190489). torch has no call that waits for them: they outlive `destroy_process_group` while
    anything refers to the group, as a DDP model does, and so do default arguments in torch's own modules.
    """
    time.sleep(0.2)


def _pbs_hosts(env: Mapping[str, str]) -> list[str]:
    """The machines of a PBS job, in order. Empty outside one."""
    file = Path(env.get("PBS_NODEFILE", ""))
    return list(dict.fromkeys(file.read_text("utf-8").split())) if file.is_file() else []


def _with_all_ranks(env: Mapping[str, str], place: ranks.Place | None) -> ranks.Place | None:
    """Where the launcher does not count the ranks, each of the job's machines is taken to run as many as this one."""
    if place is None or not place.is_lower_bound:
        return place
    size = ranks.number(env, place.launcher.local_size) * max(1, len(_pbs_hosts(env)))
    if size < place.world_size:
        raise ValueError("this job spans several machines, and its launcher does not count its ranks: set WORLD_SIZE")
    return place._replace(world_size=size)


def _private_store() -> dist.Store:
    import torch.distributed as dist

    if hasattr(dist, "HashStore"):
        return dist.HashStore()
    return dist.FileStore(os.path.join(tempfile.mkdtemp(), "store"), 1)  # This is Windows.


def _rendezvous(env: Mapping[str, str], place: ranks.Place) -> str:
    """Where rank 0 listens."""
    if place.launcher.local_rank != ranks.LAUNCHERS["srun"].local_rank:
        # mpirun reaches other nodes through a step of its own, which the ranks on its own node do not see.
        env = {name: value for name, value in env.items() if not name.startswith("SLURM_STEP")}
    host = env.get("MASTER_ADDR", "").strip()
    has_one_machine = (
        env.get(place.launcher.local_size) == str(place.world_size) or env.get(place.launcher.nodes) == "1"
    )
    if not host and has_one_machine:
        host = "127.0.0.1"
    # Flux, inside another scheduler's job, may put rank 0 on any of that job's machines.
    starts_at_first = place.launcher is not ranks.LAUNCHERS["Flux"]
    if not host and starts_at_first:
        host = next(iter(_pbs_hosts(env)), "")
    if not host and starts_at_first and (nodes := env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")):
        host = re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # gpu[03-06,09] starts at gpu03.
    if not host:
        raise ValueError("this job spans several machines: set MASTER_ADDR to the one that runs rank 0")
    # Jobs that share a machine need different ports, which each job's ranks must agree on.
    job = "".join(env.get(name, "") for name in place.launcher.job)
    default = 20000 + zlib.crc32(job.encode()) % 10000 if job else 29500
    port = ranks.number(env, "MASTER_PORT") if "MASTER_PORT" in env else default
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port}"
