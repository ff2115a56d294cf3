"""Each way in which a script can see what was skipped. They all start after the model has been compiled."""

import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_hwsel as hw
from torch_hwsel.compiler.skipping import route
from torch_hwsel.compiler.skipping.lazy import Lazy

from .padded import ENCODER, MARKS, STEPS, Batches, Script, compare, llama, model_of, plain, skipped
from .scripts import assert_same, report

pytestmark = MARKS
BOTH = "logits padding"


def call(script):
    script.optimizer.zero_grad()
    return script.model(**script.batch())


def at_once(s):
    outputs = call(s)
    yield outputs.logits.shape, outputs.logits.stride(), outputs.logits.dtype, outputs.logits.requires_grad
    yield outputs.logits.argmax(-1), outputs.logits[:, -1], outputs.past_key_values


def after_the_optimizer(s):
    (outputs := call(s)).loss.backward()
    s.optimizer.step()
    s.step()
    yield outputs.logits.detach()


def after_an_update_by_hand(s):
    (outputs := call(s)).loss.backward()
    for p in s.model.parameters():
        p.data.add_(p.grad, alpha=-0.5)
    yield outputs.logits.detach()


def after_other_weights_are_loaded(s):
    outputs = call(s)
    s.model.load_state_dict({name: value * 0.5 for name, value in s.model.state_dict().items()})
    yield outputs.logits.detach()


def after_the_model_is_converted(s):
    outputs = call(s)
    s.model.bfloat16().float()
    yield outputs.logits.detach()


def after_the_batch_is_overwritten(s):
    outputs = s.model(**(batch := s.batch()))
    for each in batch.values():
        each.fill_(1)
    yield outputs.logits.detach()


def under_other_modes(s):
    outputs = call(s)
    s.model.eval()
    with torch.inference_mode(), torch.autocast(outputs.loss.device.type, torch.bfloat16):
        yield outputs.logits.tolist() and None
    s.model.train()
    yield outputs.logits


def in_the_loss(s):
    outputs = call(s)
    loss = outputs.loss + outputs.logits.square().mean() + outputs.past_key_values.layers[0].keys.sum() / 99
    del outputs
    loss.backward()
    yield loss


def in_a_second_backward(s):
    (outputs := call(s)).loss.backward(retain_graph=True)
    outputs.logits.float().mean().backward()
    yield outputs.logits


def in_a_custom_function(s):
    class Halve(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x / 2)
        backward = staticmethod(lambda ctx, gradient: gradient / 2)

    Halve.apply(call(s).logits).sin().mean().backward()
    yield s.gradients()


def by_its_gradient(s):
    outputs = call(s)
    loss, keys = outputs.loss / 2, outputs.past_key_values.layers[0].keys
    outputs.logits.retain_grad()
    keys.retain_grad()
    (loss + outputs.logits.sin().mean()).backward()
    yield outputs.logits.grad, keys.grad


def by_a_hook_that_changes_the_gradient(s):
    outputs, seen = call(s), []
    outputs.logits.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.01, 0.01))
    outputs.loss.backward()
    yield seen


def by_differentiating(s):
    outputs = call(s)
    of_logits, of_weight = torch.autograd.grad(
        outputs.loss, [outputs.logits, s.model.lm_head.weight], create_graph=True
    )
    of_logits.square().sum().backward()
    yield of_logits, of_weight


def in_other_compiled_code(s):
    def summed(outputs):
        return outputs["logits"].sin().mean()

    ours = hw.compile(summed)
    for function in (torch.compile(summed, backend="eager"), *[ours] * 7):
        (value := function({"logits": call(s).logits})).backward()
        yield value


def by_changing_it(s):
    outputs = call(s)
    before = outputs.logits.double()
    outputs.logits[:, 0] = 0
    outputs.logits.mul_(2).transpose_(0, 1)
    (outputs.loss + outputs.logits.mean()).backward()
    yield before, outputs.logits


def outside_torch(s):
    with torch.no_grad():
        torch.save(s.model(**s.batch()).logits, file := io.BytesIO())
    logits = call(s).logits
    yield torch.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(logits)).detach()
    yield torch.tensor(logits.tolist()), torch.from_numpy(logits.cpu().detach().numpy()), repr(logits)[:9]
    yield logits.data_ptr() == logits.detach().data_ptr()


def beside_a_copy_of_the_model(s):
    outputs = call(s)
    twin = copy.deepcopy(s.model)
    yield {type(p).__name__ for p in twin.parameters()} == {"Parameter"}, outputs.logits.detach()


def by_a_new_hook_on_a_layer(s):
    seen = []
    handle = s.model.model.layers[1].register_forward_hook(lambda module, args, output: seen.append(output))
    call(s).loss.backward()
    handle.remove()
    yield seen


def by_asking_for_hidden_states(s):
    yield s.model(**s.batch(), output_hidden_states=True).hidden_states


HABITS = [
    value
    for value in [*globals().values()]
    if getattr(getattr(value, "__code__", None), "co_varnames", ())[:1] == ("s",)
]


@pytest.mark.versions
def test_each_habit_reads_what_eager_mode_gives(device, monkeypatch):
    """They share one model, which goes on skipping however often it is read."""
    monkeypatch.setattr(route, "MOST_IN_VAIN", 99)
    scripts = [Script(each.to(device), Batches(device, side="left")) for each in (llama(), hw.compile(llama()))]
    for habit in HABITS:
        seen = []
        for script in scripts:
            script.model.load_state_dict(llama().state_dict())
            for _ in range(STEPS if habit is HABITS[0] else 1):
                script.step()
            assert script is scripts[0] or skipped(script.model) == BOTH, habit.__name__
            seen.append([plain([*habit(script)]), script.gradients()])
        try:
            assert_same(seen[1], seen[0], 5e-4)
        except AssertionError as error:
            raise AssertionError(habit.__name__) from error
    assert len(HABITS) > 15


