"""Programs that torch.compile gets wrong, on some device or version. They go through the device's real compiler."""

import functools
import gc
import logging
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_hwsel as hw
from torch_hwsel.compiler.backends import BACKENDS

from .scripts import Custom, assert_compiled, report

pytestmark = [pytest.mark.slow, pytest.mark.versions, pytest.mark.usefixtures("lenient")]


def compiled_or_caught(model):
    """Which of the two depends on whether this version of torch has the bug."""
    (kind,) = report(model).kinds
    assert kind.route != "eager" or "disagrees with eager mode" in str(kind), str(kind)


def test_ceil_mode_average_pool_gradient(device):
    """pytorch#198119"""
    model = hw.compile(nn.Sequential(nn.ReLU(), nn.AvgPool2d(2, 2, ceil_mode=True)))
    for call in range(1, 12):
        x = torch.ones(1, 2, 7, 7, device=device, requires_grad=True)
        model(x).sum().backward()
        corner = x.grad[0, 0, -1, -1].item()  # alone in its window
        assert corner == 1.0, f"call {call}: expected 1.0, got {corner}"
    compiled_or_caught(model)


def test_kept_output_is_not_the_buffer(device):
    """pytorch#195451"""

    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("slots", torch.zeros(5, 4))

        def forward(self, rows):
            state = self.slots.slice_scatter(rows, 0, 1, 3)
            self.slots.copy_(state)
            return state

    model = hw.compile(Memory().to(device))
    with torch.no_grad():
        kept = [model(torch.full((2, 4), float(step), device=device)) for step in range(11)]
    got = [int(state[1, 0]) for state in kept]
    assert got == list(range(11)), f"expected 0 to 10, got {got}"
    compiled_or_caught(model)


def test_division_by_one_gives_a_new_tensor(device):
    """pytorch#197893"""

    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.value, self.temperature = nn.Linear(8, 1), 1.0

        def forward(self, scores):
            return scores / self.temperature, self.value(scores).tanh()

    model = hw.compile(Head().to(device))
    for call in range(1, 12):
        scores = torch.ones(2, 8, device=device)
        with torch.no_grad():
            model(scores)[0][:, 0] = -100.0
        assert scores[0, 0].item() == 1.0, f"call {call}: the input should stay 1.0, and is {scores[0, 0].item()}"
    compiled_or_caught(model)


def test_in_place_op_after_an_idle_dropout(device):
    """pytorch#195422"""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.drop, self.act = nn.Parameter(torch.ones(4)), nn.Dropout(0.0), nn.ReLU(inplace=True)

        def forward(self, x):
            hidden = x * self.gain
            return self.act(self.drop(hidden)) + hidden

    model = hw.compile(Block().to(device))
    for call in range(1, 12):
        got = model(torch.tensor([-2.0, -1.0, 1.0, 2.0], device=device)).tolist()
        assert got == [0, 0, 2, 4], f"call {call}: expected [0, 0, 2, 4], got {got}"
    compiled_or_caught(model)


