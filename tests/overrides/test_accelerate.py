"""Unmodified code under accelerate(). Size limits are lifted, so that small tensors are taken too."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_hwsel as hw
from torch_hwsel.overrides import attention, matmul, override

from ..children import python
from ..ops.references import assert_near

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _any_size(lift_limits):
    lift_limits()
    torch.backends.cudnn.conv.fp32_precision = "ieee"


class Everything(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.stem = torch.nn.Sequential(
            torch.nn.Conv2d(4, 4, 5, padding=2, groups=4, bias=False),
            torch.nn.BatchNorm2d(4),
            torch.nn.Tanh(),
            torch.nn.GroupNorm(2, 4),
        )
        self.norm, self.dropout = torch.nn.LayerNorm(8), dropout

    def forward(self, x, labels):
        x = self.norm(self.stem(x))[:, :2]
        # Narrower values, so that the CPU too would use its math backend.
        x = F.scaled_dot_product_attention(x, x[:, :1], x[:, 1:, :, :4], None, self.dropout, True, enable_gqa=True)
        return F.cross_entropy(x.reshape(-1, 4), labels)


FORWARD = [
    "convolution",
    "batch_norm",
    "group_norm",
    "layer_norm",
    "scaled_dot_product_attention",
    "cross_entropy_loss",
]
BOTH_WAYS = FORWARD + [f"{name}_backward" for name in FORWARD[:4]]


@pytest.fixture
def job(hopper):
    return Everything().to(hopper), torch.randn(2, 4, 32, 8, device=hopper), torch.randint(4, (128,), device=hopper)


def gradients(model, *batch, run=None, **options):
    value = run(model, *batch) if run else model(*batch)
    return [value, *torch.autograd.grad(value, list(model.parameters()), **options)]


def exact(model, x, labels):
    return copy.deepcopy(model).double(), x.double(), labels


def assert_all_near(actual, expected, slack=20):
    for a, b in zip(actual, expected, strict=True):
        assert_near(a.float(), b.double(), slack=slack, floor=0.1)


def test_every_group_is_taken_forward_and_backward_and_given_back(job, taken, launches):
    reference = exact(*job)
    with hw.accelerate():
        ours = gradients(*job)
    assert taken() == dict.fromkeys(BOTH_WAYS, 1)
    assert_all_near([*ours, *job[0].buffers()], [*gradients(*reference), *reference[0].buffers()])
    launches.clear()
    gradients(*job)
    assert not launches


@pytest.mark.parametrize("forward_on", [True, False])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.slow
def test_the_switch_may_change_between_forward_and_backward(forward_on, order, job, taken):
    model, x, labels = job
    with hw.accelerate(forward_on):
        value = model(x.to(memory_format=order), labels)
    with hw.accelerate(not forward_on):
        ours = torch.autograd.grad(value, list(model.parameters()))
    names = ["convolution", "layer_norm", *["batch_norm"] * (order == torch.contiguous_format)]
    assert {name if forward_on else f"{name}_backward" for name in names} <= taken().keys()
    assert_all_near(ours, gradients(*exact(*job))[1:])


@pytest.mark.slow
def test_double_backward(job, taken):
    def second(model, *batch):
        _, *grads = gradients(model, *batch, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in grads), list(model.parameters()))

    with hw.accelerate():
        ours = second(*job)
    assert set(FORWARD) <= taken().keys()
    with sdpa_kernel(SDPBackend.MATH):
        assert_all_near(ours, second(*exact(*job)), slack=100)


@pytest.mark.slow
def test_what_a_recomputation_could_not_repeat_is_left_to_torch_with_the_reason(job, taken):
    with hw.accelerate(only="attention,loss"):
        gradients(*job, run=lambda model, *batch: checkpoint(model, *batch, use_reentrant=False))
        job[0].dropout = 0.5
        job[0](*job[1:])
    ops = hw.acceleration().ops
    assert ops["scaled_dot_product_attention"].reasons == {override.HOOKED: 2, attention._DROPOUT: 1}
    assert (ops["cross_entropy_loss"].taken, ops["cross_entropy_loss"].reasons) == (1, {override.HOOKED: 2})


@pytest.mark.slow
def test_inference_mode(job, taken):
    job[0].eval()
    with hw.accelerate(), torch.inference_mode():
        ours = job[0](*job[1:])
    assert taken().keys() == set(FORWARD) - {"batch_norm"}
    model, *batch = exact(*job)
    assert_near(ours, model(*batch))


@pytest.mark.slow
def test_transforms_and_tracing_see_torchs_own_ops(job, taken):
    model, x, labels = job
    model.eval()
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # export reads the older switch, which wants the default
    expected = torch.func.grad(model)(x, labels)
    with hw.accelerate(only="attention,loss"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert_all_near([torch.func.grad(model)(x, labels)], [expected])
        assert "hwsel" not in str(torch.export.export(model, (x, labels)).run_decompositions().graph)
        if hasattr(torch.jit, "trace"):  # gone from torch 2.16
            assert "hwsel" not in str(torch.jit.trace(model, (x, labels), check_trace=False).inlined_graph)
    assert override.TRACED in hw.acceleration().ops["cross_entropy_loss"].reasons


@pytest.mark.slow
def test_size_limits_put_no_guard_on_a_traced_length(hopper, taken):
    class Attend(torch.nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    x, length = torch.randn(2, 2, 40, 8, device=hopper), torch.export.Dim("length", min=2, max=4096)
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # export reads the older switch, which wants the default
    with hw.accelerate(only="attention"):
        program = torch.export.export(Attend(), (x,), dynamic_shapes=({2: length},)).run_decompositions()
    short = x[:, :, :5].contiguous()
    assert_near(program.module()(short), Attend()(short.double()))
    assert hw.acceleration().ops["scaled_dot_product_attention"].reasons.keys() == {override.TRACED}


@pytest.mark.parametrize("key_heads", [1, 2])
def test_attention_is_laid_out_as_torchs_is(key_heads, hopper, taken):
    q, k = (torch.randn(1, 40, heads, 16, device=hopper).transpose(1, 2) for heads in (2, key_heads))
    torchs = F.scaled_dot_product_attention(q, k, k[..., :8], enable_gqa=key_heads == 1)
    with hw.accelerate():
        ours = F.scaled_dot_product_attention(q, k, k[..., :8], enable_gqa=key_heads == 1)
    assert taken() and ours.stride() == torchs.stride()


def test_bad_arguments_keep_torchs_errors(hopper, taken):
    x = torch.ones(2, 4, 32, 8, device=hopper)
    for call in (
        lambda: F.layer_norm(x, [7]),
        lambda: F.conv2d(x, x.new_ones(4, 1, 9, 9), groups=4),
        lambda: F.cross_entropy(x, x[0, 0].long()),
        lambda: F.scaled_dot_product_attention(x, x[..., :4], x),
    ):
        with pytest.raises((RuntimeError, ValueError)) as torchs:
            call()
        with hw.accelerate(), pytest.raises(torchs.type) as ours:
            call()
        assert str(ours.value) == str(torchs.value)
    assert not taken()


def test_half_matmuls_are_taken_only_at_odd_sizes(hopper, taken, monkeypatch):
    monkeypatch.setattr(matmul, "_SMALLEST_OPERANDS", 1)
    x, weight = (torch.randn(rows, 256, device=hopper).half() for rows in (256, 257))
    with hw.fast_fp32():
        F.linear(x, weight)
    with hw.accelerate():
        F.linear(x, weight[:256])
        assert not taken()
        ours = F.linear(x, weight, weight[:, 0].contiguous())
    assert taken() == {"addmm": 1}
    assert_near(ours, F.linear(x.double(), weight.double(), weight[:, 0].double()))


def test_the_report_says_why_calls_were_left(hopper, taken, monkeypatch):
    from hwsel_kernels.tuning import target

    monkeypatch.setattr("torch_hwsel.report.compiled_models", tuple)  # It would end with other tests' models.
    x = torch.ones(2, 2, 40, 8, device=hopper)
    with hw.accelerate():
        F.layer_norm(x, [8]), F.layer_norm(x.double(), [8]), torch.mm(x[0, 0], x[0, 0].T)
        with sdpa_kernel(SDPBackend.MATH):
            F.scaled_dot_product_attention(x, x, x)
        monkeypatch.setattr(target, "of", lambda device: target.Target("sm_89", 128))
        F.layer_norm(x, [40, 8])
        report = hw.acceleration()
    calls = report.ops["native_layer_norm"]
    assert (calls.taken, calls.left, calls.reasons) == (1, 2, {override.NO_KERNEL: 1, override.UNMEASURED: 1})
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert lines[0] == "on for matmul, attention, norm, loss, conv"
    assert "mm 0 taken, 1 left to torch; 1 too small to win" in lines and "chosen among" in lines[-1]


def test_without_a_gpu_it_does_nothing_and_says_so():
    script = """
