"""A new process trains a model for 30 steps: `python -m benchmarks.compiled_steps CONTENDER CASE DEVICE DTYPE`."""

import contextlib
import functools
import json
import sys
from collections.abc import Iterator

import torch

import torch_hwsel as hw

from . import models
from .agreement import assert_eagers_gradients

MODELS = models.MODELS | models.UNTUNED | models.ON_A_CPU
CONTENDERS = {
    "hwsel": hw.compile,
    "eager": lambda model: model,
    "torch.compile": torch.compile,
    "reduce-overhead": functools.partial(torch.compile, mode="reduce-overhead"),
}


@contextlib.contextmanager
def tf32() -> Iterator[None]:
    conv = torch.backends.cudnn.conv.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = torch.backends.cudnn.conv.fp32_precision = "tf32"
    yield
    torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = "ieee", conv


def peer_on(device: torch.device) -> str:
    return "reduce-overhead" if device.type == "cuda" else "torch.compile"


def built(case: str, device: torch.device, dtype: torch.dtype) -> models.Job:
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = False  # torch's default, on every side
    with device:
        job = MODELS[case]()
    return job._replace(loss=torch.autocast(device.type, dtype)(job.loss)) if dtype.itemsize == 2 else job


def stall() -> float:
    """The seconds that the latest model of `hw.compile` has spent compiling."""
    return sum(kind.compile_seconds for model in hw.acceleration().models[-1:] for kind in model.kinds)


def assert_no_alarm() -> None:
    """For the latest model of `hw.compile`."""
    report = str(hw.acceleration().models[-1])
    assert "disagrees" not in report and "failed" not in report, report


def main(contender: str, case: str, device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    job = built(case, device, dtype)
    with hw.timer(device) as first:
        step = models.stepper(CONTENDERS[contender](job.model), job.loss, fused=True)
        for _ in range(30):
            step(*job.batch)
    found = {
        "seconds": first.seconds,
        "stall": stall(),
        "reserved": torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0,
    }
    if contender == "hwsel":
        assert_no_alarm()
        assert_eagers_gradients(built(case, device, dtype), job.model, dtype)
    return found


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], torch.device(sys.argv[3]), getattr(torch, sys.argv[4]))))
