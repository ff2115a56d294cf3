"""Ctrl-C, signal handlers, errors and threads. test_wgpu.py runs this file in a process of its own."""

import contextlib
import gc
import io
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch_hwsel.wgpu.driver.buffers import Block

from ..children import python

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@contextlib.contextmanager
def alarms(handler, first, interval=0):
    before = signal.signal(signal.SIGALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, first, interval)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def interrupted(step, seconds):
    """How often `step` returned before an interrupt after that long."""
    returned, limit = 0, time.monotonic() + seconds + 5
    with contextlib.suppress(KeyboardInterrupt), alarms(signal.default_int_handler, seconds):
        while time.monotonic() < limit:
            step()
            returned += 1
        pytest.fail("the interrupt was swallowed")
    return returned


STEPS = {
    "launch": lambda x: x.add_(1),
    "temporaries": lambda x: x.add_((x * 0 + 2).log2()),
    "read": lambda x: x.add_(1).cpu(),
    "upload": lambda x: x.add_(torch.ones(4).to(x.device)),
    "large upload": lambda x: x.add_(torch.ones(40_000).to(x.device)[-4:]),
    "resize": lambda x: x.add_(x.new_ones(4).resize_(1000)[:4]),
    "decomposition": lambda x: x.add_(torch.nn.functional.softplus(x * 0 + 100) / 100),
    "empty_cache": lambda x: (x.add_(x * 0 + 1), torch.wgpu.empty_cache()),
}


@pytest.mark.parametrize("name", STEPS)
def test_an_interrupt_loses_no_op_that_returned_and_no_memory(name, device):
    x, times = torch.zeros(4, device=device), random.Random(0)
    STEPS[name](x)
    for _ in range(100):
        x.zero_()
        returned = interrupted(lambda: STEPS[name](x), times.uniform(0.0005, 0.01))
        assert x.tolist() in ([returned] * 4, [returned + 1] * 4)
    gc.collect(), torch.wgpu.empty_cache()
    alive = sum(block.size for block in gc.get_objects() if type(block) is Block)
    assert torch.wgpu.memory_allocated() == torch.wgpu.memory_reserved() == alive


def test_an_interrupt_inside_autograd_is_raised(device):
    x, times = torch.ones(4, device=device, requires_grad=True), random.Random(0)
    x.register_hook(lambda gradient: gradient)

    def step():
        y = x
        for _ in range(20):  # Views launch nothing, so the time goes to autograd.
            y = y.view(2, 2).view(4)
        torch.autograd.grad(y, x, x)

    for _ in range(200):
        interrupted(step, times.uniform(0.0005, 0.003))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("kind", ["tensor", "before a node", "after a node", "accumulated", "unpack"])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_in_a_backward_hook_reaches_the_caller(kind, error, device):
    def fail(*args):
        raise error("from the hook")

    x = torch.ones(3, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, fail if kind == "unpack" else lambda t: t):
        y = x.sin()
    {
        "tensor": y.register_hook,
        "before a node": y.grad_fn.register_prehook,
        "after a node": y.grad_fn.register_hook,
        "accumulated": x.register_post_accumulate_grad_hook,
        "unpack": id,
    }[kind](fail)
    with pytest.raises(error, match="from the hook") as raised:
        y.sum().backward()
    assert raised.traceback[-1].name == "fail"
    assert torch.autograd.grad((3 * x).sum(), x)[0].tolist() == [3, 3, 3]


def test_an_interrupted_op_on_a_list_changes_all_of_it_or_none(device):
    weights, times = [torch.zeros(2, device=device) for _ in range(70)], random.Random(0)
    for _ in range(50):
        interrupted(lambda: torch._foreach_add_(weights, 1), times.uniform(0.0005, 0.005))
        assert len(set(torch.cat(weights).tolist())) == 1


