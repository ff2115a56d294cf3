"""What models do in their `forward`, and what scripts then ask of the results."""

import contextlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_hwsel as hw

from .scripts import STEPS, Custom, Net, Script, compare, fastest_route, report, total

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor")]


SECOND = "second derivatives"


def check(function, habit, device, **options):
    return compare(lambda: Custom(function), habit, device, **options)


def penalty(s):
    """A gradient penalty, with the model called twice so that its buffers have moved on."""
    loss = total([s.model(s.batch()), s.model(s.batch())])
    slopes = torch.autograd.grad(loss, [*s.model.parameters()], create_graph=True, allow_unused=True)
    (loss + total(slopes)).backward()
    yield slopes


def hidden_and_loss(m, x):
    hidden = m.b(m.a(x).sin()).cos()
    return hidden, m.c(hidden).log_softmax(1).mean()


@pytest.mark.versions
def test_gradients_flow_from_one_output_to_another(device):
    def script(s):
        hidden, loss = s.model(s.batch())
        yield torch.autograd.grad(loss + hidden.sum(), hidden, retain_graph=True)
        hidden.register_hook(lambda gradient: -gradient)
        hidden.retain_grad()
        loss.backward()
        yield hidden.grad

    check(hidden_and_loss, script, device)


def test_an_ignored_output_gives_no_gradient_and_no_nan(device):
    def heads(m, x):
        trunk = m.a(x).sin()
        return m.b(trunk).cos(), (0 * m.c(trunk)).sqrt().detach() + (m.c(trunk) - m.c(trunk)).norm()

    def script(s):
        total(s.model(s.batch())[0]).backward()
        assert s.model.c.weight.grad is None
        yield s.gradients()

    check(heads, script, device)


def test_separate_outputs_have_separate_backwards(device):
    def script(s):
        first, second = s.model(s.batch())
        total(second).backward()
        yield s.gradients()
        total(first).backward()

    check(lambda m, x: (y := m.a(x).sin().exp(), m.b(y.detach()).cos()), script, device)


@pytest.mark.versions
def test_outputs_that_eager_mode_does_not_save_may_change(device):
    def logits_and_loss(m, x):
        logits = m.a(x.sin()) + 1
        return logits, (logits.view(3, 16) * 2).sigmoid().mean()

    def script(s):
        logits, loss = s.model(s.batch())
        with torch.no_grad():
            logits.zero_()
        loss.backward()
        yield logits

    check(logits_and_loss, script, device)


def test_changing_a_saved_input_raises_as_it_does_in_eager_mode(device):
    script = Script(hw.compile(Custom(lambda m, x: m.a(x.view(2, 3, 8)).sin()).to(device)), device)
    script.steps()
    out = script.model(x := script.batch())
    x.zero_()
    with pytest.raises(hw.HwselError, match="modified by an inplace operation"):
        out.sum().backward()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * gradient * ctx.saved_tensors[0] ** 2


def in_place(m, x):
    hidden = m.a(x).sin() * 2
    hidden[:, 0] = m.b(x)[:, 1]
    hidden += 1
    return hidden, F.relu(m.c(hidden).exp() - 1, inplace=True)


def moving_average(m, x):
    out = m.a(x - m.mean).sin()
    with torch.no_grad():
        m.mean.lerp_(x.mean(0), 0.5)
    return out


def with_autocast(m, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        hidden = m.a(x).sin()
        out = m.b(hidden).cos()
    return hidden, out, m.c(out.float()).sin()


def attention(m, x):
    q, k, v = (layer(x).view(1, 3, 2, 8).transpose(1, 2) for layer in (m.a, m.b, m.c))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.25).sin()


def unpacks(m, x):
    left, right = m.a(x.cos()).sin().chunk(2, 1)
    return left, m.b(torch.cat([right, left], 1)).sin()


def branches(m, x):
    hidden = m.a(x).sin()
    return m.b(hidden).cos() if hidden.sum() > 0 else m.c(hidden).cos()


