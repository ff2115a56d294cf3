"""Small transformers, and scripts that train them on padded batches, eagerly and through `hw.compile`."""

import copy

import pytest
import torch
import transformers

import torch_hwsel as hw

from .conftest import DEVICES
from .scripts import assert_same, busiest, report

# These take seconds each, so they run only on the device that has the most to go wrong.
MARKS = [
    pytest.mark.slow,
    pytest.mark.usefixtures("skips_work"),
    pytest.mark.parametrize("device", DEVICES[-1:], indirect=True),
]
PAD, VOCABULARY = 1, 1030
STEPS = 13  # Up to the call that traces, the one that compiles, a capture and a replay.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 48, "pad_token_id": PAD, "bos_token_id": 0, "eos_token_id": 0}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
ENCODER = SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def model_of(name, **options):
    torch.manual_seed(0)
    model = (kind := getattr(transformers, name))(kind.config_class(**options))
    for parameter in model.parameters():  # With the usual small weights, a position would hardly depend on its row.
        torch.nn.init.normal_(parameter, float(parameter.detach().mean()), 0.15)
    return model.train()


def llama(**options):
    return model_of("LlamaForCausalLM", **DECODER | options)


class Batches:
    def __init__(self, device, rows=4, side="right", labels="tokens", length=None, seed=1):
        self.device, self.rows, self.side, self.labels, self.length = device, rows, side, labels, length
        self._dice, self._count = torch.Generator().manual_seed(seed), 0

    def __call__(self):
        """The longest row differs from one batch to the next. The first two tokens of a row have no label."""
        self._count += 1
        longest = self.length or 9 + 5 * self._count % 17
        lengths = torch.randint(3, longest - 3, (self.rows, 1), generator=self._dice)
        lengths[self._count % self.rows] = longest
        places = torch.arange(longest) - (longest - lengths) * (self.side == "left")
        mask = (places >= 0) & (places < lengths)
        tokens = torch.randint(2, VOCABULARY, mask.shape, generator=self._dice).where(mask, PAD)
        labels = {
            "tokens": tokens.where(mask & (places >= 2), -100),
            "pads too": tokens,
            "rows": tokens.sum(1) % 2,
            "tags": (tokens % 2).where(mask, -100),
        }
        batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels.get(self.labels)}
        return {name: each.to(self.device) for name, each in batch.items() if each is not None}


class Script:
    def __init__(self, model, batches, loss=None):
        self.model, self.batch, self.loss = model, batches, loss or (lambda model, batch: model(**batch).loss)
        self.optimizer = torch.optim.SGD(model.parameters(), 0.02)

    def gradients(self):
        return [None if p.grad is None else p.grad.clone() for p in self.model.parameters()]

    def step(self):
        self.optimizer.zero_grad()
        (loss := self.loss(self.model, self.batch())).backward()
        self.optimizer.step()
        return loss.detach()


def skipped(model):
    return " ".join(busiest(model).skipped)


def plain(value):
    """Lazy tensors as ordinary ones, and caches as lists."""
    if isinstance(value, transformers.Cache):
        return [[plain(layer.keys), plain(layer.values)] for layer in value.layers]
    if isinstance(value, list | tuple):
        return [*map(plain, value)]
    return value + 0 if isinstance(value, torch.Tensor) else value


def compare(model, device, skips, habit=lambda script: (), loss=None, still=None, tolerance=5e-4, **batches):
    """After the warm-up it `skips` that work, and after the habit `still` that, if that differs."""
    seen, models = [], [model.to(device), hw.compile(copy.deepcopy(model))]
    for each in models:
        torch.manual_seed(2)
        script = Script(each, Batches(device, **batches), loss)
        seen.append([script.step() for _ in range(STEPS)])
        if each is models[1]:
            assert skipped(each) == skips and busiest(each).route != "eager", str(report(each))
        seen[-1] += [script.gradients(), plain([*habit(script)]), script.gradients(), script.step()]
    assert_same(seen[1], seen[0], tolerance)
    assert skipped(models[1]) == (skips if still is None else still), str(report(models[1]))
    assert {type(each) for each in models[1].parameters()} == {torch.nn.Parameter}
    return models[1]
