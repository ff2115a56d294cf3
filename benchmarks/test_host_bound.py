"""Programs that accelerate() cannot speed up, since the host bounds them. It must not slow them down either."""

import functools
import statistics
import time

import pytest
import torch

import torch_hwsel as hw

from . import models
from .agreement import assert_eagers_gradients
from .test_training import built

SECONDS, BATCH_SECONDS = 15, 0.03


def training(build, dtype, device):
    job = built(build, device)
    job = job._replace(loss=torch.autocast("cuda", dtype)(job.loss)) if dtype else job
    assert_eagers_gradients(job, job.model, dtype or torch.float32, hw.accelerate)
    step = models.stepper(job.model, job.loss)
    return lambda: step(*job.batch)


def generation(device):
    job = built(models.gpt2, device)
    model, prompt = job.model.eval(), job.batch[0][:1, :32]
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    generate = functools.partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **options)
    assert torch.equal(hw.accelerate()(generate)(), generate())
    return generate


CASES = {
    "MLP step, width 256, batch 64": lambda device: training(models.small_mlp, None, device),
    "BERT base step, 32x128, bfloat16": lambda device: training(models.bert, torch.bfloat16, device),
    "GPT-2 small, 16 tokens of generate": generation,
}


def seconds_a_call(function, calls):
    function()  # The first call after the switch has moved is slower, on either side.
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


@pytest.mark.parametrize("case", CASES)
def test_host_bound(case, cuda, benchmark):
    """The host's speed drifts by more than the effect, so the sides run in many pairs, each going first in half."""
    function, samples = CASES[case](cuda), {True: [], False: []}
    once = seconds_a_call(function, 3)
    calls = max(1, round(BATCH_SECONDS / once))

    def pair():
        for is_on in (True, False) if len(samples[True]) % 2 else (False, True):
            with hw.accelerate(is_on):
                samples[is_on].append(seconds_a_call(function, calls))

    def seen():
        return sum(counts.taken + counts.left for counts in hw.acceleration().ops.values())

    before = seen()
    benchmark.pedantic(pair, rounds=max(10, round(SECONDS / (2 * (calls + 1) * once))))
    assert seen() > before
    ours = statistics.median(samples[True])
    ratios = [torchs / hwsels for hwsels, torchs in zip(samples[True], samples[False], strict=True)]
    benchmark.extra_info.update(
        device=f"{torch.cuda.get_device_name(cuda)} (cuda)",
        torch=torch.__version__,
        group="host-bound models with accelerate",
        case=case,
        eager={"hwsel": ours, "torch": ours * statistics.median(ratios)},
        quartiles=statistics.quantiles(ratios),
        pairs=len(ratios),
    )
