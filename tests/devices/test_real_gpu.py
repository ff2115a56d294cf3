"""Selection against a real NVIDIA driver. Each case needs a process that has not touched CUDA."""

import re
import subprocess
import sys

import pytest

import torch_hwsel as hw

from ..children import environment, python

pytestmark = pytest.mark.gpu

MASKS = [
    "0",
    " 0",
    "0 ",
    "0,",
    "0,1",
    "0,-1",
    "0,abc",
    "0abc",
    "+0",
    "00",
    "{uuid}",
    "{prefix}",
    "",
    "-1",
    ",0",
    "1,0",
    '"0"',
    "[0]",
    "cuda:0",
    "all",
    "none",
    "NoDevFiles",
    "{lower}",
    "{bare}",
    "0,0",
    "{uuid},{uuid}",
]
PRELUDE = """
import multiprocessing, os, sys, torch, torch_hwsel as hw

def forked(function, *args):
    process = multiprocessing.get_context("fork").Process(target=function, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0, args
"""


def test_we_agree_with_torch_on_every_mask():
    uuid = hw.device_info("cuda:0").uuid
    masks = [m.format(uuid=uuid, prefix=uuid[:10], lower=uuid.lower(), bare=uuid[4:]) for m in MASKS]
    script = """
def compare(mask):
    os.environ["CUDA_VISIBLE_DEVICES"] = mask
    chosen = hw.best_device()
    try:
        works = torch.ones(1, device="cuda").item() == 1
    except RuntimeError:
        works = False
    assert (chosen.type == "cuda") == works
    print(works, flush=True)

for mask in sys.argv[1:]:
    forked(compare, mask)
"""
    outcomes = python("-c", PRELUDE + script, *masks).stdout.split()
    assert len(outcomes) == len(masks) and set(outcomes) == {"True", "False"}


def test_no_context_exists_and_a_forked_child_trains():
    script = """
import ctypes
device = hw.best_device(verify=True)
hw.list_devices(), hw.explain(), hw.available_backends()
NOT_INITIALIZED = 3
assert device.type == "cuda" and not torch.cuda.is_initialized()
assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == NOT_INITIALIZED

def train():
    model = torch.nn.Linear(4, 1).to(hw.best_device())
    model(torch.ones(2, 4, device=device)).sum().backward()
    assert model.bias.grad.item() == 2

forked(train)
"""
    python("-c", PRELUDE + script)


def test_it_works_once_cuda_is_initialised():
    script = """
uuids = [str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())]
torch.ones(1, device="cuda")
os.environ["CUDA_VISIBLE_DEVICES"] = ""
info = hw.device_info(hw.best_device())
assert info.uuid[4:] == uuids[info.index] and info.free_memory
forked(lambda: hw.best_device(dtype="half").type == "cuda" or sys.exit(1))
"""
    python("-c", PRELUDE + script)


def test_min_memory_sees_memory_held_by_another_process():
    script = """
def ask(amount, fits):
    assert (hw.explain(prefer="cuda:0", min_memory=amount, fallback=False).chosen is not None) == fits

forking = multiprocessing.get_context("fork")
ours, theirs = forking.Pipe()
free = hw.device_info("cuda:0").free_memory

def hold():
    held = torch.empty(free // 2, dtype=torch.uint8, device="cuda:0")
    theirs.send(None), theirs.recv()

ask(free * 0.6, True)
holder = forking.Process(target=hold, daemon=True)
holder.start()
assert ours.poll(60)
ask(free * 0.6, False)
ours.send(None)
"""
    python("-c", PRELUDE + script)


def test_list_names_a_running_job_and_an_idle_job_waits_for_it(tmp_path):
    hwsel = [sys.executable, "-m", "torch_hwsel"]
    variables = {"HWSEL_CLAIM_DIR": tmp_path, "CUDA_VISIBLE_DEVICES": hw.device_info("cuda:0").uuid}
    options = {"env": environment(**variables), "text": True, **dict.fromkeys(("stdin", "stdout", "stderr"), -1)}
    work = "import os, torch; torch.ones(1, device='cuda'); print(os.getpid(), flush=True); input()"
    with subprocess.Popen([*hwsel, "run", "--", sys.executable, "-c", work], **options) as first:
        pid = int(first.stdout.readline())
        with subprocess.Popen([*hwsel, "run", "--idle", "--wait=120", "--", "echo", "ran"], **options) as second:
            assert "number 1 in the queue" in second.stderr.readline()
            assert re.search(
                rf"holds +\S+ +{pid} +python.*waits #1", python(*hwsel[1:], "list", **variables).stdout, re.S
            )
            first.communicate("\n")
            assert second.communicate()[0] == "ran\n"


@pytest.mark.parametrize("pause", [0, 0.1], ids=["full load", "light load"])
def test_an_idle_job_starts_only_once_a_process_without_a_claim_has_ended(pause, tmp_path):
    variables = {"HWSEL_CLAIM_DIR": tmp_path, "CUDA_VISIBLE_DEVICES": hw.device_info("cuda:0").uuid}
    options = {"env": environment(**variables), "text": True, **dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)}
    work = f"""
import time, torch
x = torch.ones(2048, 2048, device="cuda")
print(flush=True)
while (x @ x).sum().item():
    time.sleep({pause})
"""
    job = [sys.executable, "-m", "torch_hwsel", "run", "--idle", "--wait=30", "--", "echo", "ran"]
    with subprocess.Popen([sys.executable, "-c", work], **options) as other:
        try:
            other.stdout.readline()
            waiter = subprocess.Popen(job, **options)
            with pytest.raises(subprocess.TimeoutExpired):
                waiter.wait(5)
        finally:
            other.kill()
    output, messages = waiter.communicate()
    assert output == "ran\n" and "number 1 in the queue" in messages
