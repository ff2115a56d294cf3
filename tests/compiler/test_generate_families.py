"""`generate` beside eager mode, on models with an encoder, recurrent layers, images or inputs of their own."""

import copy

import pytest
import torch
import transformers

from torch_hwsel.compiler.generation import decoder, step

from ..test_examples import downloads
from .generating import (
    FULL,
    SAMPLED,
    SIZES,
    Interrupting,
    build,
    contents,
    held_by,
    prompts,
    same,
    same_tokens,
    steps,
    twins,
)
from .scripts import report

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor", "small_buckets")]
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
FAMILIES = {
    "t5": {"d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 1},
    "bart": {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.3, "forced_eos_token_id": None},
    "phi3": {},
    "qwen3_5_text": DELTA_NET,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def family(device, kind, **changes):
    return build(device, kind, **FAMILIES[kind] | changes)


@pytest.mark.parametrize("kind", FAMILIES)
def test_each_is_replayed_from_its_first_call(kind, graphs, compiles):
    models = twins(family(graphs, kind))
    earlier = models[0].generate(**prompts(graphs, 2, 6), max_new_tokens=20, **FULL)
    kept = copy.deepcopy(contents(earlier))
    same_tokens(models, prompts(graphs, 3, 20), **SAMPLED)
    assert (steps(models[0]), compiles()) == (17 + 23, 0), str(report(models[0]))
    same(models, lambda model: contents(earlier) if model is models[0] else kept, tolerance=0)


@pytest.mark.parametrize("kind", ["t5", "qwen3_5_text"])
def test_one_compile_serves_any_rows_and_lengths(
    kind, device, compiles_soon, compiles, own_entries_stay_eager, monkeypatch
):
    monkeypatch.setenv("HWSEL_WGPU_STRICT", "0")  # Qwen3.5's prompt solves a triangular system.
    models = twins(family(device, kind))
    for lengths in ((3, 6), (9, 2), (1, 20, 4), (2, 1)):
        same_tokens(models, prompts(device, *lengths), max_new_tokens=20)
    kind = next(each for each in report(models[0]).kinds if "compiled" in each.description)
    assert compiles() == 1 and kind.routes["eager"] <= 4 and kind.calls > 60, str(report(models[0]))


@pytest.mark.parametrize("at", [4, 9])
def test_a_recurrent_state_forgets_the_step_that_ran_ahead(at, graphs):
    def script(model):
        own = transformers.DynamicCache(config=model.config)
        with pytest.raises(KeyboardInterrupt):
            model.generate(**prompts(graphs), max_new_tokens=99, streamer=Interrupting(at), past_key_values=own)
        return held_by(own)

    same(models := twins(family(graphs, "qwen3_5_text")), script)
    assert steps(models[0]) == at - 2


def test_a_step_that_fails_halfway_leaves_the_recurrent_state_alone(graphs, monkeypatch, own_entries_stay_eager):
    run, calls = step.run, []

    def failing(model, state):
        run(model, state)
        calls.append(state.mask.shape[1])
        if calls[-1] > calls[0]:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(step, "run", failing)
    monkeypatch.setenv("HWSEL_COMPILE_STRICT", "0")
    same_tokens(models := twins(family(graphs, "qwen3_5_text")), prompts(graphs))
    assert steps(models[0]) == 9


def test_recurrent_states_that_would_double_the_memory_stay_with_transformers(graphs, monkeypatch):
    monkeypatch.setattr(decoder, "ALWAYS_KEPT", 0)
    same_tokens(models := twins(family(graphs, "qwen3_5_text")), prompts(graphs, *[4] * 16))
    assert steps(models[0]) == 0 and "would keep too much" in str(report(models[0]))


def test_a_model_that_starts_a_new_cache_on_the_way(graphs, own_entries_stay_eager):
    """Phi-3 does, where its positions change their scale."""
    same_tokens(models := twins(family(graphs, "phi3", original_max_position_embeddings=14)), prompts(graphs))
    assert steps(models[0]) == 7 and "starts a new cache" in str(report(models[0]))


def test_a_scripts_own_preparation_runs_once_for_each_token(graphs, own_entries_stay_eager):
    class Counting(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, input_ids, **kwargs):
            lengths.append(input_ids.shape[1])
            return super().prepare_inputs_for_generation(input_ids, **kwargs)

    lengths = []
    same_tokens(twins(Counting(build(graphs).config).to(graphs).eval()), prompts(graphs))
    assert lengths == 2 * [*range(5, 29)]


def test_token_types(graphs):
    inputs = prompts(graphs, 4, 6)
    inputs["token_type_ids"] = inputs["input_ids"].flip(1)
    same_tokens(models := twins(build(graphs, "gpt2")), inputs)
    assert steps(models[0]) == 21, str(report(models[0]))


def test_a_model_that_attends_to_its_encoders_padding_is_caught(graphs, monkeypatch, own_entries_stay_eager):
    monkeypatch.setattr(transformers.models.t5.modeling_t5, "create_bidirectional_mask", nothing := lambda **_: None)
    monkeypatch.setitem(nothing.__globals__, "__name__", "transformers")
    same_tokens(models := twins(family(graphs, "t5")), prompts(graphs, 15))
    assert steps(models[0]) == 0 and "its logits are off by" in str(report(models[0])), str(report(models[0]))


@pytest.mark.parametrize("kind, method", [("t5", "LoraConfig"), ("llama", "PromptTuningConfig")])
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_other_kinds_of_peft(kind, method, graphs):
    peft = pytest.importorskip("peft")
    options = {"task_type": "SEQ_2_SEQ_LM", "init_lora_weights": False}
    options = options if kind == "t5" else {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
    model = peft.get_peft_model(build(graphs, kind, **FAMILIES.get(kind, {})), getattr(peft, method)(**options))
    same_tokens(models := twins(model.eval()), prompts(graphs, 4, 6))
    assert steps(models[0]) == 21, str(report(models[0]))


def test_images_leave_a_tensor_on_the_model_and_still_share_one_graph(graphs, own_entries_stay_eager):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    config = transformers.Qwen3VLConfig(
        text_config=SIZES | {"rope_parameters": rope}, vision_config=vision, image_token_id=1
    )

    def script(model):
        for height in (2, 4, 6):
            ids = torch.tensor([[5, 6, *[1] * height, 7, 8]], device=graphs)
            image = {"pixel_values": torch.randn(4 * height, 24), "image_grid_thw": torch.tensor([[1, height, 4]])}
            image = {name: tensor.to(graphs) for name, tensor in image.items()}
            yield contents(model.generate(ids, **image, mm_token_type_ids=(ids == 1).int(), max_new_tokens=20, **FULL))
            left.append(model.model.rope_deltas)

    models, left = twins(transformers.Qwen3VLForConditionalGeneration(config).to(graphs).eval()), []
    same(models, lambda model: [*script(model)])
    assert (steps(models[0]), steps(models[0], "eager")) == (55, 2), str(report(models[0]))


def test_a_tensor_on_the_model_that_a_step_does_read_is_watched(graphs):
    def script(model):
        for scale in (1.0, 0.2):
            model.model.rotary_emb.attention_scaling = torch.full((1,), scale, device=graphs)
            left.append(model.model.rotary_emb.attention_scaling)
            yield model.generate(**prompts(graphs), max_new_tokens=20, **FULL).logits

    models, left = twins(build(graphs)), []
    same(models, lambda model: [*script(model)])
    assert steps(models[0]) >= 17


@downloads
def test_pretrained_t5_and_whisper_give_eager_modes_tokens(graphs):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    texts = "The house is wonderful, and its garden is larger than the whole of ours.", "Good morning."
    text = tokenizer([f"translate English to German: {each}" for each in texts], padding=True, return_tensors="pt")
    sound = {"input_features": torch.randn(1, 80, 3000).to(graphs), "language": "en", "min_new_tokens": 18}
    for auto, name, inputs in (
        (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", text.to(graphs)),
        (transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny", sound),
    ):
        models = twins(auto.from_pretrained(name, dtype=torch.float32).to(graphs))
        same(models, lambda model, inputs=inputs: model.generate(**inputs, max_new_tokens=20))
        assert steps(models[0]) >= 12, str(report(models[0]))
