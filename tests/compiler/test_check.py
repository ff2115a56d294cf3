"""Compiled code and replays are checked. Here the compiler is made wrong on purpose, and the script must not notice."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_hwsel as hw
from torch_hwsel import _torch_private as private
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.passes import attention
from torch_hwsel.compiler.runtime import check, comparison, rounding

from .scripts import STEPS, Custom, Net, Script, assert_compiled, compare, fastest_route, interpreted, report, total

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor")]


class Stateful(nn.Module):
    """It has dropout, a buffer that it updates, and two outputs with equal values and separate memory."""

    def __init__(self, dropout, dtype=None):
        super().__init__()
        self.first, self.last, self.dropout, self.dtype = nn.Linear(8, 16), nn.Linear(16, 4), dropout, dtype
        self.sums = nn.Buffer(torch.zeros(8))

    def forward(self, x):
        self.sums.mul_(0.5).add_(x.sum(0))
        first, second = x.sin(), x.sin()
        with torch.autocast(x.device.type, self.dtype, enabled=bool(self.dtype)):
            out = self.last(F.dropout(self.first(x).relu(), self.dropout))
        return first, second, out


def first_element(tensor):
    return tensor.detach()[(0,) * tensor.dim()]


def wrong_element(outputs, inputs):
    first_element(outputs[-1].data).add_(1)


def wrong_gradient(outputs, inputs):
    def scale_one(gradients, given):
        position = next(i for i, each in enumerate(gradients) if each is not None and each.dim() == 2)
        return tuple(1.5 * each if i == position else each for i, each in enumerate(gradients))

    outputs[-1].grad_fn.register_hook(scale_one)


def wrong_buffer(outputs, inputs):
    first_element(next(t for t in inputs if t.shape == (8,))).add_(1)


def wrong_input(outputs, inputs):
    first_element(next(t for t in inputs if t.shape == (6, 8)).data).add_(1)


def wrong_alias(outputs, inputs):
    outputs[1] = outputs[0]


def wrong_dtype(outputs, inputs):
    outputs[0] = outputs[0].long()


def extra_draw(outputs, inputs):
    torch.rand(1, device=outputs[0].device)


FAULTS = {
    wrong_element: r"output \d of \d is off by up to \d",
    wrong_gradient: r"the gradient of `.*weight` is off by up to 0\.\d",
    wrong_buffer: r"`.*sums` after the call is off by",
    wrong_input: r"` after the call is off by",
    wrong_alias: r"the memory of output 2 of \d is shared with output 1",
    wrong_dtype: r"output 1 of \d is torch.int64",
}


@pytest.fixture
def seed_fault(device, monkeypatch, lenient):
    """`fault(outputs, inputs)` runs after the compiled code."""

    def seed(fault):
        def compile(graph, examples, place):
            compiled = backend.compile(graph, examples, place)

            def run(*inputs):
                fault(outputs := [*compiled(*inputs)], inputs)
                return outputs

            return run

        backend = BACKENDS[device.type]
        monkeypatch.setitem(BACKENDS, device.type, backend._replace(compile=compile))

    return seed


def changes_an_output(s):
    for _ in range(STEPS + 1):
        outputs, gradients = s.step()
        outputs[0].zero_()
        yield outputs, gradients, s.model.sums.clone()


@pytest.mark.versions
@pytest.mark.parametrize("dropout, dtype", [(0.0, None), (0.25, None), (0.25, torch.bfloat16)], ids=str)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_is_caught_and_named(fault, dropout, dtype, device, seed_fault):
    seed_fault(fault)
    options = {"warms_up": False, "tolerance": 1e-6, "falls_back": "disagrees with eager mode"}
    model = compare(lambda: Stateful(dropout, dtype), changes_an_output, device, **options)
    assert re.search(rf"test_check.py:\d+\): its compiled code disagrees .*{FAULTS[fault]}", str(report(model)))
    assert report(model).kinds[0].route == "eager"


@pytest.mark.versions
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_without_a_fault_there_is_no_alarm(dtype, device):
    tolerance = 0.2 if dtype else 2e-4
    model = compare(lambda: Stateful(0.25, dtype), changes_an_output, device, warms_up=False, tolerance=tolerance)
    assert report(model).kinds[0].route == fastest_route(device)


def test_code_that_draws_other_numbers_is_not_trusted(device, seed_fault):
    """A repeated forward could not get its dropout back."""
    seed_fault(extra_draw)
    compare(lambda: Stateful(0.25), changes_an_output, device, warms_up=False, falls_back="the generator's state")


def test_a_gradient_that_is_off_by_a_thousandth_is_caught(device, seed_fault):
    def fault(outputs, inputs):
        outputs[0].grad_fn.register_prehook(lambda gradients: (1.001 * gradients[0],))

    seed_fault(fault)
    compare(Net, lambda s: s.steps(), device, warms_up=False, falls_back="the gradient of")


def test_only_the_wrong_part_takes_the_slower_route(device, seed_fault):
    def forward(m, x):
        hidden = m.a(x).sin()
        return hidden, (hidden * m.b.bias).cos().sum(1)

    seed_fault(lambda outputs, inputs: outputs[0].dim() == 1 and wrong_element(outputs, inputs))
    model = compare(lambda: Custom(forward), lambda s: s.steps(), device, warms_up=False, falls_back="disagrees")
    assert f"{__file__}:{forward.__code__.co_firstlineno + 2}): its compiled" in str(report(model)), str(report(model))
    assert report(model).kinds[0].route != "eager"


def test_code_for_any_size_is_checked_on_later_sizes(device, seed_fault):
    sizes = []

    def wrong_from_the_third_size(outputs, inputs):
        sizes.append(len(outputs[0]))
        if len(set(sizes)) >= 3:
            wrong_element(outputs, inputs)

    seed_fault(wrong_from_the_third_size)
    compare(Net, lambda s: map(s.step, range(9, 30)), device, warms_up=False, falls_back="disagrees")


def test_checks_end(device):
    script, before = Script(hw.compile(Net().to(device)), device), check.count
    for size in range(9, 70):
        script.step(size)
    assert check.count - before == len(check.CHECKED_SIZES)
    assert_compiled(script.model)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_a_wrong_pass_is_caught(dropout, device, monkeypatch, lenient):
    def forward(m, x):
        q, k, v = (layer(x).view(1, 1, 6, 8) for layer in (m.a, m.b, m.c))
        mask = torch.ones(6, 6, dtype=torch.bool, device=x.device).tril()
        return F.scaled_dot_product_attention(q, k, v, mask, dropout).sin()

    compare(lambda: Custom(forward), lambda s: s.steps(1), device)
    monkeypatch.setattr(attention, "_without_mask", lambda arguments, *rest: arguments | {"attn_mask": None})
    compare(lambda: Custom(forward), lambda s: s.steps(), device, warms_up=False, falls_back="disagrees")


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_wrong_replay_is_caught(where, device, monkeypatch, lenient):
    if not (memory := BACKENDS[device.type].graph_pool):
        pytest.skip("it captures no graphs")
    capturing, count = memory.capturing, iter(range(where == "forward", 99))

    @contextlib.contextmanager
    def stale(self, is_random):
        """Its replays launch nothing."""
        with capturing(self, is_random) as launch:
            yield (lambda: None) if next(count) == 1 else launch

    monkeypatch.setattr(memory, "capturing", stale)
    model = compare(Net, lambda s: s.steps(4), device, is_captured=False, falls_back="its replay")
    assert report(model).kinds[0].route == "compiled"


def test_the_check_fires_no_hook_and_counts_no_change(device):
    def script(s):
        fired, start = [], private.versions([s.model.last.weight])
        s.model.last.weight.register_hook(lambda gradient: fired.append("weight"))
        for _ in range(STEPS + 1):
            (x := s.batch().requires_grad_()).register_hook(lambda gradient: fired.append("input"))
            total(s.model(x)).backward()
            yield (
                private.versions([x]),
                private.versions([s.model.last.weight]) == start,
                s.model.norm.num_batches_tracked.item(),
            )
        yield sorted(fired)

    compare(Net, script, device, warms_up=False)


def test_a_call_that_eager_mode_refuses_puts_the_check_off(device):
    if device.type == "cuda":
        pytest.skip("a bad index would end the process")

    def script(s):
        for step in range(STEPS + 1):
            if step == 6:
                with pytest.raises(IndexError):
                    s.model(s.batch() + 1000).cpu()
            yield s.step()

    compare(lambda: Custom(lambda m, x: F.embedding((x > 100).long() * 99, m.a.weight).sin()), script, device, False)


def test_the_error_inside_a_long_sum_raises_no_alarm(monkeypatch):
    """A confident softmax over a vocabulary, whose gradient cancels. This compiler is more exact than eager mode."""

    def compile(graph, examples, place):
        output = graph.graph.output_node()
        (loss,) = graph.graph.find_nodes(op="call_function", target=F.cross_entropy)
        with graph.graph.inserting_before(loss):
            loss.update_arg(0, graph.graph.call_method("double", loss.args[:1]))
        with graph.graph.inserting_before(output):
            output.args = ((graph.graph.call_method("float", (loss,)),),)
        graph.recompile()
        return interpreted(graph, examples, place)

    monkeypatch.setitem(BACKENDS, "cpu", BACKENDS["cpu"]._replace(compile=compile))
    torch.manual_seed(0)
    logits, labels = torch.randn(8, 50_000) * 0.1, torch.zeros(8, dtype=torch.long)
    logits[:, 0] = 17
    function = hw.compile(lambda x: F.cross_entropy(x, labels))
    for _ in range(STEPS):
        function(logits.requires_grad_()).backward()
    assert_compiled(function)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_wrong_element_shows_in_a_large_tensor_with_a_mask(dtype, device):
    torch.manual_seed(0)
    right = torch.randn(3, 1000, 1001).masked_fill(torch.rand(1001) < 0.6, -torch.inf).to(device, dtype)
    expected, wrong = comparison.Expectation({"it": right}, 3), right.clone()
    assert not expected.excess(expected.summary({"it": right.mT.contiguous().mT}))
    wrong[2, 999, right[2, 999].cpu().argmax()] = 0
    assert expected.excess(expected.summary({"it": wrong}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_coarse_rounding_keeps_ties_and_ranges_and_moves_both_ways(dtype, device):
    torch.manual_seed(0)
    limits = torch.finfo(dtype)
    odd = torch.tensor([0, 1, -3, torch.inf, torch.nan, limits.max, 1 - limits.eps / 2, limits.tiny * limits.eps])
    x, moves = torch.cat([torch.rand(200) * 0.8 + 0.1, odd]).to(dtype), []
    for round_ in range(rounding.ROUNDS):
        with rounding.Coarse(round_):
            twice = (once := x.to(device).clone()).clone()
        torch.testing.assert_close(twice.cpu(), once := once.cpu(), rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close([once.floor(), once.ceil()], [x.floor(), x.ceil()], rtol=0, atol=0, equal_nan=True)
        moves.append((once - x)[:200])
    assert (torch.stack(moves).amax(0) > 0).all() and (torch.stack(moves).amin(0) < 0).all()
