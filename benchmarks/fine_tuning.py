"""Fine-tuning as people write it, in a new process: `python -m benchmarks.fine_tuning JOB CONTENDER`.

Each job has `Trainer` with `bf16=True` and its other defaults, random weights, and batches that are padded to their
longest row. No side lets cuDNN plan attention for each new length, which would double an eager step.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import torch_hwsel as hw

STEPS, FIRST_TIMED = 70, 47
PAD, IGNORED = 1, -100
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EAGER, COMPILE, LIGER, OURS = CONTENDERS = "informed eager", "torch.compile", "Liger, flattened", "hwsel"


def _model(config: Any, auto: Any = transformers.AutoModelForCausalLM, **options: Any) -> Any:
    config.pad_token_id = PAD
    return auto.from_config(config, **options)


def _shape(width: int, inner: int, layers: int, heads: int, key_heads: int, vocabulary: int) -> dict[str, Any]:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    return dict(zip(names.split(), (width, inner, layers, heads, key_heads, vocabulary), strict=True))


def qwen() -> Any:
    return _model(transformers.Qwen2Config(**_shape(896, 4864, 24, 14, 2, 151936), tie_word_embeddings=True))


def llama_with_lora() -> Any:
    import peft

    config = transformers.LlamaConfig(**_shape(2048, 8192, 16, 32, 8, 128256), tie_word_embeddings=True)
    adapters = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(_model(config, dtype=torch.bfloat16), adapters)


def roberta() -> Any:
    config = transformers.RobertaConfig(vocab_size=50265, max_position_embeddings=514, type_vocab_size=1)
    return _model(config, transformers.AutoModelForSequenceClassification)


def experts() -> Any:
    routing = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
    return _model(transformers.Qwen3MoeConfig(**_shape(1024, 2048, 6, 16, 4, 32000), **routing))


def gemma() -> Any:
    shape = _shape(1024, 4096, 12, 8, 4, 256000)
    return _model(transformers.Gemma3TextConfig(**shape, head_dim=128, sliding_window=256))


def bert_for_masked_words() -> Any:
    return _model(transformers.BertConfig(), transformers.AutoModelForMaskedLM)


class Job(NamedTuple):
    model: Callable[[], Any]
    rows: int  # of a batch
    median: int  # A row has `8 + median * lognormal(0, 0.75)` tokens.
    longest: int
    peers: tuple[str, ...] = (EAGER, COMPILE)
    checkpoints: bool = False
    classifies: bool = False
    through_trl: bool = False
    pads_left: bool = False


JOBS = {
    "full": Job(qwen, 8, 150, 640, (EAGER, COMPILE, LIGER)),
    "LoRA": Job(llama_with_lora, 8, 220, 1024, (EAGER, LIGER), checkpoints=True),
    "classifier": Job(roberta, 32, 110, 500, classifies=True),
    "experts": Job(experts, 8, 150, 640, (EAGER,)),
    "full, through TRL": Job(qwen, 8, 150, 640, (EAGER,), through_trl=True),
    # No kernel was tuned on these.
    "Gemma 3, padded on the left": Job(gemma, 4, 300, 1024, (EAGER,), pads_left=True),
    "BERT, masked words": Job(bert_for_masked_words, 64, 40, 256, (EAGER,)),
}


def dataset(job: Job, vocabulary: int) -> list[dict[str, Any]]:
    """The first 10% to 60% of a row is a prompt, which has no labels."""
    dice, rows = random.Random(0), []
    for _ in range(job.rows * STEPS):
        length = min(job.longest, 8 + int(job.median * dice.lognormvariate(0, 0.75)))
        tokens, prompt = dice.choices(range(PAD + 1, vocabulary), k=length), int(length * dice.uniform(0.1, 0.6))
        labels = dice.randrange(2) if job.classifies else [IGNORED] * prompt + tokens[prompt:]
        rows.append({"input_ids": tokens, "labels": labels})
    return rows


def collator(job: Job) -> Callable[[list[dict[str, Any]]], dict[str, torch.Tensor]]:
    def padded(rows: list[Any], value: int) -> torch.Tensor:
        return pad_sequence([*map(torch.tensor, rows)], True, value, "left" if job.pads_left else "right")

    def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
        tokens, labels = padded([row["input_ids"] for row in rows], PAD), [row["labels"] for row in rows]
        targets = torch.tensor(labels) if job.classifies else padded(labels, IGNORED)
        return {"input_ids": tokens, "attention_mask": (tokens != PAD).long(), "labels": targets}

    return collate


def peak_bytes() -> int:
    """The most that tensors have taken, and all else that CUDA graphs keep, which torch does not count as allocated."""
    private = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
    return torch.cuda.max_memory_allocated() + sum(each["total_size"] - each["allocated_size"] for each in private)


class Clock(transformers.TrainerCallback):
    """The stall is what the steps before the timed ones have taken beyond their median, leaving out the first."""

    def __init__(self) -> None:
        self.found: dict[str, Any] = {}
        self._start, self._first_steps = 0.0, list[float]()

    def restart(self) -> float:
        hw.synchronize(DEVICE)
        before, self._start = self._start, time.perf_counter()
        return self._start - before

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step < FIRST_TIMED:
            self._first_steps.append(self.restart())
        if state.global_step == FIRST_TIMED - 1 and DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
        elif state.global_step == STEPS:
            self.found["step"] = self.restart() / (STEPS - FIRST_TIMED + 1)
            self.found["peak"] = peak_bytes() if DEVICE == "cuda" else 0
            steps = self._first_steps[1:]
            self.found["stall"] = sum(steps) - len(steps) * statistics.median(steps)


def trainer_for(job: Job, contender: str, folder: str, clock: Clock) -> Any:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = job.model()
    rows = dataset(job, model.config.vocab_size)
    options = {"per_device_train_batch_size": job.rows, "max_steps": STEPS, "use_cpu": DEVICE == "cpu"}
    options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    if contender == OURS:
        hw.compile(model)
    elif contender == COMPILE:
        model.compile(dynamic=True)
    if job.through_trl:
        import datasets
        import tokenizers
        import trl

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<eos>": 0, "<pad>": PAD}))
        tokenizer = transformers.TokenizersBackend(tokenizer_object=words, eos_token="<eos>", pad_token="<pad>")
        config, data = trl.SFTConfig(folder, **options), datasets.Dataset.from_list(rows)
        return trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=[clock])
    options |= {"bf16": True, "gradient_checkpointing": job.checkpoints, "use_liger_kernel": contender == LIGER}
    collate = transformers.DataCollatorWithFlattening() if contender == LIGER else collator(job)
    arguments = transformers.TrainingArguments(folder, **options)
    return transformers.Trainer(model, arguments, collate, rows, callbacks=[clock])


def main(job: Job, contender: str) -> dict[str, Any]:
    torch.backends.cuda.enable_cudnn_sdp(False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainer_for(job, contender, folder, clock := Clock())
        loss = trainer.train().training_loss
    return clock.found | {"loss": loss, "report": str(hw.acceleration()) if contender == OURS else ""}


if __name__ == "__main__":
    print(json.dumps(main(JOBS[sys.argv[1]], sys.argv[2])))
