"""Decorated functions that call backward, clip and step, beside eager mode."""

import copy
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.distributions import Categorical, Normal
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import lr_scheduler

import torch_hwsel as hw
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.updates.plan import Plan

from .scripts import STEPS, Net, assert_same, report

pytestmark = pytest.mark.usefixtures("without_inductor")
SETTLED = STEPS + 3


@pytest.fixture
def replays(monkeypatch):
    """Counts the calls that were one graph."""
    calls, finish = [], Plan.finish
    monkeypatch.setattr(Plan, "finish", lambda *args: calls.append(1) or finish(*args))
    return calls


def usual(s, x, y):
    loss = F.cross_entropy(s.model(x), y)
    s.optimizer.zero_grad()
    loss.backward()
    norm = clip_grad_norm_(s.model.parameters(), 0.5)
    s.optimizer.step()
    return loss, norm


def compare(device, function=usual, make=lambda weights: optim.Adam(weights, 0.01), habit=None, schedule=None):
    """The habit runs after the step has settled, and more steps follow. It returns the compiled function."""
    torch.manual_seed(0)
    start, seen = Net().to(device), []
    for wrap in (lambda function: function, hw.compile):
        torch.manual_seed(1)
        s = types.SimpleNamespace(model=copy.deepcopy(start), log=[], dice=torch.Generator().manual_seed(2))
        s.optimizer = make([*s.model.parameters()])
        s.scheduler, s.function = schedule and schedule(s.optimizer), wrap(function)

        def step(count=1, size=6, s=s):
            for _ in range(count):
                batch = torch.randn(size, 8, generator=s.dice), torch.randint(4, (size,), generator=s.dice)
                result = s.function(s, *(t.to(device) for t in batch))
                s.log.append((result, [weight.grad for weight in s.model.parameters()]))

        step(SETTLED)
        if habit:
            habit(s, step)
        step(3)
        state = s.optimizer.state_dict()
        places = [(name, t.device, t.dtype) for each in state["state"].values() for name, t in each.items()]
        seen.append([s.log, s.model.state_dict(), state, places, torch.rand(2, device=device)])
    assert_same(seen[1], seen[0], 2e-3)
    assert "disagrees" not in str(report(s.function))
    return s.function


def assert_whole(device, replays, function, at_least=3):
    assert len(replays) >= at_least or not BACKENDS[device.type].graph_pool, str(report(function))


def groups(weights):
    return [{"params": weights[:3], "weight_decay": 0.0, "lr": 0.003}, {"params": weights[3:]}]


OPTIMIZERS = {
    "Adam": lambda weights: optim.Adam(weights, 0.01),
    "AdamW in groups": lambda weights: optim.AdamW(groups(weights), 0.01, weight_decay=0.3),
    "Adam with options": lambda weights: optim.Adam(weights, 0.01, (0.5, 0.9), 1e-3, 0.2, True, maximize=True),
    "fused": lambda weights: optim.AdamW(weights, 0.01, fused=True),
    "SGD": lambda weights: optim.SGD(weights, 0.1),
    "SGD with momentum": lambda weights: optim.SGD(weights, 0.1, 0.9, weight_decay=0.1, nesterov=True),
}


@pytest.mark.parametrize("name", [pytest.param("Adam", marks=pytest.mark.versions), *[*OPTIMIZERS][1:]])
def test_a_step_is_one_graph(name, device, replays, compiles):
    assert_whole(device, replays, function := compare(device, make=OPTIMIZERS[name]))
    assert compiles() == 1 and report(function).compiled_share == 1, str(report(function))


def zeroes_first(s, x, y):
    s.model.zero_grad(set_to_none=True)
    (loss := F.cross_entropy(out := s.model(x), y)).backward()
    s.optimizer.step()
    return loss.detach(), out


def zeroes_last(s, x, y):
    F.cross_entropy(s.model(x), y).backward()
    s.optimizer.step()
    s.optimizer.zero_grad()


def reads_the_loss(s, x, y):
    loss, norm = usual(s, x, y)
    s.log.append(loss.detach() + norm * s.model.last.weight.detach().sum())
    return round(loss.item(), 2)


def steps_a_scheduler(s, x, y):
    loss = F.cross_entropy(s.model(x), y)
    loss.backward()
    s.optimizer.step()
    s.scheduler.step()
    s.optimizer.zero_grad()


def keeps_its_books(s, x, y):
    s.model.train()
    s.optimizer.zero_grad()
    with torch.autocast(x.device.type, enabled=False):
        s.model.latest = loss = F.cross_entropy(out := s.model(x), y)
    (loss / 2).backward()
    s.optimizer.step()
    return {"loss": s.model.latest.detach(), "accuracy": (out.argmax(1) == y).float().mean()}


def returns_every_type(s, x, y):
    is_right = (best := (out := s.model(x)).argmax(1)) == y
    loss, across = F.cross_entropy(out, y), out.detach().T.double()
    s.optimizer.zero_grad()
    loss.backward()
    norm = clip_grad_norm_(s.model.parameters(), 0.5)
    s.optimizer.step()
    return best, norm, loss, is_right, across, norm.detach(), loss


