"""compute-sanitizer watches every kernel on ragged shapes."""

import re
import shutil
import subprocess
import sys

import pytest
import torch

from ..children import ROOT, environment
from ..sources import KERNELS

RAGGED = """
import torch, torch_hwsel as hw
from hwsel_kernels import tuning
from hwsel_kernels.matmul import split
from hwsel_kernels.runtime import executor, toolchain
from tests.ops.test_integration import CASES, case
from torch_hwsel._dispatch import cpp

cpp.failure = "its launches could not be listed"
def announced(self, values, run=executor.Executor._run):
    for launch in self.plan.launches:
        print("launched", launch.kernel.__name__)
    return run(self, values)
executor.Executor._run = announced

def run(name, dtype, *shapes, view=lambda t: t, grad=False, **kwargs):
    args = [view(torch.randn(s, device="cuda", dtype=dtype)).requires_grad_(grad or name != "conv2d") for s in shapes]
    assert hw.kernel_for(name, *args, **kwargs) == "triton"
    out = getattr(torch.ops.hwsel, name)(*args, **kwargs)
    if out.requires_grad:
        out.backward(torch.ones_like(out))

for name in CASES:
    args, ours, _ = case(name, torch.device("cuda"), grad=True)
    ours(*args).sum().backward()
half, single = torch.float16, torch.float32
q = torch.randn(131, 3, 24, device="cuda", dtype=half, requires_grad=True)
spans, seed = torch.tensor([[0], [131], [0], [131]]).expand(4, 131).int().cuda(), torch.ones(2).int().cuda()
torch.ops.hwsel._packed_attention(q, q, q, spans, seed, 0.1, 0.2)[0].sum().backward()
weights = torch.randn(5, 37, 24, device="cuda", dtype=half, requires_grad=True)
torch.ops.hwsel._expert_linear(q, weights, torch.randint(5, (131, 3), device="cuda")).sum().backward()
cache = torch.randn(2, 1, 411, 24, device="cuda", dtype=half)
torch.ops.hwsel.decode_attention(q.detach()[:2, :, None], cache, cache, spans[1, :2] * 3, cache[0, 0, :, 0] > 0)
row, layer = torch.randn(3, 1, 24, device="cuda", dtype=half), weights.detach()[0]
torch.ops.hwsel._few_rows(row, layer, layer[:5], layer[:9], layer[:, 0], layer[:5, 0], layer[:9, 0])
torch.ops.hwsel._few_rows(row[0], layer, layer, gate="silu", residual=layer[:, :1].T, gain=layer[0], eps=1e-6)
torch.ops.hwsel._keep_top(cache.float().flatten(1), 0.1, True)
torch.ops.hwsel._race(cache.float().flatten(1), cache.float().flatten(1).abs())
run("add", half, (4099, 67), (67,), alpha=2)
run("mul", single, (3, 65, 131), (3, 65, 1), view=lambda t: t.mT)
run("tanh", half, (10007,))
run("matmul", single, (2, 1, 33, 67), (3, 67, 35))
run("matmul", half, (1031, 1027), (1027, 1033))
run("matmul", half, (16391, 2056), (2056, 520))
run("linear", half, (13, 4099), (1021, 4099), (1021,), activation="gelu")
run("linear", half, (1000, 520), (1032, 520), (1032,), activation="relu")
run("conv2d", single, (3, 6, 13, 11), (10, 3, 3, 2), (10,), padding=2, stride=2, dilation=2, groups=2)
run("conv2d", half, (3, 17, 13, 11), (19, 17, 3, 3), padding=1)
run("conv2d", half, (3, 64, 13, 11), (72, 64, 3, 3), padding=1, view=lambda t: t.to(memory_format=torch.channels_last))
run("conv2d", single, (3, 5, 13, 11), (5, 1, 7, 3), (5,), padding=2, groups=5, grad=True)
run("conv2d", half, (3, 5, 13, 11), (5, 1, 3, 3), padding=2, stride=2, dilation=(2, 1), groups=5)
run("conv2d", single, (3, 19, 13, 11), (21, 19, 3, 2), (21,), padding=2, stride=(2, 3), activation="relu", grad=True)
run("conv2d", half, (3, 3, 13, 11), (21, 3, 5, 5), padding=2, stride=2)
run("conv2d", half, (3, 19, 6, 10), (21, 19, 1, 1))
run("matmul", half, (200, 9000), (9000, 136))
run("attention", single, (2, 2, 67, 24), (2, 1, 131, 24), (2, 1, 131, 40), (67, 131), dropout_p=0.1, enable_gqa=True)
run("attention", single, (2, 2, 67, 24), (2, 1, 131, 24), (2, 1, 131, 40), (67, 131), dropout_p=0.1, enable_gqa=True,
    view=lambda t: t * 1e9)
run("layer_norm", half, (131, 67), normalized_shape=[67])
run("group_norm", single, (3, 6, 13, 11), num_groups=3)
run("batch_norm", half, (3, 37, 13, 11), running_mean=None, running_var=None, training=True,
    view=lambda t: t.to(memory_format=torch.channels_last))
run("cross_entropy", half, (9, 4099), target=torch.arange(9, device="cuda"))
split.wins = lambda chip, *sizes: bool(tuning.of(chip).split)
run("linear", single, (131, 4099), (67, 4099), (67,), view=lambda t: t ** 31)
run("linear", single, (17001, 68), (67, 68), (67,), view=lambda t: t ** 31)
split.plan = lambda *args, plan=split.plan, lean=False, **options: plan(*args, lean=True, **options)
run("linear", single, (133, 4099), (133, 4099), (133,), view=lambda t: t * (t > 3.4))
forest, x = hw.eml.Forest.random(7, 3, 9).cuda(), torch.rand(301, 3, device="cuda")
(forest(x).sum() + forest.mse(x, x[:, 0]).sum()).backward()
torch.cuda.synchronize()
# Last, a fault on purpose, to show that the sanitizer is watching.
print("launched hwsel_trial")
toolchain.hwsel_trial[(1,)](x.new_empty(0))
torch.cuda.synchronize()
"""


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_no_access_is_out_of_bounds():
    # torch's allocator would hide an overrun inside its own blocks.
    env = environment(PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    command = ["compute-sanitizer", "--kernel-name", "kns=hwsel", sys.executable, "-u", "-c", RAGGED]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    log = done.stdout[-3000:] + done.stderr[-3000:]
    assert set(re.findall(r"(?m)^=+ +at (hwsel_\w+)", done.stdout)) == {"hwsel_trial"}, log
    if torch.cuda.get_device_capability() == (9, 0):
        assert set(re.findall(r"launched (\w+)", done.stdout)) == KERNELS, log
