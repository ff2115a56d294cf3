"""Real kernels, compiled for Hopper and launched on fake_cuda.c. test_launch.py runs these in a new process."""

import contextlib
import ctypes
import re
import struct
import threading
from concurrent import futures
from typing import Any

import pytest
import torch
import triton
import triton.language as tl

import torch_hwsel as hw
from hwsel_kernels.runtime import _private, compiler, native
from hwsel_kernels.runtime.builder import as_float, build
from hwsel_kernels.runtime.executor import Executor
from torch_hwsel import _torch_private as torch_private
from torch_hwsel._dispatch import cache, cpp
from torch_hwsel.overrides.override import Override, override

from ..cpp_on_interpreter import fake_driver
from .compile_ahead import AbsentDriver

DRIVER, CARD = fake_driver(), torch.device("cuda:1")
OUT, BASE = torch.ones(32), torch.ones(20, 72, dtype=torch.float16)


@triton.jit
def mixed(out, absent, source, scale, count, sizes, one, wide, ratio, steps, FLAG: tl.constexpr):
    total = source.load([0, 0]).to(tl.float32) * scale * ratio + count + sizes[0] + sizes[1][0] + one + wide + steps[1]
    tl.store(out + tl.arange(0, 16), tl.sum(total, 1))


@triton.jit
def flagged(out, FLAG: tl.constexpr):
    tl.store(out, FLAG)


def plan(builder, out, base, scale=0.5, programs=5):
    args = out, None, builder.descriptor(base, (20, 64), (72, 1), (16, 64)), as_float(scale), -7, (2**35, (9,))
    builder.launch(mixed, programs, *args, constants=(1, 2**40, 0.25, (1, 48), True), warps=2)
    return out


def executor(*args):
    return Executor(build(plan, *args, device=CARD))


def variable(kind, name):
    return kind.in_dll(DRIVER, name)


def launches():
    return variable(ctypes.c_int, "launches").value