def test_history_buffer_shifts_by_one_row(device):
    """pytorch#197829"""

    class History(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("frames", torch.zeros(4, 8))

        def forward(self, x):
            self.frames[1:] = self.frames[:-1].clone()
            return x + self.frames.sum(0)

    model = hw.compile(History().to(device))
    for step in range(1, 12):
        with torch.no_grad():
            model(torch.ones(8, device=device))
        model.frames[0] = step
        got, want = model.frames[:, 0].tolist(), [max(step - age, 0) for age in range(4)]
        assert got == want, f"call {step}: expected {want}, got {got}"
    compiled_or_caught(model)


def test_uint8_wraps(device):
    f = hw.compile(lambda x: (torch.arange(4, device=device).to(torch.uint8) * 100).long() + x)
    got = [f(torch.zeros(4, dtype=torch.long, device=device))[3].item() for _ in range(12)]
    assert got == [44] * 12, got
    compiled_or_caught(f)


def test_a_global_shuffle_goes_on_shuffling(device):
    def f(x):
        order = list(range(8))
        random.shuffle(order)
        return x[order] * 2 + 1

    x, seen = torch.arange(8, device=device), []
    for each in (f, hw.compile(f)):
        random.seed(0)
        seen.append(["".join(str(n // 2) for n in each(x).tolist()) for _ in range(12)])
    assert seen[1] == seen[0], (seen[1][5:], seen[0][5:])
    assert report(each).kinds[0].compile_seconds


def test_a_generator_of_the_scripts_goes_on_drawing(device):
    rng, twin = random.Random(0), random.Random(0)
    f = hw.compile(lambda x: x.cos() * rng.randint(1, 99))
    got = [round(f(torch.zeros(4, device=device))[0].item()) for _ in range(12)]
    expected = [twin.randint(1, 99) for _ in range(12)]
    assert got == expected, (got, expected)
    assert "`random`" in str(report(f))


def test_a_cache_is_used(device):
    @functools.lru_cache
    def projection(n):
        return torch.randn(n, n, device=device)

    f = hw.compile(lambda x: (x @ projection(4)).tanh())
    got = [round(f(torch.ones(4, device=device))[0].item(), 3) for _ in range(12)]
    assert len(set(got)) == 1, got
    assert_compiled(f)


def test_a_key_appears_in_dunder_dict(device):
    class Net(nn.Module):
        def forward(self, x):
            return x.cos() * self.__dict__.get("gain", 1)

    model, x = hw.compile(Net()), torch.zeros(4, device=device)
    for _ in range(12):
        model(x)
    model.gain = 3
    assert round(got := model(x)[0].item()) == 3, got
    assert "`__dict__`" in str(report(model))


def test_an_except_clause_runs(device, monkeypatch):
    monkeypatch.delenv("HWSEL_WGPU_STRICT")  # That device has no Cholesky kernel.
    eye = torch.eye(4, device=device)

    @hw.compile
    def f(a):
        try:
            return torch.linalg.cholesky(a * 2) + 1
        except RuntimeError:  # the usual retry with jitter
            return torch.linalg.cholesky(a * 2 + eye) + 1

    for _ in range(12):
        f(eye)
    assert f(eye * 0)[0, 0].item() == 2
    assert "`try` block" in str(report(f))


def test_an_assert_raises_its_own_error(device):
    @hw.compile
    def f(x):
        assert x.isfinite().all(), "bad batch"
        return x.sin() * 2

    for _ in range(12):
        f(torch.ones(4, device=device))
    with pytest.raises(AssertionError, match="bad batch"):
        f(torch.full((4,), torch.nan, device=device)).cpu()
    assert_compiled(f)


def test_transformer_encoder_padding_is_zero(device):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model = hw.compile(nn.TransformerEncoder(layer, 1).to(device).eval())
    x, mask = torch.randn(2, 3, 8).to(device), torch.tensor([[False, False, True], [False] * 3], device=device)
    with torch.no_grad():
        pooled = [model(x, src_key_padding_mask=mask).mean(1).cpu() for _ in range(12)]
    torch.testing.assert_close(pooled[-1], pooled[0], atol=1e-4, rtol=1e-4)
    assert report(model).kinds[0].compile_seconds


def test_an_assignment_to_data_is_kept(device):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.key = nn.Parameter(torch.zeros(4), requires_grad=False)

        def forward(self, x):
            self.key.data = self.key.data + x
            return x.sin() * 2

    model = hw.compile(Net().to(device))
    for _ in range(14):
        model(torch.ones(4, device=device))
    assert model.key[0].item() == 14, model.key[0].item()
    assert "`.data`" in str(report(model))


def test_reentrant_checkpoint_trains_only_what_eager_mode_does(device):
    a, b = nn.Linear(4, 4).to(device), nn.Linear(4, 4).to(device)
    f = hw.compile(lambda x: b(checkpoint(a, x, use_reentrant=True)).tanh())
    got = []
    for _ in range(12):
        f(torch.ones(2, 4, device=device)).sum().backward()
        got.append(a.weight.grad is not None)
    assert not any(got), got
    assert_compiled(f)


def test_data_swapped_between_forward_and_backward(device):
    model = hw.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device))
    x, kept, got = torch.ones(2, 4, device=device), model[2].weight.data, []
    for _ in range(12):
        model.zero_grad()
        model[2].weight.data = kept * 2  # noisy or binarized weights, put back before the backward
        loss = model(x).sum()
        model[2].weight.data = kept
        loss.backward()
        got.append(model[0].bias.grad.cpu())
    torch.testing.assert_close(got[-1], got[0])
    assert_compiled(model)


def test_dropped_models_leave_few_objects(device, monkeypatch):
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])  # pytest would keep each record.
    counts = []
    for _ in range(12):
        model = hw.compile(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device))
        for _ in range(10):
            model(torch.ones(4, 8, device=device)).sum().backward()
        del model
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert (each := (counts[-1] - counts[1]) / 10) < 100, f"{each} objects a model"


def test_a_pipeline_is_still_itself(device):
    """As with a diffusers pipeline, which is callable and is no Module."""

    class Pipeline:
        def __init__(self):
            self.net, self.steps = nn.Hardtanh(-99, 99), 2

        def __call__(self, x):
            for _ in range(self.steps):
                x = self.net(x) + 1
            return x

    pipeline = hw.compile(Pipeline())
    pipeline.steps = 5
    assert pipeline(torch.zeros(1, device=device)).item() == 5 and isinstance(pipeline, Pipeline)
    assert report(pipeline.net).eager_calls


def test_a_function_mode_acts_once(device):
    class Shift(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            return result + 1 if function is torch.sin else result

    f, x = hw.compile(lambda x: torch.sin(x) * 2), torch.zeros(4, device=device)
    with Shift():
        got = [f(x) for _ in range(12)]
    assert (got := [round(y[0].item()) for y in got]) == [2] * 12, got
    assert "function mode" in str(report(f))


def test_a_view_of_a_slice(device):
    f, x = hw.compile(lambda x: x.as_strided((4,), (1,), 0).sin() * 2), torch.arange(12.0, device=device)
    for _ in range(30):
        torch.testing.assert_close(f(x[6:]), x[:4].sin() * 2)
    assert "by its offsets" in str(report(f))


def test_a_result_whose_sizes_vary_keeps_its_strides(device, monkeypatch):
    """On a GPU, Inductor pads the rows of a classifier's few logits."""

    def padding(graph, examples, place):
        output = graph.graph.output_node()
        if (result := output.args[0][0]).meta["example_value"].dim() == 2:
            with graph.graph.inserting_before(output):
                turned = graph.graph.call_method("contiguous", (graph.graph.call_method("t", (result,)),))
                output.args = ((graph.graph.call_method("clone", (graph.graph.call_method("t", (turned,)),)),),)
            graph.recompile()
        return backend.compile(graph, examples, place)

    backend = BACKENDS[device.type]
    monkeypatch.setitem(BACKENDS, device.type, backend._replace(compile=padding))
    model = hw.compile(Custom(lambda m, x: m.a(x).sin()).to(device))
    for rows in range(2, 16):
        assert model(torch.randn(rows, 8, device=device)).view(-1).shape == (8 * rows,)
    assert_compiled(model)
