"""Our kernels inside compiled code, with no switch on."""

import copy
import uuid

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_hwsel as hw
from hwsel_kernels.runtime import compiler
from hwsel_kernels.runtime.executor import Executor
from torch_hwsel import _torch_private as private
from torch_hwsel._dispatch import cache
from torch_hwsel.compiler import passes
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.cudagraphs import policy
from torch_hwsel.compiler.passes import kernels
from torch_hwsel.ops import sampling

from ..overrides.conftest import lift_limits, overridden  # noqa: F401
from . import graphs_on_cpu
from .scripts import STEPS, Custom, report

pytestmark = pytest.mark.slow


@pytest.fixture
def device(overridden, lift_limits, monkeypatch):  # noqa: F811
    lift_limits(matmuls=True)
    monkeypatch.setattr(kernels, "DEVICE_TYPES", [overridden.type])
    monkeypatch.setattr(passes, "PASSES", [each._replace(device_types=None) for each in passes.PASSES])
    return overridden


def gradients(model, x):
    torch.manual_seed(0)
    out = model(x)
    return out, *torch.autograd.grad(out.square().sum(), [*model.parameters()], materialize_grads=True)


def compiled(model, x):
    """Its gradients then come from the fastest route. A function needs fewer of the interpreter's slow steps."""
    if x.is_cpu:
        return torch.compile(model, backend="hwsel")
    hw.compile(model)
    for _ in range(STEPS):
        gradients(model, x)
    assert report(model).kinds[0].route == "replayed", str(report(model))
    return model


def check(model, x, launches, expected_kernels, tolerance=1e-4):
    expected = gradients(model, x)
    found = gradients(compiled(copy.deepcopy(model), x), x)
    assert expected_kernels <= {*launches}, launches
    assert not hw.acceleration().groups and not any(calls.taken for calls in hw.acceleration().ops.values())
    for ours, theirs in zip(found, expected, strict=True):  # A key's bias has a gradient of 0, and so no scale.
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * max(theirs.abs().max().item(), 0.1))


def test_float32_matmuls(device, launches):
    def forward(m, x):
        hidden = m.layer(x).sin()
        return hidden.mT @ hidden

    side = 64 if device.type == "cpu" else 1024
    model = Custom(forward, layer=nn.Linear(side, side)).to(device)
    check(model, torch.randn(2, side, side, device=device), launches, {"hwsel_split_matmul"})


def test_tf32_is_left_to_torch(device, launches):
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh()).to(device)
    check(model, torch.randn(64, 64, device=device), launches, set(), 1e-2)
    assert not launches


def test_an_odd_vocabulary_under_autocast(device, launches):
    def forward(m, x):
        with torch.autocast(x.device.type, torch.float16):
            return m.head(x.sin()).float()

    model = Custom(forward, head=nn.Linear(32, 41)).to(device)
    check(model, torch.randn(24, 32, device=device), launches, set(), 1e-2)
    assert any("matmul" in name for name in launches)


def attention(m, x):
    q, k, v = (layer(x).view(1, -1, 2, 4).transpose(1, 2) for layer in (m.a, m.b, m.c))
    out = F.scaled_dot_product_attention(q, k[:, : m.heads], v[:, : m.heads], None, m.p, True, enable_gqa=m.heads < 2)
    return (out.view(2, -1) if out.is_contiguous() else out.transpose(1, 2).view(-1, 8)).sin()


@pytest.mark.parametrize("heads", [1, 2], ids=["grouped", "plain"])
def test_attention(heads, device, launches):
    model = Custom(attention, heads=heads, p=0.0).to(device)
    check(model, torch.randn(32, 8, device=device), launches, {"hwsel_attention", "hwsel_attention_key_gradients"})


@pytest.mark.parametrize("p", [0.0, 0.5])
def test_each_kernel_starts_compiling_before_the_graph_first_runs(p, device, in_python, monkeypatch):
    def variants(plan):
        return {compiler._variant(launch, plan.device) for launch in plan.launches}

    def precompiling(plan, later=False):
        if not (launched or later):
            early.update(variants(plan), variants(plan.lean or plan))
        return precompile(plan, later)

    def running(self, values):
        launched.update(variants(self.plan))
        return run(self, values)

    torch.compiler.reset()
    early, launched, precompile, run = set(), set(), compiler.precompile, Executor._run
    monkeypatch.setattr(compiler, "precompile", precompiling)
    monkeypatch.setattr(Executor, "_run", running)
    side = 64 if device.type == "cpu" else 1024
    layer = nn.Linear(side, side)
    model = Custom(lambda m, x: attention(m, m.layer(x).view(-1, 8)[:32]), layer=layer, heads=2, p=p).to(device)
    with private.cache_tag(str(uuid.uuid4())):  # A graph from Inductor's cache has its kernels in Triton's.
        gradients(torch.compile(model, backend="hwsel"), torch.randn(side, side, device=device))
    assert {"hwsel_split_matmul", "hwsel_attention_key_gradients"} <= {v.launch.kernel.__name__ for v in launched}
    assert launched <= early


@pytest.mark.gpu
def test_attention_saves_its_result_once(device, launches):
    """torch's result has a position's heads side by side even if the query has not, and Whisper's is such a query."""

    def forward(m, x):
        q, k = (layer(x).view(1, 32, 2, 4).transpose(1, 2).contiguous() for layer in (m.a, m.c))
        return m.b(F.scaled_dot_product_attention(q, k, k).transpose(1, 2).reshape(32, 8))

    model, x = Custom(forward).to(device), torch.randn(32, 8, device=device)
    check(model, x, launches, {"hwsel_attention"})
    torch.compiler.reset()
    saved = private.saved_by_compiled_node((out := torch.compile(model, backend="hwsel")(x)).grad_fn)
    assert len({private.storage_id(t) for t in saved if t.numel() == out.numel()}) == 4  # x, q, k and the result


