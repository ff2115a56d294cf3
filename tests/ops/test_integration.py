"""The ops under torch's transforms, modes and switches."""

import pytest
import torch
from torch.autograd import forward_ad

import torch_hwsel as hw

from .twins import ACTIVATIONS, TWINS, assert_near

CASES = {
    "add": ([(4, 5), (5,)], {"alpha": 2}),
    "mul": ([(4, 5), (4, 1)], {}),
    "relu": ([(4, 5)], {}),
    "sigmoid": ([(4, 5)], {}),
    "tanh": ([(4, 5)], {}),
    "matmul": ([(4, 3, 5), (5, 6)], {}),
    "linear": ([(4, 5), (6, 5), (6,)], {"activation": "gelu"}),
    "conv2d": ([(4, 2, 6, 5), (3, 2, 3, 3), (3,)], {"padding": 1, "activation": "silu"}),
}
every_op = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def _not_on_the_bridge(request):
    if "place" in request.fixturenames and request.getfixturevalue("place").kernel == "wgsl":
        if request.node.get_closest_marker("slow") or "autocast" in request.node.name:
            pytest.skip("the wgpu bridge runs eagerly, without autocast")


def case(name, device, grad=False, **changes):
    shapes, kwargs = CASES[name]
    kwargs = kwargs | changes
    args = [torch.randn(shape).to(device).requires_grad_(grad) for shape in shapes]
    op = getattr(torch.ops.hwsel, name)
    return args, lambda *a: op(*a, **kwargs), lambda *a: TWINS[name](*a, **kwargs)


def exact(args):
    return [a.detach().cpu().double().requires_grad_(a.requires_grad) for a in args]


@pytest.mark.slow
@every_op
def test_opcheck(name, place):
    for grad in (False, True):
        args = case(name, place.device, grad)[0]
        results = torch.library.opcheck(getattr(torch.ops.hwsel, name).default, args, CASES[name][1])
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "changes"), [(name, {}) for name in CASES] + [("linear", {"activation": a}) for a in ACTIVATIONS]
)
def test_double_backward(name, changes, place):
    args, ours, twin = case(name, place.device, grad=True, **changes)

    def second(function, args):
        grads = torch.autograd.grad(function(*args).pow(2).sum(), args, create_graph=True)
        return torch.autograd.grad(sum(g.pow(2).sum() for g in grads), args)

    for actual, expected in zip(second(ours, args), second(twin, exact(args)), strict=True):
        assert_near(actual, expected, slack=10)


@pytest.mark.parametrize("name", CASES)
def test_autocast_picks_the_dtype_that_torch_does(name, place):
    args, ours, twin = case(name, place.device, grad=True)
    with torch.autocast(place.device.type, torch.float16):
        assert hw.kernel_for(name, *args, **CASES[name][1]) == place.kernel
        actual, expected = ours(*args), twin(*args)
    assert actual.dtype == expected.dtype
    assert_near(actual, expected.double(), slack=2)
    for a, b in zip(*(torch.autograd.grad(out.sum(), args) for out in (actual, expected)), strict=True):
        assert a.dtype == torch.float32
        assert_near(a, b.double(), actual.dtype, slack=4)


@pytest.mark.slow
def test_one_dynamic_graph_serves_every_size(place):
    def model(ops, image, kernel, weight, bias):
        x = ops("conv2d")(image, kernel, padding=1, activation="relu").mean((2, 3))
        x = ops("linear")(x, weight, bias, activation="gelu")
        x = ops("add")(ops("mul")(ops("tanh")(x), ops("sigmoid")(x)), bias, alpha=2)
        return ops("matmul")(ops("relu")(x).T, x)

    torch.compiler.reset()
    compiled = torch.compile(
        lambda *args: model(lambda name: getattr(torch.ops.hwsel, name), *args), fullgraph=True, dynamic=True
    )
    for stance, batch in (("default", 11), ("fail_on_recompile", 13)):
        shapes = [(batch, 2, 7, 9), (4, 2, 3, 3), (6, 4), (6,)]
        args = [torch.randn(shape, device=place.device, requires_grad=True) for shape in shapes]
        with torch.compiler.set_stance(stance):
            actual = compiled(*args)
        expected = model(TWINS.get, *(doubles := exact(args)))
        assert_near(actual, expected, slack=4)
        for a, b in zip(
            torch.autograd.grad(actual.sum(), args), torch.autograd.grad(expected.sum(), doubles), strict=True
        ):
            assert_near(a, b, slack=10)


