"""Graphs that share their memory, and the calls that they cannot serve."""

import contextlib
import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_hwsel as hw
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.cudagraphs import joining, policy
from torch_hwsel.compiler.cudagraphs.capture import Capture

from .scripts import STEPS, Custom, Net, Script, compare, report, total
from .test_models import blocks

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def memory(device):
    if not (found := BACKENDS[device.type].graph_pool):
        pytest.skip("it captures no graphs")
    gc.collect()  # Earlier tests' pools go.
    return found


@pytest.fixture
def captures():
    before = policy.count
    return lambda: policy.count - before


def is_replayed(tensor):
    return tensor.grad_fn.name() == "_ReplayedBackward"


def deep():
    return nn.Sequential(Net(), nn.Linear(4, 8), *blocks(4))


def pools():
    return [pool for references in policy._pools.values() for each in references if (pool := each())]


def test_a_model_of_blocks_is_one_graph_each_way(device, captures):
    model = compare(deep, lambda s: s.steps(2), device)
    assert captures() == 1 and report(model).kinds[0].reasons == ()


def test_a_large_model_is_several_regions_in_one_pool(device, captures, monkeypatch):
    monkeypatch.setattr(joining, "_MOST_GRADIENTS", 1000)
    model = compare(deep, lambda s: s.steps(2), device)
    assert captures() == 3 and len(pools()) == 1 and report(model).kinds[0].reasons == ()


def test_without_gradients_a_large_model_is_one_region(device, captures, monkeypatch):
    monkeypatch.setattr(joining, "_MOST_GRADIENTS", 1000)
    model, x = hw.compile(deep().to(device)), torch.randn(6, 8, device=device)
    with torch.no_grad():
        for _ in range(STEPS):
            model(x)
    assert captures() == 1 and report(model).kinds[0].route == "replayed"


def test_checkpointed_blocks_make_smaller_regions(device, captures, monkeypatch):
    def build():
        inner = lambda m, x: m.c(m.b(m.a(x).sin()).cos()).tanh()  # noqa: E731
        return nn.Sequential(*(Custom(lambda m, x: checkpoint(inner, m, x, use_reentrant=False)) for _ in range(4)))

    monkeypatch.setattr(joining, "_WITH_CHECKPOINTS", 1000)
    model = compare(build, lambda s: s.steps(2), device)
    assert captures() == 2 and report(model).kinds[0].reasons == ()


def test_layers_that_share_code_have_a_graph_each(device, captures):
    def forward(m, x):
        for block in m.blocks:
            x = block(x) if torch.rand(()) < m.share else x  # The graph breaks here, as at Whisper's layer drop.
        return x

    def script(s):
        assert captures() in (0, 4)
        s.model.share = 0.7
        yield s.steps(12)

    compare(lambda: Custom(forward, blocks=blocks(4), share=1.0), script, device)


@pytest.mark.parametrize("seed", range(3))
def test_forwards_and_backwards_in_a_random_order(seed, device, monkeypatch):
    """Two kinds of several regions each take turns in the pools. Calls are dropped, or differentiated late or twice."""
    monkeypatch.setattr(joining, "_MOST_GRADIENTS", 1000)
    replayed = []

    def script(s):
        choose, waiting = random.Random(seed), []
        yield s.steps(), [s.step(4) for _ in range(STEPS)]
        for _ in range(90):
            action = choose.random()
            if not waiting or (action < 0.45 and len(waiting) < 3):
                waiting.append(s.model(s.batch(choose.choice([4, 6]))))
                replayed.append(is_replayed(waiting[-1]))
            elif action < 0.5:
                waiting.pop(choose.randrange(len(waiting)))
            else:
                keeps, at = action > 0.85, choose.randrange(len(waiting))
                out = waiting[at] if keeps else waiting.pop(at)
                trained = [p for p in s.model.parameters() if p.requires_grad]
                yield out, torch.autograd.grad(total(out), trained, retain_graph=keeps)

    compare(deep, script, device, warms_up=False)
    assert sum(replayed) > 15


