"""Which calls are compiled, what happens when that fails, and what the report says."""

import contextlib
import copy
import gc
import io
import itertools
import math
import pickle
import random
import re
import sys
import threading
import time
import types
import weakref

import pytest
import torch
from torch import nn
from torch._inductor.async_compile import AsyncCompile

import torch_hwsel as hw
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.routing import dispatcher, specialization, timing
from torch_hwsel.compiler.state import compiling

from ..children import python
from .scripts import STEPS, Custom, Net, Script, compare, fastest_route, report, total

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor")]
COMPILED = ("CompiledFunctionBackward", "_ReplayedBackward")  # the names of autograd nodes


def warmed(model, device):
    (script := Script(hw.compile(model.to(device)), device)).steps()
    return script


def routes(model):
    return [kind.route != "eager" for kind in report(model).kinds]


def test_a_module_is_changed_in_place_once_and_can_be_changed_back(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))  # `module.compile()` would skip it.
    keys, attributes = [*model.state_dict()], set(vars(model))
    assert warmed(model, device).model is hw.compile(model) is model
    assert routes(model) == [True] and [*model.state_dict()] == keys
    assert hw.compile(model, enabled=False) is model and set(vars(model)) == attributes


@pytest.mark.parametrize("model, words", [(nn.Linear, "the class Linear"), (torch.ones(1), "a Tensor"), (None, "None")])
def test_what_is_no_model_is_refused(model, words):
    with pytest.raises(TypeError, match=words):
        hw.compile(model)


@hw.compile
def decorated(x):
    """Its docstring."""
    return x.sin() + 1


class WithMethod(nn.Linear):
    @hw.compile
    def forward(self, x):
        return super().forward(x).sin()


def test_a_function_binds_copies_and_pickles_as_it_did():
    assert decorated.__doc__ == "Its docstring." and hw.compile(decorated) is decorated
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    assert isinstance(hw.compile(hw.compile(decorated.__wrapped__), enabled=False), types.FunctionType)
    assert pickle.loads(pickle.dumps(WithMethod(2, 2)))(torch.ones(2)).shape == (2,)
    model = nn.Linear(2, 2, bias=False)
    model.forward = hw.compile(model.forward)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        nn.init.zeros_(other.weight)
        assert not other(torch.ones(2)).any() and model(torch.ones(2)).any()


def test_copies_that_keep_a_modules_attributes_call_themselves():
    model, x = hw.compile(nn.GRU(2, 2)), torch.ones(1, 2)  # Its `__getstate__` is not the base class's.
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.requires_grad_(False)(x)[0].grad_fn is None
    replica = hw.compile(nn.Dropout(1.0))._replicate_for_data_parallel().eval()
    assert replica(x).all()


def test_a_deleted_model_is_freed(device):
    model = warmed(Net(), device).model
    weight, count = weakref.ref(model.last.weight), len(hw.acceleration().models)
    del model
    gc.collect()
    assert weight() is None and len(hw.acceleration().models) < count


def test_a_kept_loss_holds_no_batch(device):
    script = warmed(Custom(lambda m, x: m.a(x).sin().sum()), device)
    loss, batch = script.model(x := script.batch()), weakref.ref(x)
    del x
    loss.backward()
    assert batch() is None and loss.grad_fn


def test_more_instances_than_dynamo_would_compile(device):
    def forward(m, x):
        hidden = m.a(x).sin()
        return (hidden * hidden.sum().isfinite().item()).repeat(1, m.width).cos() * 2

    for width in range(1, 11):
        model = warmed(Custom(forward, width=width), device).model
        assert routes(model) == [True] and "eagerly" not in str(report(model).kinds[0])


def test_torchs_settings_stay_as_they_were(device):
    import torch._functorch.config
    import torch._inductor.config

    def settings():
        return [module.get_config_copy() for module in (torch._dynamo.config, torch._functorch.config)] + [
            torch._inductor.config.fallback_random
        ]

    before, inside = settings(), []
    note = torch.compiler.disable(lambda: inside.append(settings()))
    warmed(Custom(lambda m, x: (m.a(x).sin(), note())), device)
    assert inside == [before] * STEPS and settings() == before


def test_a_rare_shape_stays_eager(device, compiles):
    script = Script(hw.compile(Net().to(device)), device)
    for _ in range(5):
        script.steps(7), script.step(3)
    assert compiles() == 1 and sum(report(script.model).eager_calls.values()) == 5 + dispatcher.COMMON - 1


def test_a_value_that_always_changes_stops_the_compiling(device, compiles):
    def script(s):
        for step in range(90):
            s.model.mode = f"mode {step}"
            yield s.step()

    def build():
        return Custom(lambda m, x: m.a(x).sin() * len(m.mode + "."), mode="")

    compare(build, script, device, falls_back="this guard fails: module.mode ==")
    assert compiles() <= 3


