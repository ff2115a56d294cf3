"""Whole training steps of unmodified models, with and without the overrides. Weights are random."""

import contextlib
import copy
import time

import pytest
import torch

import torch_hwsel as hw

from . import models
from .conftest import relative_error


@contextlib.contextmanager
def tf32():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision = "ieee"


def built(build, device):
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.conv.fp32_precision = "tf32"  # torch's defaults
    with device:
        return build()


def stepper(model, loss):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(*batch):
        optimizer.zero_grad()
        value = loss(model, *batch)
        value.backward()
        optimizer.step()
        return value.detach()

    return step


def kernels_of(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return {event.key: event.device_time_total / 1e6 for event in profile.key_averages()}


def gradient_errors(job, modes):
    """Each mode's, without dropout, and how long our first call takes."""

    def gradients(model):
        trained = [p for p in model.parameters() if p.requires_grad]
        return torch.autograd.grad(job.loss(model, *job.batch), trained, materialize_grads=True)

    model, errors, seconds = models.without_dropout(copy.deepcopy(job.model)), {}, {}
    with torch.compiler.set_stance("force_eager"):
        exact = gradients(copy.deepcopy(model).double())
    gradients(model)[0].cpu()  # so that a compiler tunes for the peer, not for us
    for name, mode in modes.items():
        start = time.perf_counter()
        with mode():
            errors[name] = relative_error(gradients(model), exact)
        seconds[name] = time.perf_counter() - start
    assert errors["hwsel"] <= 2 * errors["torch"]
    return errors, seconds["hwsel"]


def race_steps(race, group, case, job, switch, with_tf32=True):
    """Returns the GPU time of each kernel in a step of ours."""
    modes = {"hwsel": switch, "torch": contextlib.nullcontext, **({"TF32": tf32} if with_tf32 else {})}
    errors, first_call = gradient_errors(job, modes)
    step, peaks = stepper(job.model, job.loss), {}
    for name in ["hwsel", *modes]:  # the first step also allocates the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        with modes[name]():
            step(*job.batch)
        peaks[name] = torch.cuda.max_memory_allocated()
    with switch():
        profile = kernels_of(lambda: step(*job.batch))
    contenders = dict.fromkeys(modes, lambda: step(*job.batch))
    race(
        group, case, contenders.pop("hwsel"), contenders, under=modes, replay=False, rounds=7, errors=errors,
        peaks=peaks, profile=dict(sorted(profile.items(), key=lambda item: -item[1])[:25]), first_call=first_call,
    )  # fmt: skip
    return profile


@pytest.mark.parametrize("form", ["eager", "compiled"])
def test_gpt2_with_fast_fp32(form, cuda, race):
    job = built(models.gpt2, cuda)
    job = job._replace(model=models.without_dropout(job.model))
    job = job._replace(loss=torch.compile(job.loss)) if form == "compiled" else job
    # Switching TF32 on would compile the model a second time.
    case = f"GPT-2 small, 8x1024, {form}"
    profile = race_steps(race, "training step with fast_fp32, no dropout", case, job, hw.fast_fp32, form == "eager")
    assert "hwsel_split_matmul" in profile or torch.cuda.get_device_capability() != (9, 0)


@pytest.mark.parametrize("case", models.MODELS)
def test_float32(case, cuda, race):
    race_steps(race, "float32 training step with accelerate", case, built(models.MODELS[case], cuda), hw.accelerate)


@pytest.mark.parametrize("case", models.MODELS)
def test_float32_with_backward_on_the_calling_thread(case, cuda, race):
    """Every contender's, so that no time goes into handing work to autograd's own thread."""
    with torch.autograd.set_multithreading_enabled(False):
        group = "float32 training step with accelerate, backward on the calling thread"
        race_steps(race, group, case, built(models.MODELS[case], cuda), hw.accelerate)


@pytest.mark.parametrize("case", [name for name in models.MODELS if name.startswith(("GPT-2", "ResNet", "BERT"))])
def test_bfloat16_autocast(case, cuda, race):
    job = built(models.MODELS[case], cuda)
    job = job._replace(loss=torch.autocast("cuda", torch.bfloat16)(job.loss))
    race_steps(race, "bfloat16 autocast training step with accelerate", case, job, hw.accelerate, with_tf32=False)


def test_a_model_that_was_not_tuned_on(cuda, race):
    job = built(models.vit, cuda)
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # or the patch embedding's TF32 hides every other error
    race_steps(race, "another float32 model with accelerate", "ViT-B/16, batch 64", job, hw.accelerate)


def test_gpt2_loss_curve(cuda, benchmark):
    """200 steps from one seed, on sequences with a pattern to learn."""
    start = models.without_dropout(built(models.gpt2, cuda).model)
    batches = (torch.randint(500, (200, 8, 1), device=cuda) + 7 * torch.arange(1025, device=cuda)) % 500

    def curve():
        step = stepper(copy.deepcopy(start), models.language_loss)
        return torch.stack([step(batch) for batch in batches]).cpu()

    default = curve()
    fast = benchmark.pedantic(hw.accelerate()(curve), rounds=1)
    gap = (fast - default).abs().max().item()
    assert default[-1] < default[0] / 2
    assert gap < 0.01 * default[0]
    benchmark.extra_info.update(
        device=f"{torch.cuda.get_device_name(cuda)} (cuda)",
        note=f"Over 200 GPT-2 steps from one seed, without dropout, "
        f"the loss falls from {default[0]:.4f} to {default[-1]:.4f} by "
        f"default and to {fast[-1]:.4f} with `accelerate`. The largest gap at any step is {gap:.1e}.",
    )