def test_a_second_derivative_of_the_loss(device):
    def run(model):
        script = Script(model.to(device), Batches(device))
        for _ in range(STEPS):
            script.step()
        (gradient,) = torch.autograd.grad(call(script).loss, model.model.embed_tokens.weight, create_graph=True)
        gradient.square().sum().backward()
        return script.gradients()

    with sdpa_kernel(SDPBackend.MATH):  # torch's other backends have none.
        assert_same(run(hw.compile(llama())), run(llama()), 2e-3)


def test_a_script_that_goes_on_reading_gets_a_graph_that_skips_nothing(device):
    def habit(s):
        for _ in range(route.MOST_IN_VAIN + 3):
            (outputs := call(s)).loss.backward()
            yield outputs.logits.detach()
        yield type(outputs.logits) is torch.Tensor

    assert "the script reads the logits" in str(report(compare(llama(use_cache=False), device, BOTH, habit, still="")))


def test_a_script_that_always_reads_compiles_nothing_in_vain(device, partitions):
    def loss(model, batch):
        return (outputs := model(**batch)).loss + outputs.logits.mean()

    compare(llama(use_cache=False), device, "", loss=loss)
    assert not any("attend(" in graph.code for graph in partitions)


def test_a_script_that_keeps_every_output_does_not_keep_every_steps_weights(device):
    def habit(s):
        kept = []
        for _ in range(4):
            kept.append(outputs := call(s))
            outputs.loss.backward()
            s.optimizer.step()
        if hasattr(kept[0].logits, "watch"):
            assert sum(bool(each.logits.watch.copies) for each in kept) == 1
        yield [each.logits.detach() for each in kept]

    compare(llama(use_cache=False), device, BOTH, habit, still="")


def test_a_step_function_that_reads_after_its_optimizer(device):
    def run(wrap):
        model, batches = llama().to(device), Batches(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.05)

        @wrap
        def step(batch):
            optimizer.zero_grad()
            outputs = model(**batch)
            outputs.loss.backward()
            optimizer.step()
            return outputs

        for _ in range(STEPS + 2):
            outputs = None
            outputs = step(batches())
        assert wrap is not hw.compile or skipped(step) == BOTH, str(report(step))
        return outputs.logits.detach()

    torch.testing.assert_close(run(hw.compile), run(lambda step: step), rtol=1e-3, atol=1e-4)


OWN_LOSSES = {
    "labelled, as in TRL": lambda x, mask, labels: x[:, :-1].to(x.device)[labels[:, 1:] != -100].sin().mean(),
    "first": lambda x, mask, labels: x[:, 0].sin().mean(),
    "mean": lambda x, mask, labels: ((mask[..., None] * x).sum(1) / mask.sum(1, keepdim=True)).sin().mean(),
    "maximum": lambda x, mask, labels: x.masked_fill(mask[..., None] == 0, -9).amax(1).mean(),
    "shifted": lambda x, mask, labels: F.cross_entropy(
        x[:, :-1].float().reshape(-1, x.shape[2]), labels[:, 1:].flatten()
    ),
    "transposed": lambda x, mask, labels: torch.nn.CrossEntropyLoss(label_smoothing=0.1)(x.mT, labels),
}


def test_a_loss_of_the_scripts_own_reads_no_padding(device):
    def loss(model, batch):
        labels = batch.pop("labels")
        logits = model(**batch).logits
        losses = [function(logits, batch["attention_mask"], labels) for function in OWN_LOSSES.values()]
        assert not (type(logits) is Lazy and logits.late.is_computed())
        return sum(losses)

    def habit(s):
        for read in (lambda x, tokens: x.sin().mean(), lambda x, tokens: F.cross_entropy(x.mT, tokens)):
            (batch := s.batch()).pop("labels")
            (value := read(s.model(**batch).logits, batch["input_ids"])).backward()
            yield value

    compare(llama(), device, "padding", habit, loss=loss)


def test_late_logits_have_the_dropout_of_their_loss(device):
    options = ENCODER | {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.3}
    script = Script(model := hw.compile(model_of("BertForMaskedLM", **options).to(device)), Batches(device))
    for _ in range(STEPS):
        script.step()
    outputs, other = (model(**(batch := Batches(device)())) for _ in range(2))
    state = torch.get_rng_state()
    again = F.cross_entropy(outputs.logits.flatten(0, 1), batch["labels"].flatten())
    assert skipped(model) == BOTH and torch.get_rng_state().equal(state) and (other.loss - outputs.loss).abs() > 1e-3
    weights = [*model.parameters()]
    first, second = (torch.autograd.grad(each, weights, retain_graph=True) for each in (outputs.loss, again))
    torch.testing.assert_close((again, second), (outputs.loss, first), rtol=1e-3, atol=1e-5)


def test_a_change_that_nothing_can_see_coming_gives_an_error(device):
    script = Script(model := hw.compile(llama().to(device)), Batches(device))
    for _ in range(STEPS):
        script.step()
    alias = model.lm_head.weight.detach()
    logits = call(script).logits
    alias.zero_()
    with pytest.raises(hw.HwselError, match="Read it before that change"):
        logits.sum()


def test_outputs_and_copies_go_without_the_garbage_collector(device):
    script = Script(hw.compile(llama().to(device)), Batches(device))
    for _ in range(STEPS):
        script.step()
    gc.disable()
    try:
        (outputs := call(script)).loss.backward()
        script.optimizer.step()
        loss, watch = outputs.loss, weakref.ref(outputs.logits.watch)
        assert watch().copies
        del outputs
        assert not watch() and loss.grad_fn
    finally:
        gc.enable()
