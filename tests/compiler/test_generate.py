"""`generate` beside eager mode: the same tokens, scores, cache and random numbers."""

import copy
import functools
import gc
import logging
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

import torch_hwsel as hw
from torch_hwsel.compiler import active_call
from torch_hwsel.compiler.backends import BACKENDS
from torch_hwsel.compiler.cudagraphs import in_place, policy
from torch_hwsel.compiler.generation import cache, decoder, forwards, memory
from torch_hwsel.compiler.routing import timing

from ..test_examples import downloads
from .generating import (
    FULL,
    SAMPLED,
    WORDS,
    Interrupting,
    build,
    cache_of,
    contents,
    prompts,
    same,
    same_tokens,
    steps,
    twins,
)
from .scripts import report

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor", "small_buckets")]


def decoder_of(model):
    return vars(model)["_compiled_call_impl"].dispatcher.parts["generate"]


@pytest.mark.versions
@pytest.mark.parametrize("lengths", [(5,), (3, 14, 9)])
@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_a_first_call_is_replayed_and_compiles_nothing(options, lengths, graphs, compiles):
    models = twins(build(graphs))
    same_tokens(models, prompts(graphs, *lengths), **options)
    assert (steps(models[0], "replayed"), steps(models[0], "eager"), compiles()) == (21, 2, 0)
    assert any(type(key[0]) is tuple for key in decoder_of(models[0]).graphs._launches) == bool(options)


@pytest.mark.versions
def test_compiled_steps_serve_any_prompt_batch_and_bucket(device, compiles_soon, compiles, partitions):
    models = twins(build(device, num_hidden_layers=4))
    same_tokens(models, prompts(device, 3, 6), **SAMPLED)
    before = compiles()
    for lengths in ((9, 2), (1, 20, 4), (40, 33, 8, 5), (7, 7), (2, 1), (11, 3), (17, 4)):
        same_tokens(models, prompts(device, *lengths), max_new_tokens=12)
    kind = report(models[0]).kinds[-1]
    assert before == compiles() == 1 and "compiled" in kind.description, str(report(models[0]))
    assert sum("attn_mask" in graph.code for graph in partitions) <= 2  # The layers share their code.
    assert kind.routes["eager"] <= 4 and kind.calls > 80 and "disagrees" not in str(report(models[0]))


