"""A new process trains BERT: `python -m benchmarks.first_steps torch|hwsel STEPS`. It prints what the steps took."""

import json
import os
import random
import sys
from pathlib import Path

import torch

import torch_hwsel as hw

from . import models
from .agreement import assert_eagers_gradients


def compiled() -> int:
    return len(list(Path(os.environ["TRITON_CACHE_DIR"]).rglob("*.cubin")))


def main(contender: str, steps: int) -> dict[str, float]:
    """The first batch has 128 tokens a sequence, and the others from 60 to 300."""
    torch.manual_seed(0)
    with (device := torch.device("cuda:0")):
        job = models.bert()
        batches = [models.bert_batch(length) for length in random.Random(0).choices(range(60, 301), k=steps)]
    step = models.stepper(job.model, job.loss)
    with hw.timer(device) as first:
        hw.accelerate(contender == "hwsel")
        step(*job.batch)
    before = compiled()
    with hw.timer(device) as rest:
        for batch in batches:
            step(*batch)
    found = {"first": first.seconds, "rest": rest.seconds, "at first": before, "later": compiled() - before}
    hw.accelerate(False)
    assert_eagers_gradients(job, job.model, torch.float32, lambda: hw.accelerate(contender == "hwsel"))
    return found


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], int(sys.argv[2]))))
