"""The overrides in the C++ dispatch cache. tests/kernels/on_fake_cuda.py has its finer points."""

import pytest
import torch
import torch.nn.functional as F

import torch_hwsel as hw
from torch_hwsel._dispatch import cpp

from ..children import python
from ..conftest import USES_CPP
from .calls import CALLS


def on_hopper(test):
    has_other_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)
    return pytest.mark.gpu(pytest.mark.slow(pytest.mark.skipif(has_other_gpu, reason="needs Hopper")(test)))


@pytest.fixture
def trips(monkeypatch):
    """Lists each call that reaches one of our Python kernels."""
    if not USES_CPP:
        pytest.skip("tests the C++ dispatch cache")
    calls, take_key = [], cpp.take_key
    monkeypatch.setattr(cpp, "take_key", lambda: (calls.append(1), take_key())[1])
    return calls


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_attention_and_a_loss_that_are_left_to_torch_leave_python_out(mode, overridden, trips):
    def step():
        with mode():
            x = torch.ones(2, 2, 8, 8, device=overridden, requires_grad=True)
            out = F.scaled_dot_product_attention(x, x, x)
            return F.cross_entropy(out[0, 0], torch.arange(8, device=overridden))

    expected = step()
    with hw.accelerate():
        step()
        first = len(trips)
        assert torch.equal(step(), expected) and len(trips) == first >= 2
    report = hw.acceleration().ops
    assert report["scaled_dot_product_attention"].left == report["cross_entropy_loss"].left == 2


def test_a_refusal_ends_with_its_cause(overridden, lift_limits, taken, trips):
    args = CALLS["linear"].arguments(overridden)
    a, b = args[0].detach(), args[1].detach().T
    b = b if overridden.type == "cpu" else b[:, :8]

    def taken_of_three():
        before = taken().get("mm", 0)
        with hw.accelerate():
            for _ in range(3):
                torch.mm(a, b)
        return taken().get("mm", 0) - before

    assert taken_of_three() == 0  # It is too small.
    lift_limits(matmuls=True)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    assert taken_of_three() == 0
    torch.backends.cuda.matmul.fp32_precision = "ieee"
    assert taken_of_three() == 3
    assert sorted(hw.acceleration().ops["mm"].reasons.values()) == [3, 3] and len(trips) == 3


@pytest.mark.parametrize("name", ["linear", "layer norm", "group norm", "batch norm", "depthwise"])
def test_a_second_step_runs_our_plans_without_python(name, device, taken, trips):
    call = CALLS[name]
    args, results = call.arguments(device), []
    with hw.accelerate():
        for _ in range(2):
            trips.clear()
            results.append(torch.autograd.grad(call.function(*args).square().sum(), args[:3]))
    assert not trips and taken()[call.op] == 2 and all(map(torch.equal, *results))


MODEL = """
import threading, torch, torch_hwsel as hw
from torch import nn
from torch_hwsel._dispatch import cpp

def count_trips():
    cpp.load(waits=True)
    trips, take_key = [], cpp.take_key
    cpp.take_key = lambda: (trips.append(1), take_key())[1]
    return trips

torch.backends.cudnn.deterministic = True
model = nn.Sequential(
    nn.Conv2d(64, 64, 7, padding=3, groups=64), nn.BatchNorm2d(64), nn.GroupNorm(8, 64), nn.Flatten(2),
    nn.LayerNorm(4096), nn.Linear(4096, 512), nn.Tanh(), nn.Linear(512, 4),
).cuda()
batches = torch.randn(2, 64, 64, 64, 64, device="cuda")

def step(batch):
    model[1].reset_running_stats()
    loss = model(batch).square().mean()
    return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters())), model[1].running_var.clone()]

hw.accelerate()
"""


@on_hopper
def test_repeats_give_what_python_gave_in_streams_threads_and_graphs():
    script = """
cpp.load_for = lambda tensor: None
expected, once = step(batches[1]), hw.acceleration().ops
trips = count_trips()
step(batches[0])
trips.clear()
assert all(map(torch.equal, expected, step(batches[1]))) and not trips
for name, calls in once.items():
    now = hw.acceleration().ops[name]
    assert (now.taken, now.left) == (3 * calls.taken, 3 * calls.left) and calls.taken, name

graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
torch.cuda.synchronize()
with torch.cuda.stream(stream):
    step(batches[0])
with torch.cuda.graph(graph, stream=stream):
    captured = step(batches[0])
batches[0] = batches[1]
graph.replay()
assert all(map(torch.equal, expected, captured))

hw.accelerate(False)
(a, b), results = torch.randn(2, 2048, 2048, device="cuda"), []
def work():
    for _ in range(50):
        with hw.accelerate():
            results.append(a @ b)
threads = [threading.Thread(target=work) for _ in range(3)]
[t.start() for t in threads], [t.join() for t in threads]
taken = hw.acceleration().ops["mm"].taken
assert len(results) == 150 and all(torch.allclose(r, a @ b, atol=1e-3) for r in results)
assert hw.acceleration().ops["mm"].taken == taken and not hw.acceleration().groups
"""
    python("-c", MODEL + script)


@on_hopper
def test_a_changing_momentum_and_both_plans_of_a_matmul_are_repeated():
    script = """
trips = count_trips()
ours, torchs = (nn.BatchNorm2d(64, momentum=None).cuda() for _ in range(2))
for n in range(6):
    ours(batches[n % 2] + n)
    with hw.accelerate(False):
        torchs(batches[n % 2] + n)
assert len(trips) == 2  # The first has a momentum of exactly 1.
torch.testing.assert_close(ours.state_dict(), torchs.state_dict())

del batches
(a, b), results, extra = torch.randn(2, 4096, 4096, device="cuda"), [], []
for has_room in (False, True) * 3:
    torch.cuda.reset_peak_memory_stats()
    torch.empty(has_room << 30, dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
    results.append((a @ b).cpu())
    extra.append(torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before > 2 * a.nbytes)
assert len(trips) == 3 and extra == [False, True] * 3
assert all(torch.equal(result, results[0]) for result in results)
"""
    python("-c", MODEL + script)


@on_hopper
def test_without_a_compiler_python_takes_every_call_and_the_report_says_so(tmp_path):
    script = """
first = step(batches[0])
cpp.load(waits=True)
assert all(map(torch.equal, first, step(batches[0])))
print(hw.acceleration())
"""
    assert "passes through Python" in python("-c", MODEL + script, CXX="absent", HWSEL_CACHE_DIR=tmp_path).stdout