def test_an_exception_at_each_call_of_a_step_leaves_the_device_whole(device):
    x = torch.zeros(4, device=device)

    def step():
        x.add_((torch.ones(4).to(device) + x * 0).sqrt()).cpu()

    def fail_after(calls):
        def count(frame, event, argument):
            nonlocal calls
            calls -= event in ("call", "c_return") and "wgpu" in frame.f_code.co_filename
            if calls < 0:
                raise KeyboardInterrupt

        try:
            sys.setprofile(count)
            step()
        except KeyboardInterrupt:
            return True
        finally:
            sys.setprofile(None)
        return False

    step()
    gc.collect()
    before, calls = torch.wgpu.memory_allocated(), 0
    while x.zero_().add_(5) is x and fail_after(calls := calls + 1):
        assert x.tolist() in ([5] * 4, [6] * 4)
    gc.collect()
    assert calls > 100 and torch.wgpu.memory_allocated() == before


def test_a_signal_handler_may_save_a_checkpoint_at_any_point(device):
    x, other, saved, is_saving = torch.zeros(4, device=device), torch.arange(6.0, device=device), [], []

    def save(*_):
        if not is_saving:
            is_saving.append(True)
            torch.save({"x": x, "twice": other.view(2, 3) * 2}, file := io.BytesIO())
            saved.append(torch.load(io.BytesIO(file.getvalue()), "cpu"))
            is_saving.clear()

    steps = 0
    with alarms(save, 0.001, 0.01):
        while len(saved) < 100:
            x.add_(x * 0 + 1)
            steps += 1
    assert x.tolist() == [steps] * 4
    assert all(len(set(each["x"].tolist())) == 1 and each["twice"].sum() == 30 for each in saved)


@pytest.mark.parametrize("call", ["write_buffer", "submit"])
def test_a_submission_that_fails_is_made_again(call, device, monkeypatch):
    import wgpu

    from torch_hwsel.wgpu.driver import runtime

    def refuse(*args, **kwargs):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    x = torch.ones(4).to(device).add_(1)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(runtime.of(0)._device.queue, call, refuse)
        x.cpu()
    assert x.tolist() == [2] * 4


def test_a_submission_that_fails_after_its_op_returned_raises_later_and_loses_nothing(device, monkeypatch):
    import wgpu

    from torch_hwsel.wgpu.driver import runtime

    def refuse(*args):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    x, returned = torch.zeros(4).to(device), 0
    torch.wgpu.synchronize()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(runtime.of(0)._device.queue, "submit", refuse)
        for returned in range(5000):  # noqa: B007
            x.add_(1)
    assert x.tolist() == [returned + 1] * 4  # The op that raised was queued too.


def test_an_error_reaches_the_thread_that_caused_it(device):
    x, good, bad = torch.ones(3, device=device), *(torch.tensor([n], device=device) for n in (1, 7))

    def work(index):
        for _ in range(50):
            with pytest.raises(IndexError) if index is bad else contextlib.nullcontext():
                x[index]
        torch.save(x, io.BytesIO())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [good, bad] * 2))
        torch.save(x, io.BytesIO())
        x[bad]
        assert pool.submit(lambda: x[good].item()).result() == 1
    with pytest.raises(IndexError):
        x.cpu()
    assert x.sum() == 3


def test_threads_lose_nothing_while_another_empties_the_cache(device):
    def work(number):
        x = torch.zeros(9, device=device)
        for _ in range(500):
            x = x + torch.full((9,), float(number)).to(device)
        return x.tolist()

    before, done = sys.getswitchinterval(), threading.Event()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        emptying = pool.submit(lambda: [torch.wgpu.empty_cache() for _ in iter(lambda: done.wait(0.002), True)])
        try:
            assert list(pool.map(work, range(3))) == [[500 * number] * 9 for number in range(3)]
        finally:
            done.set(), sys.setswitchinterval(before)
    assert emptying.result()


def test_ctrl_c_in_a_long_read_ends_the_program_and_its_exit_handlers_can_read(device):
    script = """
import atexit, os, signal, threading, torch, torch_hwsel as hw
x = torch.eye(512, device=hw.resolve("wgpu:0"))
atexit.register(lambda: print(x.sum().item()))
(x @ x).cpu()
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
while True:
    (x := x @ x).cpu()
"""
    done = python("-c", script, check=False, timeout=60, XDG_RUNTIME_DIR=None)
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "512.0\n")
    assert done.stderr.startswith("Traceback") and done.stderr.endswith("KeyboardInterrupt\n")
