"""Attention under accelerate(), behind torch's memory-efficient op. On the CPU a stand-in plays torch's part."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_hwsel as hw
from torch_hwsel.overrides import fused_attention

from ..ops.references import assert_near
from .efficient_on_cpu import OP, attend

pytest.importorskip("triton")


@pytest.fixture
def device(overridden, lift_limits):
    lift_limits()
    return overridden


def leaves(device, keys=48, queries=40):
    return [torch.randn(1, 2, length, 16, device=device, requires_grad=True) for length in (queries, keys, keys)]


def fused(*tensors, bias=None, dropout=0.0, causal=False):
    return getattr(torch.ops.aten, OP)(*tensors, bias, True, dropout, causal)


def with_gradients(out, inputs):
    return out, *torch.autograd.grad(out, inputs, out.detach().nan_to_num(0).cos())


@pytest.mark.parametrize("kind", ["causal", "bias"])
def test_results_and_their_layouts_are_torchs(kind, device, launches):
    tensors = leaves(device, keys=44)
    bias = torch.randn(1, 2, 40, 48, device=device)[..., :44].requires_grad_() if kind == "bias" else None
    inputs, grad = tensors if bias is None else [*tensors, bias], torch.randn(1, 2, 40, 16, device=device)

    def results():
        out, *others = fused(*tensors, bias=bias, causal=kind == "causal")
        return out, *others, *torch.autograd.grad(out, inputs, grad)

    torchs = results()
    with hw.accelerate(only="attention"):
        out, sums, _, _, *grads = ours = results()
    assert {"hwsel_attention", "hwsel_attention_key_gradients"} <= set(launches)
    for actual, expected in zip(ours, torchs, strict=True):
        assert all(getattr(actual, fact) == getattr(expected, fact) for fact in ("shape", "dtype", "device"))
        assert actual.stride()[1:] == expected.stride()[1:]
    q, k, v = (t.double() for t in tensors)
    scores = q @ k.mT / 4 + (q.new_ones(40, 44).tril().log() if bias is None else bias)
    exact = scores.softmax(-1) @ v
    expected = exact, scores.logsumexp(-1), *torch.autograd.grad(exact, inputs, grad.double())
    for actual, wanted in zip((out, sums[..., :40], *grads), expected, strict=True):
        assert_near(actual, wanted.double(), slack=20, floor=0.1)
    assert sums[..., 40:].isposinf().all()


@pytest.mark.parametrize("keys", [64, 67])
@pytest.mark.parametrize(("forward_on", "backward_on"), [(True, True), (True, False), (False, True)])
def test_either_half_pairs_with_torchs_and_drops_its_scores(forward_on, backward_on, keys, device, launches):
    tensors, results = leaves(device, keys), []
    for switches in ((forward_on, backward_on), (False, False)):
        torch.manual_seed(1)
        torch.rand(5, device=device)
        with hw.accelerate(switches[0]):
            out = fused(*tensors, dropout=0.3)[0]
        with hw.accelerate(switches[1]):
            results.append([*with_gradients(out, tensors), torch.rand(5, device=device)])
    assert ("hwsel_attention" in launches, "hwsel_attention_key_gradients" in launches) == (forward_on, backward_on)
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("which", [1, 2], ids=["keys", "values"])
@pytest.mark.slow
def test_nan_in_the_unwritten_part_of_a_cache_stays_hidden(which, device, taken):
    tensors = leaves(device, keys=160, queries=128)
    tensors[which].detach()[:, :, 128:] = math.nan
    torchs = with_gradients(attend(*tensors, causal=True), tensors)
    with hw.accelerate():
        ours = with_gradients(attend(*tensors, causal=True), tensors)
    assert OP in taken() and ours[0].isfinite().all()
    torch.testing.assert_close(ours, torchs, atol=1e-5, rtol=1e-5)


def test_a_backward_with_no_gradient_for_the_result_is_torchs(device):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    tensors = leaves(device)
    for backward_on in (True, False):
        with hw.accelerate():
            out = Stop.apply(fused(*tensors)[0])
        with hw.accelerate(backward_on):
            assert torch.autograd.grad(out.sum(), tensors, allow_unused=True) == (None, None, None)


def test_dropout_is_left_to_a_torch_that_draws_other_numbers(device, taken, monkeypatch):
    monkeypatch.setattr(fused_attention, "_draws_as_torch", lambda like: False)
    tensors = leaves(device)
    with hw.accelerate():
        with_gradients(fused(*tensors, dropout=0.3)[0], tensors)
    assert not taken() and hw.acceleration().ops[f"{OP}_backward"].reasons == {fused_attention._OTHER_NUMBERS: 1}


@pytest.mark.gpu
def test_the_check_of_torchs_dropout_can_fail(device, monkeypatch):
    from hwsel_kernels.attention import dropout

    check, state = fused_attention._draws_as_torch.__wrapped__, torch.cuda.get_rng_state()
    assert check(device) and torch.equal(state, torch.cuda.get_rng_state())
    monkeypatch.setattr(dropout, "threshold", lambda chance: 2**30)
    assert not check(device)


@pytest.mark.gpu
def test_a_checkpoint_is_recomputed_alike_after_a_choice_of_backend_has_ended(device, taken):
    q, k, v = leaves(device)
    with hw.accelerate():
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            out = checkpoint(F.scaled_dot_product_attention, q, k, v, None, 0.1, use_reentrant=True)
        out.backward(grad := torch.randn_like(out))
    assert taken()["scaled_dot_product_attention"] == 2
    assert (out * grad).sum().item() == pytest.approx((v * v.grad).sum().item(), abs=1e-4)  # it is linear in v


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