import sys, torch, torch_hwsel as hw
hw.accelerate()
torch.nn.functional.layer_norm(torch.ones(2**20, 16), [16])
print(hw.acceleration())
assert not torch.cuda.is_initialized() and "triton" not in sys.modules
"""
    assert "No call has reached it" in python("-c", script).stdout


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("backward_on", [True, False])
def test_under_autocast(dtype, order, backward_on, job, taken):
    model, x, labels = job
    expected, errors = gradients(*exact(*job)), []
    for enabled in (True, False):
        with hw.accelerate(enabled), torch.autocast("cuda", dtype):
            value = model(x.to(memory_format=order), labels)
        with hw.accelerate(enabled and backward_on):
            grads = torch.autograd.grad(value, list(model.parameters()))
        assert value.dtype == torch.float32
        errors.append(torch.cat([(a - b).flatten() for a, b in zip(grads, expected[1:], strict=True)]).norm())
    assert set(FORWARD) - taken().keys() <= {"scaled_dot_product_attention", "convolution", "batch_norm"}
    assert ("batch_norm" in taken()) == (order == torch.contiguous_format or dtype == torch.bfloat16)
    assert errors[0] < 2 * errors[1]


@pytest.mark.gpu
def test_a_cuda_graph_draws_new_dropout_at_each_replay(job, taken):
    job[0].dropout, graph, stream = 0.5, torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with hw.accelerate():
        with torch.cuda.stream(stream):
            gradients(*job)
        with torch.cuda.graph(graph, stream=stream):
            captured = gradients(*job)
        torch.manual_seed(5)
        graph.replay()
        first = [t.clone() for t in captured]
        graph.replay()
        torch.manual_seed(5)
        assert all(map(torch.equal, first, gradients(*job))) and first[0] != captured[0]


@pytest.mark.slow
def test_compiled_code_stays_right_and_holds_nothing_of_ours(job, taken, launches):
    torch.compiler.reset()
    compiled = torch.compile(job[0], fullgraph=True)
    for enabled in (True, False):
        launches.clear()
        with hw.accelerate(enabled):
            assert_all_near(gradients(compiled, *job[1:]), gradients(*exact(*job)))
        assert ("hwsel_depthwise" in launches, bool(launches)) == (enabled, enabled)


@pytest.mark.slow
def test_ddp(job, taken, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, *batch = job
    expected = gradients(*exact(*job))[1:]
    with contextlib.ExitStack() as stack:
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        stack.callback(torch.distributed.destroy_process_group)
        with hw.accelerate():
            torch.nn.parallel.DistributedDataParallel(model)(*batch).backward()
    assert taken().keys() == set(BOTH_WAYS)
    assert_all_near([p.grad for p in model.parameters()], expected)


@pytest.mark.slow
def test_dynamo_leaves_our_kernels_alone_in_a_frame_that_it_skips(job, taken):
    graphs = []

    @torch.compile(backend=lambda graph, inputs, place: graphs.append(graph) or graph)
    def looped(x):
        for _ in range(2):
            torch._dynamo.graph_break()  # in a loop, so the whole frame runs eagerly
            x = torch.ops.hwsel.relu(torch.layer_norm(x, [8]))
        return x

    with hw.accelerate():
        looped(job[1])
    assert taken() == {"layer_norm": 2} and not graphs