@pytest.mark.gpu
def test_replayed_attention_drops_other_scores_each_time_and_a_second_backward_the_same(device, launches):
    x = torch.randn(32, 8, device=device)
    model, captures = compiled(Custom(attention, heads=2, p=0.5).to(device), x), policy.count
    assert "hwsel_attention" in launches and not torch.equal(model(x), model(x))
    loss = model(x).sum()
    replayed, repeated = (torch.autograd.grad(loss, model.a.weight, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(replayed, repeated, rtol=0, atol=0)
    assert policy.count <= captures + 1


def test_a_depthwise_convolution_in_channels_last(device, launches):
    def forward(m, x):
        return m.conv(m.a(x).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).view(-1).sin()

    model = Custom(forward, conv=nn.Conv2d(8, 8, 7, padding=3, groups=8)).to(device)
    check(model, torch.randn(2, 7, 7, 8, device=device), launches, set())
    assert sum("depthwise" in name for name in launches) >= 3


@pytest.fixture
def generating(monkeypatch, without_inductor):
    from torch_hwsel.compiler.generation import variant

    from . import generating

    monkeypatch.setattr(variant, "COMPILE_AFTER_REPLAYS", 2)
    monkeypatch.setattr(variant, "COMPILE_AFTER_EAGER", 2)
    return generating


def noting_plans(monkeypatch, module, note):
    found, plan = set(), module.plan
    monkeypatch.setattr(module, "plan", lambda builder, *args: found.add(note(*args)) or plan(builder, *args))
    cache.clear()
    return found


def assert_compiled(model):
    found = report(model)
    assert found.kinds[-1].route != "eager" and "disagrees" not in str(found), str(found)


def test_generate_attends_with_our_kernel_to_heads_that_are_not_repeated(device, monkeypatch, generating):
    from hwsel_kernels.attention import decode

    heads = noting_plans(monkeypatch, decode, lambda *args: tuple(t.shape[1] for t in args[:3]))
    models = generating.twins(generating.build(device))
    generating.same_tokens(models, generating.prompts(device, 3, 9), max_new_tokens=12)
    assert heads == {(4, 2, 2)}
    assert_compiled(models[0])


def layers_of(x, weights, biases, gate, residual, norm):
    parts = {"bias": biases[0], gate: gate, "residual": residual, "norm": norm[0]}
    return " ".join([str(sum(each is not None for each in weights)), *(k for k, v in parts.items() if v is not None)])


@pytest.mark.parametrize(
    "kind, expected",
    [
        pytest.param("llama", {"3 norm", "1 residual", "2 silu norm"}, marks=pytest.mark.versions),
        ("qwen2", {"3 bias norm", "1 residual", "2 silu norm"}),
        ("gemma3_text", {"3 norm", "2 gelu_tanh norm"}),
    ],
)
def test_a_row_takes_four_matmuls_a_layer(kind, expected, device, monkeypatch, generating):
    from hwsel_kernels import few_rows

    seen, model = noting_plans(monkeypatch, few_rows, layers_of), generating.build(device, kind)
    for weight in model.parameters():  # Norms and biases start out constant.
        weight.data.add_(0.2 * torch.randn_like(weight))
    generating.same_tokens(models := generating.twins(model), generating.prompts(device), max_new_tokens=12)
    assert seen == expected | {"1"}  # the head
    assert_compiled(models[0])


def test_a_rows_adapters_take_no_matmul(device, monkeypatch, generating):
    from hwsel_kernels import few_rows

    peft = pytest.importorskip("peft")
    seen = noting_plans(monkeypatch, few_rows, lambda x, weights, *others: min(weights[0].shape))
    config = peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    models = generating.twins(peft.get_peft_model(generating.build(device), config).eval())
    generating.same_tokens(models, generating.prompts(device), max_new_tokens=12)
    assert min(seen) == 32
    assert_compiled(models[0])


def test_a_batch_shares_its_matmuls_in_a_half_type(device, monkeypatch, generating):
    from hwsel_kernels import few_rows

    seen = noting_plans(monkeypatch, few_rows, layers_of)
    model = hw.compile(generating.build(device, num_hidden_layers=1, num_key_value_heads=1).half())
    for rows in (3, few_rows.MOST_ROWS + 1):
        model.generate(**generating.prompts(device, *[4] * rows), max_new_tokens=10 if rows == 3 else 2)
    assert seen == {"3", "2 silu"}
    assert_compiled(model)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_compiled_sampling_sorts_nothing_unless_our_kernel_disagrees(
    is_faulty, device, monkeypatch, generating, launches, lenient
):
    if device.type == "cpu":
        monkeypatch.setitem(BACKENDS, "cpu", BACKENDS["cpu"]._replace(graph_pool=graphs_on_cpu.GraphPool))
    if is_faulty:
        monkeypatch.setattr(sampling, "top_p", lambda scores, share: scores)
    monkeypatch.setattr(kernels, "DEVICE_TYPES", [])
    models, options = generating.twins(generating.build(device)), {"top_k": 20, "top_p": 0.8, "temperature": 1.3}
    generating.same_tokens(models, generating.prompts(device, 3, 9), max_new_tokens=18, do_sample=True, **options)
    assert ("top-p disagrees" in str(report(models[0]))) == is_faulty
    assert (launches.count("hwsel_keep_top") > 40) != is_faulty
