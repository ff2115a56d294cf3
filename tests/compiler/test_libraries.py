"""transformers, PEFT and TRL, with the one line added."""

import copy
import functools

import pytest
import torch
import transformers

import torch_hwsel as hw

from . import generating
from .conftest import DEVICES
from .scripts import STEPS, assert_same, report

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_inductor")]


def gpt2(device, **options):
    torch.manual_seed(0)
    sizes = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 50}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None, **options)
    model = transformers.GPT2LMHeadModel(config).to(device)
    model.loss_type = "ForCausalLM"
    return model


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, device):
    model, prompt = gpt2(device).eval(), torch.tensor([[1, 2, 3]], device=device)
    options = {"max_new_tokens": 16, "cache_implementation": cache, "disable_compile": True, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = torch.stack(model.generate(prompt, **options).logits).cpu()
    hw.compile(model)
    for _ in range(2):
        torch.testing.assert_close(torch.stack(model.generate(prompt, **options).logits).cpu(), expected)
    kind = max(report(model).kinds, key=lambda kind: kind.calls)
    assert kind.route != "eager" and "ran eagerly" not in str(kind), str(report(model))


def test_trainer_with_lora_and_checkpointing(device, tmp_path):
    peft = pytest.importorskip("peft")
    dropout = 0.1 if device.type == "cpu" else 0.0  # On a GPU, a checkpoint's masks are hashed, and are not torch's.
    base = gpt2(device, attn_pdrop=dropout, embd_pdrop=dropout, resid_pdrop=dropout)
    start = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (8, 6))]

    def losses(model):
        options = transformers.TrainingArguments(
            tmp_path,
            max_steps=STEPS,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            learning_rate=0.02,
            logging_steps=1,
            report_to=[],
            use_cpu=device.type == "cpu",
        )
        trainer = transformers.Trainer(model, options, train_dataset=rows)
        trainer.train()
        return [[entry["loss"], entry["grad_norm"]] for entry in trainer.state.log_history if "loss" in entry]

    ours = losses(model := hw.compile(copy.deepcopy(start)))
    torch.testing.assert_close(ours, losses(start), rtol=1e-3, atol=0)
    assert report(model).kinds[0].route != "eager", str(report(model))


def test_checkpoints_that_are_turned_on_in_each_step_fail_no_guard(device, compiles):
    model, tokens = hw.compile(gpt2(device)), torch.tensor([[1, 2, 3]], device=device)
    for _ in range(STEPS + 6):
        model.gradient_checkpointing_disable()
        model.gradient_checkpointing_enable()
        model(tokens, labels=tokens).loss.backward()
    assert compiles() == 1 and "guard fails" not in str(report(model)), str(report(model))


def test_generate_keeps_its_graphs_when_checkpoints_are_turned_on_again(graphs):
    models = generating.twins(generating.build(graphs))
    for _ in range(3):
        for model in models:
            model.gradient_checkpointing_enable()
        generating.same_tokens(models, generating.prompts(graphs))
    assert generating.steps(models[0], "eager") == 2 and generating.steps(models[0]) == 3 * 23 - 2


def test_generate_sees_a_change_inside_a_partial(graphs):
    models = generating.twins(generating.build(graphs))
    for model in models:
        del (mlp := model.model.layers[0].mlp).act_fn
        mlp.act_fn = functools.partial(torch.nn.functional.leaky_relu)
    for slope in (0.1, 0.9):
        for model in models:
            model.model.layers[0].mlp.act_fn.keywords["negative_slope"] = slope
        generating.same_tokens(models, generating.prompts(graphs))
    assert generating.steps(models[0], "replayed")


@pytest.mark.parametrize("calls", ["+", "+-", "++-", "+++--", "+-+-", "++-+-", "i+-", "i+j", "i++j-", "+i+-j", "+d+"])
def test_embeddings_require_gradients_when_they_would_in_eager_mode(calls):
    def script(model):
        embeddings = model.requires_grad_(False).get_input_embeddings()
        acts = {"+": model.enable_input_require_grads, "-": model.disable_input_require_grads}
        acts |= {"i": model.base_model.enable_input_require_grads, "j": model.base_model.disable_input_require_grads}
        acts["d"] = lambda: embeddings.register_forward_hook(lambda module, args, output: output.detach())
        for each in calls:
            acts[each]()
            yield embeddings(torch.tensor([1])).requires_grad

    assert [*script(hw.compile(gpt2("cpu")))] == [*script(gpt2("cpu"))]


@pytest.mark.parametrize("device", DEVICES[-1:], indirect=True)
def test_grpo_replays_its_rollouts(graphs, tmp_path):
    """TRL wraps the model's forward, and turns its checkpoints off and on around each call of `generate`."""
    trl, datasets, tokenizers = map(pytest.importorskip, ("trl", "datasets", "tokenizers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(generating.WORDS)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, pad_token="0", eos_token="1")
    rows = datasets.Dataset.from_dict({"prompt": ["5 6", "7 8 9 10", "11", "12 13 14"]})
    options = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 20, "max_steps": 4}
    options |= {"optim": "sgd", "learning_rate": 0.05, "bf16": False, "use_cpu": graphs.type == "cpu"}

    def train(model):
        texts = []

        def reward(completions, **more):
            texts.extend(completions)
            return [float(len(text) % 7) for text in completions]

        config = trl.GRPOConfig(tmp_path, save_strategy="no", **options)
        trl.GRPOTrainer(model, reward, config, rows, processing_class=tokenizer).train()
        return texts, [*model.parameters()]

    ours, theirs = generating.twins(generating.build(graphs))
    assert_same(train(ours), train(theirs), 1e-3)
    assert generating.steps(ours, "eager") == 2 < generating.steps(ours, "replayed"), str(report(ours))