@pytest.fixture(autouse=True)
def _host(monkeypatch):
    """A device's stream is 70 more than its index."""
    triton.runtime.driver.set_active(AbsentDriver("sm_90"))
    monkeypatch.setattr(compiler, "on", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(_private, "current_stream", lambda index: 70 + index)


def compiled(*args):
    return compiler.compile(executor(*args).plan.launches[0], CARD)


def watch():
    """Returns a function that gives the last launch's parameters, at the sizes that the kernel's PTX declares."""
    declared = re.findall(
        r"\.param .*?\.[a-z](\d+) .*?mixed_param_\d+(?:\[(\d+)\])?[,\n]", compiled(OUT, BASE).asm["ptx"]
    )
    sizes = [int(bits) // 8 * int(count or 1) for bits, count in declared]
    variable(ctypes.c_int * 256, "sizes")[: len(sizes)] = sizes
    return lambda: [bytes(variable(ctypes.c_char * 128 * 256, "parameters")[i])[:n] for i, n in enumerate(sizes)]


def parameters(out, base, scale=0.5):
    FLOAT16, SWIZZLE_128B = 6, 3
    tensor_map = struct.pack("16Q", FLOAT16, 2, base.data_ptr(), 64, 20, 144, 64, 16, SWIZZLE_128B, *[0] * 7)
    numbers = zip("iiqqfqqqqfiQQ", (20, 64, 72, 1, scale, -7, 2**35, 9, 2**40, 0.25, 48, 0, 0), strict=True)
    return [struct.pack("Q", out.data_ptr()), tensor_map, *(struct.pack(*pair) for pair in numbers)]


def test_the_driver_gets_each_parameter():
    run, seen, shared = executor(OUT, BASE, 3.0), watch(), compiled(OUT, BASE).metadata.shared
    run(torch.ones(32), BASE.clone(), 3.0)
    worker = threading.Thread(target=run, args=(OUT, BASE, 0.5))  # It has no context yet.
    worker.start(), worker.join()
    assert seen() == parameters(OUT, BASE)
    assert list(variable(ctypes.c_uint64 * 5, "launched")) == [2, 5, 64, shared, 71]
    assert variable(ctypes.c_int, "allowed_shared").value == shared


def test_only_types_and_alignment_cause_a_compile():
    aligned = compiled(OUT, BASE)
    assert compiled(OUT[4:], BASE.clone(), 1.0, 16) is aligned and compiled(OUT[1:], BASE) is not aligned
    assert aligned.asm["ttir"].count("divisibility") == compiled(OUT[1:], BASE).asm["ttir"].count("divisibility") + 1


def test_a_failed_launch_raises():
    variable(ctypes.c_int, "failure").value = 1
    with pytest.raises(RuntimeError, match="out of luck"):
        executor(OUT, BASE)(OUT, BASE)
    variable(ctypes.c_int, "failure").value = 0


def test_precompiling_runs_in_a_thread_and_launches_nothing(monkeypatch):
    threads, before = [], launches()
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda **facts: threads.append(threading.current_thread())
    )
    base = BASE.bfloat16()  # No other test compiles this form.
    futures.wait(compiler.precompile(executor(OUT, base).plan))
    assert launches() == before
    executor(OUT, base)(OUT, base)
    assert len(threads) == 1 and threads[0] is not threading.current_thread() and launches() == before + 1


@pytest.mark.parametrize("is_ready, flag", [(False, 2), (True, 3)])
def test_only_a_launch_that_must_compile_starts_on_related_kernels(is_ready, flag):
    def with_relatives(builder, out):
        builder.when_compiling = lambda: started.append(True)
        builder.launch(flagged, 1, out, constants=(flag,))
        return out

    started, run = [], Executor(build(with_relatives, OUT, device=CARD))
    if is_ready:
        futures.wait(compiler.precompile(run.plan))
    run.packed(), run.packed()
    assert started == [True] * (not is_ready)


@pytest.fixture
def install(monkeypatch):
    """Overrides the CPU's addmm, with C++ before it. Returns a list of the calls that reach Python."""
    cpp.load(waits=True)
    assert not cpp.failure
    load, aten, reached = native.load, torch.library.Library("aten", "IMPL"), []
    monkeypatch.setattr(native, "load", lambda launch, device: load(launch, CARD))
    cache.clear()

    @override("addmm")
    class Addmm(Override):
        bias: torch.Tensor
        a: torch.Tensor
        b: torch.Tensor
        beta: Any = 1
        alpha: Any = 1
        out: torch.Tensor | None = None

        def unsupported_now(self, keyset):
            reached.append(self.a.shape)
            return "overlaps" if self.out is not None and self.out.data_ptr() == self.bias.data_ptr() else None

    def install(overload="addmm", **methods):
        with torch_private.overriding_kernels():
            type("Test", (Addmm,), {"overload": overload, **methods}).install(aten, "CPU")
        return reached

    yield install
    cpp.uninstall()
    torch_private.unregister(aten)


def test_cpp_repeats_a_refusal_until_something_differs(install):
    reached, x = install(unsupported=lambda self: "no"), torch.ones(5, 4)
    a, variants = x[:4], [x[:4].T, x[:4].double(), x.flatten()[1:17].view(4, 4), torch.ones(2, 2)]
    for _ in range(3):
        assert torch.addmm(a, a, a).unique() == 5 and torch.addmm(a, a, a, beta=0.5).unique() == 4.5
        for other in variants:
            torch.addmm(other, other, other)
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        torch.addmm(a, a, a)
        torch.backends.cuda.matmul.fp32_precision = "none"
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            torch.addmm(a, a, x)
    assert len(reached) == 8 and hw.acceleration().ops["addmm"].reasons == {"no": 24}


@pytest.mark.parametrize("overload", ["addmm", "addmm.out"])
def test_cpp_runs_a_plan_on_new_tensors(overload, install):
    def twice(self, builder):
        plan(builder, builder.empty((32,), torch.float32), self.a, programs=2)
        out = builder.empty((4, 8), torch.float32, (1, 4)) if self.out is None else self.out
        return plan(builder, out, self.b, self.alpha, programs=3)

    reached, seen = install(overload, plan=twice), watch()
    for alpha in (0.5, 0.1, 1 / 3):  # A float may change at each call, as a batch norm's momentum can.
        a, b, before = BASE.clone(), BASE.clone(), launches()
        given = {"out": torch.empty(8, 4).T} if "." in overload else {}
        out = torch.addmm(OUT, a, a if alpha == 0.5 else b, alpha=alpha, **given)  # At first, two share an address.
        assert seen() == parameters(out, a if alpha == 0.5 else b, alpha) and launches() == before + 2
        assert out is given.get("out", out) and (out.shape, out.stride(), out.dtype) == ((4, 8), (1, 4), torch.float32)
    assert len(reached) == 1 and list(variable(ctypes.c_uint64 * 5, "launched"))[1::3] == [3, 99]
    if given:
        with pytest.raises(RuntimeError):  # torch refuses these shapes.
            torch.addmm(torch.empty(0).set_(out.untyped_storage(), 0, (32,)), a, b, alpha=0.5, out=out)
        assert len(reached) == 2


def test_a_call_without_a_plan_stays_in_python(install):
    reached = install(run=lambda self: self.bias + 1)
    for _ in range(3):
        assert torch.addmm(OUT, BASE, BASE).unique() == 2
    assert len(reached) == 3