def blocks(count):
    return nn.Sequential(*(Custom(lambda m, x: x + m.c(m.b(m.a(x).sin()).cos()).tanh() * 0.5) for _ in range(count)))


def block(m, x):
    return F.dropout(m.b(x).sin(), 0.5)


def chooses_attention(m, x):
    with sdpa_kernel(SDPBackend.MATH):
        hidden = attention(m, x)
    return m.head(hidden)


def teacher(m, x):
    with torch.no_grad():
        m.c.weight.lerp_(m.a.weight, 0.1)
        target = m.c(x).sin()
    return (m.a(x).sin() - target).square()


def fills_columns(m, x):
    y = torch.zeros_like(x)
    for column in range(3):
        y[:, column] = m.a(x + y.clone()).sin()[:, column]
    return y, m.b(y).sin()


def frozen_blocks(m, x):
    hidden = m.a(x).sin()
    with torch.no_grad():
        target = m.blocks(x)
    return hidden, (hidden + target).sin() * 2


FORWARDS = {
    "frozen blocks": frozen_blocks,
    "teacher": teacher,
    "fills columns": fills_columns,
    "transposed dropout": lambda m, x: F.dropout(m.a(x).T.sin(), 0.5).cos(),
    "returns views": lambda m, x: (y := m.a(x).sin().cos(), y, y.detach(), y[0], y.T, x.view(-1)),
    "selects by value": lambda m, x: m.b(m.a(x).sin()[x[:, 0] > -0.5]).cos().sum(0),
    "strided": lambda m, x: m.a(x).sin().as_strided((3, 3), (2, 3)).cos(),
    "custom function": lambda m, x: m.b(Cube.apply(m.a(x).sin())).cos(),
    "in place": in_place,
    "moving average": moving_average,
    "attention": attention,
    "unpacks": unpacks,
    "branches": branches,
    "noise": lambda m, x: m.b(m.a(x).sin() + torch.randn_like(x)) * (torch.rand_like(x), torch.rand_like(x))[1],
    "checkpoint": lambda m, x: m.c(checkpoint(block, m, m.a(x), use_reentrant=False)),
    "shared weights": lambda m, x: m.a(m.a(x).sin() + m.b.bias + m.c.bias[None]).cos(),
    "spectral norm": lambda m, x: m.spectral(x).sin(),
    "chooses attention": chooses_attention,
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_forward_and_its_second_derivative(name, device):
    def build():
        head = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
        spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
        return Custom(FORWARDS[name], mean=torch.zeros(8), spectral=spectral, head=head, blocks=blocks(3))

    # torch's own attention has no second derivative on a GPU.
    habit = (lambda s: s.steps(1)) if (name, device.type) == ("attention", "cuda") else penalty
    falls_back = SECOND if habit is penalty else None
    compare(build, habit, device, is_captured=name != "teacher", falls_back=falls_back)


@pytest.mark.parametrize("where", ["inside", "outside"])
def test_autocast(where, device):
    def build():
        model = Custom(with_autocast if where == "inside" else hidden_and_loss)
        if where == "outside":
            model.function = torch.autocast(device.type, torch.bfloat16)(model.function)
        return model

    compare(build, penalty, device, tolerance=0.1, falls_back=SECOND)


def test_autocast_around_the_call_and_not_around_the_backward(device):
    def script(s):
        for step in range(STEPS + 1):
            with torch.autocast(device.type, torch.bfloat16):
                loss = total(s.model(s.batch()))
            yield torch.autograd.grad(loss, s.model.a.weight, create_graph=step == STEPS)

    model = compare(lambda: Custom(hidden_and_loss), script, device, warms_up=False, tolerance=0.05, falls_back=SECOND)
    assert "bfloat16" in report(model).kinds[0].description and report(model).kinds[0].compile_seconds


def test_a_checkpoint_updates_running_statistics_twice_as_in_eager_mode(device):
    def forward(m, x):
        hidden = m.a(x).sin()
        return hidden, checkpoint(m.net, hidden, use_reentrant=False)

    model = compare(lambda: Custom(forward, net=Net()), lambda s: s.steps(1), device)
    assert "checkpoints and updates a buffer" in str(report(model))


def test_side_effects_happen_once(device, capsys):
    def forward(m, x):
        m.count += 1
        m.log.append(np.random.rand())
        print("called")
        return m.a(x).sin() * m.count

    def script(s):
        np.random.seed(0)
        s.model.log.clear()
        yield s.steps(12), s.model.count, s.model.log

    compare(lambda: Custom(forward, count=0, log=[]), script, device, warms_up=False, falls_back="graph breaks")
    assert capsys.readouterr().out.count("called") == 24


def test_inputs_that_share_memory(device):
    def forward(m, x, other=None):
        other = x.clone() if other is None else other
        x.mul_(2)
        return m.a(other.sin())

    def script(s):
        x = s.batch()
        for step in range(STEPS + 2):
            out = s.model(x.copy_(s.batch()), x.view_as(x) if step == STEPS else s.batch())
            if step < STEPS:
                total(out).backward()
            yield out, x.clone()

    model = check(forward, script, device, warms_up=False)
    assert report(model).kinds[0].route == fastest_route(device)


@pytest.mark.versions
@pytest.mark.parametrize("has_autocast", [True, False], ids=["autocast and no_grad", "no_grad"])
def test_an_error_is_torchs_own_and_leaves_no_mode_on(has_autocast, device):
    def forward(m, x):
        autocast = torch.autocast(x.device.type, torch.bfloat16) if has_autocast else contextlib.nullcontext()
        with autocast, torch.no_grad():
            rows = F.embedding((x[:, 0] > 100).long() * 1000, m.b.weight).sum(0, keepdim=True)
        return m.a(x + rows).sin()

    def script(s):
        with pytest.raises(IndexError) if device.type != "cuda" else contextlib.nullcontext():
            s.model(s.batch() + (1000 if device.type != "cuda" else 0)).cpu()  # On CUDA it would end the process.
        yield torch.is_grad_enabled(), torch.is_autocast_enabled(device.type), s.step()

    check(forward, script, device)


def test_repeated_blocks_compile_once(device, partitions):
    def build():
        return nn.Sequential(nn.Linear(8, 8), *blocks(5))

    compare(build, penalty, device, falls_back=SECOND)
    assert len(partitions) == 1


def test_a_whole_training_step_as_a_function(device):
    def run(wrap):
        torch.manual_seed(0)
        script = Script(Net().to(device), device)
        optimizer = torch.optim.AdamW(script.model.parameters(), 0.01)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = total(script.model(x))
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, torch.stack([step(script.batch()) for _ in range(STEPS + 3)]).cpu()

    (step, ours), (_, expected) = run(hw.compile), run(lambda function: function)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=0)
    assert report(step).kinds[0].route != "eager"


