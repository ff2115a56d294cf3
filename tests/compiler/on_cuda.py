"""Scripts on CUDA that change the whole process: `python -m tests.compiler.on_cuda NAME`. See test_on_cuda.py."""

import copy
import math
import sys

import torch
from torch import nn

import torch_hwsel as hw
from torch_hwsel.compiler.routing import timing

from .scripts import busiest, report

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def net(width=64):
    layers = nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width)
    return nn.Sequential(*layers, *[nn.Linear(width, width) for _ in range(6)]).cuda()


def same(run, build=net, tolerance=2e-3, route="replayed"):
    torch.manual_seed(0)
    model, results = build(), []
    for each in (copy.deepcopy(model), hw.compile(model)):
        torch.manual_seed(1)
        results.append(run(each))
    torch.testing.assert_close(*results[::-1], rtol=tolerance, atol=tolerance)
    assert not route or (busiest(model).route == route and "disagrees" not in str(report(model))), str(report(model))


def train(model, rows=(32,) * 16, width=64, between=lambda model: None):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    for count in rows:
        optimizer.zero_grad()
        loss = (model(torch.randn(count, width, device="cuda")) - 1).square().mean()
        between(model)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def start_a_group():
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)


@script
def deterministic_mode():
    torch.use_deterministic_algorithms(True)
    same(train)


@script
def expandable_segments_and_a_short_batch():
    rows = ((7000,) * 14 + (900,)) * 3
    same(lambda model: train(model, rows, 2048), lambda: nn.Sequential(*[net(2048) for _ in range(4)]))


@script
def a_graph_of_its_own():
    """It keeps its cuBLAS workspace, however many of our pools come and go."""
    a, b = (torch.randn(shape, device="cuda", dtype=torch.half) for shape in ((64, 16384), (16384, 64)))
    expected, stream = a @ b, torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        a @ b
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        found = a @ b
    for _ in range(2):
        train(model := hw.compile(net()))
        assert busiest(model).route == "replayed"
        hw.compile(model, enabled=False)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    with torch.cuda.stream(stream):
        held = [torch.ones(8 << 20, device="cuda") for _ in range(6)]
    torch.cuda.synchronize()
    graph.replay()
    torch.testing.assert_close(found, expected)
    assert all(bool((each == 1).all()) for each in held), "the graph wrote into other tensors"


@script
def workspaces_are_dropped():
    """As torch.compile's own graphs do."""

    def drop(model):
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()

    same(lambda model: train(model, (8192,) * 14, between=drop))


@script
def dropout_on_two_streams():
    models = [hw.compile(nn.Sequential(nn.Dropout(0.5), nn.ReLU())) for _ in range(2)]
    streams, x = [torch.cuda.Stream() for _ in range(2)], torch.ones(4096, device="cuda")
    for _ in range(30):
        torch.cuda.synchronize()
        outputs = []
        for model, stream in zip(models, streams, strict=True):
            with torch.cuda.stream(stream), torch.no_grad():
                torch.cuda._sleep(2_000_000)
                outputs.append(model(x))
        torch.cuda.synchronize()
        assert not torch.equal(*outputs), "two calls drew one mask"
    assert [busiest(model).route for model in models] == ["replayed"] * 2


@script
def a_bias_is_clamped_before_the_backward():
    @torch.no_grad()
    def clamp(model):
        model[0].bias.clamp_(-0.05, 0.05)
        model[2].bias.mul_(0.9)

    same(lambda model: train(model, between=clamp))


@script
def float16_with_a_scaler():
    def run(model):
        optimizer, scaler, losses = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cuda", 2.0**24), []
        for _ in range(24):
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = (model(torch.randn(32, 64, device="cuda")).float() - 1).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.detach())
        return torch.stack(losses)

    same(run, tolerance=2e-2)


@script
def ddp_on_nccl():
    start_a_group()
    same(lambda model: train(nn.parallel.DistributedDataParallel(model)))


@script
def fsdp2_on_nccl():
    """It runs eagerly."""
    from torch.distributed.fsdp import fully_shard

    def run(model):
        for part in (*model, model):
            fully_shard(part)
        return train(model)

    start_a_group()
    same(run, lambda: nn.Sequential(net(), net(), net()), route=None)


if __name__ == "__main__":
    timing.CLOSE = math.inf
    SCRIPTS[sys.argv[1]]()
