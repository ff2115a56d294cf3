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


def on_hopper():
    return torch.cuda.get_device_capability() == (9, 0)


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
    """Returns the ops of which calls were taken. No profiler runs, since it slows every later launch."""
    before = hw.acceleration().ops
    modes = {"hwsel": switch, "torch": contextlib.nullcontext, **({"TF32": tf32} if with_tf32 else {})}
    errors, first_call = gradient_errors(job, modes)
    step, peaks = models.stepper(job.model, job.loss), {}
    for name in ["hwsel", *modes]:  # the first step also allocates the optimizer's state
        torch.cuda.reset_peak_memory_stats()
        with modes[name]():
            step(*job.batch)
        peaks[name] = torch.cuda.max_memory_allocated()
    contenders = dict.fromkeys(modes, lambda: step(*job.batch))
    race(
        group, case, contenders.pop("hwsel"), contenders, under=modes, replay=False, rounds=7, errors=errors,
        peaks=peaks, first_call=first_call,
    )  # fmt: skip
    return {op for op, calls in hw.acceleration().ops.items() if calls.taken > getattr(before.get(op), "taken", 0)}


@pytest.mark.parametrize("form", ["eager", "compiled"])
def test_gpt2_with_fast_fp32(form, cuda, race):
    job = built(models.gpt2, cuda)
    job = job._replace(model=models.without_dropout(job.model))
    job = job._replace(loss=torch.compile(job.loss)) if form == "compiled" else job
    # Switching TF32 on would compile the model a second time.
    case = f"GPT-2 small, 8x1024, {form}"
    taken = race_steps(race, "training step with fast_fp32, no dropout", case, job, hw.fast_fp32, form == "eager")
    assert "mm" in taken or not on_hopper()


@pytest.mark.parametrize("case", models.MODELS)
def test_float32(case, cuda, race):
    race_steps(race, "float32 training step with accelerate", case, built(models.MODELS[case], cuda), hw.accelerate)


def test_compiled(cuda, race):
    job = built(models.gpt2, cuda)
    job, group = job._replace(loss=torch.compile(job.loss)), "compiled float32 training step with accelerate"
    taken = race_steps(race, group, "GPT-2 small, 8x1024", job, hw.accelerate, with_tf32=False)
    assert "_scaled_dot_product_efficient_attention_backward" in taken or not on_hopper()


@pytest.mark.parametrize("case", models.MODELS)
def test_bfloat16_autocast(case, cuda, race):
    job = built(models.MODELS[case], cuda)
    job = job._replace(loss=torch.autocast("cuda", torch.bfloat16)(job.loss))
    race_steps(race, "bfloat16 autocast training step with accelerate", case, job, hw.accelerate, with_tf32=False)


@pytest.mark.parametrize("case", models.UNTUNED)
def test_models_that_were_not_tuned_on(case, cuda, race):
    job = built(models.UNTUNED[case], cuda)
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # or a convolution's TF32 hides every other error
    race_steps(race, "other float32 models with accelerate", case, job, hw.accelerate)


def test_gpt2_loss_curve(cuda, benchmark):
    """200 steps from one seed, on sequences with a pattern to learn."""
    start = models.without_dropout(built(models.gpt2, cuda).model)
    batches = (torch.randint(500, (200, 8, 1), device=cuda) + 7 * torch.arange(1025, device=cuda)) % 500

    def curve():
        step = models.stepper(copy.deepcopy(start), models.language_loss)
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
