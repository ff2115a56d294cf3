"""The C++ front on a real GPU, at sizes that accelerate() takes. tests/kernels/on_fake_cuda.py has its finer points."""

import pytest
import torch

from ..children import python

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.slow,
    pytest.mark.skipif(
        torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
    ),
]

MODEL = """
import threading, torch, torch_hwsel as hw
from torch import nn
from torch_hwsel.ops import front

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


def test_repeats_give_what_python_gave_in_streams_threads_and_graphs():
    script = """
asks, front.asks = front.asks, lambda tensor: False
expected, once = step(batches[1]), hw.acceleration().ops
front.asks = asks
step(batches[0])
front.load(waits=True)
step(batches[0]), step(batches[0])
before = {name: front.repeats(f"aten::{name}") for name in once}
assert all(map(torch.equal, expected, step(batches[1])))
for name, calls in once.items():
    repeated = front.repeats(f"aten::{name}") - before[name]
    assert repeated == +front.collections.Counter({None: calls.taken, **calls.reasons}), name
    assert hw.acceleration().ops[name].taken == 5 * calls.taken > 0, name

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


def test_a_changing_momentum_and_both_plans_of_a_product_are_repeated():
    script = """
front.load(waits=True)
ours, torchs = (nn.BatchNorm2d(64, momentum=None).cuda() for _ in range(2))
for turn in range(6):
    ours(batches[turn % 2] + turn)
    with hw.accelerate(False):
        torchs(batches[turn % 2] + turn)
assert front.repeats("aten::cudnn_batch_norm")[None] == 4  # the first has a momentum of exactly 1
torch.testing.assert_close(ours.state_dict(), torchs.state_dict())

del batches
(a, b), results, extra = torch.randn(2, 4096, 4096, device="cuda"), [], []
for has_room in (False, True) * 3:
    torch.cuda.reset_peak_memory_stats()
    torch.empty(has_room << 30, dtype=torch.uint8, device="cuda")
    before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
    results.append((a @ b).cpu())
    extra.append(torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before > 2 * a.nbytes)
assert front.repeats("aten::mm")[None] == 4 and extra == [False, True] * 3
assert all(torch.equal(result, results[0]) for result in results)
"""
    python("-c", MODEL + script)


def test_the_differential_test_behind_the_front():
    tests = "tests/overrides/test_differential.py", "tests/overrides/test_memory.py"
    quick = "not (compile or export or make_fx)"
    python("-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *tests, "-k", quick, HWSEL_TEST_FRONT=1)


def test_without_a_compiler_python_takes_every_call_and_the_report_says_so(tmp_path):
    script = """
first = step(batches[0])
front.load(waits=True)
assert all(map(torch.equal, first, step(batches[0])))
print(hw.acceleration())
"""
    assert "passes through Python" in python("-c", MODEL + script, CXX="absent", HWSEL_CACHE_DIR=tmp_path).stdout
