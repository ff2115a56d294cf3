"""Fusion and replay. test_wgpu.py runs this file in a process of its own, with the tests of `hw.compile`."""

import copy
import gc
import operator
import random

import pytest
import torch
import torch.nn.functional as F
import transformers

from torch_hwsel.wgpu.compiler.graph import _Replayed
from torch_hwsel.wgpu.driver import runtime

from .interrupts import interrupted

CALLS = 3  # The first runs op by op, the second is recorded, and the third is a replay.


@pytest.fixture(autouse=True)
def _new_dynamo():
    torch.compiler.reset()


@pytest.fixture
def launches(monkeypatch):
    """Counts those of a call. For a compiled one, it also checks that no graph runs op by op."""

    def count(function, *args, is_replay=True):
        made, launch = [], runtime.Runtime.launch
        with monkeypatch.context() as patch:
            patch.setattr(runtime.Runtime, "launch", lambda *given: made.append(1) or launch(*given))
            if is_replay:
                patch.setattr(_Replayed, "_op_by_op", lambda *_: pytest.fail("it was not replayed"))
            function(*args)
        return len(made)

    return count


def warm(function, *args):
    compiled = torch.compile(function, dynamic=False)
    for _ in range(CALLS):
        compiled(*args)
    return compiled


UNARY = [
    *(torch.sin, torch.tanh, torch.relu, torch.neg, torch.abs, F.gelu, F.silu, torch.clone),
    lambda x: x * 1.5 + 0.25,
    lambda x: x.half().float(),
    lambda x: x.bfloat16().float(),
    lambda x: (x * 40).to(torch.int8).add(100).float() / 50,  # It wraps round.
    lambda x: (x > 0.1).float(),
    lambda x: x.T.contiguous().T,
    lambda x: x.reshape(x.shape[::-1]).sin().reshape(x.shape),
    lambda x: x.view(2, 3, -1).permute(2, 0, 1).cos().reshape(x.shape) if x.is_contiguous() else x.flip(0),
    lambda x: torch.cat([x[:, 3:].exp().sin(), x[:, :3]], 1),
    lambda x: x - x.cos().mean(0),
    lambda x: x / (x * x).sum(1, keepdim=True).add(1),
    lambda x: x * x.tanh().amax(),
    lambda x: x + (x * 2).argmax(1, keepdim=True) / 8,
    lambda x: x.softmax(1),
    lambda x: F.dropout(x, 0.5),
    lambda x: x.clone().index_fill_(1, torch.arange(2, device=x.device), 0.5),
]
BINARY = [
    *(operator.add, operator.sub, operator.mul, torch.maximum),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: a + b[0],
    lambda a, b: a * b[:, 1:2],
    lambda a, b: (a @ b.T).tanh() @ b / 4,
    lambda a, b: a.clone().add_(b).mul_(a),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_agree_with_eager_mode(seed, device, launches):
    pick = random.Random(seed)
    steps = []
    for count in range(2, 22):
        function, arity = pick.choice([(pick.choice(UNARY), 1)] * 2 + [(pick.choice(BINARY), 2)])
        steps.append((function, [count - 1, pick.randrange(count)][:arity]))
    shape, other = pick.choice([(6, 8), (12, 20), (6, 7)]), pick.randrange(2, 22)

    def graph(*values):
        values = [*values]
        for function, sources in steps:
            values.append(function(*(values[source] for source in sources)))
        return values[-1] + values[0], values[other].detach() * 2

    def run(function, call):
        torch.manual_seed(call)
        inputs = [torch.randn(shape).to(device), torch.randn(shape[::-1]).to(device).T]
        outputs = function(*(x.requires_grad_() for x in inputs))
        gradients = torch.autograd.grad(outputs[0].sin().sum(), inputs, materialize_grads=True)
        return [t.detach().cpu() for t in (*outputs, *gradients)]

    compiled = torch.compile(graph, dynamic=False, fullgraph=True)
    for call in range(CALLS + 1):
        torch.testing.assert_close(run(compiled, call), run(graph, call), rtol=1e-3, atol=1e-4)
    assert launches(run, compiled, 0) < launches(run, graph, 0, is_replay=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0.5 * x * (1 + torch.tanh(0.79 * (x + 0.044 * x**3))),
        lambda x: (x.sin().view(4, 12).T * 2).contiguous().cos(),
        lambda x: ((x - 1).exp() * x).sum(0),
    ],
    ids=["gelu", "through views", "into a reduction"],
)
def test_a_chain_is_one_launch(function, device, launches):
    compiled = warm(function, x := torch.randn(6, 8, device=device))
    assert launches(compiled, x) == 1
    torch.testing.assert_close(compiled(x).cpu(), function(x.cpu()))


def test_a_chain_with_more_inputs_than_a_launch_can_bind(device, launches):
    inputs = [torch.randn(5, device=device) for _ in range(40)]
    compiled = warm(lambda *terms: sum(term * (number + 2) for number, term in enumerate(terms)), *inputs)
    assert launches(compiled, *inputs) < 12
    expected = sum(term.cpu() * (number + 2) for number, term in enumerate(inputs))
    torch.testing.assert_close(compiled(*inputs).cpu(), expected, rtol=1e-5, atol=1e-4)


