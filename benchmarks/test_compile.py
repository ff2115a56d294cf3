"""hw.compile beside eager mode and torch.compile. Every side has fused AdamW."""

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
from torch_hwsel.compiler import replays, routing, timing

from . import compiled_steps, models
from .compiled_steps import CONTENDERS, built, peer_on
from .conftest import relative_error
from .summaries import FIRST_STEPS

REPLAYED = routing.COMMON + routing.WARM_UP + replays.COMMON + 1  # calls
SETTLED = REPLAYED + 2 * timing.TIMED  # The router has timed the result, and gone back to eager if that is faster.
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


@DTYPES
@pytest.mark.parametrize("case", compiled_steps.MODELS)
def test_steps(case, dtype, device, race):
    job, steps, under = job_for(case, device, dtype), {}, {}

    def warm(name, calls):
        model = CONTENDERS[name](copy.deepcopy(job.model))
        steps[name] = functools.partial(models.stepper(model, job.loss, fused=True), *job.batch)
        for _ in range(calls):
            steps[name]()
        hw.empty_cache(device)

    warm("eager", 4)
    if "second derivative" not in case:  # torch.compile has none.
        warm(peer_on(device), 4)
    if device.type == "cuda":
        cpp.load(waits=True)  # as any run but a machine's first would have it
    if dtype is torch.float32 and device.type == "cuda":
        steps["accelerate()"], under["accelerate()"] = steps["eager"], hw.accelerate
        with hw.accelerate():
            steps["eager"]()
        hw.empty_cache(device)
    warm("hwsel", SETTLED)
    kind = main_kind()
    assert kind.compile_seconds or "second derivative" in case, str(kind)
    sort = "models that were not tuned on" if case in models.UNTUNED else "training step"
    if device.type == "cuda" and case in models.MODELS.keys() - LARGE:
        sort = "MLPs"
    options = {"replay": False, "rounds": 3 if device.type == "cpu" else 5, "seconds": 0.1, "first_call": None}
    race(
        f"hw.compile, {name_of(dtype)} {sort}",
        f"{case} ({kind.route})",
        steps.pop("hwsel"),
        steps,
        under=under,
        **options,
    )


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
@pytest.mark.parametrize("case", [*LARGE, "BERT, width 256, 12 layers, 8x64"])
def test_first_steps(case, dtype, device, benchmark, tmp_path):
    """Each side has a new process and empty caches."""
    skip_unless_it_suits(case, device, dtype)

    def run(name):
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"), tmp_path / name)
        (tmp_path / name).mkdir()
        arguments = name, case, device, name_of(dtype)
        return json.loads(python("-m", "benchmarks.compiled_steps", *arguments, timeout=1800, **caches).stdout)

    found = benchmark.pedantic(lambda: {name: run(name) for name in ("hwsel", peer_on(device), "eager")})
    seconds, reserved = ({name: each[key] for name, each in found.items()} for key in ("seconds", "reserved"))
    info = {"eager": seconds, "stall": found["hwsel"]["stall"]} | ({"reserved": reserved} if reserved["eager"] else {})
    record(benchmark, device, group=FIRST_STEPS, case=f"{case}, {name_of(dtype)}", **info)


@DTYPES
@pytest.mark.parametrize("case", ["BERT base, 32x128", "ResNet-50, batch 64"])
def test_inference(case, dtype, cuda, race):
    job, calls = job_for(case, cuda, dtype), {}
    for name in ("hwsel", "eager", peer_on(cuda)):
        model = CONTENDERS[name](copy.deepcopy(job.model).eval())
        calls[name] = torch.no_grad()(functools.partial(job.loss, model, *job.batch))
        for _ in range(SETTLED if name == "hwsel" else 4):
            calls[name]()
    torch.testing.assert_close(calls["hwsel"](), calls["eager"](), rtol=3e-2 if dtype.itemsize == 2 else 3e-3, atol=0)
    info = {"replay": False, "rounds": 5, "seconds": 0.05, "first_call": None, "stall": compiled_steps.stall()}
    race("hw.compile, inference", f"{case}, {name_of(dtype)} ({main_kind().route})", calls.pop("hwsel"), calls, **info)


def seconds_of(function, *args):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function(*args)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def test_random_lengths(cuda, benchmark):
    """Both sides take each step in turn."""
    job, lengths = built("BERT base, 32x128", cuda, torch.bfloat16), random.Random(0)
    ours, eager = (
        models.stepper(model, job.loss, fused=True) for model in (hw.compile(copy.deepcopy(job.model)), job.model)
    )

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


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, cuda, race):
    """With a static cache, transformers would call torch.compile itself, on either side. That is turned off."""
    job = built("GPT-2 small, 8x1024", cuda, torch.float32)
    model, prompt = job.model.eval(), job.batch[0][:1, :32]
    options = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False, "use_cache": True, "pad_token_id": 0}

    def generating(model, **more):
        return functools.partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **options, **more)

    static = {"cache_implementation": "static", "disable_compile": True} if cache == "static" else {}
    ours, eager = generating(hw.compile(copy.deepcopy(model)), **static), generating(model)
    expected = eager()
    for _ in range(SETTLED):  # A prompt's call comes only once in each, and may be compiled too.
        assert torch.equal(ours(), expected)
    case = f"GPT-2 small, float32, 64 tokens of generate, {cache} cache ({main_kind().route})"
    info = {"replay": False, "rounds": 7, "first_call": None, "stall": compiled_steps.stall()}
    race("hw.compile, generation", case, ours, {"eager": eager}, **info)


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
