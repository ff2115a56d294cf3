"""Runs one script twice, eagerly and through `hw.compile`, and compares all that it yields."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_hwsel as hw
from torch_hwsel import _torch_private as private
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.cudagraphs import policy
from torch_hwsel.compiler.passes import checkpoints
from torch_hwsel.compiler.routing import dispatcher, specialization, timing

# Up to the call that compiles, then the one that is captured, and a replay.
STEPS = dispatcher.COMMON + specialization.WARM_UP + policy.COMMON + 1


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """Models this small may be slower compiled, and must stay compiled all the same."""
    monkeypatch.setattr(timing, "CLOSE", math.inf)


def _steps(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def interpreted(graph, inputs, place):
    """AOTAutograd's graphs run as they are, which saves the C++ compiler's seconds. It still checks strides."""
    is_static = [isinstance(t, torch.Tensor) and all(type(n) is int for n in (*t.shape, *t.stride())) for t in inputs]
    expected = {i: _steps(t) for i, t in enumerate(inputs) if is_static[i]}
    run = private.aot_autograd(
        graph, inputs, lambda aten: lambda args: torch.fx.Interpreter(aten).boxed_run(args), checkpoints.rewrite
    )

    def checked(*args):
        assert {i: _steps(args[i]) for i in expected} == expected
        return run(*args)

    return checked


@pytest.fixture
def without_inductor(monkeypatch, request):
    """`--inductor` leaves it in."""
    if not request.config.getoption("--inductor"):
        monkeypatch.setitem(BACKENDS, "cpu", BACKENDS["cpu"]._replace(compile=interpreted))


class Net(nn.Module):
    """It has buffers, dropout, a frozen layer and a Python number."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Linear(16, 4)
        self.first.requires_grad_(False)
        self.scale = 1.5

    def forward(self, x):
        return self.last(F.dropout(self.norm(self.first(x)).tanh(), 0.25, self.training)) * self.scale


class Custom(nn.Module):
    """`function(self, x)`, over three layers and whatever else it is given."""

    def __init__(self, function, **more):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8) for _ in range(3))
        self.function = function
        for name, value in more.items():
            setattr(self, name, nn.Buffer(value) if type(value) is torch.Tensor else value)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def total(outputs):
    return sum(t.float().square().mean() for t in private.leaves(outputs) if getattr(t, "requires_grad", False))


class Script:
    def __init__(self, model, device):
        self.model, self.device, self._data = model, device, torch.Generator().manual_seed(1)

    def batch(self, size=6):
        return torch.randn(size, 8, generator=self._data).to(self.device)

    def gradients(self):
        return [p.grad for p in self.model.parameters()]

    def update(self):
        with torch.no_grad():
            for p in self.model.parameters():
                if p.grad is not None:
                    p -= 0.02 * p.grad.clamp(-1, 1)
        self.model.zero_grad()

    def step(self, size=6):
        outputs = self.model(self.batch(size))
        total(outputs).backward()
        gradients = self.gradients()
        self.update()
        return outputs, gradients

    def steps(self, count=STEPS):
        return [self.step() for _ in range(count)]


def report(model):
    """This model's entry, among those of any others that are still alive."""
    found = vars(model)[private.CALL_ATTRIBUTE].dispatcher if isinstance(model, nn.Module) else model.dispatcher
    dispatchers = [*dispatcher.DISPATCHERS.values()]
    return hw.acceleration().models[dispatchers.index(found)]


def fastest_route(device, is_captured=True):
    backend = BACKENDS[device.type]
    return "replayed" if backend.graph_pool and is_captured else backend.route


def assert_same(ours, expected, tolerance=2e-4):
    ours, expected = private.leaves(ours), private.leaves(expected)
    assert [type(value) for value in ours] == [type(value) for value in expected]
    for number, (a, b) in enumerate(zip(ours, expected, strict=True)):
        if isinstance(a, torch.Tensor):
            assert a.requires_grad == b.requires_grad, number
            torch.testing.assert_close(a.cpu(), b.cpu(), rtol=tolerance, atol=tolerance / 10)
        else:
            assert a == b, number


def busiest(model):
    return max(report(model).kinds, key=lambda kind: kind.calls)


def assert_compiled(model):
    """Its commonest kind's last call ran compiled code, and no check has raised an alarm."""
    assert busiest(model).route != "eager" and "disagrees" not in str(report(model)), str(report(model))


def compare(build, habit, device, warms_up=True, tolerance=2e-4, is_captured=True, falls_back=None):
    """Returns the compiled model. What the habit yields is read only at the end, after later steps.

    The model must be compiled at the end too, unless its report is to give the reason `falls_back`.
    """
    torch.manual_seed(0)
    models = [model := build().to(device), hw.compile(copy.deepcopy(model))]
    seen = []
    for model in models:
        torch.manual_seed(2)
        script = Script(model, device)
        seen.append(script.steps() if warms_up else [])
        if warms_up and model is models[1]:
            assert report(model).kinds[0].route == fastest_route(device, is_captured), str(report(model))
        seen[-1] += [[*habit(script)], script.gradients(), [*model.state_dict().items()], torch.rand(1)]
        if warms_up:  # These let it compile again, if the habit has changed something for good.
            script.model.zero_grad()
            seen[-1] += script.steps(specialization.PATIENCE + 2)
    assert_same(seen[1], seen[0], tolerance)
    if falls_back:
        assert falls_back in str(report(model)), str(report(model))
    else:
        assert_compiled(model)
    return model
