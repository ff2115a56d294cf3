"""The ops under torch's transforms, modes and switches."""

import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_hwsel as hw

from .references import ACTIVATIONS, REFERENCES, assert_near

CASES = {
    "add": ([(4, 5), (5,)], {"alpha": 2}),
    "mul": ([(4, 5), (4, 1)], {}),
    "relu": ([(4, 5)], {}),
    "sigmoid": ([(4, 5)], {}),
    "tanh": ([(4, 5)], {}),
    "matmul": ([(4, 3, 5), (5, 6)], {}),
    "linear": ([(4, 5), (6, 5), (6,)], {"activation": "gelu"}),
    "conv2d": ([(4, 2, 6, 5), (3, 2, 3, 3), (3,)], {"padding": 1, "activation": "silu"}),
    "attention": ([(2, 1, 5, 8), (2, 1, 6, 8), (2, 1, 6, 4), (5, 6)], {"scale": 0.5}),
    "layer_norm": ([(4, 3, 5), (5,), (5,)], {"normalized_shape": [5]}),
    "group_norm": ([(4, 6, 5), (6,), (6,)], {"num_groups": 2}),
    "batch_norm": ([(4, 6, 5), (6,), (6,)], {"running_mean": None, "running_var": None, "training": True}),
    "cross_entropy": ([(4, 5)], {"target": torch.tensor([1, 0, -100, 4]), "reduction": "none"}),
    "linear_cross_entropy": ([(4, 5), (6, 5), (6,)], {"target": torch.tensor([1, 0, -100, 4]), "reduction": "none"}),
}
# Those ops that are made of others, and whose tensors do not come first.
COMPOSITES = {"attention": "query key value attn_mask", "cross_entropy": "input"}
COMPOSITES |= {f"{kind}_norm": "input weight bias" for kind in ("layer", "group", "batch")}
COMPOSITES["linear_cross_entropy"] = "input linear_weight linear_bias"
every_op = pytest.mark.parametrize("name", CASES)


@pytest.fixture(autouse=True)
def _not_on_the_bridge(request):
    if "place" in request.fixturenames and request.getfixturevalue("place").kernel == "wgsl":
        if request.node.get_closest_marker("slow") or "autocast" in request.node.name:
            pytest.skip("the wgpu bridge runs eagerly, without autocast")
        if request.node.callspec.params.get("name") in COMPOSITES:
            pytest.skip("there it is torch's own op, which the bridge's survey covers")


def case(name, device, grad=False, **changes):
    shapes, kwargs = CASES[name]
    kwargs = kwargs | changes
    args = [torch.randn(shape).to(device).requires_grad_(grad) for shape in shapes]
    op = getattr(torch.ops.hwsel, name)
    return args, lambda *a: call(op, name, a, kwargs), lambda *a: call(REFERENCES[name], name, a, kwargs)


def call(function, name, args, kwargs):
    if name not in COMPOSITES:
        return function(*args, **kwargs)
    settings = {k: v.to(args[0].device) if isinstance(v, torch.Tensor) else v for k, v in kwargs.items()}
    return function(**dict(zip(COMPOSITES[name].split(), args, strict=True)), **settings)


def exact(args):
    return [a.detach().cpu().double().requires_grad_(a.requires_grad) for a in args]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in CASES if name != "attention"]
)  # its reference's backend differs by device
def test_a_program_may_change_what_it_may_in_torch(name, triton_device):
    args, ours, reference = case(name, triton_device)

    def gradients(function, learnt, changed):
        leaves = [t.clone().requires_grad_(at in learnt) for at, t in enumerate(args)]
        tensors = [*leaves, function(*leaves)]
        tensors[changed].mul_(2) if changed == -1 else tensors[changed].detach().mul_(2)
        return torch.autograd.grad(tensors[-1].cos().sum(), [leaves[at] for at in learnt])

    allowed = 0
    for learnt in ([0], list(range(len(args)))[-2:]):
        for changed in range(-1, len(args)):
            try:
                expected = gradients(reference, learnt, changed)
            except RuntimeError as error:
                assert "modified by an inplace operation" in str(error)
                continue
            torch.testing.assert_close(gradients(ours, learnt, changed), expected, atol=1e-4, rtol=1e-4)
            allowed += 1
    assert allowed