@pytest.mark.parametrize("states", [(True, False), (False, True, True), (True, False, True)])
def test_states_that_take_turns_are_each_compiled(states, device, compiles):
    """As with an adapter that is switched off for a reference model's pass."""

    def script(s):
        for is_on in states * 20:
            s.model.is_on = is_on
            yield s.step()

    def build():
        return Custom(lambda m, x: m.b(m.a(x).sin()) if m.is_on else m.c(m.a(x).cos()), is_on=True)

    kind = report(compare(build, script, device)).kinds[0]
    # The call that compiles the second state is eager too.
    assert kind.routes["eager"] == specialization.WARM_UP + specialization.PATIENCE + 1 and compiles() == 2


def test_the_report_follows_states_that_take_turns_behind_a_graph_break(device):
    def inner(m, x):
        return (m.a if m.is_on else m.b)(x).sin().cos().tanh().exp().sin().cos().tanh().exp()

    def outer(m, x):
        for _ in range(2):  # A break in a loop leaves the whole of this function to Python.
            torch._dynamo.graph_break()
        return inner(m, x)

    model = hw.compile(Custom(outer, is_on=True).to(device))
    with torch.no_grad():
        for step in range(80):
            model.is_on = bool(step % 2)
            model(torch.ones(2 + step, 8, device=device))
    kind = report(model).kinds[0]
    assert kind.route == "compiled" and kind.compiled_share > 0.5, str(kind)


def test_second_derivatives_from_the_start_cost_no_compile(device, compiles):
    model, x = hw.compile(Net().to(device)), torch.randn(6, 8, device=device, requires_grad=True)
    for _ in range(STEPS):
        total(torch.autograd.grad(model(x).sum(), x, create_graph=True)).backward()
    assert compiles() == 0 and "second derivatives" in str(report(model))


def test_a_device_without_a_compiler_runs_eagerly():
    model = hw.compile(nn.Linear(2, 2, device="meta"))
    assert all(model(torch.ones(2, device="meta")).is_meta for _ in range(STEPS))
    assert report(model).kinds[0].reasons == ("there is no compiler for meta",)


@pytest.mark.parametrize("when", ["compiling", "in a worker", "running"])
def test_a_failure_of_the_compiler_is_not_the_scripts(when, device, monkeypatch, lenient):
    def broken(graph, inputs, place):
        def run(*args):
            graph(*args)  # It fails after it has drawn random numbers, and updated the buffers.
            raise AssertionError("a bug in the compiler")

        if when == "in a worker":
            AsyncCompile().wait({})
        return 1 / 0 if when == "compiling" else run

    monkeypatch.setattr(AsyncCompile, "wait", lambda self, scope: 1 / 0)
    monkeypatch.setitem(BACKENDS, device.type, BACKENDS[device.type]._replace(compile=broken))
    model = compare(Net, lambda s: s.steps(), device, warms_up=False, falls_back="failed")
    assert routes(model) == [False]
    error = "AssertionError" if when == "running" else "ZeroDivisionError"
    assert re.search(rf"scripts.py:\d+\): compiling failed: {error}", str(report(model)))


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_graphs_of_one_call_compile_side_by_side(is_interrupted, device, monkeypatch):
    events, backend = [], BACKENDS[device.type]

    def compile(graph, inputs, place):
        events.append("compile")
        AsyncCompile().wait({})
        return lambda *args: events.append("run") or graph(*args)

    def wait(self, scope):
        events.append("wait")
        if is_interrupted and events.count("wait") == 1:
            raise KeyboardInterrupt

    @hw.compile
    def function(x):
        x = x.sin().cos()
        return x.exp().tanh() if x.sum() > 0 else x

    monkeypatch.setitem(BACKENDS, device.type, backend._replace(compile=compile, graph_pool=None))
    monkeypatch.setattr(AsyncCompile, "wait", wait)
    x = torch.randn(4, device=device)
    while "run" not in events:
        with contextlib.suppress(KeyboardInterrupt):
            torch.testing.assert_close(function(x).cpu(), x.sin().cos().exp().tanh().cpu())
        assert sum(kind.calls for kind in report(function).kinds) < STEPS
    assert events == ["compile"] * 2 + ["wait"] * (2 + is_interrupted) + ["run"] * 4  # A check runs each too.


@pytest.mark.parametrize("sizes", [[1] * 24, range(2, 26)], ids=["one row", "varying"])
def test_a_graph_takes_the_results_of_the_last_both_while_that_compiles_and_after(sizes, device, partitions):
    def forward(m, x):
        view = m.a(x[:, None].expand(-1, 3, -1).sin())  # Eager mode's result is a view.
        if view.isfinite().all():
            turned = m.b(view).sin().transpose(0, 1)
        if turned.isfinite().all():
            return m.c(turned).sin()

    model = compare(lambda: Custom(forward), lambda s: map(s.step, sizes), device, warms_up=False)
    (kind,) = report(model).kinds
    assert kind.route != "eager" and "ran eagerly" not in str(kind)
    assert sum("linear" in graph.code for graph in partitions) == 3


