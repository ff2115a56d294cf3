"""hw.compile beside eager mode and torch.compile. Every side has fused AdamW."""

import contextlib
import copy
import functools
import json
import random
import time

import pytest
import torch

import torch_hwsel as hw
from tests.children import python
from torch_hwsel._dispatch import cpp
from torch_hwsel.compiler.cudagraphs import policy
from torch_hwsel.compiler.routing import dispatcher, specialization, timing

from . import compiled_steps, models
from .agreement import assert_eagers_gradients
from .compiled_steps import CONTENDERS, assert_no_alarm, built, peer_on, tf32
from .conftest import relative_error
from .summaries import FIRST_STEPS

REPLAYED = dispatcher.COMMON + specialization.WARM_UP + policy.COMMON + 1  # calls
SETTLED = REPLAYED + 2 * timing.TIMED + 1  # The router has timed the result, and gone back to eager if that is faster.
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
LARGE = [*models.MODELS][:6]


def skip_unless_it_suits(case, device, dtype):
    if case not in (models.ON_A_CPU if device.type == "cpu" else models.MODELS | models.UNTUNED):
        pytest.skip("it is sized for another device")
    if dtype is torch.bfloat16 and device.type == "cpu":
        pytest.skip("few CPUs are faster in bfloat16")


def job_for(case, device, dtype):
    skip_unless_it_suits(case, device, dtype)
    torch.compiler.reset()
    return built(case, device, dtype)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def record(benchmark, device, **info):
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else hw.device_info(device).name
    benchmark.extra_info.update(info, device=f"{name} ({device.type})", torch=torch.__version__)


def main_kind():
    return max(hw.acceleration().models[-1].kinds, key=lambda kind: kind.calls)


def peers_for(device, dtype, can_compile=True):
    """Each one's name in the report, what wraps its model, and the context that it runs in."""
    names = ["eager", peer_on(device)] if can_compile else ["eager"]
    peers = {name: (CONTENDERS[name], contextlib.nullcontext) for name in names}
    if dtype is torch.float32 and device.type == "cuda":  # TF32 is less accurate, and many scripts turn it on.
        peers |= {f"{name} with TF32": (CONTENDERS[name], tf32) for name in names}
    return peers


def warmed(function, calls, context, device):
    with context():
        for _ in range(calls):
            function()
    hw.empty_cache(device)
    return function


@DTYPES
@pytest.mark.parametrize("case", compiled_steps.MODELS)
def test_steps(case, dtype, device, race):
    def step_of(model):
        return functools.partial(models.stepper(model, job.loss, fused=True), *job.batch)

    job, steps, under = job_for(case, device, dtype), {}, {}
    # torch.compile has no second derivatives.
    for name, (wrap, context) in peers_for(device, dtype, "second derivative" not in case).items():
        steps[name], under[name] = warmed(step_of(wrap(copy.deepcopy(job.model))), 4, context, device), context
    if device.type == "cuda":
        cpp.load(waits=True)  # as any run but a machine's first would have it
    if dtype is torch.float32 and device.type == "cuda":
        steps["accelerate()"], under["accelerate()"] = warmed(steps["eager"], 1, hw.accelerate, device), hw.accelerate
    model = hw.compile(copy.deepcopy(job.model))
    ours, kind = warmed(step_of(model), SETTLED, contextlib.nullcontext, device), main_kind()
    assert kind.compile_seconds or "second derivative" in case, str(kind)
    sort = "models that were not tuned on" if case in models.UNTUNED else "training step"
    options = {"replay": False, "rounds": 3 if device.type == "cpu" else 15, "seconds": 0.1, "first_call": None}
    race(f"hw.compile, {name_of(dtype)} {sort}", f"{case} ({kind.route})", ours, steps, under=under, **options)
    assert_no_alarm()
    assert_eagers_gradients(job, model, dtype)


@pytest.mark.parametrize("case", models.MODELS | models.UNTUNED)
def test_float16_raises_no_alarm(case, cuda):
    """The other benchmarks see to the other types."""
    job = job_for(case, cuda, torch.float16)
    step = models.stepper(hw.compile(job.model), job.loss, fused=True)
    for _ in range(REPLAYED):
        step(*job.batch)
    assert_no_alarm()
    assert main_kind().route == "replayed" or "second derivative" in case


