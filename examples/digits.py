"""Train a small conv net on scikit-learn's bundled digits, on the best device.

python examples/digits.py [--epochs N] [--profile]
"""

import argparse
import sys

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import torch_hwsel as hw

TARGET = 0.97


def network() -> torch.nn.Sequential:
    return torch.nn.Sequential(
        hw.nn.Conv2d(1, 16, 3, padding=1, activation="relu"),
        hw.nn.Conv2d(16, 32, 3, padding=1, activation="relu"),
        torch.nn.MaxPool2d(2),
        torch.nn.Flatten(),
        hw.nn.Linear(32 * 4 * 4, 64, activation="gelu"),
        hw.nn.Linear(64, 10),
    )


def show_kernels(model: torch.nn.Module, images: torch.Tensor) -> None:
    """Profile one step, and name the kernels of ours that ran on the GPU."""
    with torch.profiler.profile(acc_events=True) as forward:
        loss = model(images).sum()
    with torch.profiler.profile(acc_events=True) as backward:
        loss.backward()
    for name, profile in (("forward", forward), ("backward", backward)):
        kernels = sorted(event.key for event in profile.key_averages() if event.key.startswith("hwsel_"))
        print(f"{name} kernels: {', '.join(kernels) or 'none of ours'}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--profile", action="store_true", help="list the Triton kernels that a step runs")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = hw.best_device()
    digits = load_digits()
    pixels = (digits.images[:, None] / 16).astype("float32")
    parts = train_test_split(pixels, digits.target, test_size=0.2, random_state=0, stratify=digits.target)
    train_x, test_x, train_y, test_y = (torch.tensor(part, device=device) for part in parts)

    model = network().to(device)
    print(f"device: {device} ({hw.device_info(device).name})")
    print(f"kernels: {hw.kernel_for('conv2d', train_x, model[0].weight, padding=1)}")
    batch_size = 64
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, options.epochs * -(-len(train_x) // batch_size))
    for epoch in range(1, options.epochs + 1):
        for batch in torch.randperm(len(train_x)).to(device).split(batch_size):
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(model(train_x[batch]), train_y[batch], label_smoothing=0.1)
            loss.backward()
            optimizer.step()
            schedule.step()
        with torch.no_grad():
            accuracy = (model(test_x).argmax(1) == test_y).float().mean().item()
        print(f"epoch {epoch:2}/{options.epochs}  loss {loss.item():.4f}  held-out accuracy {accuracy:.1%}", flush=True)
    if options.profile:
        show_kernels(model, train_x[:batch_size])
    return 0 if accuracy >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
