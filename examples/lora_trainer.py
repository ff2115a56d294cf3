"""Fine-tune a pretrained language model on a text file, with transformers' Trainer, LoRA and hw.compile.

Each paragraph is a row, and a batch is padded to its longest.

python examples/lora_trainer.py book.txt [--model NAME] [--steps N] [--batch-size N] [--length N] [--output FOLDER]

After Ctrl-C, the same command resumes from the last checkpoint.
"""

import argparse
import re
from pathlib import Path

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

import torch_hwsel as hw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024, help="the most tokens in a row")
    parser.add_argument("--output", type=Path, default=Path("lora"), metavar="FOLDER", help="where checkpoints go")
    options = parser.parse_args()
    if min(options.steps, options.batch_size, options.length - 1) < 1:
        parser.error("--steps and --batch-size must be at least 1, and --length at least 2")
    try:
        text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    paragraphs = [each for each in re.split(r"\n\s*\n", text) if each.strip()]
    encoded = tokenizer(paragraphs, verbose=False).input_ids if paragraphs else []
    pieces = (
        tokens[start : start + options.length] for tokens in encoded for start in range(0, len(tokens), options.length)
    )
    if not (rows := [piece for piece in pieces if len(piece) > 1]):
        parser.error(f"{options.text} has no paragraph of two tokens or more")

    set_seed(0)
    device = hw.best_device()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    model = get_peft_model(
        model, LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    ).to(device)
    model = hw.compile(model)  # the one line

    arguments = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        learning_rate=1e-3,
        bf16=device.type == "cuda",
        use_cpu=device.type == "cpu",
        gradient_checkpointing=True,
        logging_steps=0.1,
        save_steps=0.25,
        report_to="none",
    )
    trainer = Trainer(
        model, arguments, DataCollatorForSeq2Seq(tokenizer), [{"input_ids": row, "labels": row} for row in rows]
    )
    trainer.train(get_last_checkpoint(options.output) if options.output.is_dir() else None)

    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"on {model.device}, loss {losses[0]:.4f} -> {losses[-1]:.4f}")
    print(hw.acceleration())
    prompt = tokenizer(tokenizer.decode(rows[0][:4]), return_tensors="pt").to(model.device)
    print(tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=16)[0]))


if __name__ == "__main__":
    main()
