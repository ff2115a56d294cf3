"""Fused attention on wgpu. test_wgpu.py runs this file in a process of its own."""

import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from ..ops.references import assert_near
from .kernels import launches, same, with_gradients


def inputs(queries, keys, width=16, value_width=None, heads=2, key_heads=None):
    """With the heads side by side, as a model's projections give them."""
    shapes = (
        (queries, heads, width),
        (keys, key_heads or heads, width),
        (keys, key_heads or heads, value_width or width),
    )
    return [torch.randn(2, *shape).transpose(1, 2) for shape in shapes]


def padding(queries, keys):
    return (torch.arange(keys) < torch.tensor([[keys], [keys // 3]]))[:, None, None]


def blind_rows(queries, keys):
    return (torch.rand(queries, keys) < 0.7) & (torch.arange(queries) % 3 > 0)[:, None]


def lowest_numbers(queries, keys):
    """transformers' form. A row that has nothing else gets equal weights."""
    return (~blind_rows(queries, keys)) * torch.finfo(torch.float32).min


def slopes(queries, keys):
    return torch.randn(2, queries, keys) * 3


CASES = {
    "ragged": ((70, 131, 20, 7), None, {"scale": 0.4}),
    "causal": ((130, 130, 64), None, {"is_causal": True}),
    "causal with more keys": ((5, 140), None, {"is_causal": True}),
    "causal with more queries": ((140, 5), None, {"is_causal": True}),
    "wide and grouped": ((65, 66, 128, 72, 6, 2), None, {"enable_gqa": True}),
    "one head of keys": ((9, 70, 16, 16, 3, 1), None, {}),
    **{mask.__name__: ((67, 200), mask, {}) for mask in (padding, blind_rows, lowest_numbers, slopes)},
    **{f"few queries, {mask.__name__}": ((3, 300, 16, 8, 2, 1), mask, {}) for mask in (padding, blind_rows, slopes)},
    "one grouped query": ((1, 9, 8, 8, 6, 2), None, {"enable_gqa": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients(case, device):
    sizes, make_mask, options = CASES[case]
    tensors, mask = inputs(*sizes), make_mask and make_mask(*sizes[:2])

    def run(q, k, v):
        given = None if mask is None else mask.to(q.device, q.dtype if mask.is_floating_point() else None)
        return attend(q, k, v, given, **options)

    ours = [t.to(device) for t in tensors]
    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(run, *(t.double() for t in tensors))
    assert_near(run(*ours), expected[0], slack=4)
    for pair in zip(with_gradients(run, *ours), expected, strict=True):
        assert_near(*pair, slack=4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_once(dtype, device):
    tensors = [t.to(dtype) for t in inputs(70, 70, key_heads=1)]
    actual = with_gradients(attend, *(t.to(device) for t in tensors))
    slope = torch.arange(actual[0].numel()).cos().view(actual[0].shape).to(dtype).double()
    out = attend(*(leaves := [t.double().requires_grad_() for t in tensors]))
    for ours, exact in zip(actual, [out, *torch.autograd.grad(out, leaves, slope)], strict=True):
        assert ours.dtype == dtype
        same(ours.cpu().double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("queries", [2, 70])
def test_large_scores_and_nan(queries, device):
    q, k, v = inputs(queries, 130)
    q, k[0, 0, 100], v[1, 1, 3, 5] = q * 300, torch.nan, torch.nan
    with sdpa_kernel(SDPBackend.MATH):
        expected = attend(q, k, v)
    same(attend(q.to(device), k.to(device), v.to(device)), expected, rtol=0, atol=2e-3)


def test_it_is_few_launches_and_stores_no_scores(device):
    tensors = [t.to(device).requires_grad_() for t in inputs(512, 512)]
    torch.wgpu.reset_peak_memory_stats()
    before = torch.wgpu.memory_allocated()
    with launches() as forward:
        out = attend(*tensors, is_causal=True)
    with launches() as backward:
        torch.autograd.grad(out, tensors, out)
    assert (len(forward), len(backward)) == (1, 3)
    assert torch.wgpu.max_memory_allocated() - before < 8 * out.nbytes  # the scores are 32 times that


def test_dropout_keeps_its_share_follows_the_seed_and_is_the_same_in_the_backward(device):
    q, k, _ = inputs(70, 100)
    tensors = q, k, torch.eye(100).expand(2, 2, 100, 100)  # the result is then the weights

    def run(seed):
        torch.manual_seed(seed)
        return with_gradients(functools.partial(attend, dropout_p=0.25), *(t.to(device) for t in tensors))

    actual = run(1)
    kept = (actual[0] != 0).cpu()
    assert torch.equal(run(1)[0], actual[0]) and not torch.equal(run(2)[0], actual[0])
    assert kept.float().mean() == pytest.approx(0.75, abs=0.01)
    for dim, shift in ((0, 1), (1, 1), (2, 1), (2, 16), (3, 1), (3, 16), (3, 64)):
        assert (kept & kept.roll(shift, dim)).float().mean() == pytest.approx(0.75**2, abs=0.02)
    expected = with_gradients(
        lambda q, k, v: ((q @ k.mT / 4).softmax(-1) * kept / 0.75) @ v, *(t.double() for t in tensors)
    )
    for pair in zip(actual, expected, strict=True):
        assert_near(*pair, slack=4)


def test_other_ways_to_the_gradient_see_the_same_dropout(device):
    x = inputs(70, 70)[0].to(device).requires_grad_()

    def gradient(wrap=lambda function, x: function(x), **options):
        torch.manual_seed(0)
        out = wrap(lambda x: attend(x, x, x, dropout_p=0.3, is_causal=True), x)
        return torch.autograd.grad(out, x, torch.ones_like(out), **options)[0]

    for other in (gradient(create_graph=True), gradient(functools.partial(checkpoint, use_reentrant=False))):
        same(other, gradient(), rtol=0, atol=2e-5)


def second_derivative(x):
    (first,) = torch.autograd.grad(attend(x.requires_grad_(), x, x, is_causal=True).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def learnt_mask(x):
    return with_gradients(lambda mask: attend(x, x, x, mask), x[0, 0, :, :5].clone())[1]


def changed_in_place(x):
    return with_gradients(lambda x: attend(x, x, x).mul_(2).view(-1), x)[1]


def batched_gradients(x):
    out = attend(x, x.requires_grad_() * 2, x.detach())
    return torch.autograd.grad(out, x, torch.stack([out, out.cos()]).detach(), is_grads_batched=True)[0]


def transformed(x):
    return torch.func.jvp(lambda x: attend(x, x, x), (x,), (x.cos(),))[1] + torch.vmap(attend)(x, x, x)


def in_inference_mode(x):
    with torch.inference_mode():
        return attend(x + 1, x, x)


@pytest.mark.parametrize(
    "use", [second_derivative, learnt_mask, changed_in_place, batched_gradients, transformed, in_inference_mode]
)
def test_all_that_torchs_composition_allows(use, device):
    x = inputs(5, 5)[0].contiguous()
    with sdpa_kernel(SDPBackend.MATH):
        expected = use(x.double())
    assert_near(use(x.to(device)), expected, slack=8)


def test_modes_and_the_math_backend_get_the_composition(device):
    x = inputs(8, 8)[0].to(device)
    with FlopCounterMode(display=False) as counter:
        attend(x, x, x)
    with sdpa_kernel(SDPBackend.MATH), launches() as composed:
        attend(x, x, x)
    assert counter.get_total_flops() == 4 * x.numel() * 8 and len(composed) > 3


def test_bad_calls_get_torchs_errors(device):
    q, k, v = (t.to(device) for t in inputs(8, 8, heads=4))
    for call in (
        lambda: attend(q, k[..., :3], v),
        lambda: attend(q, k, v[:, :, :3]),
        lambda: attend(q, k.half(), v),
        lambda: attend(q, k[:, :2], v[:, :2]),
        lambda: attend(q, k[:, :3], v[:, :3], enable_gqa=True),
        lambda: attend(q, k, v, q[..., :3]),
        lambda: attend(q, k, v, q[..., :8].long()),
        lambda: attend(q, k.cpu(), v),
        lambda: attend(q, k, v, dropout_p=1.5),
        lambda: attend(q, k, v, torch.ones(8, 8)),
    ):
        with pytest.raises(RuntimeError):
            call()


def test_the_longest_keys(device):
    """A software adapter ends a kernel's loops after 65535 turns in all. Here the last key has all the weight."""
    q, k = torch.ones(1, 1, 5, 128, device=device), torch.zeros(1, 1, 2**17, 128, device=device)
    k[:, :, -1] = 4
    with launches() as seen:
        out = attend(q, k, k[..., :72])
    assert len(seen) == 1 and (out == 4).all()
