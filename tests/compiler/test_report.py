"""The report says whether compiling helped, and its first cause is the real one. So do the logger and strict mode."""

import logging
import random
import sys
import uuid
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_hwsel as hw
from torch_hwsel.compiler import report as reports
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.routing import timing

from .scripts import STEPS, Custom, Net, Script, busiest, fastest_route, report, total

pytestmark = [pytest.mark.slow, pytest.mark.versions, pytest.mark.usefixtures("without_inductor")]


def trained(model, device, steps=2 * STEPS, sizes=lambda: 6):
    script = Script(hw.compile(model.to(device)), device)
    for _ in range(steps):
        script.step(sizes())
    return script


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


@pytest.fixture
def replays(device):
    if not BACKENDS[device.type].graph_pool:
        pytest.skip("it captures no graphs")


def test_a_model_that_is_all_compiled_has_no_cause(device):
    found = report(trained(Net(), device).model)
    (kind,) = found.kinds
    is_replayed = fastest_route(device) == "replayed"
    assert (found.causes, found.compiled_share, found.replayed_share) == ((), 1, is_replayed)
    assert kind.routes["eager"] == 4 and kind.routes[fastest_route(device)] >= STEPS + 2 and kind.compiles == 1
    assert sum(kind.routes.values()) == kind.calls == 2 * STEPS - sum(found.eager_calls.values())
    assert f"Net: {2 * STEPS} calls; 100% of the work is compiled" in str(found) and "no faster" not in str(found)


def test_a_short_run_is_still_warming_up(device):
    (cause,) = report(trained(Net(), device, steps=4).model).causes
    assert (cause.kind, cause.calls, cause.share) == ("warm_up", 4, 1) and cause.place


def test_a_few_replays_among_varying_sizes_do_not_pass_for_many(device, replays):
    dice = random.Random(0)
    found = report(trained(Net(), device, 60, lambda: dice.randint(2, 40)).model)
    kind = max(found.kinds, key=lambda kind: kind.calls)
    assert 0 < kind.routes["replayed"] < 10 and 0 < found.replayed_share < 0.2 and found.compiled_share > 0.9
    assert found.causes[0].kind == "varying_shapes" and "seldom come twice" in found.causes[0].text


def test_the_costliest_cause_comes_first_wherever_it_is(device):
    def loop(m, x):
        for _ in range(10):
            x = torch.tanh(F.linear(x, m.b.weight)).mul(1 if x.sum().item() > -1e9 else 2)
        return x

    def forward(m, x):
        hidden = m.a(x).sin()
        print(end="")
        return m.c(loop(m, hidden.cos().exp())).cos()

    found = report(trained(Custom(forward), device).model)
    first, second = found.causes[:2]
    assert (first.kind, first.place) == ("data_dependent", line_of(loop, 2)) and first.share > 0.6
    assert (second.kind, second.place) == ("graph_break", line_of(forward, 2)) and second.share < 0.2
    assert 0.05 < found.compiled_share < 0.3 and busiest_route(found) == "eager"
    assert f"1. {first.text}\n" in str(found) and first.remedy in str(found)


def busiest_route(found):
    return max(found.kinds[0].routes, key=found.kinds[0].routes.get)


def test_blocks_that_run_as_python_in_a_checkpoint_are_counted(device):
    def block(layer, x):
        print(end="")
        return F.gelu(layer(x)).sin().tanh()

    def blocks(m, x):
        for _ in range(6):
            x = checkpoint(block, m.b, x, use_reentrant=False)
        return x

    def forward(m, x):
        return m.c(blocks(m, m.a(x).sin())).cos()

    found = report(trained(Custom(forward), device).model)
    assert found.compiled_share < 0.3 and found.causes[0].share > 0.5
    assert found.causes[0].place == line_of(block, 1) and "checkpoint" in found.causes[0].text


