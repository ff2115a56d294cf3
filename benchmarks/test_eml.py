"""EML forests, beside the level-by-level form that plain torch allows."""

import pytest
import torch

import torch_hwsel as hw
from torch_hwsel.eml import Forest

from . import timing

FEATURES = 4


def level_by_level(constants, is_constant, index, x):
    """Full trees only. `index` gives each leaf's constant or variable."""
    values = torch.where(is_constant[..., None], constants[index * is_constant][..., None], x.T[index * ~is_constant])
    while values.shape[1] > 1:
        values = values[:, 0::2].clamp(-50, 50).exp() - values[:, 1::2].clamp(min=1e-12).log()
    return values[:, 0]


def leaves_of(forest):
    leaves = forest.program[forest.program != -1].view(len(forest), -1).long()
    is_constant = leaves == -2
    return is_constant, torch.where(is_constant, is_constant.flatten().cumsum(0).view_as(leaves) - 1, leaves)


def data(rows, device):
    return torch.rand(rows, FEATURES, device=device) + 0.5, torch.randn(rows, device=device)


def operators(forest):
    return (forest.program == -1).sum().item()


def tree_loss(values, y):
    return (values - y).square().mean(1)


@pytest.mark.parametrize("job", ["forward", "loss and gradient"])
def test_full_trees(job, device, race, kernel):
    trees, rows = (256, 2048) if device.type == "cpu" else (2048, 16384)
    forest, (x, y) = Forest.random(trees, FEATURES, 4, full=True).to(device), data(rows, device)
    assert hw.kernel_for("eml_forest", forest.program, forest.offsets, forest.constants, x) == kernel
    leaves, constants = leaves_of(forest), forest.constants

    def theirs(constants):
        values = level_by_level(constants, *leaves, x.to(constants.dtype))
        return values if job == "forward" else tree_loss(values, y)

    def finished(function, constants):
        with torch.set_grad_enabled(job != "forward"):
            result = function(constants)
        return result if job == "forward" else torch.autograd.grad(result.sum(), constants)[0]

    def ours():
        return finished(lambda _: forest(x) if job == "forward" else forest.mse(x, y), constants)

    first_call = timing.Batch(lambda: (ours(), timing.synchronize(device)), 1).seconds()
    # Nested exponentials overflow float32 in some trees and amplify rounding in others, so the check
    # is value by value: ours must be close to float64 about as often as eager float32 is.
    exact = finished(theirs, constants.detach().double().requires_grad_())
    close = [
        torch.isclose(r.double(), exact, 1e-3, 1e-4).double().mean() for r in (ours(), finished(theirs, constants))
    ]
    assert close[0] >= close[1] - 0.005 and close[0] > 0.7
    del exact
    peers = {"eager": lambda: finished(theirs, constants)}
    if device.type == "cuda":
        compiled = torch.compile(theirs, dynamic=False)
        peers["torch.compile"] = lambda: finished(compiled, constants)
    # One exp or log for each operator below a root; the gradient adds a second pass and the logs' reciprocals.
    special = (operators(forest) - trees) * rows * (1 if job == "forward" else 2.5)
    race(
        "EML, full trees of depth 4",
        f"{job}, {trees}x{rows}",
        ours,
        peers,
        work={"special": special},
        replay=False,
        first_call=first_call,
    )


def test_ragged_trees_and_scale(cuda, benchmark):
    def seconds(function):
        return min(timing.batch(function, [()], cuda, 0.02, graph=False).seconds() for _ in range(2))

    def step(forest, x, y):
        return lambda: torch.autograd.grad(forest.mse(x, y).sum(), forest.constants)

    x, y = data(16384, cuda)
    rates = []
    for forest in (Forest.random(2048, FEATURES, 4, full=True).to(cuda), Forest.random(4096, FEATURES, 8).to(cuda)):
        forward = torch.no_grad()(lambda forest=forest: forest(x))
        rates.append([operators(forest) * len(x) / seconds(f) for f in (forward, step(forest, x, y))])
    (forward, backward), ragged = rates

    forest, times = Forest.random(100_000, FEATURES, 4, full=True).to(cuda), []
    for rows in (100_000, 1_000_000):
        run = step(forest, *data(rows, cuda))
        if not times:
            before = torch.cuda.memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            run()
            torch.cuda.synchronize()
            extra = torch.cuda.max_memory_allocated() - before
        times.append(timing.Batch(lambda run=run: (run(), torch.cuda.synchronize()), 1).seconds())
    benchmark.pedantic(step(forest, x, y), rounds=1)
    benchmark.extra_info.update(
        device=f"{torch.cuda.get_device_name(cuda)} (cuda)",
        note=f"Full EML trees run at {forward / 1e9:.0f} G operators/s forward. Ragged ones (4096, to depth 8) keep "
        f"{ragged[0] / forward:.2f} of that rate, and {ragged[1] / backward:.2f} for loss and gradient. "
        f"Loss and gradient for 100,000 full trees of depth 4 over 100,000 rows take {times[0]:.2f} s and "
        f"{extra / 2**20:.0f} MiB beyond "
        f"their inputs. Ten times the rows takes {times[1] / times[0]:.1f} times as long.",
    )
