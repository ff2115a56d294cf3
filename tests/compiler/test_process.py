"""What `hw.compile` leaves as it was in the process, and what the script's other threads may go on doing."""

import contextlib
import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_hwsel as hw
from torch_hwsel.compiler.state import collector, other_threads

from ..children import python
from .scripts import STEPS, Custom, Net, Script, assert_compiled, compare, fastest_route, report

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor")]


@pytest.mark.versions
def test_the_first_compile_in_a_process_changes_no_setting():
    script = """
import gc, random, sys, warnings, pytest, torch, torch_hwsel as hw
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.state import other_threads
from tests.compiler.scripts import Net, Script, assert_compiled, interpreted

def settings():
    backends = torch.backends
    return (
        torch.distributions.Distribution._validate_args, torch.get_num_threads(), torch.get_default_dtype(),
        backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision, backends.mkldnn.matmul.fp32_precision,
        torch.utils.deterministic.fill_uninitialized_memory, torch.is_autocast_cache_enabled(), random.getstate(),
        torch.autograd.is_multithreading_enabled(), gc.isenabled(), sys.getrecursionlimit(),
    )

BACKENDS["cpu"] = BACKENDS["cpu"]._replace(compile=interpreted)
before, script = settings(), Script(hw.compile(Net()), "cpu")
script.steps()
assert_compiled(script.model)
assert settings() == before and not other_threads._install.cache_info().currsize
with pytest.raises(ValueError):
    torch.distributions.Normal(torch.tensor([torch.nan]), torch.ones(1))
"""
    python("-c", script)


@pytest.mark.versions
def test_deterministic_mode(device, request):
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True, warn_only=True)
    model = compare(Net, lambda s: s.steps(2), device)
    assert report(model).kinds[0].route == fastest_route(device)


def with_a_graph_break(m, x):
    hidden = m.a(x).sin()
    print(end="")
    return m.b(hidden).cos()


@pytest.mark.versions
def test_compiled_code_goes_with_the_last_model_that_uses_it(device, partitions, compiles):
    first, second = (Script(hw.compile(Custom(with_a_graph_break).to(device)), device) for _ in range(2))
    first.steps(), second.steps()
    count, graph = compiles(), weakref.ref(partitions[-1])
    partitions.clear()
    del first
    gc.collect()
    second.steps()
    assert compiles() == count and "eagerly" not in str(report(second.model).kinds[0])
    del second
    gc.collect(), gc.collect()  # The first drops Dynamo's references.
    assert graph() is None


@pytest.mark.versions
@pytest.mark.parametrize("is_disabled", [False, True])
def test_weights_can_be_swapped(is_disabled, device):
    script = Script(hw.compile((Custom(with_a_graph_break) if is_disabled else Net()).to(device)), device)
    script.steps()
    weight = [*script.model.parameters()][-2]
    hw.compile(script.model, enabled=not is_disabled)
    torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros_like(weight)))
    assert not weight.any()


class Pipeline:
    def __init__(self):
        self.parts, self.steps = {"nets": [nn.Sequential(nn.Tanh(), nn.ReLU())]}, 2

    def __call__(self, x):
        for _ in range(self.steps):
            x = self.parts["nets"][0](x)
        return x


def test_an_object_stays_itself_and_has_its_modules_compiled(device):
    pipeline, x = Pipeline(), torch.ones(3, device=device)
    assert hw.compile(pipeline) is pipeline
    pipeline.steps = STEPS
    torch.testing.assert_close(pipeline(x), copy.deepcopy(pipeline)(x))
    assert_compiled(net := pipeline.parts["nets"][0])
    assert hw.compile(pipeline, enabled=False) is pipeline and vars(net).keys() == vars(nn.Sequential()).keys()


class Scaler:
    def __init__(self):
        self.gain = 2

    def __call__(self, x):
        return x.sin() * self.gain


def test_a_callable_without_modules_keeps_its_class_and_its_attributes(device):
    scaler, x = hw.compile(own := Scaler()), torch.ones(3, device=device)
    for _ in range(STEPS):
        scaler(x)
    assert hw.acceleration().models[-1].kinds[0].route != "eager"
    scaler.gain = 3
    assert isinstance(scaler, Scaler) and own.gain == 3 and hw.compile(scaler) is scaler
    for each in (scaler, copy.deepcopy(scaler), pickle.loads(pickle.dumps(scaler))):
        torch.testing.assert_close(each(x), x.sin() * 3)
    assert hw.compile(scaler, enabled=False) is own


def test_another_thread_draws_during_checks_and_captures(device):
    """It gets no error and no number twice, and its draws raise no alarm."""
    done, drawn = threading.Event(), []

    def augment():
        while not done.wait(1e-4):
            drawn.append(tuple(torch.rand(4, device=device).tolist()))
            torch.get_device_module(device).synchronize()

    script = Script(hw.compile(Net().to(device)), device)
    script.steps(STEPS - 3)  # up to the call that compiles
    with ThreadPoolExecutor(1) as pool:
        augmenting = pool.submit(augment)
        try:
            script.steps(5)
        finally:
            done.set()
        augmenting.result()
    assert report(script.model).kinds[0].route == fastest_route(device), str(report(script.model))
    assert len(set(drawn)) == len(drawn) > 0


def test_a_draw_waits_only_while_the_gate_is_closed():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with other_threads.held_back():
            drawing = pool.submit(torch.randn, 2)
            assert torch.rand(2).shape == (2,) and not threading.Event().wait(0.2) and not drawing.done()
        assert drawing.result(10).shape == (2,)


@pytest.mark.parametrize("count, is_enabled, collects", [(10, True, False), (2, False, False), (2, True, True)])
def test_what_a_compile_leaves_is_collected_with_it_and_not_in_a_later_step(count, is_enabled, collects, monkeypatch):
    monkeypatch.setattr(collector, "MANY_OBJECTS", count * 1000)
    gc.collect()
    before = gc.get_stats()[-1]["collections"]
    with contextlib.nullcontext() if is_enabled else collector.paused():
        with collector.paused():
            kept = [[] for _ in range(5000)]
        assert (gc.get_stats()[-1]["collections"] - before, gc.isenabled()) == (collects, is_enabled), len(kept)