@pytest.mark.slow
@every_op
def test_opcheck(name, place):
    for grad in (False, True):
        args = case(name, place.device, grad)[0]
        op = getattr(torch.ops.hwsel, name).default
        results = call(lambda *a, op=op, **k: torch.library.opcheck(op, a, k), name, args, CASES[name][1])
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "changes"), [(name, {}) for name in CASES] + [("linear", {"activation": a}) for a in ACTIVATIONS]
)
def test_double_backward(name, changes, place):
    args, ours, reference = case(name, place.device, grad=True, **changes)

    def second(function, args):
        grads = torch.autograd.grad(function(*args).pow(2).sum(), args, create_graph=True)
        return torch.autograd.grad(sum(g.pow(2).sum() for g in grads), args)

    for actual, expected in zip(second(ours, args), second(reference, exact(args)), strict=True):
        assert_near(actual, expected, slack=10, floor=100 * ("norm" in name))  # a norm's squares hardly vary


@pytest.mark.parametrize("name", CASES)
def test_autocast_picks_the_dtype_that_torch_does(name, place):
    args, ours, reference = case(name, place.device, grad=True)
    with torch.autocast(place.device.type, torch.float16):
        kernel = call(functools.partial(hw.kernel_for, name), name, args, CASES[name][1])
        assert kernel == ("aten" if name == "attention" else place.kernel)
        actual, expected = ours(*args), reference(*args)
    assert actual.dtype == expected.dtype
    dtype = torch.float16 if name == "linear_cross_entropy" else actual.dtype  # Only torch rounds the logits.
    assert_near(actual, expected.double(), dtype, slack=2)
    for a, b in zip(*(torch.autograd.grad(out.sum(), args) for out in (actual, expected)), strict=True):
        assert a.dtype == torch.float32
        assert_near(a, b.double(), dtype, slack=4, floor=name in COMPOSITES)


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
        expected = model(REFERENCES.get, *(doubles := exact(args)))
        assert_near(actual, expected, slack=4)
        for a, b in zip(
            torch.autograd.grad(actual.sum(), args), torch.autograd.grad(expected.sum(), doubles), strict=True
        ):
            assert_near(a, b, slack=10)


@pytest.mark.slow
def test_one_dynamic_graph_serves_the_norms_attention_and_the_loss(triton_device, launches):
    def model(ops, x, gain, running, labels):
        x = ops("batch_norm")(x, running[0], running[1], training=True)
        x = ops("layer_norm")(ops("group_norm")(x, 2), gain.shape, gain)
        return ops("cross_entropy")(ops("attention")(x, x, x, is_causal=True).flatten(0, 2), labels)

    torch.compiler.reset()
    ops = {name: getattr(torch.ops.hwsel, name) for name in COMPOSITES}
    compiled = torch.compile(lambda *args: model(ops.get, *args), fullgraph=True, dynamic=True)
    for stance, length in (("default", 11), ("fail_on_recompile", 13)):
        args = [torch.randn(shape, device=triton_device, requires_grad=True) for shape in ((3, 2, length, 8), (8,))]
        running, labels = [torch.ones(2, device=triton_device) for _ in "mv"], torch.randint(8, (6 * length,))
        expected = model(REFERENCES.get, *(doubles := exact(args)), exact_running := exact(running), labels)
        with torch.compiler.set_stance(stance):
            actual = compiled(*args, running, labels.to(triton_device))
        ours, theirs = torch.autograd.grad(actual, args), torch.autograd.grad(expected, doubles)
        for a, b in zip([actual, *running, *ours], [expected, *exact_running, *theirs], strict=True):
            assert_near(a, b, slack=10)
    assert {"hwsel_norm_backward", "hwsel_attention_key_gradients", "hwsel_cross_entropy_backward"} <= set(launches)


@every_op
@sdpa_kernel(SDPBackend.MATH)  # torch's other backends cannot map a mask that broadcasts
def test_vmap_over_each_argument(name, place):
    args, ours, reference = case(name, place.device)
    for mapped in [{i} for i in range(len(args))] + [set(range(len(args)))]:
        dims = tuple(1 if i in mapped else None for i in range(len(args)))
        stacked = [torch.stack([a, -a, a * 2], 1) if dim else a for a, dim in zip(args, dims, strict=True)]
        assert_near(torch.vmap(ours, dims)(*stacked), torch.vmap(reference, dims)(*exact(stacked)))


