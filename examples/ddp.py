"""Data-parallel training on whatever devices the ranks find.

torchrun --nproc-per-node 2 examples/ddp.py
srun python examples/ddp.py
mpirun -n 2 python examples/ddp.py
"""

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits

import torch_hwsel as hw


def main() -> None:
    device = hw.init_distributed()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    print(f"rank {rank} is on {device}", flush=True)

    pixels, labels = load_digits(return_X_y=True)
    x = torch.tensor(pixels[rank::ranks] / 16, dtype=torch.float32, device=device)
    y = torch.tensor(labels[rank::ranks], device=device)
    layers = torch.nn.Sequential(hw.nn.Linear(64, 64, activation="relu"), hw.nn.Linear(64, 10))
    model = torch.nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for _ in range(100):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    everyones = [torch.empty_like(weights) for _ in range(ranks)]
    dist.all_gather(everyones, weights)
    if rank == 0:
        state = "identical" if all(torch.equal(other, weights) for other in everyones) else "DIFFERENT"
        print(f"loss {loss.item():.3f} on {ranks} ranks over {dist.get_backend()}; their weights are {state}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