@DTYPES
@pytest.mark.parametrize("case", [*LARGE, *models.ON_A_CPU])
def test_gradient_error(case, dtype, device, benchmark):
    """Against float64, without dropout or kinks, on a quarter of the batch."""
    job = job_for(case, device, dtype)
    batch = [t[: len(t) // 4] for t in job.batch] if device.type == "cuda" else job.batch

    def gradients(model):
        trained = [p for p in model.parameters() if p.requires_grad]
        return torch.autograd.grad(job.loss(model, *batch), trained, materialize_grads=True)

    model = models.smoothed(models.without_dropout(job.model))
    exact, compiled = gradients(copy.deepcopy(model).double()), hw.compile(copy.deepcopy(model))
    hw.empty_cache(device)
    for _ in range(REPLAYED):
        gradients(compiled)
    ours, eager = (
        relative_error(found, exact) for found in (benchmark.pedantic(gradients, (compiled,)), gradients(model))
    )
    cells = {"error": f"{ours:.1e}", "eager's": f"{eager:.1e}", "ratio": f"{ours / eager:.2f}x"}
    record(benchmark, device, group="hw.compile, gradient error", case=f"{case}, {name_of(dtype)}", cells=cells)
    assert main_kind().route != "eager"
    assert ours <= 1.25 * eager


@DTYPES
@pytest.mark.parametrize("case", [*models.MODELS, "T5-small, 16x512", "BERT, width 256, 12 layers, 8x64"])
def test_first_steps(case, dtype, device, benchmark, tmp_path):
    """Each side has a new process and empty caches. Ours then checks its gradients."""
    skip_unless_it_suits(case, device, dtype)

    def run(name):
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), tmp_path / name)
        (tmp_path / name).mkdir()
        arguments = name, case, device, name_of(dtype)
        return json.loads(python("-m", "benchmarks.compiled_steps", *arguments, timeout=1800, **caches).stdout)

    names = ["hwsel", "eager"] if "second derivative" in case else ["hwsel", peer_on(device), "eager"]
    found = benchmark.pedantic(lambda: {name: run(name) for name in names})
    seconds, reserved = ({name: each[key] for name, each in found.items()} for key in ("seconds", "reserved"))
    info = {"eager": seconds, "stall": found["hwsel"]["stall"]} | ({"reserved": reserved} if reserved["eager"] else {})
    record(benchmark, device, group=FIRST_STEPS, case=f"{case}, {name_of(dtype)}", **info)


@DTYPES
@pytest.mark.parametrize("case", models.MODELS)
def test_inference(case, dtype, cuda, race):
    """The forward and its loss, without gradients. The MLP whose loss has derivatives gives its outputs."""
    job, calls, under = job_for(case, cuda, dtype), {}, {}
    forward = job.loss
    if "second derivative" in case:
        forward = torch.autocast("cuda", torch.bfloat16, dtype is torch.bfloat16)(lambda model, x: model(x))
    for name, (wrap, context) in ({"hwsel": (hw.compile, contextlib.nullcontext)} | peers_for(cuda, dtype)).items():
        call = torch.no_grad()(functools.partial(forward, wrap(copy.deepcopy(job.model).eval()), *job.batch))
        calls[name], under[name] = warmed(call, SETTLED if name == "hwsel" else 4, context, cuda), context
    assert relative_error(calls["hwsel"](), calls["eager"]()) <= (3e-2 if dtype.itemsize == 2 else 3e-3)
    assert_no_alarm()
    info = {"replay": False, "rounds": 5, "seconds": 0.05, "first_call": None, "stall": compiled_steps.stall()}
    group, case = f"hw.compile, {name_of(dtype)} inference", f"{case} ({main_kind().route})"
    race(group, case, calls.pop("hwsel"), calls, under=under, **info)


def seconds_of(function, *args):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(*args)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def test_random_lengths(cuda, benchmark):
    """Both sides take each step in turn."""
    job, lengths = built("BERT base, 32x128", cuda, torch.bfloat16), random.Random(0)
    compiled = hw.compile(copy.deepcopy(job.model))
    ours, eager = (models.stepper(model, job.loss, fused=True) for model in (compiled, job.model))

    def take(count):
        batches = ([t.to(cuda) for t in models.bert_batch(lengths.randint(40, 200))] for _ in range(count))
        seconds = torch.tensor([[seconds_of(step, *batch) for step in (ours, eager)] for batch in batches])
        return seconds.sum(0).tolist()

    first, (second, third) = take(10), benchmark.pedantic(lambda: (take(100), take(100)))
    note = (
        f"BERT base under bfloat16 autocast, on random lengths from 40 to 200: steps 1 to 10 take {first[0]:.0f} s "
        f"with `hw.compile`, and {first[1]:.1f} s eagerly. Steps 11 to 110 take {second[0]:.1f} s, which is "
        f"**{second[1] / second[0]:.2f}x** eager's speed. The next 100 take {third[0]:.1f} s: "
        f"**{third[1] / third[0]:.2f}x**."
    )
    record(benchmark, cuda, note=note)
    assert_no_alarm()
    assert main_kind().route != "eager"
    fresh = built("BERT base, 32x128", cuda, torch.bfloat16)
    assert_eagers_gradients(fresh._replace(batch=[t.to(cuda) for t in models.bert_batch(77)]), compiled, torch.bfloat16)


def test_loss_curve(cuda, benchmark, monkeypatch):
    """200 steps from one seed, on sequences with a pattern to learn."""
    job = built("GPT-2 small, 8x1024", cuda, torch.bfloat16)
    start = models.without_dropout(job.model)
    batches = (torch.randint(500, (200, 8, 1), device=cuda) + 7 * torch.arange(1025, device=cuda)) % 500

    def curve(model):
        step = models.stepper(model, job.loss, fused=True)
        return torch.stack([step(batch) for batch in batches]).cpu()

    monkeypatch.setattr(timing, "CLOSE", torch.inf)  # Every step from the seventh must be a compiled one.
    eager, compiled = curve(copy.deepcopy(start)), hw.compile(start)
    ours = benchmark.pedantic(curve, (compiled,))
    gap = (ours - eager).abs().max().item()
    assert main_kind().route == "replayed" and eager[-1] < eager[0] / 2 and gap < 0.01 * eager[0]
    note = (
        f"Over 200 GPT-2 steps under bfloat16 autocast, from one seed and without dropout, the loss falls from "
        f"{eager[0]:.4f} to {eager[-1]:.4f} eagerly and to {ours[-1]:.4f} with `hw.compile`. "
        f"The largest gap is {gap:.1e}."
    )
    record(benchmark, cuda, note=note)
