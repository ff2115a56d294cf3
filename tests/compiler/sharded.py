"""Fine-tuning under DDP and FSDP2, on ranks whose batches differ in length. test_ranks.py runs this."""

import math
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import torch_hwsel as hw
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.routing import timing
from torch_hwsel.compiler.skipping import attempt

from . import graphs_on_cpu
from .padded import STEPS, Batches, Script, llama, skipped
from .scripts import assert_same, interpreted, report


def sharded(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


WRAPPERS = {
    "ddp": lambda model, device: DistributedDataParallel(model, find_unused_parameters=True),  # as `Trainer` sets it
    "fsdp": sharded,
}


def run(rank, ranks, store, device, kind):
    device = torch.device(device)
    if device.type == "cpu":
        BACKENDS["cpu"] = BACKENDS["cpu"]._replace(compile=interpreted, graph_pool=graphs_on_cpu.GraphPool)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl", f"file://{store}", rank=rank, world_size=ranks)
    timing.CLOSE, attempt.FEWEST_SAVED, seen = math.inf, 0, []
    for is_compiled in (False, True):
        model = hw.compile(llama(use_cache=False, num_hidden_layers=3).to(device), enabled=is_compiled)
        # The second rank has other buckets, and compiles and captures at other steps.
        batches = Batches(device, rows=4 + 12 * rank, seed=rank, length=24 if rank else None)
        script = Script(WRAPPERS[kind](model, device), batches)
        losses = [script.step() for _ in range(STEPS + 4)]
        late = script.model(**batches()).logits + 0
        seen.append([losses, late, [getattr(p, "full_tensor", p.clone)() for p in model.parameters()]])
    assert_same(seen[1], seen[0], 1e-3)
    found = report(model)
    assert found.compiled_share > (0.95 if kind == "ddp" else 0.5), str(found)  # FSDP's own ops count as eager.
    assert kind == "fsdp" or (skipped(model) == "logits padding" and found.replayed_share > 0.95), str(found)
    print("agrees", found, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    count = int(sys.argv[1])
    torch.multiprocessing.start_processes(
        run, (count, *sys.argv[2:]), count, start_method="fork" if count > 1 else "spawn"
    )