ARCHITECTURES = {
    "gpt2": {},
    "mistral": {"sliding_window": 7},
    "gemma2": {"sliding_window": 5, "attn_implementation": "eager"},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"},
    "gpt_neox": {},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architectures(kind, graphs):
    models = twins(build(graphs, kind, **ARCHITECTURES[kind]))
    same_tokens(models, prompts(graphs, 3, 10), **SAMPLED)
    assert steps(models[0]) == 21, str(report(models[0]))


def test_compiled_sliding_windows(device, compiles_soon):
    models = twins(build(device, "gemma3_text", **ARCHITECTURES["gemma3_text"]))
    same_tokens(models, prompts(device, 3, 10), max_new_tokens=32)
    assert report(models[0]).kinds[-1].route != "eager", str(report(models[0]))


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2},
        {"min_new_tokens": 20, "eos_token_id": [5, 9], "do_sample": True, "min_p": 0.05, "typical_p": 0.9},
        {"suppress_tokens": [3, 4], "begin_suppress_tokens": [6], "min_length": 26, "eos_token_id": 7},
        {"bad_words_ids": [[3], [4, 5]], "do_sample": True, "renormalize_logits": True, "num_return_sequences": 2},
        {"prefix_allowed_tokens_fn": lambda row, ids: [*range(len(ids) % 9, WORDS, 9)]},
        {"return_dict_in_generate": True, "output_scores": False, "output_logits": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(options, graphs):
    models = twins(build(graphs))
    same_tokens(models, prompts(graphs, 4, 6), **options)
    assert steps(models[0]) >= 17, str(report(models[0]))


@pytest.mark.parametrize("options", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_rows_that_end_are_padded_and_the_step_that_ran_ahead_leaves_no_trace(options, graphs):
    models, inputs = twins(build(graphs)), prompts(graphs, 4, 6)
    tokens = same_tokens(models, inputs, **options)
    ends = [int(tokens[0, 13]), int(tokens[1, 22])]
    assert 9 < same_tokens(models, inputs, eos_token_id=ends, **options).shape[1] <= 23


def test_no_step_runs_ahead_of_the_last_position(graphs):
    models, inputs = twins(build(graphs, "gpt2", max_position_embeddings=24)), prompts(graphs, 4)

    class AtTheEnd(transformers.MaxLengthCriteria):
        __module__, max_length = transformers.MaxLengthCriteria.__module__, None

        def __init__(self):
            pass

        def __call__(self, ids, scores, **kwargs):
            return ids.new_full((1,), ids.shape[1] == 25, dtype=torch.bool)

    assert same_tokens(models, inputs, stopping_criteria=[AtTheEnd()], max_new_tokens=40).shape == (1, 25)
    assert steps(models[0]) == 18


@pytest.mark.parametrize("names", [("streamer",), ("streamer", "logits_processor", "stopping_criteria")])
def test_callbacks_get_the_same_calls_in_the_same_order(names, graphs):
    def script(model):
        calls = []

        class Streamer:
            put, end = calls.append, staticmethod(lambda: calls.append("end"))

        def process(ids, scores):
            calls.extend([ids, scores.clone()])
            return scores.add_(torch.rand_like(scores))

        def stop(ids, scores, **kwargs):
            calls.extend([ids, scores])
            return torch.full((2,), ids.shape[1] > 25, device=ids.device)

        given = {"streamer": Streamer(), "logits_processor": [process], "stopping_criteria": [stop]}
        options = {name: given[name] for name in names} | SAMPLED | FULL
        return contents(model.generate(**prompts(graphs, 4, 6), max_new_tokens=30, **options)), calls

    same(models := twins(build(graphs)), script)
    assert steps(models[0]) >= 17


def test_a_callback_that_changes_the_model_is_obeyed(graphs):
    def script(model):
        def process(ids, scores):
            model.model.layers[0].self_attn.scaling = 1.0 if ids.shape[1] < 15 else -3.0
            return scores

        return contents(model.generate(**prompts(graphs), max_new_tokens=24, logits_processor=[process], **FULL))

    same(models := twins(build(graphs)), script)
    assert steps(models[0]) > 5 and "a callback has changed the model" in str(report(models[0]))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_chat_goes_on_from_its_own_cache_while_other_calls_come_between(kind, graphs):
    def script(model):
        own, ids = transformers.DynamicCache(config=model.config), prompts(graphs)["input_ids"]
        for _ in range(3):
            ids = model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=own, max_new_tokens=20)
            other = model.generate(**prompts(graphs, 7), max_new_tokens=20, **FULL)
            ids = torch.cat([ids, other.sequences[:, -3:]], 1)
            yield ids, cache_of(other).layers[0].keys, [(each.keys, each.get_seq_length()) for each in own.layers]

    models = twins(build(graphs, kind, **ARCHITECTURES.get(kind, {})))
    same(models, lambda model: [*script(model)])
    assert steps(models[0], "eager") == 2


def test_a_prompt_of_embeddings_and_inference_mode(graphs):
    def script(model):
        inputs = prompts(graphs, 4, 6)
        inputs["inputs_embeds"] = model.get_input_embeddings()(inputs.pop("input_ids")).detach()
        for mode in (True, False):
            with torch.inference_mode(mode):
                yield contents(model.generate(**inputs, max_new_tokens=20, **FULL, **SAMPLED))

    same(models := twins(build(graphs)), lambda model: [*script(model)])
    assert steps(models[0]) == 34


def train(model, patch):
    model(**(inputs := prompts(model.device)), labels=inputs["input_ids"]).loss.backward()
    torch.optim.SGD(model.parameters(), 0.3).step()


def modeling(model):
    return transformers.models.llama.modeling_llama


CHANGES = {
    "training": train,
    "a new weight": lambda model, patch: setattr(model.lm_head, "weight", nn.Parameter(-model.lm_head.weight)),
    "new data": lambda model, patch: setattr(model.lm_head.weight, "data", model.lm_head.weight.flip(0)),
    "a number": lambda model, patch: setattr(model.model.norm, "variance_epsilon", 50.0),
    "the config": lambda model, patch: setattr(model.config, "num_hidden_layers", 1),
    "a module": lambda model, patch: setattr(model.model.layers[1].mlp, "act_fn", nn.Tanh()),
    "a hook": lambda model, patch: model.model.norm.register_forward_hook(lambda module, args, out: -out),
    "a class": lambda model, patch: patch.setattr(modeling(model).LlamaMLP, "forward", lambda self, x: x),
    "a function": lambda model, patch: patch.setattr(modeling(model), "rotate_half", lambda x: x),
    "one of torch's": lambda model, patch: patch.setattr(nn.functional, "silu", torch.tanh),
    "the type": lambda model, patch: model.double().lm_head.weight.data.neg_(),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_between_calls_are_seen(name, graphs):
    def script(model):
        with pytest.MonkeyPatch.context() as patch:
            for _ in range(2):
                yield model.generate(**prompts(graphs), max_new_tokens=17, **FULL).logits
                CHANGES[name](model, patch)

    before, after = same(twins(build(graphs)), lambda model: [*script(model)])
    assert not torch.allclose(before[0], after[0], atol=0.01)


def test_autocast_casts_the_weights_as_they_are_now(graphs):
    model, inputs = hw.compile(build(graphs)), prompts(graphs)
    with torch.autocast(graphs.type, torch.bfloat16):
        model.generate(**inputs, max_new_tokens=20)
    model.lm_head.weight.data.zero_()
    with torch.autocast(graphs.type, torch.bfloat16):
        assert not torch.stack(model.generate(**inputs, max_new_tokens=20, **FULL).logits).any()
    assert steps(model) >= 34, str(report(model))


@pytest.mark.versions
def test_peft_with_adapters_on_off_and_merged(graphs):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)

    def script(model):
        def generate():
            return contents(model.generate(**prompts(graphs, 4, 6), max_new_tokens=17, **FULL))

        yield generate()
        with model.disable_adapter():
            yield generate()
        yield generate()
        model.merge_adapter()
        yield generate()

    models = twins(peft.get_peft_model(build(graphs), config).eval())
    same(models, lambda model: [*script(model)])
    assert (steps(models[0]), steps(models[0], "eager")) == (58, 6), str(report(models[0]))


def with_a_counter(device):
    model = build(device)
    model.seen = []
    model.model.norm.register_forward_hook(lambda module, args, out: module.__dict__.setdefault("seen", []).append(out))
    return model


DECLINED = {
    "beams": (build, {"num_beams": 2}, ""),
    "hidden states": (build, {"output_hidden_states": True}, "`output_hidden_states`"),
    "a hook": (with_a_counter, {}, "which a graph would bypass"),
    "dropout": (lambda device: build(device, "gpt2").train(), {}, "draws random numbers"),
    "a window that only the cache has": (lambda device: build(device, sliding_window=12), {}, "its mask has none"),
    "a value on the host": (
        lambda device: build(device, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
        {},
        "cannot be captured",
    ),
}


@pytest.mark.parametrize("name", DECLINED)
def test_the_rest_is_left_to_transformers(name, graphs, own_entries_stay_eager):
    make, options, reason = DECLINED[name]

    def script(model):
        results = [contents(model.generate(**prompts(graphs), max_new_tokens=20, **FULL | options)) for _ in range(2)]
        return results, getattr(getattr(model.base_model, "norm", None), "seen", None)

    same(models := twins(make(graphs)), script)
    assert steps(models[0]) == 0 and reason in str(report(models[0])), str(report(models[0]))


def test_whatever_prints_a_warning_is_no_part_of_the_step(graphs):
    """In a notebook, that is the code of another package."""

    class Handler(logging.Handler):
        def emit(self, record):
            records.append(record)

    models, records, logger = twins(build(graphs)), [], logging.Logger("a model's")
    logger.addHandler(Handler())
    models[0].model.norm.register_forward_hook(functools.partial(logger.warning, "%.0s%.0s%.0s"))
    same_tokens(models, prompts(graphs))
    assert records and steps(models[0]) == 21, str(report(models[0]))


def test_a_step_that_disagrees_is_never_used(graphs, own_entries_stay_eager, monkeypatch):
    monkeypatch.setattr(cache._Layer, "update", lambda self, *args, **kwargs: (self.keys, self.values))
    same_tokens(models := twins(build(graphs)), prompts(graphs))
    assert steps(models[0]) == 0 and "its logits are off by" in str(report(models[0]))


@pytest.mark.parametrize("at", [1, 2, 5, 12])
def test_an_interrupt_leaves_the_cache_whole_and_the_next_call_right(at, graphs):
    def script(model):
        own = transformers.DynamicCache()
        with pytest.raises(KeyboardInterrupt):
            model.generate(
                **prompts(graphs), max_new_tokens=99, streamer=Interrupting(at), past_key_values=own, **SAMPLED
            )
        return model.generate(**prompts(graphs, 8), max_new_tokens=20, **SAMPLED), own.layers[1].values

    same(models := twins(build(graphs)), script)
    assert steps(models[0]) >= 17


def test_a_call_inside_another(graphs, own_entries_stay_eager):

    def script(model):
        inner = []

        class Streamer:
            def put(self, tokens):
                inner.append(model.generate(**prompts(graphs, 3), max_new_tokens=4))

            def end(self):
                pass

        return model.generate(**prompts(graphs), max_new_tokens=20, streamer=Streamer()), inner

    assert len(same(models := twins(build(graphs)), script)[1]) == 21
    assert steps(models[0]) >= 17


def test_threads_that_take_turns_each_capture(graphs, monkeypatch):
    monkeypatch.setattr(active_call, "_callers", weakref.WeakSet())  # Earlier tests have trained on this thread.

    def script(model):
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            for pool, length in ((first, 2), (second, 40)):
                yield pool.submit(model.generate, **prompts(graphs, length), max_new_tokens=20).result()

    same(models := twins(build(graphs)), lambda model: [*script(model)])
    assert steps(models[0]) == 36


def test_memory_and_graphs_stay_flat_over_random_lengths(graphs, monkeypatch):
    """Those of the steps. Prompts have a test of their own."""
    monkeypatch.setattr("torch_hwsel.compiler.generation.prompt.MOST_TOKENS", 0)
    model, dice, seen = hw.compile(build(graphs)), torch.Generator().manual_seed(0), []
    for length in [40, 1, *torch.randint(1, 40, (40,), generator=dice).tolist()]:
        model.generate(**prompts(graphs, length), max_new_tokens=17 if len(seen) < 2 else 3)
        seen.append((decoder_of(model).memory.nbytes, policy.count))
    assert len({nbytes for nbytes, _ in seen}) == 1 and seen[-1][1] - seen[1][1] <= 3


def test_a_large_cache_is_given_back(graphs, monkeypatch):
    monkeypatch.setattr(decoder, "ALWAYS_KEPT", 0)
    models = twins(build(graphs))
    same_tokens(models, prompts(graphs, 2), max_new_tokens=20)
    kept = weakref.ref(decoder_of(models[0]).memory)
    same_tokens(models, prompts(graphs, 30, 30, 30), max_new_tokens=20)
    assert not kept() and steps(models[0]) == 33  # The last step would need a new capture.


def test_a_large_cache_is_not_captured_for_each_short_answer(graphs, monkeypatch):
    monkeypatch.setattr(decoder, "ALWAYS_KEPT", 0)
    models, inputs = twins(build(graphs)), prompts(graphs, *[50] * 3)
    ends = same_tokens(models, inputs)[:, 53].tolist()
    counts = []
    for options in [{"eos_token_id": ends}] * 3 + [{}]:
        same_tokens(models, inputs, max_new_tokens=40, **options)
        counts.append(policy.count)
    assert counts[0] == counts[2] < counts[3]


def test_a_dropped_model_frees_its_cache_and_its_copies_are_eager(graphs):
    model = hw.compile(build(graphs))
    expected = model.generate(**prompts(graphs), max_new_tokens=20)
    assert b"hwsel" not in pickle.dumps(model)
    assert torch.equal(copy.deepcopy(model).generate(**prompts(graphs), max_new_tokens=20), expected)
    assert steps(model) == 17
    references = weakref.ref(decoder_of(model).memory), weakref.ref(model.lm_head.weight)
    gc.disable()
    try:
        del model
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


@downloads
def test_a_pretrained_model_gives_eager_modes_tokens(graphs):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
    inputs = tokenizer(
        ["The capital of France is", "Once upon a time, far away, there"], padding=True, return_tensors="pt"
    )
    models = twins(model.to(graphs))
    for options in ({}, {"do_sample": True, "top_p": 0.9}):
        same(models, lambda model, options=options: model.generate(**inputs.to(graphs), max_new_tokens=18, **options))
    assert steps(models[0]) == 32


@pytest.mark.parametrize("seconds, stays", [(0.5, True), (2.0, False)])
def test_compiled_steps_stay_only_if_they_are_no_slower(seconds, stays, device, compiles_soon, monkeypatch):
    monkeypatch.setattr(memory, "FEWEST_SLOTS", 64)
    monkeypatch.setattr(timing, "CLOSE", 0.7)
    models, clock = twins(build(device)), [0.0]

    def now():
        clock[0] += seconds if decoder_of(models[0]).specializations()[1:] else 1.0
        return clock[0]

    monkeypatch.setattr(forwards, "time", types.SimpleNamespace(perf_counter=now))
    same_tokens(models, prompts(device), max_new_tokens=40)
    uncompiled, compiled = report(models[0]).kinds
    assert (compiled.seconds_before, compiled.seconds_after) == (1.0, seconds)
    assert (uncompiled.calls < 12) == stays == (compiled.route != "eager"), str(report(models[0]))


def test_after_trainer_has_left_its_hook_and_its_autocast(graphs, compiles_soon, tmp_path):
    peft, inputs = pytest.importorskip("peft"), prompts(graphs, 4, 6)
    model = hw.compile(peft.get_peft_model(build(graphs), peft.LoraConfig(task_type="CAUSAL_LM")))
    options = {"max_steps": 1, "bf16": True, "gradient_checkpointing": True, "use_cpu": graphs.type == "cpu"}
    rows = [{"input_ids": row, "labels": row} for row in inputs["input_ids"].cpu()]
    try:
        transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows).train()
    finally:
        pytest.importorskip("accelerate.state").AcceleratorState._reset_state(True)
    tokens = model.eval().generate(**inputs, max_new_tokens=24, use_cache=True, **FULL)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 24), value=1)
    with torch.no_grad():
        expected = model(tokens.sequences, mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, 5:-1]
    assert (torch.stack(tokens.logits, 1) - expected).norm() < 0.03 * expected.norm()
    assert steps(model) >= 17 and "compiled:" in str(report(model)), str(report(model))


def test_a_number_made_into_a_tensor_is_captured_without_a_copy_from_the_host(graphs):
    def function():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            total.add_(torch.tensor(2.5, device=graphs))
        copies.append(any(event.name == "aten::lift_fresh" for event in profile.events()))

    total, copies = torch.zeros((), device=graphs), []
    replays = in_place.Graphs(BACKENDS[graphs.type].in_place_pool, graphs)
    for _ in range(3):
        replays.run("key", function, [total], tolerance=0)
    assert (total.item(), copies) == (7.5, [True, False])
