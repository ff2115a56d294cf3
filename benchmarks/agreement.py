"""The check of a training step that has dropout and relus, so that no fixed tolerance fits it."""

import contextlib
import copy
from collections.abc import Callable
from typing import Any

import torch

from .models import Job


def _gradient(job: Job, model: torch.nn.Module, seed: int) -> torch.Tensor:
    torch.manual_seed(seed)
    trained = [p for p in model.parameters() if p.requires_grad]
    found = torch.autograd.grad(job.loss(model, *job.batch), trained, materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def assert_eagers_gradients(
    job: Job, model: torch.nn.Module, dtype: torch.dtype, under: Callable[[], Any] = contextlib.nullcontext
) -> None:
    """`model` gets the weights of the job's own, which is eager.

    The yardstick is how far eager mode's gradients move with other dropout numbers, and weights that are off by the
    rounding of `dtype`. For float32 that is TF32's, which cuDNN uses by default.
    """
    model.load_state_dict(job.model.state_dict())
    with under():
        ours = _gradient(job, model, 0)
    eager, nudged = _gradient(job, job.model, 0), copy.deepcopy(job.model)
    rounding = torch.finfo(dtype if dtype.itemsize == 2 else torch.float16).eps / 2
    for weight in nudged.parameters():
        weight.data *= 1 + rounding * torch.randn_like(weight)
    error, yardstick = ((each - eager).norm().item() for each in (ours, _gradient(job, nudged, 1)))
    assert error <= 3 * yardstick and 0.5 < ours.norm() / eager.norm() < 2, (error, yardstick, eager.norm())
