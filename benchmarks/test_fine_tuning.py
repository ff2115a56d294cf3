"""The fine-tuning jobs beside their peers, the fused loss beside Liger's, and a pretrained model's loss curve."""

import copy
import json
import pydoc_data.topics
import statistics

import pytest
import torch
import torch.nn.functional as F
import transformers

import torch_hwsel as hw
from tests.children import python

from . import fine_tuning
from .compiled_steps import assert_no_alarm
from .conftest import relative_error
from .fine_tuning import EAGER, OURS
from .models import without_dropout
from .summaries import FINE_TUNING
from .test_compile import main_kind, record

AGAIN = "hwsel again"  # with the caches that its first run has filled


def cells(found):
    """From each contender's figures."""
    ours, eager = found[OURS], found[EAGER]
    assert "disagrees" not in ours["report"] and "failed" not in ours["report"], ours["report"]
    assert ours["loss"] == pytest.approx(eager["loss"], rel=0.02)
    peers = {f"vs {name}": f"{each['step'] / ours['step']:.2f}x" for name, each in found.items() if "hwsel" not in name}
    return {
        "time": f"{1e3 * ours['step']:.1f} ms",
        **peers,
        "peak memory": f"{ours['peak'] / eager['peak']:.2f}x",
        "stall": f"{ours['stall']:.0f} s",
        "second stall": f"{found[AGAIN]['stall']:.0f} s",
    }


@pytest.mark.parametrize("job", fine_tuning.JOBS)
def test_jobs(job, cuda, benchmark, tmp_path):
    """Each side has a new process and empty caches."""

    def run(contender):
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), tmp_path / contender)
        printed = python("-m", "benchmarks.fine_tuning", job, contender, timeout=1800, **caches).stdout
        return json.loads(printed.splitlines()[-1])

    pytest.importorskip("trl"), pytest.importorskip("liger_kernel")
    names = [*fine_tuning.JOBS[job].peers, OURS]
    found = benchmark.pedantic(lambda: {name: run(name) for name in names} | {AGAIN: run(OURS)})
    record(benchmark, cuda, group=FINE_TUNING, case=job, cells=cells(found))


def gpu_seconds(function):
    """The sum of its kernels' times. Both sides wait for the device, so no CUDA graph can hold them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return sum(each.device_time_total for each in profile.key_averages()) / 1e6


def peak_of(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("ignored", [1 / 3, 0], ids=["a third", "none"])
@pytest.mark.parametrize(
    "rows, width, classes",
    [(1600, 896, 151936), (8192, 768, 50257), (4096, 4096, 128256), (6000, 2304, 256000), (16384, 2048, 128256)],
)
def test_linear_cross_entropy(rows, width, classes, ignored, cuda, benchmark):
    def step(loss):
        return lambda: torch.autograd.grad(loss(x, weight, target), (x, weight))

    liger = pytest.importorskip("liger_kernel.transformers").LigerFusedLinearCrossEntropyLoss()
    x, weight = (torch.randn(n, width, device=cuda, dtype=torch.bfloat16) for n in (rows, classes))
    x, weight = x.requires_grad_(), weight.div_(width**0.5).requires_grad_()
    target = torch.randint(classes, (rows,), device=cuda).masked_fill(torch.rand(rows, device=cuda) < ignored, -100)
    steps = {
        "hwsel": step(torch.ops.hwsel.linear_cross_entropy),
        "Liger": step(lambda x, weight, target: liger(weight, x, target)),
        "torch": step(lambda x, weight, target: F.cross_entropy(F.linear(x, weight).float(), target)),
    }
    exact = step(lambda x, weight, target: F.cross_entropy(F.linear(x.float(), weight.float()), target))()[0]
    errors = {name: relative_error(function()[0], exact.double()) for name, function in steps.items()}
    assert (
        errors["hwsel"] <= 1.25 * errors["torch"]
        and hw.kernel_for("linear_cross_entropy", x, weight, target) == "triton"
    )
    rounds = benchmark.pedantic(lambda: [{name: gpu_seconds(each) for name, each in steps.items()} for _ in range(3)])
    seconds = {name: statistics.median(each[name] for each in rounds) for name in steps}
    peaks = {name: peak_of(each) for name, each in steps.items()}
    found = {"time": f"{1e3 * seconds['hwsel']:.1f} ms"}
    found |= {f"vs {name}": f"{seconds[name] / seconds['hwsel']:.2f}x" for name in ("Liger", "torch")}
    found["peak MiB: ours / Liger's / torch's"] = " / ".join(str(each >> 20) for each in peaks.values())
    case = f"{rows} rows of {width}, {classes} classes, {'a third' if ignored else 'none'} ignored"
    record(
        benchmark, cuda, group="linear_cross_entropy, bfloat16, forward and backward, GPU time", case=case, cells=found
    )


def test_pretrained_loss_curve(device, benchmark):
    """200 steps of DistilGPT2 on the paragraphs of Python's language reference, with one batch checked in float64."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name := "distilbert/distilgpt2")
        start = without_dropout(transformers.AutoModelForCausalLM.from_pretrained(name).to(device).train())
    except OSError:
        pytest.skip("the model cannot be downloaded")
    tokenizer.pad_token = tokenizer.eos_token
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    texts = [*dict.fromkeys(" ".join(each.split()) for each in paragraphs if len(each) > 40)]
    batches = [
        tokenizer(texts[i : i + 4], padding=True, truncation=True, max_length=64, return_tensors="pt")
        for i in range(0, 804, 4)
    ]
    *batches, last = [
        {**each.to(device), "labels": each.input_ids.where(each.attention_mask == 1, -100)} for each in batches
    ]

    def curve(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
        for batch in batches:
            (loss := model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses).cpu()

    def gradients(model):
        return torch.autograd.grad(model(**last).loss, [*model.parameters()])

    eager, compiled = curve(copy.deepcopy(start)), hw.compile(start)
    ours = benchmark.pedantic(curve, (compiled,))
    # transformers' own loss would round a float64 reference to float32.
    logits = (wide := copy.deepcopy(compiled).double())(last["input_ids"], attention_mask=last["attention_mask"]).logits
    exact = torch.autograd.grad(F.cross_entropy(logits[:, :-1].mT, last["labels"][:, 1:]), [*wide.parameters()])
    gap = (ours - eager).abs().max().item()
    ratio = relative_error(gradients(compiled), exact) / relative_error(gradients(copy.deepcopy(compiled)), exact)
    assert_no_alarm()
    assert main_kind().skipped == ("logits", "padding") and gap < 0.01 * eager[0] and ratio <= 1.25
    note = (
        f"Over 200 float32 steps of DistilGPT2 on Python's language reference, in padded batches and without dropout, "
        f"the mean loss of the last 20 is {eager[-20:].mean():.4f} eagerly and {ours[-20:].mean():.4f} with "
        f"`hw.compile`, from {eager[:20].mean():.4f} in the first 20. The largest gap is {gap:.1e}. The gradients' "
        f"error against float64 is then {ratio:.2f}x eager's."
    )
    record(benchmark, device, note=note)