def test_an_input_is_read_before_it_is_overwritten(device):
    def swap(a, b):
        old = a.T * 2
        a.copy_(b + a.T)
        b.copy_(old + 1)

    expected = [torch.randn(40, 40), torch.randn(40, 40)]
    ours, compiled = [t.to(device) for t in expected], torch.compile(swap)
    for _ in range(CALLS + 1):
        compiled(*ours), swap(*expected)
    torch.testing.assert_close([t.cpu() for t in ours], expected)


def test_a_cache_is_updated_in_place(device, launches):
    def step(cache, place, x):
        cache.index_copy_(0, place, x)
        return cache.sum(0)

    args = torch.zeros(9, 4, device=device), torch.tensor([2], device=device), torch.ones(1, 4, device=device)
    assert launches(warm(step, *args), *args) <= launches(step, *args, is_replay=False)
    assert args[0].sum(1).tolist() == [0, 0, 4, *[0] * 6]


def test_ops_on_the_host_run_on_every_call(device, launches):
    def noisy(x, weights):
        return ((x.sin() * 2 + torch.rand(3).to(x.device)).cos() * weights.softmax(0).to(x.device)).exp()

    compiled = warm(noisy, x := torch.randn(3, device=device), weights := torch.randn(3))
    launches(compiled, x, weights)
    results = [(torch.manual_seed(5), function(x, weights.flip(0)).cpu())[1] for function in (compiled, noisy)]
    torch.testing.assert_close(*results)


def test_a_bad_index_raises_from_a_replay(device):
    table, rows = torch.randn(4, 3, device=device), torch.tensor([1], device=device)
    compiled = warm(lambda rows: F.embedding(rows, table).sin() * 2, rows)
    with pytest.raises(IndexError):
        compiled(rows + 7).cpu()
    torch.testing.assert_close(compiled(rows).cpu(), table[1:2].cpu().sin() * 2)


def test_plans_hold_no_memory_even_after_interrupts(device):
    x, times = torch.randn(64, 64, device=device, requires_grad=True), random.Random(0)
    # Dynamo swallows an interrupt that comes while one of its guards runs Python.
    unguarded = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(lambda x: ((x @ x).sin() @ x).cos().sum(), options=unguarded)
    gc.collect()
    before = torch.wgpu.memory_allocated()
    expected = [torch.autograd.grad(compiled(x), x)[0].cpu() for _ in range(CALLS)][-1]
    for _ in range(40):
        interrupted(lambda: torch.autograd.grad(compiled(x), x)[0].cpu(), times.uniform(0.0005, 0.01))
    assert torch.equal(torch.autograd.grad(compiled(x), x)[0].cpu(), expected)
    gc.collect()
    assert torch.wgpu.memory_allocated() == before


def gpt2():
    config = transformers.GPT2Config(n_layer=3, n_embd=32, n_head=2, vocab_size=50, use_cache=False)
    return transformers.GPT2LMHeadModel(config), {"input_ids": (tokens := torch.randint(50, (2, 9))), "labels": tokens}


def resnet():
    config = transformers.ResNetConfig(embedding_size=4, depths=[1], hidden_sizes=[8], layer_type="basic")
    batch = {"pixel_values": torch.randn(4, 3, 16, 16), "labels": torch.randint(2, (4,))}
    return transformers.ResNetForImageClassification(config), batch


@pytest.mark.parametrize("build", [gpt2, resnet])
def test_a_model_under_torch_compile(build, device, launches):
    model, batch = build()
    models, batch = [model.to(device), copy.deepcopy(model)], {name: t.to(device) for name, t in batch.items()}
    models[0].compile()

    def step(model):
        torch.manual_seed(1)
        model.zero_grad()
        model(**batch).loss.backward()

    for _ in range(CALLS):
        step(models[0]), step(models[1])
    assert launches(step, models[0]) < launches(step, models[1], is_replay=False)
    ours, expected = ([t.cpu() for t in (*m.buffers(), *(p.grad for p in m.parameters()))] for m in models)
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "sides, value, merges", [((2, 2, 1, 1), 0.0, True), ((0, 1, 0, 1), 0.0, False), ((1, 1, 1, 1), 0.5, False)]
)
def test_even_zero_padding_joins_the_convolution(sides, value, merges, device, launches):
    def forward(x, weight):
        return F.conv2d(F.pad(x, sides, "constant", value), weight, None, (1, 2), (1, 0), (1, 1), 1)

    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 6, 7), (4, 3, 3, 3))]
    compiled = warm(forward, *inputs)
    assert (launches(compiled, *inputs) < launches(forward, *inputs, is_replay=False)) == merges
    results = [[out := f(*inputs), *torch.autograd.grad(out, inputs, out)] for f in (compiled, forward)]
    torch.testing.assert_close(*([t.cpu() for t in side] for side in results))


def test_batch_norm_and_its_activation_take_three_launches_and_two_for_bookkeeping(device, launches):
    """Those count the batch, and back up the bias, which the script may change before a second derivative."""
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.ReLU()).to(device)
    compiled = warm(model, x := torch.randn(4, 3, 5, 5, device=device))
    assert launches(compiled, x) == 5 and model[0].num_batches_tracked == CALLS + 1
    torch.testing.assert_close(model[0].running_mean.cpu(), x.mean((0, 2, 3)).cpu() * (1 - 0.9 ** (CALLS + 1)))
