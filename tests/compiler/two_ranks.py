"""DDP, with one rank compiled and the other not. test_routing.py runs this."""

import copy
import math
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torch_hwsel as hw
from torch_hwsel.compiler import timing

from .scripts import STEPS, Net, Script, assert_same, report


def run(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    timing.CLOSE = math.inf
    torch.manual_seed(0)
    model, seen = Net(), []
    for is_compiled in (False, rank == 0):
        torch.manual_seed(rank)
        wrapped = hw.compile(DistributedDataParallel(copy.deepcopy(model)), enabled=is_compiled)
        script = Script(wrapped, torch.device("cpu"))
        seen.append(script.steps(STEPS))
        with wrapped.no_sync():
            wrapped(script.batch()).sum().backward()
        seen[-1].append(script.step())
    assert_same(*seen)
    assert rank or report(wrapped.module).kinds[0].route == "compiled"
    print("agrees", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), 2, start_method="fork")
