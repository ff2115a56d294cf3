"""A new process trains a model for 30 steps: `python -m benchmarks.compiled_steps CONTENDER CASE DEVICE DTYPE`."""

import functools
import json
import sys

import torch

import torch_hwsel as hw

from . import models

MODELS = models.MODELS | models.UNTUNED | models.ON_A_CPU
CONTENDERS = {
    "hwsel": hw.compile,
    "eager": lambda model: model,
    "torch.compile": torch.compile,
    "reduce-overhead": functools.partial(torch.compile, mode="reduce-overhead"),
}


def peer_on(device: torch.device) -> str:
    return "reduce-overhead" if device.type == "cuda" else "torch.compile"


def built(case: str, device: torch.device, dtype: torch.dtype) -> models.Job:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = False
    with device:
        job = MODELS[case]()
    return job._replace(loss=torch.autocast(device.type, dtype)(job.loss)) if dtype is torch.bfloat16 else job


def stall() -> float:
    """The seconds that the latest model of `hw.compile` has spent compiling."""
    return sum(kind.compile_seconds for model in hw.acceleration().models[-1:] for kind in model.kinds)


def main(contender: str, case: str, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    job = built(case, device, dtype)
    with hw.timer(device) as first:
        step = models.stepper(CONTENDERS[contender](job.model), job.loss, fused=True)
        for _ in range(30):
            step(*job.batch)
    return {
        "seconds": first.seconds,
        "stall": stall(),
        "reserved": torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0,
    }


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], torch.device(sys.argv[3]), getattr(torch, sys.argv[4]))))
