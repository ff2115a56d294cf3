"""Fine-tune a pretrained GPT-2 on a text file, first without hw.accelerate() and then with it.

python examples/finetune_gpt2.py book.txt [--steps N] [--batch-size N] [--length N]
"""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_hwsel as hw


def finetune(model: torch.nn.Module, batches: torch.Tensor, label: str) -> float:
    """Train on `batches`. Returns the median seconds a step."""
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    losses, seconds = [], []
    for batch in tqdm(batches, label, leave=False):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    typical = statistics.median(seconds)
    print(f"{label}: loss {losses[0]:.4f} -> {losses[-1]:.4f}, {typical * 1000:.0f} ms a step")
    return typical


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--steps", type=positive, default=30)
    parser.add_argument("--batch-size", type=positive, default=8)
    parser.add_argument("--length", type=positive, default=1024, help="tokens in a sequence")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="where to keep the fine-tuned model")
    options = parser.parse_args()
    try:
        text = options.text.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.text} as UTF-8 text: {error}")

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    length = min(options.length, tokenizer.model_max_length, len(tokens))
    if length < 2:
        parser.error(f"training needs sequences of at least 2 tokens, and {options.text} gives {length}")
    torch.manual_seed(0)
    starts = torch.randint(len(tokens) - length + 1, (options.steps, options.batch_size, 1))

    device = hw.best_device()
    print(f"device: {device} ({hw.device_info(device).name})")
    batches = tokens[starts + torch.arange(length)].to(device)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).train()
    before = finetune(copy.deepcopy(model), batches, "default")
    hw.accelerate()
    after = finetune(model, batches, "accelerated")
    print(f"speed-up: {before / after:.2f}x")
    print(f"acceleration: {hw.acceleration()}")
    if options.save:
        model.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)


if __name__ == "__main__":
    main()
