"""Short prompts are padded and replayed, with eager mode's tokens, scores and cache."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import transformers

import torch_hwsel as hw
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.cudagraphs import policy
from torch_hwsel.compiler.generation import prompt
from torch_hwsel.compiler.routing import timing

from ..test_examples import downloads
from .generating import FULL, SAMPLED, build, contents, prompts, replayed_prompts, same, same_tokens, steps, twins
from .scripts import report
from .test_generate import ARCHITECTURES, CHANGES, decoder_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor", "small_buckets")]
BEFORE_A_REPLAY = 4  # calls: two that are counted, one that is watched, and the trial


@pytest.fixture
def card(graphs):
    if BACKENDS[graphs.type].recorder:
        pytest.skip("this device's prompts are never replayed")
    return graphs


def warm_up(models, inputs):
    """The next such prompt is replayed."""
    for count in [17] + [2] * (BEFORE_A_REPLAY - 1):
        same_tokens(models, inputs, max_new_tokens=count)
    return models


@pytest.mark.versions
@pytest.mark.parametrize("kind", ["llama", *ARCHITECTURES])
def test_one_graph_serves_each_length_and_padding_in_a_bucket(kind, card):
    models = warm_up(twins(build(card, kind, **ARCHITECTURES.get(kind, {}))), prompts(card, 10, 10))
    captures = policy.count
    for lengths in ((8, 3), (1, 13), (9, 9)):
        same_tokens(models, prompts(card, *lengths), max_new_tokens=3)
    if kind == "gemma2":  # Its attention has no fused kernel, and would keep every score.
        assert replayed_prompts(models[0]) == 0
    else:
        assert (replayed_prompts(models[0]), policy.count) == (3, captures), str(report(models[0]))


@downloads
def test_a_pretrained_model_gives_eager_modes_tokens(card):
    name = "distilbert/distilgpt2"
    models = twins(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(card))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    warm_up(models, tokenizer("Once upon a time", return_tensors="pt").to(card))
    same_tokens(
        models, tokenizer("The capital of France is", return_tensors="pt").to(card), max_new_tokens=4, **SAMPLED
    )
    assert replayed_prompts(models[0]) == 1, str(report(models[0]))


def test_sampling_without_a_mask_and_what_a_later_prompt_leaves_alone(card):
    inputs = {"input_ids": prompts(card, 5)["input_ids"]}
    models = warm_up(twins(build(card)), inputs)
    earlier = models[0].generate(**inputs, max_new_tokens=1, **FULL)
    kept = copy.deepcopy(contents(earlier))
    same_tokens(models, prompts(card, 7), **SAMPLED)
    same(models, lambda model: contents(earlier) if model is models[0] else kept, tolerance=0)
    assert replayed_prompts(models[0]) == 2, str(report(models[0]))


@pytest.mark.parametrize("name", CHANGES)
def test_changes_between_calls_are_seen(name, card):
    def script(model):
        with pytest.MonkeyPatch.context() as patch:
            yield model.generate(**prompts(card), max_new_tokens=1, **FULL).logits
            CHANGES[name](model, patch)
            yield model.generate(**prompts(card), max_new_tokens=1, **FULL).logits

    before, after = same(models := warm_up(twins(build(card)), prompts(card)), lambda model: [*script(model)])
    assert replayed_prompts(models[0]) == 1 + (name == "training") and not torch.allclose(*before, *after, atol=0.01)


@pytest.mark.versions
def test_peft_with_its_adapter_on_and_off(card):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    models = warm_up(twins(peft.get_peft_model(build(card), config).eval()), prompts(card))
    with models[0].disable_adapter(), models[1].disable_adapter():
        same_tokens(models, prompts(card, 6), max_new_tokens=3)
    same_tokens(models, prompts(card, 4), max_new_tokens=3)
    assert replayed_prompts(models[0]) == 1, str(report(models[0]))


def test_other_prompts_stay_with_transformers(card, monkeypatch):
    def script(model):
        def generate(**options):
            return contents(model.generate(**prompts(card) | options, max_new_tokens=2, **FULL))

        ids = prompts(card)["input_ids"]
        yield generate(inputs_embeds=model.get_input_embeddings()(ids.flip(1)).detach())
        yield generate(prefill_chunk_size=2)
        with torch.no_grad():
            started = model.model(ids[:, :2].flip(1), use_cache=True).past_key_values
        yield generate(past_key_values=started)
        monkeypatch.setattr(prompt, "MOST_TOKENS", 4)
        yield generate()
        monkeypatch.setattr(prompt, "MOST_TOKENS", 1024)

    same(models := warm_up(twins(build(card)), prompts(card)), lambda model: [*script(model)])
    assert replayed_prompts(models[0]) == 0


def test_padding_stays_within_the_models_positions(card):
    models = warm_up(twins(build(card, "gpt2", max_position_embeddings=30)), prompts(card, 5))
    for _ in range(BEFORE_A_REPLAY + 1):
        same_tokens(models, prompts(card, 25), max_new_tokens=2)
    assert replayed_prompts(models[0]) == 0


def test_code_of_the_scripts_that_only_a_prompt_runs_is_not_bypassed(card, monkeypatch):
    """transformers' code is given a branch, as it has between the kernels for a prompt and for a step."""
    modeling, lengths = transformers.models.llama.modeling_llama, []
    space = {"__name__": modeling.__name__, "half": modeling.rotate_half, "note": lambda x: lengths.append(x.shape[2])}
    monkeypatch.setattr(modeling, "rotate_half", eval("lambda x: (x.shape[2] > 1 and note(x), half(x))[1]", space))
    same_tokens(models := warm_up(twins(build(card)), prompts(card)), prompts(card), max_new_tokens=2)
    assert lengths == [5] * 8 * (BEFORE_A_REPLAY + 1) and "each prompt runs" in str(report(models[0]))


