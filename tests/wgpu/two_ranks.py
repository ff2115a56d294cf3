"""One rank of test_wgpu.py's job. It saves the weights that it ends with."""

import sys

import pytest
import torch
import torch.distributed as dist

import torch_hwsel as hw

device = hw.init_distributed(prefer=sys.argv[1], fallback=False)
rank, data = dist.get_rank(), torch.Generator().manual_seed(dist.get_rank())
weights = []
for options in ({}, {"gradient_as_bucket_view": True}):
    torch.manual_seed(rank)  # DDP must give rank 1 the weights of rank 0.
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    model = torch.nn.parallel.DistributedDataParallel(net.to(device), **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(6, 4, generator=data).to(device)).square().mean().backward()
        optimizer.step()
    weights += torch.cat([weight.detach().flatten() for weight in model.parameters()]).tolist()

x = torch.full((2,), rank + 1.0, device=device)
(summed,) = dist.all_reduce(x.clone(), async_op=True).get_future().wait()
dist.all_gather(gathered := [torch.empty_like(x) for _ in range(2)], x)
dist.all_gather_into_tensor(joined := x.new_empty(4), x)
dist.broadcast(x, 0)
if device.type == "wgpu":
    with pytest.raises(NotImplementedError, match="no send or recv"):
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
dist.barrier()
assert summed.device == x.device and summed.tolist() == [3, 3] and x.tolist() == [1, 1]
assert torch.cat(gathered).tolist() == joined.tolist() == [1, 1, 2, 2]
torch.save(weights, f"{sys.argv[2]}/{device.type}{rank}.pt")