def test_a_model_that_is_called_twice_a_step_replays_both_calls(device):
    def script(s):
        for _ in range(STEPS):
            outputs = s.model(s.batch()), s.model(s.batch())
            total(outputs).backward()
            yield outputs, s.gradients()
            s.update()
        last.append([*map(is_replayed, outputs)])

    last = []
    compare(Net, script, device, warms_up=False)
    assert last == [[False, False], [True, True]]


def test_results_keep_their_strides_and_aliases(device):
    def forward(m, x, mask):
        hidden = (m.a(x).sin() * mask).detach()
        return m.b(hidden).cos().T, hidden, hidden[1:, ::2], hidden.sum(0).expand(3, 8), hidden[:0] + 1, x[1:, 2]

    def script(s):
        for _ in range(STEPS + 1):
            outputs = s.model(x := s.batch(13)[1::2], s.batch(1).expand(6, 8))
            total(outputs).backward()
            yield outputs, [t.stride() for t in outputs if t.numel()], s.gradients()
        outputs[1].zero_()
        yield x[1, 2].data_ptr() == outputs[-1].data_ptr()

    model = compare(lambda: Custom(forward), script, device, warms_up=False)
    assert report(model).kinds[0].route == "replayed"


def test_a_weight_that_moves_before_the_backward_is_read_as_in_eager_mode(device):
    """A linear layer has saved a view of the old memory, and a norm the tensor itself."""

    def script(s):
        out = s.model(s.batch())
        for layer in (s.model.last, s.model.norm):
            layer.weight.data = 3 * layer.weight.data
        total(out).backward()
        yield s.gradients()

    compare(Net, script, device)


def test_a_buffer_that_a_graph_writes_counts_as_changed(device):
    def forward(m, x):
        m.sums.add_(x.sum(0))
        return m.a(x).sin()

    script = Script(hw.compile(Custom(forward, sums=torch.zeros(8)).to(device)), device)
    script.steps()
    product = script.model.sums * script.model.b.bias
    assert is_replayed(script.model(script.batch()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_rare_lengths_are_not_captured_and_common_ones_are(device, captures):
    def script(s):
        yield [s.step(size) for size in range(9, 30)]
        assert not captures()
        yield [s.step(size) for size in [7, 8, 9] * 4]

    model = compare(Net, script, device, warms_up=False)
    assert captures() == 3 and len(pools()) == 1 and report(model).kinds[0].route == "replayed"


@pytest.mark.parametrize("allowed", [0, 1], ids=["forward", "backward"])
def test_graphs_that_do_not_fit_are_let_go(allowed, device, memory, monkeypatch, captures):
    answers = iter([True] * allowed)
    monkeypatch.setattr(memory, "fits", lambda self: next(answers, False))
    model = compare(Net, lambda s: s.steps(3), device, is_captured=False)
    gc.collect()
    assert "too much of the card's memory" in str(report(model)) and captures() == 1 and not pools()


def test_graphs_make_room_for_an_eager_step_but_not_for_each(device, captures, monkeypatch):
    monkeypatch.setattr(policy, "LARGE", 1)

    def script(s):
        yield s.step(2)  # Every earlier output is still alive.
        assert not pools()
        yield s.steps(2), s.step(3), s.step()

    assert report(compare(Net, script, device)).kinds[0].route == "replayed" and captures() == 2


@pytest.mark.gpu
def test_reserved_memory_stays_near_eagers_with_a_short_last_batch(device):
    def peak(wrap):
        model = wrap(nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.GELU()))).to(device))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        for size in [200_000] * 12 + [190_000] + [200_000] * 3:
            model(torch.randn(size, 64, device=device)).sum().backward()
        return torch.cuda.max_memory_reserved(), model

    (eager, _), (ours, model) = peak(lambda model: model), peak(hw.compile)
    assert ours <= 1.3 * eager and report(model).kinds[0].route == "replayed"


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_capture_that_fails_costs_nothing_but_speed(where, device, memory, monkeypatch, lenient):
    """Reading a value is an error that CUDA itself reports, and that leaves torch's generator capturing."""
    capturing, count = memory.capturing, iter(range(where == "forward", 99))

    @contextlib.contextmanager
    def reading(self, is_random):
        with capturing(self, is_random) as launch:
            yield launch
            if next(count) == 1:
                torch.ones(2, device=device).sum().item()

    monkeypatch.setattr(memory, "capturing", reading)
    model = compare(Net, lambda s: s.steps(3), device, is_captured=False)
    assert "capturing failed" in str(report(model))
    compare(Net, lambda s: s.steps(1), device)


