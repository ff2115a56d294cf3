"""An op that is taken over needs at most a tenth more memory than torch's, and fits where that fits."""

import gc

import pytest
import torch
import torch.nn.functional as F

import torch_hwsel as hw

from .calls import CALLS, Call
from .efficient_on_cpu import OP, attend

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

MORE = {
    "short attention": Call(OP, attend, [], [(512, 12, 50, 64)] * 3),
    "narrow attention": Call(OP, attend, [], [(64, 16, 200, 32)] * 3),
    "cross attention": Call(OP, attend, [], [(16, 8, 64, 128), (16, 8, 2000, 128), (16, 8, 2000, 128)]),
    "cube": Call("mm", torch.mm, [], [(4096, 4096)] * 2),
    "long product": Call("mm", torch.mm, [], [(768, 32768), (32768, 1024)]),
    "narrow product": Call("mm", torch.mm, [], [(200_000, 128), (128, 128)]),
}
ALL = CALLS | MORE


def step(call, args, grad, part):
    with torch.set_grad_enabled(part != "forward"):
        out = call.function(*args)
    if part != "forward":
        torch.autograd.grad(out, [t for t in args if t.requires_grad], grad, create_graph=part == "create_graph")


def peak(function, *args):
    """Of everything that is allocated during the call."""
    function(*args)  # cuBLAS sets up its workspace
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    function(*args)
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("part", ["forward", "both", "create_graph"])
@pytest.mark.parametrize("name", ALL)
def test_peak(name, part, device, taken):
    gc.collect()
    # Overrides may add a twentieth to all that is allocated, so as little as possible is left from earlier tests.
    torch._C._cuda_clearCublasWorkspaces()
    others, call = torch.cuda.memory_allocated(), ALL[name]
    args = call.arguments(device)
    grad = torch.randn_like(call.function(*args))
    torchs = peak(step, call, args, grad, part) - others
    with hw.accelerate():
        ours = peak(step, call, args, grad, part) - others
    print(f"peak memory of {name}, {part}: {ours / torchs:.3f}, beside {others} bytes of other tensors")
    assert call.op in taken() and ours <= 1.1 * torchs


@pytest.mark.parametrize("name", ALL)
def test_it_fits_under_a_cap_a_tenth_above_what_torch_reserves(name, device):
    call = ALL[name]
    args = call.arguments(device)
    grad = torch.randn_like(call.function(*args))
    peak(step, call, args, grad, "both")
    torch.cuda.empty_cache()
    step(call, args, grad, "both")
    cap = 1.1 * torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    try:
        with hw.accelerate():
            for _ in range(2):
                step(call, args, grad, "both")
        assert torch.cuda.memory_reserved() <= cap
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_short_attention_needs_no_more_beyond_its_inputs(device):
    args = MORE["short attention"].arguments(device)
    grad = torch.randn_like(args[0])
    before, both_ways = torch.cuda.memory_allocated(), lambda: F.scaled_dot_product_attention(*args).backward(grad)
    torchs = peak(both_ways) - before
    with hw.accelerate():
        assert peak(both_ways) - before <= 1.1 * torchs