def clips_values(s, x, y):
    s.optimizer.zero_grad()
    F.cross_entropy(s.model(x), y).backward()
    nothing = clip_grad_value_(s.model.parameters(), clip_value=0.02)
    norm = clip_grad_norm_(parameters=s.model.last.parameters(), max_norm=0.01, norm_type=1)
    s.optimizer.step()
    return nothing, norm


@pytest.mark.versions
@pytest.mark.parametrize(
    "function", [zeroes_first, zeroes_last, steps_a_scheduler, keeps_its_books, returns_every_type, clips_values]
)
def test_other_orders(function, device, replays):
    def schedule(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step % 3)

    assert_whole(device, replays, compare(device, function, schedule=schedule))


def reads_gradients(s, x, y):
    s.optimizer.zero_grad()
    F.cross_entropy(s.model(x), y).backward()
    size = s.model.last.weight.grad.norm()
    s.model.last.bias.grad.mul_(-size)
    s.optimizer.step()
    return size, s.optimizer.state[s.model.last.bias]["exp_avg"].clone()


def sets_the_rate(s, x, y):
    s.optimizer.param_groups[0]["lr"] = 0.03 - s.optimizer.param_groups[0]["lr"]
    return usual(s, x, y)


def sets_the_rate_late(s, x, y):
    s.optimizer.zero_grad()
    F.cross_entropy(s.model(x), y).backward()
    for group in s.optimizer.param_groups:
        group["lr"] = 0.03 if group["lr"] == 0.01 else 0.01
    s.optimizer.step()


def sets_a_gradient(s, x, y):
    s.optimizer.zero_grad()
    s.model.last.bias.grad = x[0, :4] * 9
    F.cross_entropy(s.model(x), y).backward()
    s.optimizer.step()


def accumulates(s, x, y):
    F.cross_entropy(s.model(x), y).backward()
    s.optimizer.step()
    return s.model.last.weight.detach() + 0


def goes_twice(s, x, y):
    return usual(s, x, y), usual(s, -x, y)


def leaves_a_backward(s, x, y):
    other = s.model.last.bias.sin().sum()
    usual(s, x, y)
    return other * 0


def has_a_closure(s, x, y):
    def closure():
        s.optimizer.zero_grad()
        (loss := F.cross_entropy(s.model(x), y)).backward()
        return loss

    return s.optimizer.step(closure)


def samples(s, x, y):
    loss = -Categorical(logits=s.model(x)).log_prob(y).mean()
    s.optimizer.zero_grad(set_to_none=False)
    loss.backward()
    clip_grad_norm_(s.model.parameters(), max_norm=0.1, norm_type=1, error_if_nonfinite=True)
    s.optimizer.step()


@pytest.mark.parametrize(
    "function",
    [
        reads_the_loss,
        reads_gradients,
        sets_the_rate,
        sets_the_rate_late,
        sets_a_gradient,
        accumulates,
        goes_twice,
        leaves_a_backward,
        has_a_closure,
        samples,
    ],
)
def test_steps_that_do_more(function, device):
    def copied(s, step):
        s.log[:] = [] if function in (accumulates, samples) else s.log  # Those change their gradients in place.

    assert "__del__" not in str(report(compare(device, function, habit=copied)))


@pytest.mark.versions
def test_gradients_that_the_step_does_not_use_are_added_in_place(device, replays):
    """As a critic's are in an actor's step. The log holds each earlier gradient, and so sees it grow."""

    def habit(s, step):
        s.model.zero_grad()
        step(4)
        if device.type != "wgpu":  # It has no sparse tensors.
            s.model.last.bias.grad = s.model.last.bias.grad.to_sparse()
        step()

    function = compare(device, zeroes_first, lambda weights: optim.Adam(weights[:-2], 0.01), habit)
    assert_whole(device, replays, function, at_least=9)


def test_a_function_that_only_accumulates_is_one_graph(device, replays):
    def accumulate(s, x, y):
        (loss := F.cross_entropy(s.model(x), y)).backward()
        return loss

    assert_whole(device, replays, compare(device, accumulate))


def test_another_optimizer_steps_after_the_graph(device, replays):
    assert_whole(device, replays, compare(device, make=lambda weights: optim.RMSprop(weights, 0.003)))


def test_settings_that_keep_changing_are_not_built_in(device, replays):
    function = compare(device, steps_a_scheduler, schedule=lambda each: lr_scheduler.OneCycleLR(each, 0.02, 40))
    assert not replays and report(function).compiled_share > 0.2


def resumes(s, step):
    state = copy.deepcopy(s.optimizer.state_dict())
    step(2)
    s.optimizer.load_state_dict(state)
    step(3)


def resets_the_count(s, step):
    for state in s.optimizer.state.values():
        state["step"].zero_()


def steps_eagerly(s, step):
    usual(s, torch.ones(6, 8).cumsum(0).to(s.model.last.bias.device), s.model.last.bias.new_zeros(6).long())


def changes_settings(s, step):
    s.optimizer.param_groups[0].update(lr=torch.tensor(0.02), eps=0.01, betas=(0.3, 0.5), weight_decay=0.5)
    step(3)