def test_a_model_whose_steps_have_other_settings_than_its_prompts(card, monkeypatch):
    """Some versions of transformers switch the kernels of experts in this way."""

    def for_steps(model):
        return mock.patch.object(model.model.norm, "is_decoding", True, create=True)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "_optimize_model_for_decode", for_steps, raising=False)
    same_tokens(models := warm_up(twins(build(card)), prompts(card)), prompts(card), max_new_tokens=2)
    assert replayed_prompts(models[0]) == 0 and steps(models[0]) == 18, str(report(models[0]))


def test_a_model_that_padding_changes_is_caught(card, monkeypatch):
    modeling = transformers.models.llama.modeling_llama
    space = {"__name__": modeling.__name__, "half": modeling.rotate_half}
    monkeypatch.setattr(modeling, "rotate_half", eval("lambda x: half(x) * x.shape[2]", space))
    same_tokens(models := warm_up(twins(build(card)), prompts(card)), prompts(card), max_new_tokens=2)
    assert replayed_prompts(models[0]) == 0 and "logits or keys are off" in str(report(models[0]))


@pytest.mark.parametrize(
    "act, reason",
    [
        ("setattr(cache, 'has_a_prompt', True)", "does more to the cache"),
        ("setattr(cache.layers[0], 'keys', -cache.layers[0].keys)", "logits or keys are off"),
    ],
)
def test_a_model_that_does_more_to_its_cache_after_a_prompt_is_caught(act, reason, card, monkeypatch):
    modeling = transformers.models.llama.modeling_llama
    space = {"__name__": modeling.__name__, "plain": modeling.LlamaModel.forward}
    after = f"lambda out, cache: (out[0].shape[1] > 1 and {act}, out)[1]"
    forward = f"lambda *args, **kwargs: ({after})(out := plain(*args, **kwargs), out[1])"
    monkeypatch.setattr(modeling.LlamaModel, "forward", eval(forward, space))
    same_tokens(models := warm_up(twins(build(card)), prompts(card)), prompts(card), max_new_tokens=2)
    assert replayed_prompts(models[0]) == 0 and reason in str(report(models[0])), str(report(models[0]))


@pytest.mark.parametrize("seconds, replays", [(0.5, 1), (0.9, 0)])
def test_a_replay_stays_only_if_it_is_faster(seconds, replays, card, monkeypatch):
    clock = itertools.cycle([0, 1, 0, seconds])
    monkeypatch.setattr(timing, "CLOSE", 0.7)
    monkeypatch.setattr(timing, "now", lambda device: next(clock))
    same_tokens(models := warm_up(twins(build(card)), prompts(card)), prompts(card), max_new_tokens=2)
    assert replayed_prompts(models[0]) == replays


def test_memory_and_graphs_stay_flat_over_random_lengths(card):
    model, dice, seen = hw.compile(build(card)), torch.Generator().manual_seed(0), []
    for length in [40, 1, *torch.randint(1, 40, (40,), generator=dice).tolist() * 5]:
        model.generate(**prompts(card, length), max_new_tokens=17 if len(seen) < 2 else 3)
        seen.append((decoder_of(model).memory.nbytes, policy.count))
    assert len({*seen[-40:]}) == 1 and seen[-1][1] - seen[1][1] <= 3 + 6  # Steps have 4 sizes, and prompts have 6.
    assert seen[-1][0] - seen[0][0] == 8 * (3 * prompt.MOST_TOKENS + 1)  # Only their inputs take more buffers.


def test_a_graph_that_keeps_being_dropped_is_captured_ever_more_rarely(card, monkeypatch):
    models, passes, run = warm_up(twins(build(card)), prompts(card)), [], prompt._Padded.run
    monkeypatch.setattr(prompt._Padded, "run", lambda *args: passes.append(call) or run(*args))
    for call in range(1, 15):  # noqa: B007
        decoder_of(models[0]).release()
        same_tokens(models, prompts(card), max_new_tokens=2)
    same_tokens(models, prompts(card), max_new_tokens=2)
    assert sorted({*passes}) == [4, 12]


def test_an_interrupted_trial_leaves_no_graph_in_use(card, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    model = hw.compile(build(card))
    for count in (17, 2, 2):
        model.generate(**prompts(card), max_new_tokens=count)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(prompt, "in_place", type("InPlace", (), {"largest_difference": interrupt}))
        model.generate(**prompts(card), max_new_tokens=2)
    same_tokens((model, build(card)), prompts(card), max_new_tokens=2)
    assert replayed_prompts(model) == 0
