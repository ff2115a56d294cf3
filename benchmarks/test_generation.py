"""`generate` beside eager mode and transformers' static cache, and a step's kernels beside torch's."""

import copy
import functools
import json
import random
import statistics
import warnings

import pytest
import torch
import torch.nn.functional as F
import transformers

import torch_hwsel as hw
from tests.children import python
from torch_hwsel.compiler.generation import variant
from torch_hwsel.ops import sampling

from . import generation, timing
from .compiled_steps import assert_no_alarm, stall
from .conftest import relative_error
from .generation import JOBS, TOKENS, built, generate, prompt
from .summaries import GENERATION, STATIC_CACHE
from .test_compile import record
from .test_fine_tuning import gpu_seconds

CALLS = 5


def milliseconds(contenders, rows, device):
    """A token's share of a whole call, in wall time. All sides take each new prompt in turn."""
    dice, times = random.Random(1), {name: [] for name in contenders}
    for inputs in (prompt(rows, dice, device) for _ in range(CALLS)):
        for name, function in contenders.items():
            with hw.timer(device) as timer:
                function(inputs)
            times[name].append(1e3 * timer.seconds / TOKENS)
    return {name: statistics.median(each) for name, each in times.items()}


def ratio(times, peer):
    return f"{times[peer] / times['hwsel']:.2f}x" if peer in times else "it fails"


def assert_eagers_logits(model, eager, inputs):
    """Of the tokens that `model` has drawn, which rounding may change."""
    ours = generate(model, inputs, output_logits=True, return_dict_in_generate=True)
    mask = F.pad(inputs["attention_mask"], (0, TOKENS), value=1)
    with torch.no_grad():
        options = {
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
            "logits_to_keep": TOKENS + 1,
        }
        expected = eager(ours.sequences, **options).logits[:, :-1]
    assert relative_error(torch.stack(ours.logits, 1), expected.double()) < (
        5e-2 if eager.dtype.itemsize == 2 else 1e-4
    )


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("job", JOBS)
def test_generate(job, cuda, benchmark, monkeypatch):
    """Before our compile, and after it. With a static cache, transformers calls torch.compile itself."""
    eager, rows, dice = built(job, cuda), JOBS[job].rows, random.Random(0)
    ours, theirs = hw.compile(copy.deepcopy(eager)), copy.deepcopy(eager)
    contenders = {"hwsel": functools.partial(generate, ours), "eager": functools.partial(generate, eager)}
    contenders[STATIC_CACHE] = functools.partial(generate, theirs, cache_implementation="static")
    longest = {name: F.pad(t, (200 - t.shape[1], 0), value=1) for name, t in prompt(rows, dice, cuda).items()}
    for name, function in [*contenders.items()]:
        try:  # The longest comes first, so no later prompt makes the static cache compile again.
            for inputs in (longest, prompt(rows, dice, cuda), prompt(rows, dice, cuda)):
                function(inputs)
        except Exception as error:
            if name != STATIC_CACHE:
                raise
            warnings.warn(f"{name} fails on {job}: {error}", stacklevel=1)
            del contenders[name]
    early = milliseconds({name: each for name, each in contenders.items() if name != "eager"}, rows, cuda)
    assert_eagers_logits(ours, eager, longest)
    monkeypatch.setattr(variant, "COMPILE_AFTER_REPLAYS", 0)  # It spares the wait, and changes no step.
    for _ in range(16):  # A script would have met each size of prompt by then.
        generate(ours, prompt(rows, dice, cuda))
    late = benchmark.pedantic(milliseconds, (contenders, rows, cuda))
    assert_eagers_logits(ours, eager, longest)
    assert_no_alarm()
    whole, prefill = (gpu_seconds(functools.partial(generate, ours, longest, n)) for n in (TOKENS + 1, 1))
    copies = torch.empty(2, sum(each.nbytes for each in eager.parameters()) // 2, dtype=torch.uint8, device=cuda)
    reading = timing.batch(copies[0].copy_, [(copies[1],)], cuda, 0.02, graph=False).seconds()
    cells = {"a token": f"{late['hwsel']:.2f} ms"}
    cells |= {f"vs {name}": ratio(late, name) for name in ("eager", STATIC_CACHE)}
    cells["the same, before the compile"] = ratio(early, STATIC_CACHE)
    cells["GPU time over reading the weights"] = f"{(whole - prefill) / TOKENS / reading:.1f}x"
    record(benchmark, cuda, group=GENERATION, case=job, cells=cells | {"stall": f"{stall():.0f} s"})


@pytest.mark.parametrize("job", JOBS)
def test_first_call(job, cuda, benchmark, tmp_path):
    """Each side has a new process and empty caches."""

    def run(name):
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), tmp_path / name)
        return json.loads(python("-m", "benchmarks.generation", job, name, cuda, **caches).stdout.splitlines()[-1])

    ours, eager = benchmark.pedantic(lambda: [run(name) for name in ("hwsel", "eager")])
    cells = {"time": f"{ours['seconds']:.1f} s", "vs eager": f"{eager['seconds'] / ours['seconds']:.2f}x"}
    cells["reserved memory"] = f"{ours['reserved'] / eager['reserved']:.2f}x"
    record(
        benchmark, cuda, group=f"{GENERATION}, a first call of {generation.FIRST_CALL} tokens", case=job, cells=cells
    )