@every_op
def test_vmap_over_each_argument(name, place):
    args, ours, twin = case(name, place.device)
    for mapped in [{i} for i in range(len(args))] + [set(range(len(args)))]:
        dims = tuple(1 if i in mapped else None for i in range(len(args)))
        stacked = [torch.stack([a, -a, a * 2], 1) if dim else a for a, dim in zip(args, dims, strict=True)]
        assert_near(torch.vmap(ours, dims)(*stacked), torch.vmap(twin, dims)(*exact(stacked)))


@pytest.mark.parametrize("shapes", [((5,), (5,)), ((5,), (2, 5, 4)), ((2, 4, 5), (5,))])
@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
def test_vmap_of_matmul_with_vectors(shapes, dims, place):
    args = [torch.randn(s if d is None else (3, *s)).to(place.device) for s, d in zip(shapes, dims, strict=True)]
    assert_near(torch.vmap(torch.ops.hwsel.matmul, dims)(*args), torch.vmap(torch.matmul, dims)(*exact(args)), floor=1)


@every_op
def test_func_grad_and_forward_mode(name, place):
    args, ours, twin = case(name, place.device)
    results = []
    for function, inputs in ((ours, args), (twin, exact(args))):
        gradient = torch.func.grad(lambda *a, f=function: f(*a).pow(2).sum())(*inputs)
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(inputs[0], inputs[0] * 2), *inputs[1:])
            results.append((gradient, forward_ad.unpack_dual(dual).tangent))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, slack=4)


@every_op
def test_inference_mode(name, place):
    args, ours, twin = case(name, place.device)
    with torch.inference_mode():
        assert_near(ours(*(a.clone() for a in args)), twin(*exact(args)))


@every_op
def test_meta_tensors(name):
    args, ours, twin = case(name, "meta", grad=True)
    out = ours(*args)
    assert (out.shape, out.device.type) == (twin(*args).shape, "meta")
    assert [g.shape for g in torch.autograd.grad(out.sum(), args)] == [a.shape for a in args]


@every_op
def test_kernels_run_forward_and_backward_without_aten_arithmetic(name, triton_device):
    args, ours, _ = case(name, triton_device, grad=True)
    grad = torch.ones_like(ours(*args))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(ours(*args), args, grad)

    def outside_convolution_backward(event):
        return event is None or (
            event.name != "aten::convolution_backward" and outside_convolution_backward(event.cpu_parent)
        )

    called = {e.name.removeprefix("aten::") for e in profile.events() if outside_convolution_backward(e)}
    assert f"hwsel::{name}" in called
    assert not called & {"add", "mul", "sum", "mm", "bmm", "addmm", "convolution", "gelu", "silu", *CASES}
    assert not [op for op in called if op.endswith("_backward") and "hwsel" not in op]


@pytest.mark.parametrize("dtype", [torch.int64, torch.complex64])
def test_dtypes_without_a_kernel_run_in_aten(dtype, triton_device):
    a = torch.arange(6, device=triton_device).to(dtype)
    assert hw.kernel_for("mul", a, a) == "aten"
    assert torch.equal(torch.ops.hwsel.mul(a, a), a * a)


def test_a_negated_view_is_read_as_negated(triton_device):
    x = torch.randn(5, dtype=torch.complex64, device=triton_device).conj().imag
    assert torch.equal(torch.ops.hwsel.relu(x), torch.relu(x))


@pytest.mark.gpu
@every_op
def test_side_streams_and_graph_capture(name):
    args, ours, twin = case(name, "cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    ours(*args)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would read the old values
        args[0].neg_()
        out = ours(*args)
    stream.synchronize()
    assert_near(out, twin(*exact(args)))
    with torch.cuda.graph(graph):
        out = ours(*args)
    args[0].mul_(-2)
    graph.replay()
    assert_near(out, twin(*exact(args)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shapes"), [("matmul", [(64, 256), (256, 64)]), ("conv2d", [(2, 32, 8, 8), (32, 32, 3, 3)])]
)
def test_tf32_only_when_torch_allows_it(name, shapes):
    args = [torch.randn(shape, device="cuda") for shape in shapes]
    expected = TWINS[name](*(a.double() for a in args))
    switch = torch.backends.cuda.matmul if name == "matmul" else torch.backends.cudnn.conv
    errors = {}
    for precision in ("tf32", "ieee"):
        switch.fp32_precision = precision
        errors[precision] = (getattr(torch.ops.hwsel, name)(*args) - expected).norm() / expected.norm()
    assert errors["ieee"] < 1e-6
    assert 1e-5 < errors["tf32"] < 2e-3
