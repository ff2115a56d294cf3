"""Our ops behind the C++ front, which test_front.py runs in a new process.

On a GPU it plays their tapes. Here it has none to play, but its autograd node and its autocast run on the interpreter.
"""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torch_hwsel.ops import front, registry

from .twins import TWINS, assert_near

hwsel = torch.ops.hwsel
LAYERS = {
    "linear": ("linear", [(3, 5, 24), (16, 24), (16,)], {}),
    "vector": ("linear", [(24,), (16, 24), (16,)], {}),
    "no bias": ("conv2d", [(2, 16, 6, 6), (8, 16, 3, 3)], {"padding": 1, "stride": 2}),
    "conv": ("conv2d", [(2, 4, 6, 6), (8, 2, 3, 3), (8,)], {"groups": 2, "dilation": [2]}),
    "one picture": ("conv2d", [(4, 6, 6), (8, 4, 3, 3), (8,)], {}),
    "depthwise": ("conv2d", [(2, 4, 6, 6), (4, 1, 3, 3), (4,)], {"groups": 4}),
}


@pytest.fixture(scope="module", autouse=True)
def _loaded():
    front.load(waits=True)
    assert not front.failure
    if not torch.cuda.is_available():
        front._connect = lambda: None
        registry.stand_behind_front("CPU")


def layer(case, device, activation="gelu"):
    """Our op, its twin, and a function that gives new arguments."""
    name, shapes, settings = LAYERS[case]
    return (
        lambda *args: getattr(hwsel, name)(*args, **settings, activation=activation),
        lambda *args: TWINS[name](*(t.double() for t in args), **settings, activation=activation),
        lambda: [torch.randn(shape, device=device, requires_grad=True) for shape in shapes],
    )


def has_our_node(out):
    return "hwsel::Layer" in out.grad_fn.name()


def assert_all_near(ours, exact):
    for actual, expected in zip(ours, exact, strict=True):
        torch.testing.assert_close(actual.double(), expected.double(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
@pytest.mark.parametrize("case", LAYERS)
def test_repeats_give_the_twins_results_and_gradients(case, activation, triton_device):
    ours, twin, new = layer(case, triton_device, activation)
    for turn in range(4):
        out = ours(*(args := new()))
        grad, wanted = torch.randn_like(out), args[1:2] if turn == 3 else args
        assert_all_near([out], [exact := twin(*args)])
        assert_all_near(torch.autograd.grad(out, wanted, grad), torch.autograd.grad(exact, wanted, grad.double()))
    assert has_our_node(out)
    for mode in (torch.no_grad, torch.inference_mode) * 2:
        with mode():
            assert_all_near([out := ours(*args)], [exact])
        assert not out.requires_grad


@pytest.mark.parametrize("case", ["linear", "conv", "no bias", "depthwise"])
def test_all_that_autograd_may_ask_of_a_node(case, triton_device):
    ours, twin, new = layer(case, triton_device)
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
        for actual, expected in zip(list(uses(ours)), uses(twin), strict=True):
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
    ours, twin, new = layer("linear", triton_device, activation)
    for _ in range(2):
        args = new()
        args[frozen].requires_grad_(False)
        wanted = [args[1 - frozen], args[2]]
        out, exact = ours(*args), torch.autograd.grad(twin(*args).sum(), wanted)
        for tensor in wanted:
            tensor.detach().zero_()
        assert_all_near(torch.autograd.grad(out.sum(), wanted), exact)
    assert has_our_node(out)


def test_autocast_modes_and_compilers_still_see_the_op(triton_device):
    ours, twin, new = layer("linear", triton_device)
    args = new()
    for _ in range(3):
        with torch.autocast(triton_device.type, torch.float16):
            out = ours(*args)
        assert out.dtype == torch.float16 and torch.autograd.grad(out.sum(), args)[1].dtype == torch.float32
        assert_near(out, twin(*(t.half() for t in args)))
    assert has_our_node(out)
    ours(*args)
    with FlopCounterMode(display=False, custom_mapping={hwsel.matmul: lambda *args, **kwargs: 1}) as counter:
        out = ours(*args)
        out.sum().backward()
    assert counter.get_total_flops() == 2 and not has_our_node(out)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_all_near(*(torch.autograd.grad(function(*args).sum(), args) for function in (compiled, twin)))


@pytest.mark.gpu
def test_python_is_left_out_of_repeats_until_a_switch_changes():
    ours, _, new = layer("no bias", "cuda", "none")
    x, args = torch.randn(64, device="cuda"), new()
    names = ["hwsel::add", "hwsel::conv2d", "hwsel::_conv2d_gradients"]
    for _ in range(4):
        before = [front.repeats(name)[None] for name in names]
        exact = ours(*args)
        exact.backward(torch.ones_like(exact))
        with torch.inference_mode():
            assert torch.equal(hwsel.add(x, -x, alpha=2), -x) and torch.equal(hwsel.add(x, 2 * x), x + 2 * x)
    assert [front.repeats(name)[None] - n for name, n in zip(names, before, strict=True)] == [
        2,
        2,
        1,
    ]  # the node, then its op
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    assert 1e-5 < (ours(*args) - exact).norm() / exact.norm() < 1e-3
