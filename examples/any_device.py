"""Train in mixed precision, timed, with no branch on the device.

python examples/any_device.py
HWSEL_DEVICE=wgpu:0 python examples/any_device.py
"""

import torch

import torch_hwsel as hw

STEPS, BATCH, WIDTH, CLASSES = 100, 128, 32, 4

device = hw.best_device()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(WIDTH, 64), torch.nn.GELU(), torch.nn.Linear(64, CLASSES)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scaler = hw.grad_scaler(device)
generator = hw.generator(device, seed=0)
teacher = torch.randn(WIDTH, CLASSES, device=device, generator=generator)

losses = []
hw.peak_memory(device, reset=True)
with hw.timer(device) as timing:
    for _ in range(STEPS):
        x = torch.randn(BATCH, WIDTH, device=device, generator=generator)
        labels = (x @ teacher).argmax(1)
        with hw.autocast(device):
            logits = model(x)
            loss = torch.nn.functional.cross_entropy(logits, labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.detach())

print(f"device: {device}, products in {logits.dtype}")
print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {timing.seconds:.2f} s")
print("peak bytes:", hw.peak_memory(device))
hw.empty_cache(device)