def test_the_loop_inside_another_packages_op_is_counted(device):
    @torch.library.custom_op(f"report::experts_{uuid.uuid4().hex}", mutates_args=())
    def experts(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([torch.tanh(row).mul(2) for row in x.repeat(4, 1).split(1)])[: len(x)].clone()

    experts.register_fake(torch.empty_like)
    dice = random.Random(0)
    model = Custom(lambda m, x: m.b(m.a(experts(x)).sin()).cos())
    first = report(trained(model, device, 30, lambda: dice.randint(4, 90)).model).causes[0]
    assert first.kind == "unsupported_op" and "experts" in first.text and first.share > 0.7


def counts_its_calls(script, step):
    script.model.mode = f"step {step}"


def patches_a_method(script, step):
    type(script.model).helper = eval(f"lambda self, x: x + {step}")


@pytest.mark.parametrize(
    "change, words", [(counts_its_calls, "fails: module.mode == 'step"), (patches_a_method, "fails: ")]
)
def test_a_guard_that_keeps_failing_is_named(change, words, device):
    class Model(Custom):
        def helper(self, x):
            return x

    def forward(m, x):
        return m.helper(m.a(x).sin()) * len(m.mode)

    script = Script(hw.compile(Model(forward, mode="").to(device)), device)
    for step in range(40):
        change(script, step)
        script.step()
    first = (found := report(script.model)).causes[0]
    assert first.kind == "failing_guard" and words in first.text and first.share > 0.9 > found.compiled_share
    assert change is patches_a_method or first.place == line_of(forward, 1)
    assert change is counts_its_calls or "helper" in first.text or "a method" in first.text


def test_calls_without_a_backward_are_told_to_drop_their_gradients(device, replays):
    model, x = hw.compile(Net().to(device)), torch.randn(6, 8, device=device)
    for _ in range(2 * STEPS):
        model(x)
    assert report(model).causes[0].kind == "no_backward"


def test_steps_that_were_slower_are_the_cause(device, monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(timing, "CLOSE", 0.0)
    monkeypatch.setattr(timing, "SLOWER", 0.0)
    monkeypatch.setattr(timing, "now", lambda device: next(clock))
    first = report(trained(Net(), device, steps=50).model).causes[0]
    assert first.kind == "no_gain" and "slower" in first.text and first.calls > 20


def test_many_calls_with_nothing_compiled_warn_once(device):
    model, x = hw.compile(nn.Linear(8, 8).to(device)), torch.randn(6, 8, device=device)
    with pytest.warns(hw.HwselWarning, match="nothing in 100 calls of Linear: it is in a checkpoint") as caught:
        for _ in range(2 * reports.MANY_CALLS + 1):
            checkpoint(model, x, use_reentrant=False)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error", hw.HwselWarning)
        trained(Net(), device, reports.MANY_CALLS + 1)


def test_the_scripts_own_profiler_keeps_its_hook(device):
    def forward(m, x):
        print(end="")
        return m.a(x).sin()

    def hook(*event):
        """It stands for any profiler."""

    torch._dynamo.eval_frame.skip_code(hook.__code__)
    script = trained(Custom(forward), device, steps=6)
    try:
        sys.setprofile(hook)
        script.steps(2)
        assert sys.getprofile() is hook
    finally:
        sys.setprofile(None)
    assert report(script.model).causes[0].kind == "graph_break"


@pytest.fixture
def broken(device, monkeypatch):
    monkeypatch.setitem(BACKENDS, device.type, BACKENDS[device.type]._replace(compile=lambda *args: 1 / 0))


def test_the_logger_has_each_decision_and_the_traceback(device, broken, lenient, caplog):
    with caplog.at_level(logging.INFO, "torch_hwsel"):
        model = trained(Net(), device).model
    ours = [record for record in caplog.records if record.name == "torch_hwsel"]
    assert [record.exc_info[0] for record in ours if record.exc_info] == [ZeroDivisionError]
    assert all(words in caplog.text for words in ("a new kind of call", ": compiling", "stays eager", "1 / 0"))
    assert len(ours) < 12 and report(model).causes[0].kind == "failure"


@pytest.mark.parametrize("typed", ["1", " True "])
def test_strict_mode_raises_what_would_be_absorbed(typed, device, broken, monkeypatch):
    monkeypatch.setenv("HWSEL_COMPILE_STRICT", typed)
    with pytest.raises(hw.HwselError, match="compiling failed: ZeroDivisionError") as caught:
        trained(Net(), device)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    monkeypatch.setenv("HWSEL_COMPILE_STRICT", "strictly")
    with pytest.raises(ValueError, match="HWSEL_COMPILE_STRICT is 'strictly'"):
        hw.compile(Net())


def test_strict_mode_raises_a_disagreement(device, monkeypatch):
    right = BACKENDS[device.type]

    def compile(*args):
        compiled = right.compile(*args)
        return lambda *inputs: [each + 1 for each in compiled(*inputs)]

    monkeypatch.setitem(BACKENDS, device.type, right._replace(compile=compile))
    function = hw.compile(lambda x: x.sin().cos())
    with pytest.raises(hw.HwselError, match="disagrees with eager mode"):
        for _ in range(STEPS):
            function(torch.ones(4, device=device))


def test_a_capture_can_be_printed(device, replays):
    script = trained(Net(), device, steps=STEPS - 2)
    (specialization,) = vars(script.model)["_compiled_call_impl"].dispatcher.specializations()
    loss = total(script.model(script.batch()))
    assert "AWAITING_BACKWARD\n  forward copies in ['torch.float32 [6, 8]']" in str(specialization.captures)
    loss.backward()
    assert ": READY" in str(specialization.captures) and "backward copies in" in str(specialization.captures)
    assert busiest(script.model).route == "replayed"