def test_an_op_of_the_scripts_own_runs_on_every_call(device):
    calls = []

    @torch.library.custom_op(f"replays::counted_on_{device.type}", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)
        return x + len(calls)

    counted.register_fake(torch.empty_like)

    def script(s):
        calls.clear()
        yield s.steps(STEPS + 2), len(calls)

    model = compare(lambda: Custom(lambda m, x: m.a(counted(x)).sin()), script, device, warms_up=False)
    assert "needs the host" in str(report(model))


@pytest.mark.parametrize("ending", ["disabled", "deleted", "second derivatives"])
def test_graphs_go_with_their_model(ending, device):
    script = Script(hw.compile(Net().to(device)), device)
    for _ in range(STEPS):
        script.step()
    (pool,) = map(weakref.ref, pools())
    if ending == "disabled":
        hw.compile(script.model, enabled=False)
    elif ending == "deleted":
        del script
    else:
        torch.autograd.grad(total(script.model(script.batch())), script.model.last.weight, create_graph=True)
    gc.collect()
    assert not pool() and not [each for each in gc.get_objects() if type(each) is Capture]


def test_threads_share_graphs_and_capture_none(device, captures):
    model = Custom(lambda m, x: F.gelu(m.b(m.a(x).sin()))).to(device).requires_grad_(False)
    batches = torch.randn(2, 40, 6, 8, device=device)
    expected, found, barrier = model(batches), [None, None], threading.Barrier(2)
    hw.compile(model)
    for x in batches[0, :STEPS]:
        model(x)

    def work(number):
        found[number] = torch.stack([model(x) for x in batches[number]])
        for x in batches[number, :STEPS] if number else ():
            model(x[:3])
        barrier.wait()

    threads = [threading.Thread(target=work, args=(number,)) for number in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    torch.testing.assert_close(torch.stack(found), expected)
    assert captures() == 1 and "other threads" in str(report(model))


@pytest.mark.gpu
def test_a_capture_leaves_the_random_numbers_of_a_running_replay_alone(device, memory, monkeypatch):
    """Each graph first idles, so that one region's dropout is still to come when the next one's capture starts."""
    monkeypatch.setattr(joining, "_MOST_GRADIENTS", 1000)
    capturing = memory.capturing

    @contextlib.contextmanager
    def idling(self, is_random):
        with capturing(self, is_random) as launch:
            torch.cuda._sleep(10**8)
            yield launch

    monkeypatch.setattr(memory, "capturing", idling)
    compare(deep, lambda s: s.steps(1), device)


@pytest.mark.gpu
def test_another_thread_loads_batches_during_a_capture(device):
    done, sums = threading.Event(), []

    def load():
        while not done.wait(1e-3):
            sums.append(torch.ones(1 + len(sums)).pin_memory().to(device, non_blocking=True).sum().item())

    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load)
        try:
            model = compare(Net, lambda s: s.steps(2), device)
        finally:
            done.set()
        loading.result()
    assert report(model).kinds[0].route == "replayed" and sums == [*range(1, len(sums) + 1)] and sums


@pytest.mark.gpu
def test_each_stream_has_its_own_graphs(device):
    def script(s):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            yield s.steps(4)
        torch.cuda.synchronize()

    assert report(compare(Net, script, device)).kinds[0].route == "replayed"


@pytest.mark.gpu
def test_a_script_captures_a_graph_of_its_own(device):
    model, x = hw.compile(Net().to(device).eval().requires_grad_(False)), torch.randn(6, 8, device=device)
    for _ in range(STEPS):
        model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(out, model(x))
