"""A graph that is launched before its frame's guards: when that happens, and that no script can tell."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_hwsel as hw
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.cudagraphs import head_start
from torch_hwsel.compiler.cudagraphs.capture import Graph

from .scripts import STEPS, Custom, assert_same, busiest

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def launches(device, monkeypatch):
    """For each replay, whether it came before the guards."""
    if not BACKENDS[device.type].graph_pool:
        pytest.skip("it captures no graphs")
    found, replay = [], Graph.replay
    monkeypatch.setattr(head_start, "FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(Graph, "replay", lambda graph, args: found.append(type(args) is dict) or replay(graph, args))
    with torch.no_grad():
        yield found


def layers(m, x, more=None):
    return m.c(m.b(m.a(x).sin()).cos() * m.scale) + (more["shift"] if more else 0)


def warmed(model, make_arguments, launches):
    models = model, hw.compile(copy.deepcopy(model))
    for _ in range(STEPS + head_start.IN_A_ROW):
        same(models, *make_arguments())
    assert busiest(models[1]).route == "replayed"
    launches.clear()
    return models


def same(models, *args):
    seen = []
    for model in models:
        torch.manual_seed(int(args[0].flatten()[0] * 1000))
        seen.append([model(*copy.deepcopy(args)), [*model.state_dict().values()], torch.rand(1, device=args[0].device)])
    assert_same(seen[1], seen[0])


@pytest.mark.versions
def test_each_call_is_launched_once_and_early(device, launches):
    def arguments():
        return torch.randn(6, 8, device=device), {"shift": torch.randn(8, device=device)}

    models = warmed(Custom(layers, scale=2).to(device), arguments, launches)
    for _ in range(3):
        same(models, *arguments())
    assert launches == [True] * 3 and busiest(models[1]).route == "replayed"
    same(models, arguments()[0], {"other": torch.randn(8, device=device), "shift": torch.ones(8, device=device)})


CHANGES = {
    "a hook": lambda m: m.a.register_forward_hook(lambda module, args, output: output + 1),
    "a number": lambda m: setattr(m, "scale", 3),
    "a weight's values": lambda m: m.b.weight.data.mul_(2),
    "a weight's memory": lambda m: setattr(m.b.weight, "data", m.b.weight.data * 2),
    "two layers swapped": lambda m: vars(m)["_modules"].update(a=m.b, b=m.a),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(change, device, launches):
    models = warmed(Custom(layers, scale=2).to(device), lambda: [torch.randn(6, 8, device=device)], launches)
    for model in models:
        CHANGES[change](model)
    for _ in range(3):
        same(models, torch.randn(6, 8, device=device))
    assert sum(launches) == {"a weight's values": 3, "a weight's memory": 0}.get(change, 1)


def test_a_write_between_two_graphs_is_seen(device, launches):
    def forward(m, x):
        torch.compiler.disable(lambda: m.a.weight.data.mul_(1.01))()
        return layers(m, x)

    models = warmed(Custom(forward, scale=2).to(device), lambda: [torch.randn(6, 8, device=device)], launches)
    same(models, torch.randn(6, 8, device=device))
    assert launches == [True]


def test_few_launches_are_in_vain(device, launches):
    models = warmed(Custom(layers, scale=2).to(device), lambda: [torch.randn(6, 8, device=device)], launches)
    for number in range(100):
        for model in models:
            model.a, model.b = (model.b, model.a) if number % 4 == 0 else (model.a, model.b)
        same(models, torch.randn(6, 8, device=device))
    assert 1 <= sum(launches) <= 2


def test_an_interrupt_during_the_launch_is_not_lost(device, launches):
    models = warmed(Custom(layers, scale=2).to(device), lambda: [torch.randn(6, 8, device=device)], launches)
    with mock.patch.object(Graph, "replay", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        models[1](torch.randn(6, 8, device=device))
    same(models, torch.randn(6, 8, device=device))
    assert launches == [True]


TRACES = {
    "it draws": lambda m, x: F.dropout(layers(m, x), 0.5),
    "it writes": lambda m, x: layers(m, x) + m.count.add_(1),
    "it looks up": lambda m, x: layers(m, m.a.weight[x[:, 0].gt(0).long()]),
    "it asserts": lambda m, x: F.binary_cross_entropy(layers(m, x).sigmoid(), x.sigmoid()),
}


@pytest.mark.parametrize("trace", TRACES)
def test_a_graph_that_could_leave_a_trace_waits_for_its_guards(trace, device, launches):
    model = Custom(TRACES[trace], scale=2, count=torch.zeros(())).to(device)
    same(warmed(model, lambda: [torch.randn(6, 8, device=device)], launches), torch.randn(6, 8, device=device))
    assert launches == [False]


def test_it_keeps_no_weight_or_input_alive(device, launches):
    _, model = warmed(Custom(layers, scale=2).to(device), lambda: [torch.randn(6, 8, device=device)], launches)
    model(x := torch.randn(6, 8, device=device))
    references = weakref.ref(model.a.weight.untyped_storage()), weakref.ref(x)
    torch.utils.swap_tensors(model.a.weight, nn.Parameter(model.a.weight + 1))
    del x
    gc.collect()
    assert launches == [True] and [each() for each in references] == [None, None]


def test_a_diffusion_model_has_one(device, launches):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"], "up_block_types": ["UpBlock2D"] * 2}
    sizes = {"block_out_channels": [32, 32], "layers_per_block": 1, "cross_attention_dim": 8}
    eager = diffusers.UNet2DConditionModel(8, **blocks, **sizes).to(device).eval()
    model = hw.compile(copy.deepcopy(eager))
    for time in torch.arange(STEPS + head_start.IN_A_ROW, device=device):
        given = torch.randn(2, 4, 8, 8, device=device), time, torch.randn(2, 3, 8, device=device)
        launches.clear()
        ours = model(*given).sample
    assert launches == [True]
    assert_same(ours, eager(*given).sample, 2e-2)  # cuDNN's convolutions use TF32.
