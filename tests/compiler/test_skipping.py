"""Which models and batches have their padding and logits skipped, and that they train as in eager mode."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_hwsel as hw
from torch_hwsel.compiler.skipping import attempt, layout, packing

from .padded import DECODER, ENCODER, MARKS, PAD, STEPS, VOCABULARY, Batches, Script, compare, llama, model_of, skipped
from .scripts import busiest, fastest_route, report

pytestmark = MARKS
BOTH = "logits padding"
GPT2 = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
GPT2 |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
EXPERTS = DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CAPPED = DECODER | {
    "sliding_window": 5,
    "final_logit_softcapping": 2.0,
    "layer_types": ["sliding_attention", "full_attention"],
}
MODELS = {
    "with a cache": ("LlamaForCausalLM", DECODER, BOTH, {}),
    "on the left": ("Qwen2ForCausalLM", DECODER | {"tie_word_embeddings": True}, BOTH, {"side": "left"}),
    "to one length": ("GPT2LMHeadModel", GPT2, BOTH, {"length": 32}),
    "one row": ("Qwen3ForCausalLM", DECODER, BOTH, {"rows": 1}),
    "labels on pads": ("LlamaForCausalLM", DECODER, BOTH, {"labels": "pads too"}),
    "window and cap": ("Gemma3ForCausalLM", CAPPED, BOTH, {"side": "left"}),
    "scaled logits": ("CohereForCausalLM", DECODER | {"logit_scale": 0.5}, BOTH, {}),
    "experts": ("Qwen3MoeForCausalLM", EXPERTS, BOTH, {}),
    "balanced experts": ("Qwen3MoeForCausalLM", EXPERTS | {"output_router_logits": True}, "logits", {}),
    "masked words": ("BertForMaskedLM", ENCODER, BOTH, {}),
    "first token": ("RobertaForSequenceClassification", ENCODER, "padding", {"labels": "rows"}),
    "first is a pad": ("BertForSequenceClassification", ENCODER, "padding", {"labels": "rows", "side": "left"}),
    "last token": ("LlamaForSequenceClassification", DECODER, "padding", {"labels": "rows"}),
    "tags": ("BertForTokenClassification", ENCODER, "padding", {"labels": "tags"}),
    "attention by hand": ("LlamaForCausalLM", DECODER | {"attn_implementation": "eager"}, "logits", {}),
}


def late(script):
    outputs = script.model(**script.batch())
    return [outputs.logits, outputs.get("past_key_values")]


@pytest.mark.parametrize("case", MODELS)
def test_models_train_as_in_eager_mode(case, device):
    name, options, skips, batches = MODELS[case]
    model = compare(model_of(name, **options), device, skips, late, **batches)
    assert skips == "logits" or busiest(model).route == fastest_route(device), str(report(model))


@pytest.mark.versions
def test_lora_under_checkpoints_is_one_graph_and_one_block(device, partitions):
    peft = pytest.importorskip("peft")
    adapters = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(llama(num_hidden_layers=3), adapters)
    model.gradient_checkpointing_enable()
    model = compare(model, device, BOTH, late)
    assert busiest(model).route == fastest_route(device) and not report(model).causes, str(report(model))
    assert sum("checkpoint" in graph.code for graph in partitions) == 1


@pytest.mark.versions
def test_t5_is_one_graph(device, compiles):
    sizes = {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = model_of("T5ForConditionalGeneration", **sizes, dropout_rate=0.0, decoder_start_token_id=0)
    compare(model, device, "logits", lambda script: [script.model(**script.batch()).logits], length=12)
    assert compiles() == 1


class Tiny(nn.Module):
    """`mix` comes before the attention, and `finish` makes the loss from the states after it."""

    def __init__(self, mix=None, finish=None, mask=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.inner, self.qkv = nn.Embedding(VOCABULARY, 16), nn.Linear(16, 16), nn.Linear(16, 48)
        self.head, self.mix, self.finish, self.mask = nn.Linear(16, VOCABULARY), mix, finish, mask

    def attend(self, x, seen):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        return x + F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2)

    def forward(self, input_ids, attention_mask, labels):
        seen = attention_mask[:, None, None].bool()
        seen = self.mask(seen) if self.mask else seen
        x = self.attend(self.attend(self.inner(self.embed(input_ids)), seen), seen)
        x = self.attend(self.mix(x) if self.mix else x, seen)
        if self.finish:
            return self.finish(self, x, labels)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def tiny(device, skips, length=None, **parts):
    return compare(
        Tiny(**parts), device, skips, loss=lambda model, batch: model(**batch), tolerance=1e-3, length=length
    )


MIXES = {
    "a mean of positions": lambda x: x - x.mean(1, keepdim=True),
    "a mean of rows": lambda x: x - x.mean(0),
    "a softmax over rows": lambda x: x.softmax(0),
    "a shift": lambda x: x.roll(-1, 1),
    "a shift by padding": lambda x: F.pad(x, (0, 0, -1, 1)),
    "a running sum": lambda x: x.flip(1).cumsum(1) / 9,
    "a pool": lambda x: F.avg_pool1d(x.mT, 3, 1, 1).mT,
    "a reshape": lambda x: x.reshape(len(x), 16, -1).mT,
    "a swap of rows and positions": lambda x: x.transpose(0, 1).reshape(x.shape),
    "the length": lambda x: x / x.shape[1],
}


@pytest.mark.parametrize("mix", MIXES)
def test_a_block_that_mixes_positions_keeps_its_padding(mix, device):
    """With a fixed shape, in which the length is also the width, sizes alone cannot tell the axes apart."""
    model = tiny(device, "logits", None if mix == "the length" else 16, mix=MIXES[mix])
    assert "needs the padding" in str(report(model))


def _each(model, x, labels):
    losses = F.cross_entropy(model.head(x)[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    return (losses * torch.arange(1, len(x) + 1, device=x.device)[:, None]).mean()


def _smoothed(model, x, labels):
    return F.cross_entropy(model.head(x).flatten(0, 1), labels.flatten(), label_smoothing=0.1, reduction="sum") / 50


def _weighted(model, x, labels):
    weight = torch.linspace(0.5, 2, VOCABULARY, device=x.device)
    return F.cross_entropy(model.head(x)[:, :-1].transpose(1, 2), labels[:, 1:].clamp(min=0), weight, ignore_index=0)


def _pooled(model, x, labels):
    mask = (labels != -100).unsqueeze(-1).expand(x.size()).float()
    return (torch.sum(x * mask, 1) / mask.sum(1).clamp(min=1e-9)).square().mean()


FINISHES = {
    "a weight for each token": (_each, BOTH),
    "smoothing": (_smoothed, BOTH),
    "a weight for each class": (_weighted, BOTH),
    "a position twice": (
        lambda model, x, labels: F.cross_entropy(model.head(x)[:, [2, 2, 4]].transpose(1, 2), labels[:, 2:5]),
        BOTH,
    ),
    "the last position": (lambda model, x, labels: x[:, -1].square().mean(), "padding"),
    "a bias apart": (
        lambda model, x, labels: F.cross_entropy(
            (F.linear(x, model.head.weight) + model.head.bias[None]).flatten(0, 1), labels.flatten()
        ),
        BOTH,
    ),
    "a mean over real positions": (_pooled, "padding"),
    "a mean over all positions": (lambda model, x, labels: _each(model, x, labels) + x.square().mean(), "logits"),
    "a penalty on the logits": (
        lambda model, x, labels: F.cross_entropy((y := model.head(x)).mT, labels) + y.square().mean(),
        "",
    ),
}


@pytest.mark.parametrize("finish", FINISHES)
def test_losses(finish, device):
    tiny(device, FINISHES[finish][1], finish=FINISHES[finish][0])


@pytest.mark.parametrize("is_small", [True, False])
def test_only_a_small_head_is_replayed_with_the_blocks(is_small, device, partitions, monkeypatch):
    if not is_small:
        monkeypatch.setattr(packing, "MOST_FOR_A_PACKED_LOSS", 0)
    assert busiest(tiny(device, BOTH)).route == fastest_route(device)
    assert any("fused_loss" in graph.code for graph in partitions) == is_small


def _every_other(seen):
    places = torch.arange(seen.shape[-1], device=seen.device)
    return seen & ((places[:, None] - places) % 2 == 0)


MASKS = {
    "added": (lambda seen: torch.zeros_like(seen, dtype=torch.float32).masked_fill(~seen, -3e38), BOTH),
    "with a hole": (lambda seen: seen & (torch.arange(seen.shape[-1], device=seen.device) != 1), BOTH),
    "dilated": (_every_other, "logits"),
    "with weights": (lambda seen: (seen.float() - 1) * 2, "logits"),
}


@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask, device):
    if mask == "with a hole":  # The position in the hole has no label.
        assert Batches(device)()["labels"][:, 1].eq(-100).all()
    tiny(device, MASKS[mask][1], mask=MASKS[mask][0])


def test_a_late_batch_that_cannot_be_packed_runs_in_full(device):
    def habit(script):
        batch = script.batch()
        batch["attention_mask"][:, 1] = 0  # Its position predicts a label, and lies between keys.
        (loss := script.model(**batch).loss).backward()
        yield loss

    compare(llama(), device, BOTH, habit)


def test_no_row_attends_to_another(device):
    model = hw.compile(model_of("RobertaForSequenceClassification", **ENCODER).to(device))
    script = Script(model, Batches(device, labels="rows"))
    for _ in range(STEPS):
        script.step()
    batch, table = script.batch(), model.get_input_embeddings().weight
    before = model(**batch).logits.detach()
    batch["input_ids"][1] = batch["input_ids"][1].where(batch["input_ids"][1] == PAD, 0)
    with torch.no_grad():
        table[0] = torch.nan
    after = model(**batch).logits.detach()
    assert skipped(model) == "padding" and after[1].isnan().all()
    torch.testing.assert_close(after[[0, 2, 3]], before[[0, 2, 3]])


def test_evaluation_and_a_count_of_items(device):
    def habit(script):
        script.model.eval()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                for _ in range(STEPS):
                    outputs = script.model(**script.batch(), num_items_in_batch=torch.tensor(7, device=device))
                    yield outputs.loss.clone()
            yield outputs.logits.tolist() and outputs.logits
        if "_compiled_call_impl" in vars(script.model):
            assert all(kind.skipped == ("logits", "padding") for kind in report(script.model).kinds)
        script.model.train()

    eager, ours = llama().to(device), hw.compile(llama().to(device))
    expected, found = ([each + 0 for each in habit(Script(model, Batches(device)))] for model in (eager, ours))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_fixed_shape_without_padding_or_ignored_labels_skips_nothing(device):
    def loss(model, batch):
        return model(batch["input_ids"], torch.ones_like(batch["input_ids"]), labels=batch["input_ids"]).loss

    compare(llama(use_cache=False), device, "", loss=loss, length=12)


def test_a_small_fixed_shape_is_replayed_whole(device, monkeypatch):
    monkeypatch.setattr(attempt, "FEWEST_SAVED", 1e9)
    compare(llama(use_cache=False), device, "", length=32)


@pytest.mark.parametrize("has_labels", [False, True])
def test_a_cache_that_nobody_reads_does_not_split_the_graph(has_labels, device, partitions):
    def loss(model, batch):
        outputs = model(batch["input_ids"], labels=batch["input_ids"] if has_labels else None)
        return outputs.logits.square().mean() + (outputs.loss if has_labels else 0)

    def habit(script):
        outputs = script.model(tokens := script.batch()["input_ids"], labels=tokens if has_labels else None)
        (keys := outputs.past_key_values.layers[1].keys).retain_grad()
        outputs.logits.retain_grad()
        (outputs.loss if has_labels else outputs.logits.sin().mean()).backward()
        yield keys.grad, outputs.logits.grad, outputs.past_key_values

    compare(llama(num_hidden_layers=3), device, "cache", habit, loss, length=12)
    assert sum("scaled_dot_product" in graph.code for graph in partitions) == 1


@pytest.mark.versions
def test_layerdrop_with_no_chance_is_no_graph_break(device, compiles):
    def loss(model, batch):
        return model(batch["input_ids"], labels=batch["input_ids"]).loss + torch.rand([])

    options = {"vocab_size": VOCABULARY, "hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 16, "dropout": 0.0}
    model = model_of("OPTForCausalLM", **options, num_hidden_layers=2, num_attention_heads=2, use_cache=False)
    compare(model, device, "", loss=loss, length=12)
    assert compiles() == 1


def test_gradients_in_bfloat16_are_as_accurate_as_eager_modes(device):
    def gradients(model, batch, dtype):
        with torch.autocast(device.type, torch.bfloat16, dtype is torch.bfloat16):
            loss = model(**batch).loss
        return torch.cat([each.flatten().double() for each in torch.autograd.grad(loss, [*model.parameters()])])

    model, batches, errors = llama().to(device), Batches(device), torch.zeros(2)
    exact, ours = copy.deepcopy(model).double(), hw.compile(copy.deepcopy(model))
    for step in range(STEPS + 4):
        truth = gradients(exact, batch := batches(), torch.float64)
        found = [float((gradients(each, batch, torch.bfloat16) - truth).norm()) for each in (ours, model)]
        errors += torch.tensor(found) * (step >= STEPS)
    assert skipped(ours) == BOTH and errors[0] <= 1.25 * errors[1]


def test_a_fault_in_the_packing_is_caught_by_the_check(device, monkeypatch, lenient):
    def one_long_row(*args):
        found = plan(*args)
        found.spans[0][0] = 0
        return found

    plan = layout.plan
    monkeypatch.setattr(layout, "plan", one_long_row)
    assert "disagrees with eager mode" in str(report(compare(llama(), device, "logits")))