@pytest.mark.parametrize(
    "compiled, is_deterministic, stays, before", [(1, False, True, 6), (5, False, False, 4), (5, True, True, 6)]
)
def test_timing_only_moves_a_call_down(compiled, is_deterministic, stays, before, device, monkeypatch, request):
    """An eager step takes 6 seconds at first, and 4 once the script is warm."""
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr(timing, "CLOSE", 0.7)
    monkeypatch.setattr(timing, "now", lambda device: clock.now)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(is_deterministic)
    script = Script(hw.compile(Net().to(device)), device)
    for step in range(STEPS + 2 * timing.TIMED):
        out, _ = script.step()  # In torch 2.11, a node has a name only while its tensor lives.
        is_compiled = out.grad_fn.name() in COMPILED
        clock.now += compiled if is_compiled else 6 if step < STEPS else 4
    (kind,) = report(script.model).kinds
    assert (kind.route != "eager", is_compiled) == (stays, stays)
    assert (kind.seconds_before, kind.seconds_after) == (before, compiled)
    assert kind.break_even == (math.ceil(kind.compile_seconds / (before - compiled)) if stays else None)
    assert stays or "slower" in str(kind)


@pytest.mark.parametrize("slowdown, fewest, most", [(1.0, 0, 0), (1.5, 150, 200)])
def test_batches_of_varying_length_are_timed_like_for_like(slowdown, fewest, most):
    """A step's time grows with its size, and the two routes meet other sizes."""
    dice, sent_back = random.Random(0), 0
    for _ in range(200):
        times = timing.Timing()
        for add, factor in ((times.add_compiled, slowdown), (times.add_eager, 1)):
            times.wants_eager = add == times.add_eager
            for size in (dice.randint(40, 200) for _ in range(timing.TIMED)):
                add(timing.Step(factor * (50 + size) * dice.uniform(0.99, 1.01), size))
        sent_back += times.compiled_is_slower()
    assert fewest <= sent_back <= most


def test_the_report_names_the_line_of_a_graph_break(device):
    def forward(m, x):
        hidden = m.a(x).sin()
        print(end="")
        return m.b(hidden).cos()

    model = warmed(Custom(forward), device).model
    assert f"the graph breaks ({__file__}:{forward.__code__.co_firstlineno + 2})" in str(report(model))
    assert str(report(model)) in str(hw.acceleration())


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_shows_progress_on_a_terminal(is_terminal, device, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return is_terminal

    backend = BACKENDS[device.type]
    slow = backend._replace(compile=lambda *args: time.sleep(0.7) or backend.compile(*args))
    monkeypatch.setitem(BACKENDS, device.type, slow)
    monkeypatch.setattr(compiling, "_QUIET", 0.1)
    monkeypatch.setattr(sys, "stderr", screen := Screen())
    warmed(Net(), device)
    assert ("hwsel is compiling Net: 00:0" in screen.getvalue()) == is_terminal


def test_inside_and_around_other_compiled_code(device):
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # Export refuses anything but the default.

    def script(s):
        outer = torch.compile(lambda x: s.model(x).cos(), backend="eager")
        yield [outer(s.batch()) for _ in range(2)]
        yield torch.export.export(s.model.eval(), (s.batch(),)).module()(s.batch())
        s.model.train()

    def build():
        return nn.Sequential(hw.nn.Linear(8, 8, activation="relu"), Custom(lambda m, x: m.a(x).sin()))

    model = compare(build, script, device)
    hw.compile(model[1])
    expected = copy.deepcopy(model)(x := torch.ones(5, 8, device=device))
    for _ in range(STEPS):
        torch.testing.assert_close(model(x).cpu(), expected.cpu())
    assert routes(model)[-1]


def test_threads_share_a_model(device):
    model = hw.compile(Custom(lambda m, x: m.b(m.a(x).sin()).cos()).to(device))
    x, results = torch.randn(6, 8, device=device), []
    expected = torch.autograd.grad(total(model(x)), model.a.weight)[0].cpu()

    def work():
        results.extend(torch.autograd.grad(total(model(x)), model.a.weight)[0].cpu() for _ in range(3 * STEPS))

    threads = [threading.Thread(target=work) for _ in range(3)]
    for action, thread in itertools.product(("start", "join"), threads):
        getattr(thread, action)()
    torch.testing.assert_close(results, [expected] * (9 * STEPS))
    assert routes(model) == [True]


def test_the_backend_by_name(device):
    """It needs the package installed, for its entry point."""
    model, x = Custom(lambda m, x: m.b(m.a(x).sin()).cos()).to(device), torch.randn(6, 8, device=device)
    out = torch.compile(model, backend="hwsel")(x)
    torch.testing.assert_close(out.cpu(), model(x).cpu())
    assert out.grad_fn.name() in COMPILED


def test_ranks_that_choose_differently_agree_under_ddp(device, tmp_path):
    if device.type == "wgpu":
        pytest.skip("it runs over Gloo")
    arguments = tmp_path / "store", device, fastest_route(device)
    assert python("-m", "tests.compiler.two_ranks", *arguments).stdout.count("agrees") == 2