@pytest.mark.parametrize("shapes", [((5,), (5,)), ((5,), (2, 5, 4)), ((2, 4, 5), (5,))])
@pytest.mark.parametrize("dims", [(0, None), (None, 0), (0, 0)])
def test_vmap_of_matmul_with_vectors(shapes, dims, place):
    args = [torch.randn(s if d is None else (3, *s)).to(place.device) for s, d in zip(shapes, dims, strict=True)]
    assert_near(torch.vmap(torch.ops.hwsel.matmul, dims)(*args), torch.vmap(torch.matmul, dims)(*exact(args)), floor=1)


@every_op
@sdpa_kernel(SDPBackend.MATH)  # torch's other backends have no forward mode
def test_func_grad_and_forward_mode(name, place):
    args, ours, reference = case(name, place.device)
    results = []
    for function, inputs in ((ours, args), (reference, exact(args))):
        gradient = torch.func.grad(lambda *a, f=function: f(*a).pow(2).sum())(*inputs)
        with forward_ad.dual_level():
            dual = function(forward_ad.make_dual(inputs[0], inputs[0] * 2), *inputs[1:])
            results.append((gradient, forward_ad.unpack_dual(dual).tangent))
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, slack=4, floor=name in COMPOSITES)


@every_op
def test_inference_mode(name, place):
    args, ours, reference = case(name, place.device)
    with torch.inference_mode():
        assert_near(ours(*(a.clone() for a in args)), reference(*exact(args)))


@every_op
def test_meta_tensors(name):
    args, ours, reference = case(name, "meta", grad=True)
    out = ours(*args)
    assert (out.shape, out.device.type) == (reference(*args).shape, "meta")
    assert [g.shape for g in torch.autograd.grad(out.sum(), args)] == [a.shape for a in args]


@pytest.mark.parametrize("name", [name for name in CASES if name != "linear_cross_entropy"])  # it calls cuBLAS too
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
    called -= {"sum"} if name == "cross_entropy" else set()  # over its rows' losses
    assert not [op for op in called if "softmax" in op or op.startswith(("native_", "_scaled_dot"))]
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
    args, ours, reference = case(name, "cuda", **{k: v.cuda() for k, v in CASES[name][1].items() if torch.is_tensor(v)})
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    ours(*args)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # a launch on any other stream would read the old values
        args[0].neg_()
        out = ours(*args)
    stream.synchronize()
    assert_near(out, reference(*exact(args)))
    with torch.cuda.graph(graph):
        out = ours(*args)
    args[0].mul_(-2)
    graph.replay()
    assert_near(out, reference(*exact(args)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "shapes"), [("matmul", [(64, 256), (256, 64)]), ("conv2d", [(2, 32, 8, 8), (32, 32, 3, 3)])]
)
def test_tf32_only_when_torch_allows_it(name, shapes):
    args = [torch.randn(shape, device="cuda") for shape in shapes]
    expected = REFERENCES[name](*(a.double() for a in args))
    switch = torch.backends.cuda.matmul if name == "matmul" else torch.backends.cudnn.conv
    errors = {}
    for precision in ("tf32", "ieee"):
        switch.fp32_precision = precision
        errors[precision] = (getattr(torch.ops.hwsel, name)(*args) - expected).norm() / expected.norm()
    assert errors["ieee"] < 1e-6
    assert 1e-5 < errors["tf32"] < 2e-3


def test_matmuls_are_left_to_aten_on_a_card_before_sm_80(triton_device, monkeypatch):
    from hwsel_kernels.tuning import target

    monkeypatch.setattr(target, "of", lambda device: target.Target("sm_75", 40))
    x, image = (torch.ones(shape, device=triton_device) for shape in ((8, 8), (1, 4, 8, 8)))
    products = [("matmul", x, x), ("linear", x, x), ("conv2d", image, image[..., :3, :3])]
    assert [hw.kernel_for(*call) for call in products] == ["aten"] * 3
    assert hw.kernel_for("conv2d", image, x.new_ones(4, 1, 3, 3), groups=4) == hw.kernel_for("relu", x) == "triton"
    assert torch.equal(torch.ops.hwsel.linear(x, x, activation="relu"), 8 * x)


@every_op
def test_several_gradients_at_once(name, triton_device):
    args, ours, reference = case(name, triton_device, grad=True)
    grads = torch.randn(2, *reference(*args).shape, device=triton_device)
    found = [torch.autograd.grad(f(*args), args, grads, is_grads_batched=True) for f in (ours, reference)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
