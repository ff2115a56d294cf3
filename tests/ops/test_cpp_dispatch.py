"""Our ops in the C++ dispatch cache: its keys, its autograd node and its autocast."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torch_hwsel._dispatch import cache, cpp

from ..conftest import USES_CPP
from .references import REFERENCES, assert_near
from .test_integration import CASES, case

pytestmark = pytest.mark.skipif(not USES_CPP, reason="tests the C++ dispatch cache")

hwsel = torch.ops.hwsel
LAYERS = {
    "linear": ("linear", [(3, 5, 24), (16, 24), (16,)], {}),
    "vector": ("linear", [(24,), (16, 24), (16,)], {}),
    "no bias": ("conv2d", [(2, 16, 6, 6), (8, 16, 3, 3)], {"padding": 1, "stride": 2}),
    "conv": ("conv2d", [(2, 4, 6, 6), (8, 2, 3, 3), (8,)], {"groups": 2, "dilation": [2]}),
    "one picture": ("conv2d", [(4, 6, 6), (8, 4, 3, 3), (8,)], {}),
    "depthwise": ("conv2d", [(2, 4, 6, 6), (4, 1, 3, 3), (4,)], {"groups": 4}),
}


@pytest.fixture
def trips(monkeypatch):
    """Lists each call that reaches one of our Python kernels."""
    calls, take_key = [], cpp.take_key
    monkeypatch.setattr(cpp, "take_key", lambda: (calls.append(1), take_key())[1])
    return calls


def layer(case, device, activation="gelu"):
    """Our op, its reference, and a function that gives new arguments."""
    name, shapes, settings = LAYERS[case]
    return (
        lambda *args: getattr(hwsel, name)(*args, **settings, activation=activation),
        lambda *args: REFERENCES[name](*(t.double() for t in args), **settings, activation=activation),
        lambda: [torch.randn(shape, device=device, requires_grad=True) for shape in shapes],
    )


def has_our_node(out):
    return "hwsel::Node" in out.grad_fn.name()


def assert_all_near(ours, exact):
    for actual, expected in zip(ours, exact, strict=True):
        torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
@pytest.mark.parametrize("case", LAYERS)
def test_repeats_give_the_references_results_and_gradients(case, activation, triton_device):
    ours, reference, new = layer(case, triton_device, activation)
    for step in range(4):
        out = ours(*(args := new()))
        grad, wanted = torch.randn_like(out), args[1:2] if step == 3 else args
        assert_all_near([out], [exact := reference(*args)])
        assert_all_near(torch.autograd.grad(out, wanted, grad), torch.autograd.grad(exact, wanted, grad.double()))
    assert has_our_node(out)
    for mode in (torch.no_grad, torch.inference_mode) * 2:
        with mode():
            assert_all_near([out := ours(*args)], [exact])
        assert not out.requires_grad


@pytest.mark.parametrize("case", ["linear", "conv", "no bias", "depthwise"])
def test_all_that_autograd_may_ask_of_a_node(case, triton_device):
    ours, reference, new = layer(case, triton_device)
    args = new()

    def uses(function):
        out = function(*args)
        yield from torch.autograd.grad(out.sum(), args, retain_graph=True)
        rows = torch.linspace(-1, 1, 2 * out.numel(), device=out.device, dtype=out.dtype).view(2, *out.shape)
        yield from torch.autograd.grad(out, args, rows, is_grads_batched=True, retain_graph=True)
        yield from torch.vmap(lambda row: torch.autograd.grad(out, args, row, retain_graph=True))(rows)
        first = torch.autograd.grad(out.sin().sum(), args, create_graph=True)
        yield from torch.autograd.grad(sum(g.square().mean() for g in first), args)
        yield from torch.autograd.grad(checkpoint(function, *args, use_reentrant=False).sum(), args)
        yield torch.func.grad(lambda x: function(x, *args[1:]).sum())(args[0])
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(args[0], torch.ones_like(args[0]))
            yield torch.autograd.forward_ad.unpack_dual(function(dual, *args[1:])).tangent

    for _ in range(2):
        for actual, expected in zip(list(uses(ours)), uses(reference), strict=True):
            assert (actual - expected).norm() < 1e-4 * expected.norm()
    out = ours(*args)
    assert has_our_node(out)
    with torch.no_grad():
        args[1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("activation", ["none", "gelu"])
@pytest.mark.parametrize("frozen", [0, 1], ids=["x", "weight"])
def test_a_node_saves_only_what_torchs_would(frozen, activation, triton_device):
    ours, reference, new = layer("linear", triton_device, activation)
    for _ in range(2):
        args = new()
        args[frozen].requires_grad_(False)
        wanted = [args[1 - frozen], args[2]]
        out, exact = ours(*args), torch.autograd.grad(reference(*args).sum(), wanted)
        for tensor in wanted:
            tensor.detach().zero_()
        assert_all_near(torch.autograd.grad(out.sum(), wanted), exact)
    assert has_our_node(out)


def test_autocast_modes_and_compilers_still_see_the_op(triton_device):
    ours, reference, new = layer("linear", triton_device)
    args = new()
    for _ in range(3):
        with torch.autocast(triton_device.type, torch.float16):
            out = ours(*args)
        assert out.dtype == torch.float16 and torch.autograd.grad(out.sum(), args)[1].dtype == torch.float32
        assert_near(out, reference(*(t.half() for t in args)))
    assert has_our_node(out)
    ours(*args)
    with FlopCounterMode(display=False, custom_mapping={hwsel.matmul: lambda *args, **kwargs: 1}) as counter:
        out = ours(*args)
        out.sum().backward()
    assert counter.get_total_flops() == 2 and not has_our_node(out)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_all_near(*(torch.autograd.grad(function(*args).sum(), args) for function in (compiled, reference)))


@pytest.mark.parametrize("name", [name for name in CASES if "cross_entropy" not in name])  # Those use torch's ops too.
def test_a_second_call_and_its_backward_leave_python_out_until_the_cache_is_cleared(name, triton_device, trips):
    args, ours, _ = case(name, triton_device, grad=True)
    grad, results = torch.randn_like(ours(*args)), []
    for clears in (True, False, True):
        if clears:
            cache.clear()
        trips.clear()
        results.append(torch.autograd.grad(ours(*args), [a for a in args if a.requires_grad], grad))
        assert bool(trips) == clears
    assert all(map(torch.equal, results[0], results[1]))


def test_both_caches_tell_the_same_calls_apart(triton_device, trips, monkeypatch):
    x = torch.ones(4, 5, device=triton_device)
    square, switches = x[:, :4], torch.backends.cuda.matmul
    tensors = [x, x.clone(), square, square.T, x[:, 1:], x.half(), x[0], x[:1]]
    calls = [(t, alpha, "ieee") for t in tensors for alpha in (1, 2, 0.0, 0.5, 0.25, 1.0, 3.0, 4.0, -1.0, float("nan"))]
    for tensor, alpha, switches.fp32_precision in [*calls, (x, 1, "tf32"), (x, 1, "tf32")]:
        before = len(cache.DECISIONS), len(trips)
        torch.testing.assert_close(hwsel.add(tensor, tensor, alpha=alpha), tensor + tensor * alpha, equal_nan=True)
        assert len(cache.DECISIONS) - before[0] == len(trips) - before[1]
    assert len(trips) == 7 * 8 + 1


def test_the_caches_are_bounded(triton_device, trips, monkeypatch):
    monkeypatch.setattr(cache, "MOST", 4)
    for size in (*range(1, 10), 1):
        assert hwsel.relu(torch.ones(size, device=triton_device)).sum() == size
        assert 0 < len(cache.DECISIONS) <= 4
    assert len(trips) == 10