def test_memory_over_random_lengths(cuda, benchmark):
    """Eager mode makes only the first calls, which have the longest prompt and answer."""

    def most_reserved(count):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(count):
            length, tokens = longest.pop() if longest else (dice.randint(1, 1500), dice.randint(1, 24))
            generate(model, {"input_ids": torch.randint(1, 1000, (1, length), device=cuda)}, tokens)
        return torch.cuda.max_memory_reserved() / 2**20

    model, dice, longest = built("Llama 1B", cuda), random.Random(0), [(1500, 24)]
    eager = most_reserved(20)
    hw.empty_cache(cuda)
    model, longest = hw.compile(model), [(1500, 24)]
    ours = benchmark.pedantic(lambda: [most_reserved(250) for _ in range(4)])
    assert_no_alarm()
    note = (
        f"Over 1,000 calls of `generate` on Llama 1B, with prompts of up to 1,500 tokens and answers of up to 24, the "
        f"most memory reserved in each quarter is {', '.join(f'{each:.0f}' for each in ours)} MiB. "
        f"That is at most {max(ours) / eager:.2f}x eager mode's."
    )
    record(benchmark, cuda, note=note)


@pytest.mark.parametrize(
    "rows, heads, key_heads, width, filled, slots",
    [(1, 32, 8, 64, 200, 256), (16, 32, 8, 64, 300, 384), (1, 4, 1, 256, 6000, 6144), (64, 32, 8, 128, 2100, 3072)],
)
def test_decode_attention(rows, heads, key_heads, width, filled, slots, cuda, race):
    """The fastest peer is told the length on the host, so it could not serve a graph that is replayed."""
    q = torch.randn(rows, heads, 1, width, device=cuda, dtype=torch.bfloat16)
    k, v = torch.randn(2, rows, key_heads, slots, width, device=cuda, dtype=torch.bfloat16)
    length, mask = torch.tensor(filled, device=cuda), (torch.arange(slots, device=cuda) < filled).view(1, 1, 1, -1)
    assert hw.kernel_for("decode_attention", q, k, v, length) == "triton"

    def cut(q, k, v):
        return F.scaled_dot_product_attention(q, k[:, :, :filled], v[:, :, :filled], enable_gqa=True)

    def masked(q, k, v):
        return F.scaled_dot_product_attention(q.view(rows, key_heads, -1, width), k, v, mask).reshape(q.shape)

    race(
        "decode_attention, bfloat16",
        f"{rows} rows, {heads} heads on {key_heads} of width {width}, {filled} of {slots} slots",
        lambda q, k, v: torch.ops.hwsel.decode_attention(q, k, v, length),
        {"torch, masked": masked, "torch, cut to length": cut},
        (q, k, v),
        exact=cut(q.float(), k.float(), v.float()).double(),
        within=1e-2,
        work={"bytes": 2 * k[:, :, :filled].nbytes},
    )


@pytest.mark.parametrize("rows", [1, 4, 16, 32])
@pytest.mark.parametrize(
    "width, counts",
    [(2048, (2048, 512, 512)), (2048, (8192, 8192)), (8192, (2048,)), (1152, (6912, 6912)), (3584, (3584, 512, 512))],
)
def test_few_rows(rows, width, counts, cuda, race):
    """Two layers are a gated pair. No side has a norm."""
    x, *weights = (torch.randn(n, width, device=cuda, dtype=torch.bfloat16) for n in (rows, *counts))
    gate = "silu" if len(counts) == 2 else None

    def apart(x, *weights):
        parts = [F.linear(x, weight) for weight in weights]
        return [F.silu(parts[0]) * parts[1]] if gate else parts

    ours = functools.partial(torch.ops.hwsel._few_rows, gate=gate)
    assert relative_error(ours(x, *weights), torch.cat(apart(*(t.double() for t in (x, *weights))), 1)) < 1e-2
    case, work = f"{rows} x {width} by {counts}", {"bytes": sum(weight.nbytes for weight in weights)}
    race("a decode step's matmuls, bfloat16", case, ours, {"torch": apart}, (x, *weights), work=work)


@pytest.mark.parametrize("rows, words", [(1, 128256), (16, 128256), (64, 50257), (1, 262144)])
def test_sampling(rows, words, cuda, race):
    """The scores come from bfloat16, so many are equal."""
    scores = (3 * torch.randn(rows, words, device=cuda)).bfloat16().float()
    top_k, top_p = transformers.TopKLogitsWarper(50), transformers.TopPLogitsWarper(0.9)
    sides = lambda s: sampling.top_p(sampling.top_k(s, 50), 0.9), lambda s: top_p(None, top_k(None, s))
    assert sides[0](scores).equal(sides[1](scores))
    ours, theirs = lambda s: sampling.draw(sides[0](s)), lambda s: sides[1](s).softmax(-1).multinomial(1)
    race("top-k, top-p and the draw", f"{rows} x {words}", ours, {"transformers": theirs}, (scores,))
