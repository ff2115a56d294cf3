"""Chat with a pretrained language model, whose answers are printed as they come.

python examples/chat.py [--model NAME] [--tokens N] [--greedy]

Ctrl-C ends an answer. Ctrl-D, or Ctrl-C at the prompt, ends the chat.
"""

import argparse
import time

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch_hwsel as hw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=512, help="the most in an answer")
    parser.add_argument("--greedy", action="store_true", help="always take the likeliest token")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if not tokenizer.chat_template:
        parser.error(f"{options.model} has no chat template. Choose a model that was tuned on instructions")

    device = hw.best_device()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="auto" if device.type == "cuda" else "float32")
    model = hw.compile(model.to(device))  # the one line

    sampling = {"do_sample": False} if options.greedy else {"do_sample": True, "temperature": 0.7, "top_p": 0.9}
    messages: list[dict[str, str]] = []
    while True:
        try:
            question = {"role": "user", "content": input("> ").strip()}
        except (EOFError, KeyboardInterrupt):
            break
        if not question["content"]:
            continue
        prompt = tokenizer.apply_chat_template([*messages, question], add_generation_prompt=True, return_tensors="pt")
        streamer, start = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True), time.perf_counter()
        try:
            tokens = model.generate(**prompt.to(device), max_new_tokens=options.tokens, streamer=streamer, **sampling)
        except KeyboardInterrupt:
            print("\n[stopped, and forgotten]")
            continue
        answer = tokens[0, prompt["input_ids"].shape[1] :]
        print(f"[{len(answer) / (time.perf_counter() - start):.0f} tokens a second on {device}]")
        messages += [question, {"role": "assistant", "content": tokenizer.decode(answer, skip_special_tokens=True)}]
    print(f"\n{hw.acceleration()}")


if __name__ == "__main__":
    main()