class Tagged(torch.Tensor):
    pass


UNCOMPILED = {
    "a tensor subclass": lambda m, x: m.a(x.as_subclass(Tagged)).sin().as_subclass(torch.Tensor),
    "a sparse tensor": lambda m, x: torch.sparse.mm(torch.eye(6, device=x.device).to_sparse(), m.a(x).sin()).cos(),
    "torch.cond": lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (m.a(x).tanh(),)),
}


@pytest.mark.parametrize("name", UNCOMPILED)
def test_what_is_not_compiled_still_runs(name, device):
    if device.type == "wgpu":
        name = "a tensor subclass"  # It has no sparse tensors, and torch.cond would compile itself.
    model = compare(lambda: Custom(UNCOMPILED[name]), lambda s: s.steps(), device, False, falls_back="1 compile in")
    # Traced in pieces, torch.cond would lose its own compile once Lightning has wrapped torch.compile.
    assert name != "torch.cond" or "the graph breaks" not in str(report(model))


def test_anomaly_detection_names_torchs_own_op(device):
    script = Script(hw.compile(Custom(lambda m, x: (m.a(x).sin() * x.abs()).abs().sqrt()).to(device)), device)
    script.steps()
    with pytest.warns(UserWarning), torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="AbsBackward"):
        script.model(script.batch() * 0).sum().backward()
