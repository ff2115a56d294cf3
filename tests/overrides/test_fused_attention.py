"""Attention under accelerate(), through the op that compiled code calls."""

import pytest
import torch
import torch.nn.functional as F

import torch_hwsel as hw
from torch_hwsel.overrides import attention, fused_attention, switch

from ..ops.twins import assert_near

pytest.importorskip("triton")

OP = "_scaled_dot_product_efficient_attention"


def absent(*args, **kwargs):
    raise NotImplementedError("torch's kernel")


@pytest.fixture(scope="session")
def cpu_kernels():
    """Once for the process, like our backward. A worker may come back to this file, and a second would cover ours."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(OP, absent, "CPU")
    library.impl(f"{OP}_backward", absent, "CPU")
    return library


@pytest.fixture
def device(hopper, cpu_kernels, monkeypatch):
    monkeypatch.setattr(attention, "_SMALLEST", 1)
    monkeypatch.setattr(switch, "_backends", lambda: [hopper.type.upper()])
    yield hopper
    hw.accelerate(False)


def leaves(device, keys=48):
    return [torch.randn(1, 2, length, 16, device=device, requires_grad=True) for length in (40, keys, keys)]


def fused(*tensors, bias=None, dropout=0.0, causal=False):
    return getattr(torch.ops.aten, OP)(*tensors, bias, True, dropout, causal)


@pytest.mark.parametrize("kind", ["causal", "bias"])
def test_results_and_their_layouts_are_torchs(kind, device, launches):
    tensors = leaves(device)
    bias = torch.randn(1, 2, 40, 48, device=device, requires_grad=True) if kind == "bias" else None
    inputs, grad = [*tensors, *[bias] * (kind == "bias")], torch.randn(1, 2, 40, 16, device=device)
    with hw.accelerate(only="attention"):
        out, sums, *_ = fused(*tensors, bias=bias, causal=kind == "causal")
        grads = torch.autograd.grad(out, inputs, grad)
    assert {"hwsel_attention", "hwsel_attention_key_gradients"} <= set(launches)
    q, k, v = (t.double() for t in tensors)
    scores = q @ k.mT / 4 + (q.new_ones(40, 48).tril().log() if bias is None else bias)
    exact = scores.softmax(-1) @ v
    expected = exact, scores.logsumexp(-1), *torch.autograd.grad(exact, inputs, grad.double())
    for actual, wanted in zip((out, sums[..., :40], *grads), expected, strict=True):
        assert_near(actual, wanted.double(), slack=20, floor=0.1)
    assert sums.shape == (1, 2, 64) and sums.is_contiguous() and sums[..., 40:].isposinf().all()
    assert all(t.transpose(1, 2).is_contiguous() for t in (out, *grads[:3]))


def test_dropouts_backward_stays_ours_once_the_switch_is_off(device):
    q, k, _ = leaves(device, keys=16)
    v = torch.eye(16, device=device).repeat(1, 2, 1, 1).requires_grad_()  # so that the result is the weights
    with hw.accelerate(only="attention"):
        torch.manual_seed(1)
        out, other = (fused(q, k, v, dropout=0.5)[0] for _ in range(2))
        torch.manual_seed(1)
        assert torch.equal(out, fused(q, k, v, dropout=0.5)[0]) and not torch.equal(out, other)
    assert 0.4 < (out == 0).float().mean() < 0.6
    grad, exact = torch.randn_like(out), ((q.double() @ k.double().mT / 4).softmax(-1) * (out != 0) * 2) @ v.double()
    for actual, wanted in zip(*(torch.autograd.grad(y, (q, k, v), grad.to(y)) for y in (out, exact)), strict=True):
        assert_near(actual, wanted.double(), slack=20, floor=0.1)


def test_the_backward_of_torchs_dropout_is_left_to_torch(device):
    q, k, v = leaves(device)
    state = torch.tensor(5), torch.tensor(0)
    with hw.accelerate(only="attention"):
        assert type(fused_attention._backward(None, q, q, k, v, None, q, q, *state, 0.5, [True] * 4)) is str


@pytest.mark.gpu
@pytest.mark.parametrize("forward_on", [True, False])
def test_either_half_pairs_with_torchs(forward_on, device, launches):
    fused_attention._install_backward("CUDA")  # as any earlier forward of ours does
    tensors = leaves(device)
    with hw.accelerate(forward_on):
        out = fused(*tensors, causal=True)[0]
    with hw.accelerate(not forward_on):
        grads = torch.autograd.grad(out.square().sum(), tensors)
    assert ("hwsel_attention" in launches, "hwsel_attention_key_gradients" in launches) == (forward_on, not forward_on)
    exact = F.scaled_dot_product_attention(*(t.double() for t in tensors), is_causal=True)
    for actual, wanted in zip(grads, torch.autograd.grad(exact.square().sum(), tensors), strict=True):
        assert_near(actual, wanted.double(), slack=40, floor=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_compiled(mode, dropout, device, launches):
    torch.compiler.reset()
    compiled = torch.compile(lambda *t: F.scaled_dot_product_attention(*t, dropout_p=dropout) * 1.0, mode=mode)
    q, k, _ = leaves(device, keys=16)
    v = torch.eye(16, device=device).repeat(1, 2, 1, 1).requires_grad_()
    with hw.accelerate():
        for _ in range(4):  # a CUDA graph warms up, records and replays
            torch.compiler.cudagraph_mark_step_begin()
            out = compiled(q, k, v)
            weights = out.detach().clone()
            (grad_v,) = torch.autograd.grad(out.sum(), v)
            torch.testing.assert_close(grad_v[..., 0], weights.sum(2))
    assert {"hwsel_attention", "hwsel_attention_query_gradient"} <= set(launches)
