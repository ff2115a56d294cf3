"""DDP, with one rank compiled and the other not. test_routing.py runs this."""

import copy
import math
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torch_hwsel as hw
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.routing import timing

from . import graphs_on_cpu
from .scripts import STEPS, Custom, Net, Script, assert_same, interpreted, report


def summed(m, x):
    dist.all_reduce(total := x.sum() * 1)
    return m.a(x).sin(), total


def run(rank, store, device, route):
    if device == "cpu":
        graphs = graphs_on_cpu.GraphPool if route == "replayed" else None
        BACKENDS["cpu"] = BACKENDS["cpu"]._replace(compile=interpreted, graph_pool=graphs)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    timing.CLOSE = math.inf
    torch.manual_seed(0)
    model, seen = Net().to(device), []
    for is_compiled in (False, rank == 0):
        torch.manual_seed(rank)
        wrapped = hw.compile(DistributedDataParallel(copy.deepcopy(model)), enabled=is_compiled)
        script = Script(wrapped, torch.device(device))
        seen.append(script.steps(STEPS))
        with wrapped.no_sync():
            wrapped(script.batch()).sum().backward()
        seen[-1].append(script.step())
    assert_same(*seen)
    assert rank or report(wrapped.module).kinds[0].route == route
    communicating = hw.compile(Custom(summed).to(device), enabled=rank == 0)
    sums = [float(communicating(torch.full((8,), float(rank), device=device))[1]) for _ in range(STEPS)]
    assert sums == [8.0] * STEPS
    print("agrees", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, sys.argv[1:], 2, start_method="fork")
