"""The parts of packing that need no model, and a whole fine-tune through Inductor."""

import random

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.nn.functional as F

import torch_hwsel as hw
from torch_hwsel.compiler import passes
from torch_hwsel.compiler.passes import dropout
from torch_hwsel.compiler.reasons import Unsupported
from torch_hwsel.compiler.skipping import buckets, layout, packing
from torch_hwsel.compiler.skipping.locality import Axes

from .padded import STEPS, Batches, Script, llama, skipped
from .scripts import assert_compiled, busiest, fastest_route, report


@pytest.mark.parametrize("median, spread", [(1500, 0.25), (300, 0.7), (40_000, 0.1)])
def test_a_few_buckets_waste_little(median, spread):
    dice, rounding, kept, sizes = random.Random(0), buckets.Buckets(), [], []
    for _ in range(5000):
        kept.append(int(median * dice.lognormvariate(0, spread)))
        sizes.append(rounding(kept[-1], 3 * kept[-1]))
    assert all(size >= count for size, count in zip(sizes, kept, strict=True))
    assert len(set(sizes[3:100])) <= 7 and len(set(sizes)) <= 20 and sum(sizes) < 1.3 * sum(kept)


@hypothesis.settings(max_examples=150)
@hypothesis.given(st.integers(0, 1 << 30), st.booleans(), st.integers(1, 9), st.sampled_from([0, 0.05]), st.booleans())
def test_attention_is_that_of_the_padded_batch_or_is_refused(seed, is_causal, window, noise, keeps_all):
    torch.manual_seed(seed)
    i, j = torch.arange(9)[:, None], torch.arange(9)
    mask = (torch.rand(3, 1, 1, 9) < 0.7) & ((i - j).abs() < window) & ((j <= i) | (not is_causal))
    mask ^= torch.rand(mask.shape) < noise
    padded, axes = torch.randn(3, 3, 2, 9, 4, dtype=torch.float64, requires_grad=True), Axes(0, 2)
    numbers = layout.positions(mask[:, 0])
    needed = numbers[torch.rand(3, 9) < noise]
    try:
        found = layout.plan(None if keeps_all else buckets.Buckets(), numbers, [(mask, False)], [needed])
    except Unsupported:
        assert noise
        return
    tensors = [layout.pack(each, axes, 4, found) for each in padded]
    ours = layout.unpack(packing.attend(*tensors, found.spans[0], torch.float64, 0.0, None, 0.5), axes, found)
    expected = F.scaled_dot_product_attention(*padded, mask).where(found.is_kept[:, None, :, None] | keeps_all, 0)
    gradients = [torch.autograd.grad(each.sin().sum(), padded) for each in (ours, expected)]
    torch.testing.assert_close((ours, gradients[0]), (expected, gradients[1]))
    assert found.is_kept.flatten()[needed].all()


def test_dropout_keeps_the_mean_and_does_not_depend_on_the_bucket():
    x, key = torch.ones(1, 4, 3000, 16), torch.tensor([17, -123456], dtype=torch.int32)
    first, second = (dropout.by_hash(x, 0.2, each, 2) for each in (key, dropout.next_key(key)))
    assert first.unique().tolist() == [0, 1.25] and abs(first.mean() - 1) < 0.01
    assert abs((first * second).mean() - 1) < 0.01
    assert dropout.by_hash(x[:, :, :100], 0.2, key, 2).equal(first[:, :, :100])


@pytest.fixture
def hashing(monkeypatch):
    """On the CPU too, and for tensors of any size."""
    monkeypatch.setattr(dropout, "_LARGE", 0)
    monkeypatch.setattr(passes, "PASSES", [passes.Pass(passes.Stage.DYNAMO, dropout.rewrite), *passes.PASSES])


@pytest.mark.slow
def test_blocks_with_hashed_dropout_stay_alike_and_draw_other_masks(device, skips_work, hashing, partitions):
    class Block(torch.nn.Module):
        def forward(self, x):
            return F.dropout(F.dropout(x.neg().neg().neg().neg().neg().neg(), 0.25), 0.25)

    model = hw.compile(torch.nn.Sequential(*(Block() for _ in range(4))))
    x = torch.ones(200, 500, device=device, requires_grad=True)
    for _ in range(STEPS):
        out = model(x)
        (gradient,) = torch.autograd.grad(out.sum(), x)
    assert_compiled(model)
    assert abs((out > 0).float().mean() - 0.75**8) < 0.005 and not out.equal(model(x))
    torch.testing.assert_close(gradient[out > 0], out[out > 0])
    assert sum("by_hash" in graph.code for graph in partitions) == 1


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["padded", "full"])
def test_checkpoints_with_dropout_pass_the_check_and_are_replayed(rows, device, skips_work, hashing):
    peft = pytest.importorskip("peft")
    if device.type == "cpu" and (rows == "full") != (fastest_route(device) == "replayed"):
        pytest.skip("Inductor runs the one, and the stand-in for graphs the other")
    adapters = peft.LoraConfig(lora_dropout=0.3, task_type="CAUSAL_LM", init_lora_weights=False)
    model = hw.compile(peft.get_peft_model(llama(num_hidden_layers=3), adapters).to(device).train())
    model.gradient_checkpointing_enable()

    def on_full_rows(model, batch):
        return model(batch["input_ids"], labels=batch["input_ids"]).loss

    script = (
        Script(model, Batches(device)) if rows == "padded" else Script(model, Batches(device, length=12), on_full_rows)
    )
    for _ in range(STEPS):
        script.step()
    assert_compiled(model)
    assert skipped(model) == ("logits padding" if rows == "padded" else "")
    assert busiest(model).route == fastest_route(device) and not report(model).causes, str(report(model))