def hooks_a_weight(s, step):
    s.model.last.bias.register_hook(lambda gradient: s.log.append(gradient + 0) or -gradient)


def hooks_the_optimizer(s, step):
    s.optimizer.register_step_post_hook(lambda *args: s.log.append("stepped"))


HABITS = [resumes, resets_the_count, steps_eagerly, changes_settings, hooks_a_weight, hooks_the_optimizer]
HABITS += [
    lambda s, step: step(1, size=3),
    lambda s, step: s.model.first.requires_grad_(),
    lambda s, step: s.model.last.bias.requires_grad_(False),
    lambda s, step: setattr(s.model.last.weight, "data", -s.model.last.weight.data),
    lambda s, step: setattr(s, "optimizer", optim.SGD(s.model.parameters(), 0.1, 0.5)),
    lambda s, step: s.optimizer.add_param_group(
        {"params": [s.__dict__.setdefault("new", nn.Parameter(torch.ones(1)))]}
    ),
]


@pytest.mark.parametrize("habit", HABITS)
def test_late_changes(habit, device, replays):
    assert_whole(device, replays, compare(device, habit=habit), at_least=1)


def test_autograd_sees_the_step_and_the_spent_loss(device):
    def habit(s, step):
        pending = (s.model.last.weight * s.model.last.weight).sum()
        step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            pending.backward()
        with pytest.raises(RuntimeError, match="second time"):
            s.log[-1][0][0].backward()

    compare(device, habit=habit)


@pytest.fixture
def validating(monkeypatch):
    """Another test's torch.compile may have switched the checks off for the whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


def learns_a_policy(s, x, y):
    out = s.model(x)
    discrete, continuous = Categorical(logits=out), Normal(out, s.model.last.bias.exp())
    loss = -discrete.log_prob(y).mean() - discrete.entropy().mean() - continuous.log_prob(x[:, :4]).mean()
    s.optimizer.zero_grad()
    loss.backward()
    clip_grad_norm_(s.model.parameters(), 0.5)
    s.optimizer.step()
    return loss


@pytest.mark.versions
@pytest.mark.parametrize("is_training", [True, False], ids=["with dropout", "without"])
def test_a_distribution_is_checked_after_the_graph_and_an_invalid_one_steps_nothing(
    is_training, device, replays, validating
):
    def habit(s, step):
        s.model.train(is_training)
        step(SETTLED)
        x, y = torch.ones(6, 8, device=device).cumsum(0), torch.zeros(6, dtype=torch.long, device=device)
        with pytest.raises(ValueError, match=r"Expected value argument .*of .*distribution Categorical"):
            s.function(s, x, y + 4)
        step()
        buffers = copy.deepcopy([*s.model.buffers()])
        with pytest.raises(ValueError, match=r"Expected parameter logits .*of distribution Categorical"):
            s.function(s, x * torch.nan, y)
        for buffer, before in zip(s.model.buffers(), buffers, strict=True):
            buffer.copy_(before)

    assert_whole(device, replays, compare(device, learns_a_policy, habit=habit), at_least=6)


@pytest.mark.versions
def test_sampling_from_a_distribution_is_one_graph(device, compiles, validating):
    def act(logits):
        chances = Categorical(logits=logits.tanh())
        return (action := chances.sample()), chances.log_prob(action)

    seen, logits = [], torch.randn(6, 4, device=device)
    for function in (act, hw.compile(act)):
        torch.manual_seed(0)
        seen.append([function(logits) for _ in range(SETTLED)])
        with pytest.raises(ValueError, match=r"Expected parameter logits .*of distribution Categorical"):
            function(logits * torch.nan)
    assert_same(*seen)
    assert compiles() == 1


def test_inputs_may_be_expanded_sliced_or_learn_too(device, replays):
    seen, data, labels = [], torch.randn(SETTLED, 6, 16, device=device), torch.arange(4, device=device)
    for wrap in (lambda function: function, hw.compile):
        torch.manual_seed(0)
        s = types.SimpleNamespace(model=Net().to(device))
        s.optimizer, step = optim.Adam(s.model.parameters(), 0.01), wrap(usual)
        results = [step(s, x[:, ::2], labels[i % 4].expand(6)) for i, x in enumerate(data)]
        learning = data[0, :, :8].clone().requires_grad_()
        results += [step(s, learning, labels[0].expand(6)) for _ in range(2 * SETTLED)]
        seen.append([results, learning.grad, s.model.state_dict()])
    assert_same(seen[1], seen[0], 2e-3)
    assert_whole(device, replays, step)


@pytest.mark.versions
@pytest.mark.parametrize("register", ["register_hook", "register_prehook"])
def test_a_hook_on_the_node_that_accumulates_a_gradient_fires_in_each_step(register, device):
    fired, kept = [], []

    def make(weights):
        kept.append(torch.autograd.graph.get_gradient_edge(weights[-1]).node)
        getattr(kept[-1], register)(lambda *gradients: fired.append(len(kept)))
        return optim.Adam(weights)

    compare(device, make=make)
    assert fired.count(2) == fired.count(1) == SETTLED + 3
